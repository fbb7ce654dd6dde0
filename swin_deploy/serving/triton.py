"""A Triton Inference Server model repository for a bundle."""

from __future__ import annotations

import filecmp
import hashlib
import re
import shutil
from pathlib import Path, PurePosixPath

from swin_deploy.bundle.manifest import Manifest
from swin_deploy.bundle.publish import staged
from swin_deploy.bundle.store import ENGINE, MANIFEST, MODEL, SAMPLES, TOKENIZER, Bundle
from swin_deploy.errors import InputError, UnavailableError
from swin_deploy.kernels import LIBRARY_NAME, kernel_library_path
from swin_deploy.serving.predict.ownership import fingerprint
from swin_deploy.serving.predict.rows import vector_names
from swin_deploy.serving.runners.routes import Route, routes_of
from swin_deploy.serving.triton_config import (
    LABELS,
    batches,
    class_outputs,
    classifies,
    images_config,
    model_config,
    scalars,
    task_options,
)
from swin_deploy.support.progress import log

_CONFIG = "config.pbtxt"
_FILES = (MANIFEST, SAMPLES, TOKENIZER, LABELS, LIBRARY_NAME, "1/model.py", f"1/{MODEL}", f"1/{ENGINE}")
_FILES_COMMENT = b"# Its other files: "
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
    cuda_graphs: bool = False,
) -> Path:
    """Add or replace one model in a repository, and return its folder. `mount` is where the server sees it.

    `images` adds the images model, NAME_images, which takes encoded images and returns their results, or the `top`
    classes.
    """
    manifest = bundle.manifest
    folder = repository / name
    images_folder = repository / f"{name}_images"
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", name):
        raise InputError(f"{name!r} cannot name a Triton model. Use letters, digits, dots, hyphens and underscores.")
    if not PurePosixPath(mount).is_absolute():
        raise InputError(f"--mount {mount} is not absolute. Give the repository's path inside the server.")
    if manifest.recipe.has_engine and (manifest.engine is None or manifest.engine.flavour != "tensorrt"):
        raise InputError(
            "Triton loads only engines built by its own version of regular TensorRT. Inside the server's image, "
            f"run `swin-deploy build {bundle.path} --engine tensorrt` with that version first (docs/serving.md)."
        )
    route = _route(manifest, provider)
    if cuda_graphs and not manifest.recipe.has_engine:
        raise InputError("--cuda-graphs is for a TensorRT engine, and this bundle has none. Remove the flag.")
    if manifest.recipe.has_engine and (names := scalars(manifest)):
        raise InputError(
            f"Triton passes no scalar to or from an engine, and {names[0]} is one. Give it an axis of length 1, "
            "or leave such an output out with --keep, and export again."
        )
    _check_replaceable(folder)
    if images:
        _check_takes_images(manifest)
        _check_replaceable(images_folder)
    else:
        _check_not_stale(images_folder, bundle)
    _advise(manifest, route, kernels)
    library = None
    if manifest.fused and kernels and route and not route.on_gpu:
        try:
            library = kernel_library_path()
        except UnavailableError as error:
            log.warning("%s Triton will run the slower standard operators.", error)

    with staged(folder) as new:
        (new / "1").mkdir()
        payload = ENGINE if manifest.recipe.has_engine else MODEL
        shutil.copyfile(bundle.path / payload, new / "1" / payload)
        if library:
            shutil.copy(library, new / LIBRARY_NAME)
        if classifies(manifest):
            lines = (" ".join(label.splitlines()) + "\n" for label in manifest.labels)
            (new / LABELS).write_bytes("".join(lines).encode(errors="replace"))
        library_path = str(PurePosixPath(mount, name, LIBRARY_NAME)) if library else None
        config = model_config(manifest, name, route, library_path, queue_delay_us, threads, cuda_graphs)
        _write_config(new, config)
    if images:
        with staged(images_folder) as new:
            (new / "1").mkdir()
            (new / "1/model.py").write_bytes(_IMAGES_MODEL)
            for file in _files_for_images(manifest):
                shutil.copyfile(bundle.path / file, new / file)
            _write_config(new, images_config(manifest, images_folder.name, name, top))
    return folder


def _files_for_images(manifest: Manifest) -> list[str]:
    """A model may have other inputs, whose fixed values are among the samples."""
    files = [MANIFEST]
    if manifest.signature.inputs:
        files += [file for file in (SAMPLES, TOKENIZER) if file in manifest.files]
    return files


def _route(manifest: Manifest, provider: str | None) -> Route | None:
    """How the model will run, or None to let Triton decide between the CPU and a GPU."""
    recipe = manifest.recipe
    # Triton loads the engine if there is one. It registers our kernels by itself, so those are no other route to it.
    routes = [route for route in routes_of(recipe) if route.is_engine == recipe.has_engine and not route.fused]
    routes = [route for route in routes if provider in (None, route.provider)]
    if not routes:
        raise InputError(f"Triton cannot run this bundle with --provider {provider}. Remove that flag.")
    return routes[0] if len(routes) == 1 else None


def _check_not_stale(images_folder: Path, bundle: Bundle) -> None:
    """An images model left by an earlier run would feed the new model with another bundle's preprocessing."""
    script = images_folder / "1/model.py"
    is_ours = script.is_file() and script.read_bytes() == _IMAGES_MODEL
    if is_ours and not filecmp.cmp(images_folder / MANIFEST, bundle.path / MANIFEST, shallow=False):
        raise InputError(
            f"{images_folder} was written for another bundle. Add --images to replace it too, or remove it."
        )


def _check_takes_images(manifest: Manifest) -> None:
    if manifest.signature.takes_volumes:
        raise InputError("--images is for pictures, and this bundle takes videos or volumes. Remove the flag.")
    own_inputs = ("image", *(task_options(manifest) if manifest.decoding else ()))
    if taken := [name for name in own_inputs if name in manifest.signature.inputs]:
        raise InputError(f"--images has an input {taken[0]} of its own, as the model has. Rename the model's.")
    if manifest.decoding:
        return
    vectors = vector_names(manifest)
    has_results = manifest.scores or vectors
    names_clash = class_outputs(manifest).keys() & vectors
    if not has_results or names_clash:
        raise InputError(
            "--images needs a model with a task, or one that gives class scores or an embedding. "
            "Remove the flag, or export with --task or other --outputs."
        )


def _advise(manifest: Manifest, route: Route | None, kernels: bool) -> None:
    if not batches(manifest):
        batch = manifest.signature.batch
        log.warning("With --batch %s there is no dynamic batching. Export with --batch 1:8:32 to get it.", batch)
    if manifest.labels and manifest.scores and not classifies(manifest):
        log.warning("Without dynamic batching, Triton cannot label each image's classes. Use --images to get labels.")
    if manifest.engine:
        log.warning("The engine loads only in TensorRT %s. Check that it is the server's.", manifest.engine.version)
    if not route or route.on_gpu:
        log.warning("Triton does not check a GPU's results. Run `swin-deploy verify` on the server's GPU first.")
    if route is None and manifest.fused and kernels:
        log.warning("Triton will run standard operators, on a GPU if it has one. For a CPU server, add --provider cpu.")


def _write_config(folder: Path, config: str) -> None:
    (folder / _CONFIG).write_bytes(_signed(_files_line(folder) + config.encode()))


def _files_line(folder: Path) -> bytes:
    """A comment with the hash of the model's other files, so that an edit to one of those shows too."""
    hashes = [fingerprint(folder / name) for name in _FILES]
    return _FILES_COMMENT + hashlib.sha256(repr(hashes).encode()).hexdigest()[:16].encode() + b"\n"


def _signed(config: bytes) -> bytes:
    """Put the config's hash in a first line, so that a later run can tell whether someone has edited it."""
    return f"# Written by swin-deploy triton; {hashlib.sha256(config).hexdigest()[:16]}\n".encode() + config


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    config = (folder / _CONFIG).read_bytes() if (folder / _CONFIG).is_file() else b""
    body = config.partition(b"\n")[2]
    ours = {*_FILES, _CONFIG, "1"}
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if "__pycache__" not in path.parts}
    edited = "1/model.py" in found and (folder / "1/model.py").read_bytes() != _IMAGES_MODEL
    if body.startswith(_FILES_COMMENT):  # Earlier releases did not write it.
        edited = not body.startswith(_files_line(folder))
    if config != _signed(body) or found - ours or edited:
        raise InputError(
            f"{folder} has files or edits that this command did not write. Choose another --name or --output."
        )
