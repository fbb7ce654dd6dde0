"""accelerate.json, which lies in a bundle's folder and says what the bundle may stand in for."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from swin_deploy.bundle.store import MODEL, Bundle
from swin_deploy.errors import InputError
from swin_deploy.making.accelerating.digests import digest
from swin_deploy.making.accelerating.structure import Structure, from_json, to_json
from swin_deploy.support.textfiles import read_text, write_file

RECORD = "accelerate.json"


@dataclass(frozen=True)
class Behaviour:
    """What a module does with a call, besides computing the bundle's outputs.

    other_result: what it returns with the other value of `return_dict`, if it has that flag.
    takes_any_batch: its results for the pieces of a batch, joined on their first axes, are those for the whole.
    leftovers: the path and the name of each attribute in which a call leaves tensors that follow from its image.
    """

    result: Structure
    other_result: Structure
    takes_any_batch: bool
    leftovers: list[tuple[str, str]]

    def to_json(self) -> list[Any]:
        return [to_json(self.result), to_json(self.other_result), self.takes_any_batch, self.leftovers]

    @classmethod
    def from_json(cls, document: list[Any]) -> Behaviour:
        result, other_result, takes_any_batch, leftovers = document
        return cls(from_json(result), from_json(other_result), takes_any_batch, leftovers)


@dataclass(frozen=True)
class Record:
    """The hashes of what a bundle was made from, and the module's `behaviour` as JSON.

    settings: the module's as they were given. `settled_settings` are those after a call.
    """

    weights: str
    keywords: str
    settings: str
    settled_settings: str
    behaviour: list[Any]

    def write(self, bundle: Bundle) -> None:
        document = vars(self)
        write_file(bundle.path / RECORD, json.dumps(document | {"checksum": _checksum(document, bundle)}).encode())

    @classmethod
    def read(cls, bundle: Bundle) -> Record | None:
        """None if it is missing or damaged, or if a later export has replaced the graph."""
        try:
            document = read_text(bundle.path / RECORD, lambda text: dict(json.loads(text)))
        except InputError:
            return None
        return cls(**document) if document.pop("checksum", None) == _checksum(document, bundle) else None


def _checksum(document: dict[str, Any], bundle: Bundle) -> str:
    return digest([json.dumps(document, sort_keys=True), bundle.manifest.files[MODEL]])
