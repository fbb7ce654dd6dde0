"""A Triton Inference Server model repository for a bundle."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
from pathlib import Path, PurePosixPath

from swin_deploy.bundle.publish import staged
from swin_deploy.bundle.store import MODEL, PLAN, Bundle
from swin_deploy.errors import InputError, UnavailableError
from swin_deploy.kernels import LIBRARY_NAME, kernel_library_path
from swin_deploy.support.progress import log
from swin_deploy.values.spec import INPUT_NAME

_CONFIG = "config.pbtxt"
_LABELS = "labels.txt"


def write_repository(
    bundle: Bundle,
    repository: Path,
    name: str = "swin",
    mount: str = "/models",
    queue_delay_us: int = 100,
    kernels: bool = True,
    threads: int | None = None,
) -> Path:
    """Add or replace one model in a repository, and return its folder. `mount` is where the server sees it."""
    manifest, folder = bundle.manifest, repository / name
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", name):
        raise InputError(f"{name!r} cannot name a Triton model. Use letters, digits, dots, hyphens and underscores.")
    if not PurePosixPath(mount).is_absolute():
        raise InputError(f"--mount {mount} is not absolute. Give the repository's path inside the server.")
    if manifest.recipe.has_engine and (manifest.engine is None or manifest.engine.flavour != "tensorrt"):
        raise InputError(
            "Triton's TensorRT backend loads only plans built by its own regular TensorRT. Inside the server's image, "
            f"run `swin-deploy build {bundle.path} --engine tensorrt` first."
        )
    _check_replaceable(folder)
    library = None
    if manifest.fused and kernels:
        try:
            library = kernel_library_path()
        except UnavailableError as error:
            log.warning("%s Triton will run the slower standard operators.", error)

    with staged(folder) as new:
        (new / "1").mkdir()
        payload = PLAN if manifest.recipe.has_engine else MODEL
        shutil.copyfile(bundle.path / payload, new / "1" / payload)
        if library:
            shutil.copy(library, new / LIBRARY_NAME)
        labelled = bool(manifest.labels) and bool(manifest.scores)
        if labelled:
            lines = (" ".join(label.splitlines()) + "\n" for label in manifest.labels)
            (new / _LABELS).write_bytes("".join(lines).encode(errors="replace"))
        library_path = str(PurePosixPath(mount, name, LIBRARY_NAME)) if library else None
        config = _config(bundle, name, labelled, library_path, queue_delay_us, threads)
        (new / _CONFIG).write_bytes(_signed(config.encode()))
    return folder


def _signed(config: bytes) -> bytes:
    """The config under a line with its hash, by which a later run tells whether someone has edited it."""
    return f"# Written by swin-deploy triton; {hashlib.sha256(config).hexdigest()[:16]}\n".encode() + config


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    config = (folder / _CONFIG).read_bytes() if (folder / _CONFIG).is_file() else b""
    ours = {_CONFIG, _LABELS, LIBRARY_NAME, "1", f"1/{MODEL}", f"1/{PLAN}"}
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*")}
    if config != _signed(config.partition(b"\n")[2]) or found - ours:
        raise InputError(
            f"{folder} holds files or edits that are not this command's. Choose another --name or --output."
        )


def _config(
    bundle: Bundle, name: str, labelled: bool, library: str | None, queue_delay_us: int, threads: int | None
) -> str:
    manifest = bundle.manifest
    signature, batch = manifest.signature, manifest.signature.batch
    # Triton's batcher may form any batch from 1 up, so other graphs state their batch axis instead.
    batching = batch.min == 1 < batch.max and all(port.batched for port in signature.inputs.values())
    leading = () if batching else (batch.min if batch.fixed else -1,)
    if not batching:
        log.warning("With --batch %s there is no dynamic batching. Export with --batch 1:8:32 to get it.", batch)

    def tensor(kind: str, tensor_name: str) -> str:
        port = signature.port(tensor_name)
        dims = [*leading * port.batched, *(-1 if length is None else length for length in port.shape)]
        # Triton has no scalars in its messages.
        extra = "" if dims else " reshape { shape: [] }"
        extra += f' label_filename: "{_LABELS}"' * (labelled and tensor_name == manifest.scores)
        element = "TYPE_" + port.dtype.upper().replace("FLOAT", "FP")
        quoted = json.dumps(tensor_name, ensure_ascii=False)
        return f"{kind} {{ name: {quoted} data_type: {element} dims: {dims or [1]}{extra} }}"

    lines = [
        f'name: "{name}"',
        f'backend: "{manifest.backend}"',
        f"max_batch_size: {batch.max if batching else 0}",
        *(tensor("input", each) for each in (INPUT_NAME, *signature.inputs)),
        *(tensor("output", each) for each in signature.outputs),
    ]
    if batching:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {queue_delay_us} }}")
    if manifest.recipe.has_engine:
        lines += ["instance_group { count: 1 kind: KIND_GPU }", "optimization { cuda { graphs: true } }"]
    elif manifest.fused:
        lines.append("instance_group { count: 1 kind: KIND_CPU }")
    if threads and not manifest.recipe.has_engine:
        lines.append(f'parameters {{ key: "intra_op_thread_count" value {{ string_value: "{threads}" }} }}')
    if library:
        # Triton passes this path to ONNX Runtime as it is, not relative to the model.
        lines.append(f"model_operations {{ op_library_filename: {json.dumps(library, ensure_ascii=False)} }}")
    return "\n".join(lines) + "\n"
