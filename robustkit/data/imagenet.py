"""Identifies ImageNet classes by WordNet id or by English name, with timm's tables."""

import re
from functools import cache, lru_cache
from typing import Any

MIN_IMAGENET_OUTPUTS = 1000
_MIN_ALIGNED_FRACTION = 0.7
"""Published lists of the 1,000 classes respell some names, but keep the order."""


@cache
def get_imagenet_ids(output_count: int = 1000) -> tuple[str, ...]:
    """Return the WordNet id of each output of an ImageNet head, or nothing if timm knows no head of that size."""
    from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": output_count})
    return tuple(ImageNetInfo(subset).label_names()) if subset else ()


@cache
def _load_imagenet_info() -> Any:
    from timm.data.imagenet_info import ImageNetInfo

    return ImageNetInfo()


def is_wordnet_id(name: str) -> bool:
    """Return True if `name` starts with a WordNet id."""
    return re.match(r"n\d{8}(?!\d)", name) is not None


def describe_wordnet_id(wordnet_id: str, *, with_definition: bool) -> str:
    """Return the English names of a class of any ImageNet release, or an empty string for an unknown id."""
    try:
        return str(_load_imagenet_info().label_name_to_description(wordnet_id, detailed=with_definition))
    except KeyError:
        return ""


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


@cache
def _index_english_names() -> dict[str, tuple[str, ...]]:
    """Map each name to its ImageNet-1k ids. A full description or a first synonym overrides a later synonym."""
    info = _load_imagenet_info()
    primary_ids: dict[str, set[str]] = {}
    synonym_ids: dict[str, set[str]] = {}
    for wordnet_id in info.label_names():
        description = info.label_name_to_description(wordnet_id)
        first_name, *synonyms = description.split(",")
        for index, names in ((primary_ids, (description, first_name)), (synonym_ids, synonyms)):
            for name in names:
                index.setdefault(_normalize_name(name), set()).add(wordnet_id)
    return {name: tuple(sorted(ids)) for name, ids in (synonym_ids | primary_ids).items()}


def _find_candidate_ids(name: str) -> tuple[str, ...]:
    if is_wordnet_id(name):
        return (name[:9],)
    return () if name.isdecimal() else _index_english_names().get(_normalize_name(name), ())


def is_homonym(name: str, output_index: int) -> bool:
    """Return True if `name` is the English name of both this output of ImageNet-1k and another, as `crane` is."""
    return len(ids := _find_candidate_ids(name)) > 1 and get_imagenet_ids()[output_index] in ids


@lru_cache(maxsize=8)
def match_wordnet_ids(classes: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    """Find the WordNet ids that each class name may denote.

    Args:
        classes: Names that start with a WordNet id, or English names of ImageNet-1k classes in any case.

    Returns:
        For each class: one id, several if its name is ambiguous, or none if its name is unknown.
    """
    candidates = list(map(_find_candidate_ids, classes))
    if len(classes) == 1000 and not any(map(is_wordnet_id, classes)):
        aligned_count = sum(wordnet_id in ids for wordnet_id, ids in zip(get_imagenet_ids(), candidates, strict=True))
        if aligned_count >= _MIN_ALIGNED_FRACTION * len(classes):
            return tuple((wordnet_id,) for wordnet_id in get_imagenet_ids())
    assigned_ids = {ids[0] for ids in candidates if len(ids) == 1}
    return tuple(tuple(sorted(set(ids) - assigned_ids)) or ids for ids in candidates)
