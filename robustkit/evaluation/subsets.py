"""Computes accuracy per class and per group of classes."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from robustkit.data.class_matching import create_match_error, find_outputs
from robustkit.data.imagenet import get_imagenet_ids, match_wordnet_ids
from robustkit.evaluation.result import SubsetAccuracy, compute_wilson_interval
from robustkit.runtime.errors import UserError, format_suggestion

ClassGroups = dict[str, list[int]]
_IMAGENET_GROUPS = {"dogs": [*range(151, 269)], "birds": [*range(7, 25), *range(80, 101), *range(127, 147)]}


def resolve_class_groups(classes: Sequence[str], user_groups: Mapping[str, Sequence[str]]) -> ClassGroups:
    """Map each group name to its output indices.

    Args:
        classes: The class name of each model output.
        user_groups: The class names of each user-defined group.

    Returns:
        The user-defined groups, plus `dogs` and `birds` if `classes` are those of ImageNet.

    Raises:
        UserError: A group contains a name that matches none of `classes`, or several.
    """
    is_imagenet = len(classes) == 1000 and match_wordnet_ids(tuple(classes)) == tuple(zip(get_imagenet_ids()))
    groups = dict(_IMAGENET_GROUPS) if is_imagenet else {}
    for group, names in user_groups.items():
        matches = find_outputs(names, classes)
        for name, indices in zip(names, matches, strict=True):
            if len(indices) > 1:
                raise create_match_error(name, f"groups.{group}", indices, classes)
            if not indices:
                raise UserError(
                    f"groups.{group} contains an unknown class '{name}'. {format_suggestion(name, classes)}"
                )
        groups[group] = [index for (index,) in matches]
    return groups


def compute_group_accuracies(
    groups: ClassGroups, labels: Tensor, clean_scores: Tensor, robust_scores: Tensor
) -> dict[str, SubsetAccuracy]:
    """Average the per-image scores over each group. Groups without images are omitted."""
    output_count = max((index + 1 for indices in groups.values() for index in indices), default=0)
    sample_counts, clean_sums, robust_sums = (
        labels.bincount(weights, output_count).tolist()
        for weights in (None, clean_scores.double(), robust_scores.double())
    )
    subsets: dict[str, SubsetAccuracy] = {}
    for name, class_indices in groups.items():
        members = set(class_indices)
        if sample_count := sum(sample_counts[index] for index in members):
            clean_accuracy, robust_accuracy = (
                sum(sums[index] for index in members) / sample_count for sums in (clean_sums, robust_sums)
            )
            subsets[name] = SubsetAccuracy(
                samples=sample_count,
                clean_accuracy=clean_accuracy,
                robust_accuracy=robust_accuracy,
                robust_interval=compute_wilson_interval(robust_accuracy, sample_count),
            )
    return subsets
