"""Maps the classes of a data set to the outputs of a model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from robustkit.data.class_matching import create_match_error, find_outputs
from robustkit.data.image_set import DatasetSplits, Indices
from robustkit.data.imagenet import MIN_IMAGENET_OUTPUTS, match_wordnet_ids
from robustkit.data.imagenet import get_imagenet_ids as get_imagenet_ids
from robustkit.runtime.errors import UserError


def is_imagenet(classes: Sequence[str]) -> bool:
    """Return True if every name in `classes` identifies one ImageNet class, by WordNet id or in English."""
    matches = match_wordnet_ids(tuple(classes))
    return all(len(ids) == 1 for ids in matches) and {ids[0] for ids in matches} <= set(get_imagenet_ids())


def remove_unused_classes(dataset: DatasetSplits) -> DatasetSplits:
    """Remove the classes that no image has, from a data set whose classes are named by their integer labels.

    Args:
        dataset: A data set with the classes "0", "1" and so on.

    Returns:
        The data set with consecutive labels. Each class keeps its name, which maps it to the output of a given model.
    """
    used_labels = np.unique(np.concatenate([images.labels for images in dataset.splits.values()]))
    if len(used_labels) == len(dataset.classes):
        return dataset
    new_labels = np.searchsorted(used_labels, np.arange(len(dataset.classes)))
    return replace(
        dataset,
        classes=tuple(dataset.classes[label] for label in used_labels),
        splits={split: images.map_labels(new_labels) for split, images in dataset.splits.items()},
        has_class_indices=False,
    )


def _resembles_imagenet(classes: Sequence[str]) -> bool:
    return 2 * sum(map(bool, match_wordnet_ids(tuple(classes)))) > len(classes)


def infer_output_classes(dataset: DatasetSplits, output_count: int, is_trained: bool = True) -> tuple[str, ...]:
    """Infer the class names of a model that has none.

    Args:
        dataset: The data set that the model runs on.
        output_count: The number of logits per image.
        is_trained: False if the outputs have no meaning yet, so that any order is valid.

    Returns:
        The class name of each output. An output of unknown class is named by its index.

    Raises:
        UserError: The classes of `dataset` do not determine the order of the outputs.
    """
    class_names = dataset.classes
    index_names = tuple(map(str, range(output_count)))
    head_ids = get_imagenet_ids(output_count) if output_count >= MIN_IMAGENET_OUTPUTS else ()
    if head_ids and (is_imagenet(class_names) or (is_trained and _resembles_imagenet(class_names))):
        return head_ids
    if len(class_names) == output_count:
        return class_names
    if dataset.has_class_indices and len(class_names) < output_count:
        return class_names + index_names[len(class_names) :]
    if all(name.isdecimal() and int(name) < output_count for name in class_names):
        return index_names
    if head_ids:
        return head_ids  # `map_classes_to_outputs` then names the class that is missing, and similar outputs.
    advice = "Pass --classes with one name per output, in output order, or with a file that maps outputs to classes."
    if len(class_names) == 1:
        advice += f" If '{class_names[0]}' is not a class, pass a CSV file of labels as --data, or --labels predicted."
    raise UserError(
        f"Cannot map the {len(class_names)} classes of {dataset.name} to the model's {output_count} outputs. {advice}"
    )


def map_classes_to_outputs(dataset: DatasetSplits, output_names: Sequence[str]) -> Indices:
    """Match classes to outputs by name, by WordNet id, or by index if either side has only decimal names.

    Args:
        dataset: The data set whose classes are mapped.
        output_names: The class name of each output of the model.

    Returns:
        The output index of each class of `dataset`.

    Raises:
        UserError: A class of `dataset` has no output, or several.
    """
    class_names = dataset.classes
    if class_names == tuple(output_names[: len(class_names)]):
        return np.arange(len(class_names))
    matches = find_outputs(class_names, output_names)
    if all(len(indices) == 1 for indices in matches):
        name_by_output: dict[int, str] = {}
        for name, (index,) in zip(class_names, matches, strict=True):
            if name_by_output.setdefault(index, name) != name:
                raise UserError(
                    f"The classes '{name_by_output[index]}' and '{name}' of {dataset.name} both match the output "
                    f"'{output_names[index]}'. Merge them, or pass --classes with one name per output."
                )
        return np.array(list(name_by_output))
    has_decimal_outputs = all(map(str.isdecimal, output_names))
    if all(map(str.isdecimal, class_names)):
        if not has_decimal_outputs or list(output_names) == list(map(str, range(len(output_names)))):
            indices = np.array(list(map(int, class_names)))
            if indices.max() < len(output_names):
                return indices
    elif has_decimal_outputs and dataset.has_class_indices and len(class_names) == len(output_names):
        return np.arange(len(output_names))
    name, candidates = next(match for match in zip(class_names, matches, strict=True) if len(match[1]) != 1)
    raise create_match_error(name, dataset.name, candidates, output_names)
