"""What a client of one bundle would notice in another. It may send images, or tensors that it prepares itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.signature import Port, Signature
from swin_deploy.bundle.sizes import size_text
from swin_deploy.bundle.store import TOKENIZER
from swin_deploy.scoring.class_folders import are_named
from swin_deploy.support.names import some_of

# With another value of these, the same float tensor stands for another image.
_NORMALISATION = ("mean", "std", "full_scale", "bgr")
_MOST_NAMES = 5


@dataclass(frozen=True)
class Change:
    """One difference. It `breaks` a client if a request that worked is refused, or its answer is misread."""

    what: str
    detail: str
    breaks: bool

    def __str__(self) -> str:
        return f"{self.what}: {self.detail}"


def interface_changes(new: Manifest, old: Manifest) -> list[Change]:
    """Those that break a client come first."""
    changes = [
        *_changed("task", old.task, new.task),
        *_labels(new.labels, old.labels),
        *_image(new.signature, old.signature),
        *_other_inputs(new, old),
        *_outputs(new.signature, old.signature),
    ]
    before = asdict(old.preprocessing)
    for name, value in asdict(new.preprocessing).items():
        breaks = name in ("trimap", "bands") or (name in _NORMALISATION and old.signature.input_type == "float32")
        changes += _changed(f"preprocessing {name}", before[name], value, breaks)
    if new.decoding and old.decoding:
        changes += _changed("output form", old.decoding.form, new.decoding.form)
        changes += _changed("output scale", old.decoding.scale, new.decoding.scale)
        changes += _changed("prompt", old.decoding.prompt, new.decoding.prompt, old.decoding.prompt is not None)
        changes += _changed("threshold", old.decoding.threshold, new.decoding.threshold, breaks=False)
        changes += _changed("stuff", old.decoding.stuff or None, new.decoding.stuff or None, breaks=False)
    if TOKENIZER in old.files and TOKENIZER not in new.files:
        changes.append(Change("tokenizer", "removed, so a prompt cannot be given as text", True))
    changes += _changed("precision", old.precision, new.precision, breaks=False)
    changes += _changed("backend", old.backend, new.backend, breaks=False)
    if new.format_version > old.format_version:
        changes += _changed("bundle format", old.format_version, new.format_version, breaks=False)
    return sorted(changes, key=lambda change: not change.breaks)


def _changed(what: str, old: object, new: object, breaks: bool = True) -> list[Change]:
    before, after = map(_text, (old, new))
    return [Change(what, f"{before} became {after}", breaks)] if before != after else []


def _text(value: object) -> str:
    """Numbers are rounded, as libraries store the same mean in 32 or in 64 bits."""
    if isinstance(value, tuple):
        return ",".join(map(_text, value))
    if isinstance(value, float):
        return f"{value:.6g}"
    return "none" if value is None else str(value)


def _labels(new: Sequence[str], old: Sequence[str]) -> Iterator[Change]:
    if new == old:
        return
    if not (are_named(old) and are_named(new)):
        if are_named(old) or are_named(new):
            yield Change("labels", "the classes lost their names" if are_named(old) else "now named", are_named(old))
        return
    had, has = ({label: index for index, label in enumerate(side)} for side in (old, new))
    moved = {label: index for index, label in enumerate(old) if label in has and label not in new[index : index + 1]}
    renamed = {a: b for a, b in zip(old, new, strict=False) if a not in has and b not in had}
    known = {*old, *renamed.values()}
    kinds = {
        "in another order": [f"{label!r} from {index} to {has[label]}" for label, index in moved.items()],
        "renamed": [f"{before!r} to {after!r}" for before, after in renamed.items()],
        "removed": [repr(label) for label in old if label not in has and label not in renamed],
        "added": [repr(label) for label in new if label not in known],
    }
    for kind, names in kinds.items():
        if names:
            yield Change("labels", f"{kind}: {some_of(names, _MOST_NAMES)}", True)


def _image(new: Signature, old: Signature) -> Iterator[Change]:
    yield from _changed("input type", old.input_type, new.input_type)
    yield from _changed("input channels", old.channels, new.channels)
    before, after = (f"{side.sizes}{side.sizes.rule}" if side.sizes else size_text(side.size) for side in (old, new))
    yield from _changed("input size", before, after, breaks=not _takes_every_size(new, old))
    had, has = (side.looped or side.batch for side in (old, new))
    yield from _changed("batch", had, has, breaks=not (had.min in has and had.max in has))
    if new.mixes_images and not old.mixes_images:
        yield Change("batch", "an image's result now depends on the others in its batch", had.max > 1)


def _takes_every_size(new: Signature, old: Signature) -> bool:
    if not new.sizes:
        return not old.sizes and new.size == old.size
    if not old.sizes:
        return old.size in new.sizes
    return old.sizes.multiple % new.sizes.multiple == 0 and all(size in new.sizes for size in old.sizes.corners)


def _other_inputs(new: Manifest, old: Manifest) -> Iterator[Change]:
    for name in {**old.signature.inputs, **new.signature.inputs}:
        had, has = (_lengths(side.signature, name) for side in (old, new))
        before, after = (side.signature.inputs.get(name) for side in (old, new))
        if not (before and after):
            yield Change(f"input {name}", "removed" if before else "added", True)
            continue
        fits = _is_alike(after, before) and all(b[0] <= a[0] and a[1] <= b[1] for a, b in zip(had, has, strict=True))
        yield from _changed(f"input {name}", _described(before, had), _described(after, has), breaks=not fits)
        if name in old.fixed_inputs and name not in new.fixed_inputs:
            yield Change(f"input {name}", "it has no stored value now, and must be given", True)


def _lengths(signature: Signature, name: str) -> list[tuple[int, int]]:
    """The least and the greatest length of each axis of an input, without the batch."""
    if not (port := signature.inputs.get(name)):
        return []
    free = {axis: (each.min, each.max) for each in signature.lengths for own, axis in each.axes if own == name}
    return [free.get(axis, (side or 0, side or 0)) for axis, side in enumerate(port.shape, int(port.batched))]


def _outputs(new: Signature, old: Signature) -> Iterator[Change]:
    for name in {**old.outputs, **new.outputs}:
        if name not in old.outputs or name not in new.outputs:
            yield Change(f"output {name}", "removed" if name in old.outputs else "added", name in old.outputs)
            continue
        before, after = old.port(name), new.port(name)
        # Where NEW takes more sizes, a side that was fixed may follow the input.
        sides = zip(before.shape, after.shape, strict=False)
        fits = _is_alike(after, before) and all(a == b or (b is None and not new.one_size) for a, b in sides)
        yield from _changed(f"output {name}", _described(before), _described(after), breaks=not fits)


def _is_alike(new: Port, old: Port) -> bool:
    return (new.dtype, new.batched, len(new.shape)) == (old.dtype, old.batched, len(old.shape))


def _described(port: Port, lengths: Sequence[tuple[int, int]] = ()) -> str:
    sides = [str(low) if low == high else f"{low}:{high}" for low, high in lengths]
    sides = sides or ["?" if side is None else str(side) for side in port.shape]
    return f"{port.dtype} [{', '.join(['batch', *sides] if port.batched else sides)}]"
