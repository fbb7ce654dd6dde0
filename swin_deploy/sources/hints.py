"""What a config file or a live module says about a model, beyond its tensors."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

from swin_deploy.values.spec import Activation, Preprocessing, Size


@dataclass(frozen=True)
class Hints:
    """None means not stated. `depths`, `heads` and `classes` are only checked against the tensors."""

    dialect: str | None = None
    size: Size | None = None
    built_for: Size | None = None
    window: tuple[int, ...] | None = None
    pretrained_window: tuple[int, ...] | None = None
    qk_scale: float | None = None
    usual_scale: bool | None = None
    eps: float | None = None
    outer_eps: float | None = None
    activation: Activation | None = None
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None
    depths: tuple[int, ...] | None = None
    heads: tuple[int, ...] | None = None
    classes: int | None = None

    def __or__(self, other: Hints) -> Hints:
        """Both sets of hints; the right one wins where both speak."""
        stated = {field.name: getattr(other, field.name) for field in fields(other)}
        return replace(self, **{name: value for name, value in stated.items() if value is not None})
