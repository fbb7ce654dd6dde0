"""`predict --inputs`: the values of a model's inputs besides the image, for all the images or for each by its name."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from swin_deploy.bundle.signature import INPUT_NAME, Batch, Signature
from swin_deploy.errors import InputError, first_line
from swin_deploy.serving.predict.inputs import Item
from swin_deploy.support.arrays import Arrays
from swin_deploy.support.names import Names, path_endings
from swin_deploy.support.textfiles import read_text

_NAME_KEY = "image"
_MOST_BYTES = 2**30
# The name of an image, or None for all of them, and the values as the file has them.
_Entry = tuple[str | None, dict[str, Any]]


@dataclass(frozen=True)
class Given:
    """The values in one file. Each array is as the graph takes it for a batch of one image.

    shared: those for all the images.
    digests: for each name of an image, a hash of its own values. `own` has the values by that hash.
    """

    path: Path | None = None
    shared: Arrays = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    own: dict[str, Arrays] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, signature: Signature) -> Given:
        found: dict[str | None, Arrays] = {}
        for name, values in _entries(path):
            where = f"{path}, for {name or 'all images'}"
            name = name and os.path.normpath(name)
            if name in found:
                raise InputError(f"{where}: the values are given twice. Keep one entry.")
            try:
                found[name] = checked_values(values, signature)
            except (InputError, ValueError) as error:
                raise InputError(f"{where}: {error}") from error
        if not any(found.values()):
            raise InputError(f"{path} holds no values. Check that it was written completely.")
        shared = found.pop(None, {})
        digests = {name: digest_of(values) for name, values in found.items() if name}
        return cls(path, shared, digests, {digest: found[name] for name, digest in digests.items()})

    @cached_property
    def sample(self) -> Arrays:
        """One value for each input that the file gives."""
        return self.shared | {name: array for values in self.own.values() for name, array in values.items()}

    def of(self, item: Item) -> Arrays:
        """The values for one image. It must have each input that any image has."""
        values = self.shared | (self.own[item.inputs] if item.inputs else {})
        if missing := [name for name in self.sample if name not in values]:
            raise InputError(f"{self.path} has no {', '.join(missing)} for this image. Add that under its name.")
        return values

    def matched(self, items: Iterable[Item]) -> Iterable[Item]:
        """The items, each with the hash of its own values. No entry serves two different files."""
        if not self.digests:
            return items
        found = list(items)
        entries = Names(((name, name) for name in self.digests), _with_slashes)
        # For each entry, the files that it could mean, and how far each is from being named by it in full.
        claims: dict[str, dict[str, tuple[bool, bool]]] = defaultdict(dict)
        for item in found:
            for spelling, is_part in _spellings(item):
                if names := entries.find(spelling):
                    if names[1:]:
                        raise InputError(f"{self.path} names {item.name} in {len(names)} spellings. Keep one entry.")
                    claims[names[0]][os.path.abspath(item.path)] = (is_part, names[0] != spelling)
                    break
        if not claims:
            raise InputError(
                f"{self.path} names none of the images: it has {next(iter(self.digests))}, and the first image is "
                f"{found[0].name}. Give each image's path, or the end of it, with the suffix."
            )
        digests = {}
        for name, distances in claims.items():
            least = min(distances.values())
            first, *others = (path for path, distance in distances.items() if distance == least)
            if others:
                raise InputError(f"{name} in {self.path} could be {first} or {others[0]}. Give each its own path.")
            digests[first] = self.digests[name]
        found = [item._replace(inputs=digests.get(os.path.abspath(item.path))) for item in found]
        self._refuse_misspelt([name for name in self.digests if name not in claims], found)
        return found

    def _refuse_misspelt(self, unused: list[str], items: list[Item]) -> None:
        """The image that a misspelt name was meant for would get the shared values, and nothing would show it."""
        unnamed = next((item for item in items if not item.inputs), None)
        if not (self.path and unused and unnamed and self.sample.keys() <= self.shared.keys()):
            return
        # A file of values may also serve images that are not in this run.
        folders = {"", str(self.path.parent), *(item.folder or os.path.dirname(item.path) for item in items)}
        for name in unused:
            if not any(os.path.isfile(os.path.join(folder, _with_slashes(name))) for folder in folders):
                raise InputError(
                    f"{self.path} names {name}, which is no file, while {unnamed.name} would get the values for all "
                    "images. Correct that name, or remove its entry."
                )


def digest_of(values: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(values.items()):
        digest.update(f"{name} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:32]


def _spellings(item: Item) -> Iterator[tuple[str, bool]]:
    """What a file may call the image, longest first, and whether that is only a part of the name that it has here."""
    yield os.path.normpath(item.name), False
    for ending in path_endings(item.path):
        yield ending, ending.count(os.sep) < item.short_name.count(os.sep)


def _with_slashes(name: str) -> str:
    """For a path that was written on Windows."""
    return os.path.normpath(name.replace("\\", "/"))


def _entries(path: Path) -> list[_Entry]:
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return read_text(path, _of_json_lines, _MOST_BYTES)
    if suffix != ".npz":
        raise InputError(f"--inputs {path} must be a .npz or a .jsonl file. docs/predict.md shows both.")
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Cannot read {path} ({first_line(error)}). Give arrays of numbers or text, as numpy.savez writes them."
        ) from error
    if _NAME_KEY not in arrays:
        return [(None, arrays)]
    names = np.atleast_1d(arrays.pop(_NAME_KEY))
    if names.dtype.kind != "U" or names.ndim != 1 or not names.size or not all(map(len, names)):
        raise InputError(f"The array {_NAME_KEY} in {path} must list the images' names, as text.")
    for name, array in arrays.items():
        if array.shape[:1] not in ((), (1,), names.shape):
            raise InputError(f"{path} has {len(array)} rows of {name} for {len(names)} images. Give one for each.")
    each = {name: arrays.pop(name) for name in list(arrays) if arrays[name].shape[:1] == names.shape}
    own = [(str(image), {name: rows[index] for name, rows in each.items()}) for index, image in enumerate(names)]
    return [(None, arrays), *own]


def _of_json_lines(text: str) -> list[_Entry]:
    entries: list[_Entry] = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            values = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}: {error.msg}") from error
        if not isinstance(values, dict):
            raise ValueError(f"line {number} is not an object")
        if _NAME_KEY in values and not (values[_NAME_KEY] and isinstance(values[_NAME_KEY], str)):
            raise ValueError(f"line {number} has no name as its {_NAME_KEY}")
        name = values.pop(_NAME_KEY, None)
        entries.append((name, {key: value for key, value in values.items() if value is not None}))
    return entries


def checked_values(values: Mapping[str, Any], signature: Signature) -> Arrays:
    """The values as the graph takes them. They may lack leading axes of length 1, or have more of them."""
    arrays = {}
    for name, value in values.items():
        if not (port := signature.inputs.get(name)):
            raise InputError(
                f"The bundle has no input {name}. It takes {', '.join(signature.inputs) or 'only images'}."
            )
        rank = len(port.shape) + port.batched
        array = np.array(value, ndmin=rank)
        while array.ndim > rank and len(array) == 1:
            array = array[0]
        if port.batched and array.ndim == rank and len(array) > 1:
            raise InputError(f"{name} has {len(array)} rows. Give one, or name each row's image under `{_NAME_KEY}`.")
        arrays[name] = array
    # The graph's own check, for these inputs alone and an image of one pixel.
    lengths = [
        replace(length, axes=axes)
        for length in signature.lengths
        if (axes := tuple(axis for axis in length.axes if axis[0] in arrays))
    ]
    ports = {name: signature.inputs[name] for name in arrays}
    probe = replace(signature, size=(1, 1), sizes=None, batch=Batch(), inputs=ports, lengths=tuple(lengths))
    feeds = probe.feeds(np.zeros((1, *probe.input_shape), probe.input_type), arrays)
    del feeds[INPUT_NAME]
    return feeds
