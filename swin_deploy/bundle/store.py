"""Opening a bundle, and checking that it is what export wrote."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from swin_deploy.bundle.manifest import FORMAT, FORMAT_VERSION, Manifest
from swin_deploy.bundle.signature import Signature
from swin_deploy.errors import InputError, first_line
from swin_deploy.support.textfiles import read_text

MANIFEST = "manifest.json"
MODEL = "model.onnx"
ENGINE = "model.plan"
SAMPLES = "samples.npz"
TOKENIZER = "prompt-tokenizer.json"
PAYLOAD = (MODEL, ENGINE, SAMPLES, TOKENIZER)


@dataclass(frozen=True)
class Bundle:
    """A bundle's folder and manifest. It can be passed wherever a path is taken."""

    path: Path
    manifest: Manifest

    def __fspath__(self) -> str:
        return str(self.path)

    def to_document(self) -> dict[str, Any]:
        """The manifest's, with any unused settings that an earlier release stored."""
        document = self.manifest.to_document()
        stored = read_document(self.path)
        for section in ("preprocessing", "decoding"):
            if stored.get(section):
                document[section] = stored[section] | document[section]
        return document

    def taking(self, signature: Signature) -> Bundle:
        """The bundle as a runner should see it, when that is given an edited graph."""
        return Bundle(self.path, replace(self.manifest, signature=signature))


def open_bundle(location: str | os.PathLike[str]) -> Bundle:
    """Read the manifest, and check every file against its hash."""
    path = Path(location)
    document = read_document(path)
    try:
        manifest = Manifest.from_document(document)
        for name, expected in manifest.files.items():
            if name not in PAYLOAD or not (path / name).is_file():
                raise ValueError(f"{name} is missing")
            if _sha256(path / name) != expected:
                raise ValueError(f"{name} was truncated or changed after export")
    except (ValueError, OSError) as error:
        raise InputError(f"The bundle {path} is damaged: {first_line(error)}. Copy or export it again.") from error
    return Bundle(path, manifest)


def read_document(path: Path) -> dict[str, Any]:
    """The manifest's JSON, if the folder is a bundle in a format that this release reads."""
    if not (path / MANIFEST).is_file():
        reason = f"it has no {MANIFEST}" if path.exists() else "it does not exist"
        raise InputError(f"{path} is not a bundle: {reason}. Give a folder that `swin-deploy export` wrote.")
    document = read_text(path / MANIFEST, json.loads)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a bundle: its {MANIFEST} is not ours. Give a folder that export wrote.")
    if isinstance(version := document.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(
            f"The bundle {path} has the newer format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade swin-deploy."
        )
    return document


def read_tokenizer(bundle: Bundle) -> str | None:
    """The JSON of the tokenizer that turns a prompt into the model's inputs, if the bundle has one."""
    path = bundle.path / TOKENIZER
    return path.read_text("utf-8") if TOKENIZER in bundle.manifest.files else None


def check_not_in_bundle(path: Path, flag: str, bundle: Path | None = None) -> None:
    """Refuse to write over a file of any bundle, or of the one that `bundle` is about to become."""
    names = (MANIFEST, *PAYLOAD)
    # A bundle's files may be links, as in a hub's cache, so both ends of any link count.
    ends = (path.parent.resolve() / path.name, path.resolve())
    own = {(bundle / name).resolve() for name in names} if bundle else set()
    if any(end in own or (end.name.lower() in names and (end.parent / MANIFEST).exists()) for end in ends):
        raise InputError(f"{flag} {path} would overwrite a file of the bundle. Choose another name.")


def seal(bundle: Bundle) -> Manifest:
    """Hash the files and write the manifest."""
    files = {name: _sha256(bundle.path / name) for name in PAYLOAD if (bundle.path / name).exists()}
    manifest = replace(bundle.manifest, files=files)
    (bundle.path / MANIFEST).write_text(json.dumps(manifest.to_document(), indent=1) + "\n", encoding="utf-8")
    return manifest


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
