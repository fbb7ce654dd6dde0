"""A Triton Inference Server model repository for a bundle."""

from __future__ import annotations

import filecmp
import hashlib
import re
import shutil
from pathlib import Path, PurePosixPath

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.publish import staged
from swin_deploy.bundle.store import MANIFEST, MODEL, PLAN, Bundle
from swin_deploy.errors import InputError, UnavailableError
from swin_deploy.kernels import LIBRARY_NAME, kernel_library_path
from swin_deploy.serving.rows import vector_names
from swin_deploy.serving.triton_config import (
    LABELS,
    batches,
    class_outputs,
    classifies,
    images_config,
    model_config,
    scalars,
)
from swin_deploy.support.progress import log
from swin_deploy.values.recipes import PROVIDER_ROUTES, Route

_CONFIG = "config.pbtxt"
_IMAGES_MODEL = b"from swin_deploy.serving.triton_images import TritonPythonModel\n"


def write_repository(
    bundle: Bundle,
    repository: Path,
    name: str = "swin",
    mount: str = "/models",
    queue_delay_us: int = 100,
    kernels: bool = True,
    threads: int | None = None,
    provider: str | None = None,
    images: bool = False,
    top: int = 5,
) -> Path:
    """Add or replace one model in a repository, and return its folder. `mount` is where the server sees it.

    `images` adds a second model, which takes encoded images and returns the `top` classes.
    """
    manifest, folder = bundle.manifest, repository / name
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", name):
        raise InputError(f"{name!r} cannot name a Triton model. Use letters, digits, dots, hyphens and underscores.")
    if not PurePosixPath(mount).is_absolute():
        raise InputError(f"--mount {mount} is not absolute. Give the repository's path inside the server.")
    if manifest.recipe.has_engine and (manifest.engine is None or manifest.engine.flavour != "tensorrt"):
        raise InputError(
            "Triton's TensorRT backend loads only plans built by its own regular TensorRT. Inside the server's image, "
            f"run `swin-deploy build {bundle.path} --engine tensorrt` with that version first (docs/serving.md)."
        )
    route, front = _route(manifest, provider), repository / f"{name}_images"
    # A model of images that an earlier run wrote would feed this one with another bundle's preprocessing.
    stale = not images and (front / "1/model.py").is_file() and (front / "1/model.py").read_bytes() == _IMAGES_MODEL
    if stale and not filecmp.cmp(front / MANIFEST, bundle.path / MANIFEST, shallow=False):
        raise InputError(f"{front} was written for another bundle. Add --images to replace it too, or remove it.")
    if lone := [port for port in scalars(manifest) if images or port in manifest.signature.inputs]:
        raise InputError(f"Triton cannot carry the scalar {lone[0]}. Give it an axis of length 1, and export again.")
    if scalars(manifest) == list(manifest.signature.outputs):
        raise InputError("Triton cannot carry scalars, and the model returns nothing else. Give one an axis.")
    if images:
        _check_takes_images(manifest)
    for each in (folder, *[front] * images):
        _check_replaceable(each)
    _advise(manifest, route, kernels)
    library = None
    if manifest.fused and kernels and route == "graph":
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
        if classifies(manifest):
            lines = (" ".join(label.splitlines()) + "\n" for label in manifest.labels)
            (new / LABELS).write_bytes("".join(lines).encode(errors="replace"))
        library_path = str(PurePosixPath(mount, name, LIBRARY_NAME)) if library else None
        config = model_config(manifest, name, route, library_path, queue_delay_us, threads)
        (new / _CONFIG).write_bytes(_signed(config.encode()))
    if images:
        with staged(front) as new:
            (new / "1").mkdir()
            (new / "1/model.py").write_bytes(_IMAGES_MODEL)
            shutil.copyfile(bundle.path / MANIFEST, new / MANIFEST)
            (new / _CONFIG).write_bytes(_signed(images_config(manifest, front.name, name, top).encode()))
    return folder


def _route(manifest: Manifest, provider: str | None) -> Route | None:
    recipe = manifest.recipe
    routes: list[Route] = ["engine"] if recipe.has_engine else [path for path in recipe.paths if path != "kernels"]
    if provider is None:
        return routes[0] if len(routes) == 1 else None
    if PROVIDER_ROUTES[provider] not in routes:
        raise InputError(f"Triton cannot run this bundle with --provider {provider}. Drop it, or export another.")
    return PROVIDER_ROUTES[provider]


def _check_takes_images(manifest: Manifest) -> None:
    vectors = vector_names(manifest)
    if manifest.signature.inputs or not (manifest.scores or vectors) or class_outputs(manifest).keys() & vectors:
        raise InputError(
            "--images is for a model that takes only an image, and gives class scores or an embedding. Drop it, or "
            "export with other --outputs."
        )


def _advise(manifest: Manifest, route: Route | None, kernels: bool) -> None:
    if not batches(manifest):
        batch = manifest.signature.batch
        log.warning("With --batch %s there is no dynamic batching. Export with --batch 1:8:32 to get it.", batch)
    if manifest.labels and manifest.scores and not classifies(manifest):
        log.warning("Triton's own classification would mix up the rows, so it gets no labels. Use --images for those.")
    if lone := scalars(manifest):
        log.warning("Triton cannot carry scalars, so it will not return %s. Give each an axis.", ", ".join(lone))
    if manifest.engine:
        log.warning("The plan loads only in TensorRT %s. Check that it is the server's.", manifest.engine.version)
    if route is None and manifest.fused and kernels:
        log.warning("This runs standard operators, on a GPU if there is one. For a CPU server, add --provider cpu.")


def _signed(config: bytes) -> bytes:
    """The config under a line with its hash, by which a later run tells whether someone has edited it."""
    return f"# Written by swin-deploy triton; {hashlib.sha256(config).hexdigest()[:16]}\n".encode() + config


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    config = (folder / _CONFIG).read_bytes() if (folder / _CONFIG).is_file() else b""
    ours = {MANIFEST, "1/model.py", _CONFIG, LABELS, LIBRARY_NAME, "1", f"1/{MODEL}", f"1/{PLAN}"}
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if "__pycache__" not in path.parts}
    edited = "1/model.py" in found and (folder / "1/model.py").read_bytes() != _IMAGES_MODEL
    if config != _signed(config.partition(b"\n")[2]) or found - ours or edited:
        raise InputError(
            f"{folder} holds files or edits that are not this command's. Choose another --name or --output."
        )
