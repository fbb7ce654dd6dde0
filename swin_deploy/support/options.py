"""Groups of keywords that are validated together, and are also command-line flags."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from swin_deploy.errors import InputError

Positive = Annotated[float, Field(gt=0)]
Percent = Annotated[float, Field(ge=0, le=100)]
_Self = TypeVar("_Self", bound="Options")


def option(metavar: str | None, description: str, default: Any = None) -> Any:
    """A field with its `--help` text. The help shows a field with no `metavar` by its list of choices."""
    return Field(default, description=description, json_schema_extra={"metavar": metavar})


class Options(BaseModel):
    """A group of keywords of the Python API. Each is also a command-line flag."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def take(cls: type[_Self], keywords: dict[str, Any]) -> _Self:
        """Remove this group's keywords from the dict and validate them. None means the default."""
        given = {name: keywords.pop(name, None) for name in cls.model_fields}
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            reason = problem["msg"].removeprefix("Value error, ")
            raise InputError(f"{flag(name)} {given[name]}: {reason}.") from None


def flag(keyword: str) -> str:
    """The command-line spelling of a keyword."""
    return "--" + keyword.replace("_", "-")


def reject_unknown(keywords: dict[str, Any]) -> None:
    """Refuse any keyword that is left after every group has taken its own."""
    if keywords:
        raise InputError(f"There is no option {next(iter(keywords))!r}. `swin-deploy COMMAND --help` lists them.")
