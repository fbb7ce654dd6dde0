"""Reading and writing single fields of Protocol Buffers, in which ONNX is stored. A server has no onnx to do it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# Wire types.
_NUMBER, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_NUMBER = 10


class Field(NamedTuple):
    """Where a field of text, bytes or a further message lies in the file. Its content is from `content` to `end`."""

    start: int
    content: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.content


class Message:
    """The fields of a whole file, or of a message within it, by their numbers."""

    def __init__(self, file: memoryview, within: Field | None = None) -> None:
        self.numbers: dict[int, list[int]] = defaultdict(list)
        self.fields: dict[int, list[Field]] = defaultdict(list)
        self.place = within or Field(0, 0, len(file))
        self._file = file
        _, position, end = self.place
        while position < end:
            start = position
            key, position = _read_number(file, position)
            number, wire_type = divmod(key, 8)
            if wire_type == _NUMBER:
                value, position = _read_number(file, position)
                self.numbers[number].append(value)
            elif wire_type == _SIZED:
                length, content = _read_number(file, position)
                position = content + length
                self.fields[number].append(Field(start, content, position))
            else:
                position += _FIXED_BYTES[wire_type]
        if position != end:
            raise ValueError("A field is longer than its message.")

    def messages(self, number: int) -> Iterator[Message]:
        return (Message(self._file, field) for field in self.fields[number])

    def texts(self, number: int) -> list[str]:
        return [str(self._file[field.content : field.end], "utf-8") for field in self.fields[number]]

    def replacing(self, changes: Iterable[tuple[Field, bytes]]) -> bytes:
        """Its content, with other bytes in the place of some of its fields. Those must be in order."""
        pieces: list[bytes | memoryview] = []
        position = self.place.content
        for field, replacement in changes:
            pieces += [self._file[position : field.start], replacement]
            position = field.end
        return b"".join([*pieces, self._file[position : self.place.end]])


def sized_field(number: int, content: bytes) -> bytes:
    return _number_bytes(8 * number + _SIZED) + _number_bytes(len(content)) + content


def number_field(number: int, value: int) -> bytes:
    return _number_bytes(8 * number + _NUMBER) + _number_bytes(value)


def _number_bytes(number: int) -> bytes:
    """Seven bits a byte, with the lowest first. A byte's top bit says that another follows."""
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _read_number(file: memoryview, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = file[position]
    if number < 0x80:
        return number, position + 1
    number = 0
    for index, byte in enumerate(file[position : position + _LONGEST_NUMBER]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise ValueError("A number does not end.")
