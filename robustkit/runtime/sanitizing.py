"""Escapes terminal control characters, and redacts local directories from text that may be published."""

import re
from pathlib import PurePath
from typing import Any

# C0 and C1 controls except tab and line feed, and the Unicode bidirectional overrides.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_ABSOLUTE_PATH = re.compile(
    r"""
    (?<![\w.~/\\]) (?:~[\w.-]*|[A-Za-z]:|(?:\.\./)*\.\.(?=/(?:home|Users)/))? [/\\]
    (?: (?: (?![,:]\ |\ ['"(]?[/\\]) [^/\\\n] )+ [/\\] )+  # Directories, whose names may contain spaces.
    [^/\\\s,]*
    """,
    re.VERBOSE,
)


def escape_control_characters(text: str) -> str:
    r"""Replace each control character with its escape sequence, such as `\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def redact_text(text: str) -> str:
    """Replace each absolute path within `text` with its last component."""
    return _ABSOLUTE_PATH.sub(lambda match: _redact_path(match[0]), text)


def redact_settings(value: Any) -> Any:
    """Return a copy of nested settings in which each absolute path is reduced to its last component."""
    if isinstance(value, dict):
        return {key: redact_settings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redact_settings, value))
    if isinstance(value, str):
        return _redact_path(value) if PurePath(value).is_absolute() else redact_text(value)
    return value


def _redact_path(path: str) -> str:
    """Return the last component of `path`, or `~` for a home directory, whose last component is a user name."""
    *directories, name = re.split(r"[/\\]", path.rstrip("/\\"))
    return "~" if directories[-1:] in (["home"], ["Users"]) else name
