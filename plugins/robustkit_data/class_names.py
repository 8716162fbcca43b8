"""Derives the classes of a data set from the class names in its splits."""

from collections.abc import Collection, Mapping

from robustkit import UserError, format_suggestion
from robustkit.data import MAX_CLASSES, normalize_class_name

_PLACEHOLDER_NAMES = frozenset({"unknown", "unlabeled", "unlabelled", "nolabel", "none"})


def index_classes(
    names_by_split: Mapping[str, Collection[str]], dataset_name: object
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Take the classes from the training split, and match the names in the other splits to them.

    Args:
        names_by_split: The distinct class names of each split.
        dataset_name: Identifies the data set in error messages.

    Returns:
        The classes, sorted by name or numerically, and the label of each name. A held-out name may differ from its
        class in case and word separators. A name that stands for unlabelled images has no label.

    Raises:
        UserError: A held-out class has no training images, or there are more than `MAX_CLASSES` classes.
    """
    names = set(names_by_split.get("train") or set().union(*names_by_split.values()))
    if len(names) > MAX_CLASSES:
        raise UserError(f"{dataset_name} has {len(names):,} classes; the maximum is {MAX_CLASSES:,}.")
    classes = tuple(sorted(sorted(names), key=int if all(map(str.isdecimal, names)) else str))
    label_by_name = {name: label for label, name in enumerate(classes)}
    similar_labels: dict[str, list[int]] = {}
    for label, name in enumerate(classes):
        similar_labels.setdefault(normalize_class_name(name), []).append(label)
    for split, split_names in names_by_split.items():
        for name in sorted(set(split_names) - names):
            if len(labels := similar_labels.get(normalize_class_name(name), [])) == 1:
                label_by_name[name] = labels[0]
            elif len(split_names) > 1 and normalize_class_name(name) not in _PLACEHOLDER_NAMES:
                raise UserError(
                    f"The class '{name}' is in the {split} split of {dataset_name}, but has no training images. "
                    f"Rename or remove it, or pass that split alone as --data. {format_suggestion(name, classes)}"
                )
    return classes, label_by_name
