"""Resolves the path of a data file."""

from pathlib import Path


def resolve_data_file(value: str, suffix: str) -> Path | None:
    """Return the absolute path of the file `value` if it or its link target has `suffix`, and otherwise None.

    A file in the Hugging Face cache links to a blob without a suffix, so the link itself is returned.
    """
    path = Path(value).expanduser()
    candidates = (path.resolve(), path.parent.resolve() / path.name) if path.is_file() else ()
    return next((candidate for candidate in candidates if candidate.suffix.lower() == suffix), None)
