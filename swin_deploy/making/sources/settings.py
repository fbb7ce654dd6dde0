"""Reads one typed setting from a config. A quoted value such as "False" is converted, and an error names the key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from swin_deploy.making.options import parse_size
from swin_deploy.support.arrays import Size


def setting(config: Mapping[str, Any], key: str, kind: Any, default: Any = None) -> Any:
    """The value as this type, or the default if it is absent or null. A key may be a path with dots."""
    value: Any = config
    for part in key.split("."):
        if not isinstance(value, Mapping):
            raise ValueError(f"{key} is under something that is not a section")
        if (value := value.get(part)) is None or (isinstance(value, str) and value == "None"):
            return default
    try:
        if kind is not Size:
            return TypeAdapter(kind).validate_python(value)
        if isinstance(value, (float, list)):  # As for any other whole number, 224.0 means 224.
            return parse_size(TypeAdapter(int | list[int]).validate_python(value))
        return parse_size(value)
    except ValueError as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        raise ValueError(f"{key} is {value!r:.40}: {reason[0].lower()}{reason[1:]}") from None


def stated(**values: Any) -> dict[str, Any]:
    """The values that are not None."""
    return {name: value for name, value in values.items() if value is not None}
