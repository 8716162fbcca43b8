"""The base class and field types of plugin options and of the core's config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from robustkit.runtime.errors import UserError, format_suggestion
from robustkit.runtime.parsing import parse_list

T = TypeVar("T")


def _parse_fraction(value: object) -> object:
    if isinstance(value, str) and "/" in value:
        numerator, _, denominator = value.partition("/")
        try:
            return float(numerator) / float(denominator)
        except (ValueError, ZeroDivisionError):
            raise ValueError("expected a number or a fraction such as 8/255") from None
    return value


Number = Annotated[float, BeforeValidator(_parse_fraction)]
"""A float that may be written as a fraction: `8/255`."""

CommaSeparated = Annotated[tuple[T, ...], BeforeValidator(parse_list)]
"""A tuple that may be written as a comma-separated string: `1,2,4`."""


def resolve_if_path(name: str) -> str:
    """Return the absolute path if `name` is an existing path, otherwise `name`."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


class SettingsModel(BaseModel):
    """Settings that reject unknown keys. The docstring under a field is its help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate `values`.

        Args:
            values: The settings by field name.
            prefix: The text before each key in error messages, such as `PLUGIN.`.

        Returns:
            The validated instance.

        Raises:
            UserError: A key is unknown, missing or invalid. The message has one line per error.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError("\n".join(cls._format_error(detail, prefix) for detail in error.errors())) from None

    @classmethod
    def validate_partial_settings(cls, values: Mapping[str, Any], prefix: str = "") -> None:
        """Validate `values` as `parse` does, but let required keys be absent.

        Args:
            values: The settings by field name.
            prefix: The text before each key in error messages.

        Raises:
            UserError: A key is unknown or invalid.
        """
        try:
            cls.model_validate(values)
        except ValidationError as error:
            if details := [detail for detail in error.errors() if detail["type"] != "missing"]:
                raise UserError("\n".join(cls._format_error(detail, prefix) for detail in details)) from None

    @classmethod
    def _format_error(cls, detail: Mapping[str, Any], prefix: str) -> str:
        key = prefix + ".".join(segment for segment in detail["loc"] if isinstance(segment, str))
        message: str = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            return f"Unknown option '{key}'. {format_suggestion(key, [prefix + name for name in cls.model_fields])}"
        if detail["type"] == "missing":
            description = cls.model_fields[str(detail["loc"][0])].description or ""
            return f"The option {key} is required: --set {key}=... {description}"
        return f"{key} = {detail['input']!r}: {message}." if detail["loc"] else message
