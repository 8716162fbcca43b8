"""Recognises splits in the names of directories and files."""

import re
from collections.abc import Collection
from typing import NamedTuple

from robustkit import UserError
from robustkit.data import SPLIT_NAMES

SPLIT_ALIASES = SPLIT_NAMES | {
    **dict.fromkeys(("eval", "evaluation", "dev"), "validation"),
    **dict.fromkeys(("tests", "holdout", "heldout"), "test"),
}
_GENERIC_WORD = "(?:data)?sets?|data|images?|imgs?|files|split|part|shard|chunk|batch|of|snappy|zstd|gzip"
_SPLIT_WORD = re.compile(f"({'|'.join(SPLIT_ALIASES)})(?:{_GENERIC_WORD})?")


class SplitName(NamedTuple):
    """A name that contains a split, such as `seg_train` or `test_corrupted`."""

    split: str
    alias: str
    """The spelling of the split in the name."""
    variant: tuple[str, ...]
    """The other words, except generic ones such as "set". Splits belong together if their variants are equal."""


def split_words(name: str) -> list[str]:
    """Return the lowercase words and the numbers of `name`, which may be in camel case."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_split_name(name: str, *, keep_numbers: bool = False) -> SplitName | None:
    """Return the last split that `name` contains, if any. Numbers are part of the variant only if `keep_numbers`."""
    alias, variant = None, list[str]()
    for word in split_words(name):
        if match := _SPLIT_WORD.fullmatch(word):
            variant += [alias] if alias and alias != match[1] else []
            alias = match[1]
        elif keep_numbers if word.isdecimal() else not re.fullmatch(_GENERIC_WORD, word):
            variant.append(word)
    return SplitName(SPLIT_ALIASES[alias], alias, tuple(variant)) if alias else None


def select_variant(names: Collection[SplitName], dataset_name: object) -> tuple[str, ...]:
    """Choose the splits that form the data set: the unqualified ones, or else the most complete variant.

    Args:
        names: The split names that occur. There must be at least one.
        dataset_name: Identifies the data set in error messages.

    Returns:
        The variant to use.

    Raises:
        UserError: Several variants are equally complete, or the training and held-out splits have different variants.
    """
    splits_by_variant: dict[tuple[str, ...], set[str]] = {}
    for name in names:
        splits_by_variant.setdefault(name.variant, set()).add(name.split)
    ranks = {
        variant: (not variant and "train" in splits, len(splits), not variant)
        for variant, splits in splits_by_variant.items()
    }
    best_rank = max(ranks.values())
    variant, *tied_variants = (variant for variant, rank in ranks.items() if rank == best_rank)
    if tied_variants or len(splits_by_variant[variant]) == 1 < len({name.split for name in names}):
        labels = sorted({"_".join((name.alias, *name.variant)) for name in names})
        raise UserError(
            f"Cannot tell which splits of {dataset_name} belong together: {', '.join(labels)}. "
            "Rename those to use to train, val and test, or pass one of them as --data."
        )
    return variant
