"""Formats the names of classes and images for a report."""

import re
from functools import cache
from pathlib import PurePath

from robustkit.runtime.sanitizing import redact_settings


def format_class_name(name: str) -> str:
    """Append the English name to the WordNet id of an ImageNet class. Return any other `name` unchanged."""
    description = _load_imagenet_descriptions().get(name) if re.fullmatch(r"n\d{8}", name) else None
    return f"{name} ({description.partition(',')[0]})" if description else name


@cache
def _load_imagenet_descriptions() -> dict[str, str]:
    from timm.data.imagenet_info import ImageNetInfo

    info = ImageNetInfo()
    return {wordnet_id: info.label_name_to_description(wordnet_id) for wordnet_id in info.label_names()}


def format_image_name(name: str) -> str:
    """Reduce an absolute path, which a table of labels may contain, to its last component."""
    return str(redact_settings(name)) if PurePath(name).is_absolute() else name
