"""One copy of the kernels' weights for all of a process's sessions of one graph.

Each session would otherwise load its own, and the copies would compete for the CPU's shared cache. This one also lies
in huge pages. ONNX Runtime reads every weight of a graph, even one that it is then given. So it gets a graph in which
these weights are external data, at the places where the file has them.
"""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

from swin_deploy.bundle.wire import Field, Message, number_field, sized_field
from swin_deploy.errors import InputError
from swin_deploy.kernels import DOMAIN, turn_to_open
from swin_deploy.kernels.contract import OPERATORS
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.heap import trim_heap

# Field numbers and values of onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER = 1, 5
_NODE_INPUT, _NODE_OPERATOR, _NODE_ATTRIBUTE, _NODE_DOMAIN = 1, 4, 5, 7
_ATTRIBUTE_GRAPH = 6
_TENSOR_DIMS, _TENSOR_TYPE, _TENSOR_NAME, _TENSOR_BYTES, _TENSOR_EXTERNAL_DATA, _TENSOR_LOCATION = 1, 2, 8, 9, 13, 14
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_EXTERNAL = 1
_ELEMENTS = {1: np.float32, 3: np.int8, 6: np.int32, 10: np.float16}

_CACHE_LINE, _HUGE_PAGE = 64, 2**21
# ONNX Runtime may merge smaller constants.
_FEWEST_BYTES = 256
# Any other operator of the domain, as from a later release, runs as its body of standard nodes.
_WITH_KERNELS = {(DOMAIN, variant + kind) for kind, operator in OPERATORS.items() for variant in operator.variants}


@dataclass(eq=False)
class SharedWeights:
    """The constants that only the fused nodes of one version of a file read. It must outlive their sessions."""

    file: Path
    values: dict[str, onnxruntime.OrtValue]

    def add_to(self, options: onnxruntime.SessionOptions) -> None:
        folder = os.fsencode(self.file.parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        for name, value in self.values.items():
            options.add_initializer(name, value)


@dataclass(frozen=True)
class _Constant:
    element: type
    shape: list[int]
    data: Field


_in_use = weakref.WeakValueDictionary[tuple[Path, tuple[int, ...]], SharedWeights]()


@contextmanager
def shared_weights(path: Path) -> Iterator[tuple[Path | bytes, SharedWeights | None]]:
    """The graph and the weights for a session of this file. Open it within the block, and run it only afterwards.

    New weights are read at the end, so that they do not add to the peak of the loading.
    """
    with turn_to_open():  # Threads that load at once would each make a copy.
        version = _version_of(path)
        file = path.resolve()  # ONNX Runtime refuses external data behind a link that leaves the folder.
        try:
            graph, constants = _without_fused_constants(file)
            earlier = _in_use.get((file, version))
            unread = {} if earlier else _room_for(constants)
        except (OSError, ValueError, LookupError, TypeError):
            yield path, None  # ONNX Runtime will say what is wrong with the file.
            return
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in unread.items()}
        weights = earlier or SharedWeights(file, values)
        yield graph, weights
        trim_heap()
        try:
            _fill(unread, file, constants)
            has_changed = _version_of(path) != version
        except FileNotFoundError:
            has_changed = True
        if has_changed:
            raise InputError(f"{path} changed while it was being loaded. Load the bundle again.")
        _in_use[file, version] = weights


def _fill(arrays: Arrays, file: Path, constants: dict[str, _Constant]) -> None:
    with file.open("rb") as stream:  # The pages of a map would count as memory a second time.
        for name, array in arrays.items():
            stream.seek(constants[name].data.content)
            stream.readinto(array.data)


def _version_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _without_fused_constants(path: Path) -> tuple[bytes, dict[str, _Constant]]:
    model = Message(np.memmap(path, np.uint8, "r").data)
    (graph,) = model.messages(_MODEL_GRAPH)
    wanted = _read_only_by_fused(graph)
    constants = {}
    changes = []
    for tensor in graph.messages(_GRAPH_INITIALIZER):
        (name,) = tensor.texts(_TENSOR_NAME)
        for data in tensor.fields[_TENSOR_BYTES]:
            if name in wanted and data.length >= _FEWEST_BYTES:
                element = _ELEMENTS[tensor.numbers[_TENSOR_TYPE][0]]
                constants[name] = _Constant(element, tensor.numbers[_TENSOR_DIMS], data)
                external = tensor.replacing([(data, _reference_to(path, data))])
                changes.append((tensor.place, sized_field(_GRAPH_INITIALIZER, external)))
    return model.replacing([(graph.place, sized_field(_MODEL_GRAPH, graph.replacing(changes)))]), constants


def _read_only_by_fused(graph: Message) -> set[str]:
    """ONNX Runtime may pack a standard node's constant while it loads, or transpose it and keep its name."""
    of_fused: set[str] = set()
    of_standard: set[str] = set()
    for node in graph.messages(_GRAPH_NODE):
        operator = (*node.texts(_NODE_DOMAIN), *node.texts(_NODE_OPERATOR))
        names = of_fused if operator in _WITH_KERNELS else of_standard
        names.update(_names_read(node))
    return of_fused - of_standard


def _names_read(node: Message) -> Iterator[str]:
    yield from node.texts(_NODE_INPUT)
    for attribute in node.messages(_NODE_ATTRIBUTE):
        for branch in attribute.messages(_ATTRIBUTE_GRAPH):
            for inner in branch.messages(_GRAPH_NODE):
                yield from _names_read(inner)


def _reference_to(path: Path, data: Field) -> bytes:
    """The fields by which a tensor says that it lies there."""
    entries = {b"location": os.fsencode(path.name), b"offset": b"%d" % data.content, b"length": b"%d" % data.length}
    pairs = (sized_field(_ENTRY_KEY, key) + sized_field(_ENTRY_VALUE, value) for key, value in entries.items())
    fields = b"".join(sized_field(_TENSOR_EXTERNAL_DATA, pair) for pair in pairs)
    return fields + number_field(_TENSOR_LOCATION, _EXTERNAL)


def _room_for(constants: dict[str, _Constant]) -> Arrays:
    block = _huge_pages(sum(constant.data.length + _CACHE_LINE for constant in constants.values()))
    arrays: Arrays = {}
    for name, constant in constants.items():
        length = constant.data.length
        arrays[name] = block[:length].view(constant.element).reshape(constant.shape)
        block = block[length + -length % _CACHE_LINE :]
    return arrays


def _huge_pages(length: int) -> Array:
    memory = mmap.mmap(-1, length + _HUGE_PAGE, mmap.MAP_PRIVATE)
    block: Array = np.frombuffer(memory, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    with suppress(OSError):  # The system has no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE, start, length - length % _HUGE_PAGE)
    return block[start:]
