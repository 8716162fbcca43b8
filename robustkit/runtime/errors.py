"""The exception for invalid input, and helpers that build its messages."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """Invalid input. The message names the cause and the fix; the CLI prints it and exits with code 2."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match for `name`, or lists `choices` if none is close.

    Args:
        name: The unrecognised name.
        choices: The valid names. At most 40 are listed.
    """
    choices = sorted(choices)
    if matches := get_close_matches(name, choices, n=1):
        return f"Did you mean '{matches[0]}'?"
    if not choices:
        return "There are none to choose from."
    return f"Choose from: {', '.join(choices[:40])}{', ...' if len(choices) > 40 else ''}."


@contextmanager
def report_out_of_memory(advice: str) -> Iterator[None]:
    """Convert an out-of-memory error on any device into a `UserError`.

    Args:
        advice: A sentence for the message, naming the settings that reduce memory use.

    Raises:
        UserError: The block ran out of memory.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error))):
            raise
        raise UserError(f"Out of memory. {advice}") from error
