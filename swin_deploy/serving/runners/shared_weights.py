"""One copy of the kernels' weights for all of a process's sessions of one graph.

Each session would otherwise load its own, and the copies would compete for the CPU's shared cache. This one also lies
in huge pages. Serving does not depend on the onnx package, so the few fields that it needs are read from the file here.
"""

from __future__ import annotations

import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnxruntime

from swin_deploy.errors import InputError
from swin_deploy.kernels import DOMAIN
from swin_deploy.support.arrays import Array, Arrays
from swin_deploy.support.heap import trim_heap

# Field numbers and element types of onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER = 1, 5
_NODE_INPUT, _NODE_ATTRIBUTE, _NODE_DOMAIN = 1, 5, 7
_ATTRIBUTE_GRAPH = 6
_TENSOR_DIMS, _TENSOR_TYPE, _TENSOR_NAME, _TENSOR_BYTES = 1, 2, 8, 9
_ELEMENTS = {1: np.float32, 3: np.int8, 6: np.int32, 10: np.float16}
# Wire types of Protocol Buffers.
_NUMBER, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

_CACHE_LINE, _HUGE_PAGE = 64, 2**21
# ONNX Runtime may merge smaller constants.
_FEWEST_BYTES = 256
_LARGE_FILE_BYTES = 2**26


@dataclass(eq=False)
class SharedWeights:
    """The constants that only the fused nodes of one version of a file read. It must outlive their sessions."""

    values: dict[str, onnxruntime.OrtValue] = field(default_factory=dict)


_in_use = weakref.WeakValueDictionary[tuple[int, ...], SharedWeights]()


@contextmanager
def shared_weights(path: Path) -> Iterator[SharedWeights]:
    """The weights to give a session of this file, which must be read and opened within the block.

    ONNX Runtime reads the whole file even so, which doubles the peak. So a large file's first session has its own copy.
    """
    version = _version_of(path)
    fresh = SharedWeights()
    weights = _in_use.setdefault(version, fresh)
    if not weights.values and (weights is not fresh or path.stat().st_size <= _LARGE_FILE_BYTES):
        values = _read_values(path)
        _require_version(path, version)
        weights.values = weights.values or values  # Another thread may have been faster.
    yield weights
    if weights.values:
        _require_version(path, version)
        trim_heap()


def _require_version(path: Path, version: tuple[int, ...]) -> None:
    if _version_of(path) != version:
        raise InputError(f"{path} changed while it was being loaded. Load the bundle again.")


def _read_values(path: Path) -> dict[str, onnxruntime.OrtValue]:
    try:
        arrays = _in_one_block(_fused_constants(np.memmap(path, np.uint8, "r").data))
    except (OSError, ValueError, LookupError, TypeError):
        return {}  # ONNX Runtime will say what is wrong with the file.
    return {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}


def _version_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _fused_constants(model: memoryview) -> Arrays:
    """ONNX Runtime may transpose a standard node's constant and keep its name. A shared copy would then be wrong."""
    graph = _Message(_Message(model).parts[_MODEL_GRAPH][0])
    of_fused: set[str] = set()
    of_standard: set[str] = set()
    for node in map(_Message, graph.parts[_GRAPH_NODE]):
        names = of_fused if node.texts(_NODE_DOMAIN) == [DOMAIN] else of_standard
        names.update(_names_read(node))
    wanted = of_fused - of_standard
    arrays = {}
    for tensor in map(_Message, graph.parts[_GRAPH_INITIALIZER]):
        (name,) = tensor.texts(_TENSOR_NAME)
        for data in tensor.parts[_TENSOR_BYTES]:
            if name in wanted and len(data) >= _FEWEST_BYTES:
                element = _ELEMENTS[tensor.numbers[_TENSOR_TYPE][0]]
                arrays[name] = np.frombuffer(data, element).reshape(tensor.numbers[_TENSOR_DIMS])
    return arrays


def _names_read(node: _Message) -> Iterator[str]:
    yield from node.texts(_NODE_INPUT)
    for attribute in map(_Message, node.parts[_NODE_ATTRIBUTE]):
        for branch in map(_Message, attribute.parts[_ATTRIBUTE_GRAPH]):
            for inner in map(_Message, branch.parts[_GRAPH_NODE]):
                yield from _names_read(inner)


def _in_one_block(arrays: Arrays) -> Arrays:
    room = sum(array.nbytes + _CACHE_LINE for array in arrays.values())
    memory = mmap.mmap(-1, room + _HUGE_PAGE, mmap.MAP_PRIVATE)
    block: Array = np.frombuffer(memory, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    with suppress(OSError):  # The system has no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE, start, room - room % _HUGE_PAGE)
    copies = {}
    for name, array in arrays.items():
        copies[name] = np.ndarray(array.shape, array.dtype, block, start)
        copies[name][...] = array
        start += array.nbytes + -array.nbytes % _CACHE_LINE
    return copies


class _Message:
    """The fields of one message, by number. `parts` are views of those that are text, bytes or further messages."""

    def __init__(self, data: memoryview) -> None:
        self.numbers: dict[int, list[int]] = defaultdict(list)
        self.parts: dict[int, list[memoryview]] = defaultdict(list)
        self._rest = data
        while self._rest:
            number, wire_type = divmod(self._read_number(), 8)
            if wire_type == _NUMBER:
                self.numbers[number].append(self._read_number())
            elif wire_type == _SIZED:
                self.parts[number].append(self._read_bytes(self._read_number()))
            else:
                self._read_bytes(_FIXED_BYTES[wire_type])

    def texts(self, number: int) -> list[str]:
        return [str(part, "utf-8") for part in self.parts[number]]

    def _read_bytes(self, count: int) -> memoryview:
        first, self._rest = self._rest[:count], self._rest[count:]
        return first

    def _read_number(self) -> int:
        """Seven bits a byte, with the lowest first. A byte's top bit says that another follows."""
        number = 0
        for index, byte in enumerate(self._rest[:10]):
            number |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                self._read_bytes(index + 1)
                return number
        raise ValueError("A number does not end.")
