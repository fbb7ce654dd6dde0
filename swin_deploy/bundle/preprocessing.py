"""The manifest's `preprocessing` section."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

ResizeMode = Literal[
    "squash", "crop", "fit", "squash-crop", "border", "square", "edges", "thumbnail", "mirror", "reflect"
]
ChannelOrder = Literal["rgb", "bgr"]
Padding = Literal["reflect", "symmetric", "edge", "mean", "black"]
CropOffset = Literal["round", "floor"]
Interpolation = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]


@dataclass(frozen=True)
class Preprocessing:
    """How a photograph becomes the model's input. Mean and std are on a scale of 0 to 1.

    `squash` resizes to the input size. `crop` resizes until the input covers `crop_fraction` of the
    image and keeps the centre. `fit` resizes to fit inside the input and pads with the mean.
    `squash-crop` and `border` aim at the same larger frame as `crop`, by squashing or by fitting and centring.
    `width_fraction` replaces `crop_fraction` across, where the two differ. `full_scale` is the white level of
    images that have more than 8 bits. `square` pads evenly to a square, and then resizes to the input size.

    `edges` scales as a range does, below, and then as far as it must to fit the input. `thumbnail` is Donut's rule: it
    scales the shorter side to the input's, shrinks to fit, and centres on black; with `turn`, it first turns an image
    whose longer side lies the other way. `mirror` and `reflect` keep every pixel, and pad by mirroring: the first
    repeats the edge and always adds some, and the second does neither. Both pad to whole multiples of `size_divisor`.

    `fill` is the colour of the padding, if that is not the rule's own. Without `antialias`, an image is shrunk as
    PyTorch's `interpolate` does by default. With `round_down`, scaling by the edges rounds as torchvision's detectors
    do. With `masks_padding`, the graph finds the rows and columns of padding by their colour, and gives the model a
    `pixel_mask`.

    Transparent pixels are laid on `background`, or else lose their alpha. With `bgr`, the channels are reversed as the
    last step, so every colour here, and a uint8 input, is still RGB. With `trimap`, a second file is the last channel.

    A bundle with a range of sizes neither squashes nor crops. It scales by the two edges, if they are given, then
    stretches to whole multiples of `size_divisor`, and scales further only to fit its range. If the range has a step,
    the image is then padded to that. `padding` is how the model's own code pads, and replaces the rule's own way.

    `bands` are those that are taken of each image, in order. They count from 1.

    `stacked` is as in the signature.
    """

    resize: ResizeMode = "crop"
    crop_fraction: float = 0.875
    interpolation: Interpolation = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_offset: CropOffset = "round"
    width_fraction: float | None = None
    full_scale: float | None = None
    shortest_edge: int | None = None
    longest_edge: int | None = None
    size_divisor: int | None = None
    fill: tuple[float, ...] | None = None
    antialias: bool = True
    turn: bool = False
    padding: Padding | None = None
    round_down: bool = False
    masks_padding: bool = False
    stacked: bool = False
    background: tuple[float, ...] | None = None
    bgr: bool = False
    trimap: bool = False
    bands: tuple[int, ...] | None = None

    @property
    def channel_order(self) -> slice:
        """From RGB to the model's order, or back."""
        return slice(None, None, -1 if self.bgr else 1)

    @property
    def normalisation(self) -> list[object]:
        """As a calibration cache records it."""
        return [list(self.mean), list(self.std), *(["bgr"] if self.bgr else [])]

    @property
    def crops(self) -> bool:
        return self.resize in ("crop", "squash-crop", "border")

    @property
    def keeps_every_pixel(self) -> bool:
        return self.resize in ("mirror", "reflect")
