"""Parses list-valued settings."""

from typing import Any


def parse_list(value: Any) -> list[Any]:
    """Convert a comma-separated string, a list or a tuple to a list. Wrap any other `value` in a list."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return list(value) if isinstance(value, list | tuple) else [value]
