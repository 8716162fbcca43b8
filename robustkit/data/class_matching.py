"""Finds the outputs of a model that a class name denotes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from robustkit.data.files import normalize_unicode
from robustkit.data.imagenet import MIN_IMAGENET_OUTPUTS, describe_wordnet_id, is_wordnet_id, match_wordnet_ids
from robustkit.runtime.errors import UserError, format_suggestion

_MAX_LISTED_CANDIDATES = 8


def normalize_class_name(name: str) -> str:
    """Remove case, word separators and leading zeros, but keep signs, as in `A-` and `-1`.

    Args:
        name: A class name.

    Returns:
        A key that is equal for different spellings of `name`.
    """
    if name.isdecimal():
        return str(int(name))
    return re.sub(r"[\s_]|(?<=\w)-(?=\w)", "", normalize_unicode(name).casefold())


def unify_spellings(names: Iterable[str]) -> dict[str, str]:
    """Find the names that differ only as `normalize_class_name` ignores. Single letters, as of glyphs, keep their case.

    Args:
        names: Class names, with repetitions.

    Returns:
        For each name, the most frequent of its spellings.
    """
    spelling_by_key, spellings = dict[str, str](), {}
    for name, _ in sorted(Counter(names).items(), key=lambda item: (-item[1], item[0])):
        is_letter = len(name) == 1 and name.isalpha()
        spellings[name] = name if is_letter else spelling_by_key.setdefault(normalize_class_name(name), name)
    return spellings


def _index_keys(keys: Iterable[str]) -> dict[str, list[int]]:
    indices_by_key: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        indices_by_key.setdefault(key, []).append(index)
    return indices_by_key


def _uses_wordnet(names: Sequence[str], output_names: Sequence[str]) -> bool:
    """Return True if ImageNet's synonyms apply. A user's own classes, such as jaguar and panther, may be distinct."""
    return len(output_names) >= MIN_IMAGENET_OUTPUTS or any(map(is_wordnet_id, (*names, *output_names)))


def find_outputs(names: Sequence[str], output_names: Sequence[str]) -> list[list[int]]:
    """List the outputs that each of `names` may denote: by exact name, else by WordNet id, else by normalised name."""
    exact_index = _index_keys(output_names)
    matches = [exact_index.get(name, []) for name in names]
    if all(len(indices) == 1 for indices in matches):
        return matches
    if _uses_wordnet(names, output_names):
        id_index = _index_keys(ids[0] if len(ids) == 1 else "" for ids in match_wordnet_ids(tuple(output_names)))
        matches = [
            indices if len(indices) == 1 else sorted(index for key in ids for index in id_index.get(key, ())) or indices
            for indices, ids in zip(matches, match_wordnet_ids(tuple(names)), strict=True)
        ]
    normalized_index = _index_keys(map(normalize_class_name, output_names))
    return [
        indices or normalized_index.get(normalize_class_name(name), [])
        for name, indices in zip(names, matches, strict=True)
    ]


def describe_matches(names: Sequence[str], matched_names: Sequence[str]) -> tuple[str, ...]:
    """Return a note on the classes of a data set that are matched to outputs of another name, if there are any."""
    pairs = [f"'{name}' as '{match}'" for name, match in zip(names, matched_names, strict=True) if name != match]
    if not pairs:
        return ()
    return (f"{len(pairs):,} classes are scored under another name: {', '.join(pairs[:3])}{', …' * (len(pairs) > 3)}.",)


def create_match_error(name: str, origin: str, indices: Sequence[int], output_names: Sequence[str]) -> UserError:
    """Describe why the class `name` of `origin` cannot be matched, given the `indices` of its candidate outputs."""
    wordnet_ids = match_wordnet_ids(tuple(output_names)) if _uses_wordnet([name], output_names) else None

    def describe_output(index: int, *, with_definition: bool) -> str:
        ids = wordnet_ids[index] if wordnet_ids else ()
        description = describe_wordnet_id(ids[0], with_definition=with_definition) if len(ids) == 1 else ""
        return f"{ids[0]}, {description}" if description else output_names[index]

    def format_outputs(outputs: Sequence[int], *, with_definition: bool) -> str:
        listed_outputs = outputs[:_MAX_LISTED_CANDIDATES]
        lines = [f"\n  output {i}: {describe_output(i, with_definition=with_definition)}" for i in listed_outputs]
        return "".join(lines) + (f"\n  and {len(outputs) - len(lines):,} more" if len(outputs) > len(lines) else "")

    if indices:
        return UserError(
            f"The class '{name}' of {origin} is ambiguous. Choose its output with --classes, or rename it. "
            f"The candidates are:{format_outputs(indices, with_definition=True)}"
        )
    pattern = re.compile(rf"\b{re.escape(name.replace('_', ' '))}\b", re.IGNORECASE)
    related_outputs = [
        index for index in range(len(output_names)) if pattern.search(describe_output(index, with_definition=False))
    ]
    return UserError(
        f"The model has no output for the class '{name}' of {origin}. Rename the class, or pass --classes with the "
        "class names in output order, or with a file that maps outputs to classes. "
        + (
            f"These outputs have similar names:{format_outputs(related_outputs, with_definition=False)}"
            if related_outputs
            else format_suggestion(name, output_names)
        )
    )
