"""An answer, before it is sent."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

JSON = "application/json"
BINARY = "application/octet-stream"


@dataclass(frozen=True)
class Reply:
    body: bytes = b""
    content_type: str = JSON
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_json(cls, document: object, status: int = 200) -> Reply:
        return cls(json.dumps(document, allow_nan=False).encode() + b"\n", JSON, status)
