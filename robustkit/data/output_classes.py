"""Applies the setting `classes` to the outputs of a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from robustkit.data.class_matching import create_match_error, find_outputs, normalize_class_name, unify_spellings
from robustkit.data.classes import map_classes_to_outputs
from robustkit.data.image_set import DatasetSplits, Indices
from robustkit.data.imagenet import is_homonym
from robustkit.data.limits import MAX_CLASSES
from robustkit.runtime.class_files import Classes
from robustkit.runtime.errors import UserError, format_suggestion

_INDEX_RANGE = re.compile(r"(\d+)(?:\s*[-–]\s*(\d+))?")


@dataclass(frozen=True)
class OutputClasses:
    """The class of each output of a model. An output that `classes` omits is a class of its own."""

    output_names: tuple[str, ...]
    """The model's own name of each output."""
    names: tuple[str, ...]
    """The class names, in the order of their first outputs."""
    class_indices: Indices
    """For each output, its index into `names`."""
    unmapped_outputs: frozenset[int] = frozenset()

    @property
    def is_merged(self) -> bool:
        return len(self.names) < len(self.output_names)

    def map_dataset_classes(self, dataset: DatasetSplits) -> Indices:
        """Return the index into `names` of each class of `dataset`, which may also name one output of its class.

        Raises:
            UserError: A class of `dataset` has no output, or several.
        """
        if not (self.is_merged or self.unmapped_outputs):
            return map_classes_to_outputs(dataset, self.names)
        mapped_indices = sorted(set(np.delete(self.class_indices, list(self.unmapped_outputs)).tolist()))
        matches = find_outputs(dataset.classes, [self.names[index] for index in mapped_indices])
        indices = np.array([mapped_indices[match[0]] if len(match) == 1 else -1 for match in matches])
        if (indices < 0).any():
            has_integer_labels = all(map(str.isdecimal, dataset.classes))
            labels = np.flatnonzero((indices < 0) | has_integer_labels)
            other_classes = tuple(dataset.classes[label] for label in labels)
            has_class_indices = dataset.has_class_indices and len(labels) == len(indices)
            other_dataset = replace(dataset, classes=other_classes, has_class_indices=has_class_indices)
            outputs = map_classes_to_outputs(other_dataset, self.output_names)
            indices[labels] = self.map_output_labels(outputs) if has_integer_labels else self.class_indices[outputs]
        return indices

    def map_output_labels(self, labels: Indices) -> Indices:
        """Convert integer labels, which are output indices, to indices into `names`.

        Raises:
            UserError: A label is not an output that `classes` maps.
        """
        for label in labels.tolist():
            if label >= len(self.output_names) or label in self.unmapped_outputs:
                raise UserError(
                    f"An image has the label {label}, but --classes gives output {label} no class. An integer label "
                    "is the index of a model output: label each image with any output of its class."
                )
        return self.class_indices[labels]


def get_min_output_count(classes: Classes | None) -> int:
    """Return the lowest output count that `classes` allows, for a model that is built to a given width."""
    if not isinstance(classes, dict):
        return max(len(classes or ()), 2)
    matches = (_INDEX_RANGE.fullmatch(output) for outputs in classes.values() for output in outputs)
    return min(max([2, *(int(match[2] or match[1]) + 1 for match in matches if match)]), MAX_CLASSES)


def resolve_output_classes(classes: Classes | None, output_names: Sequence[str]) -> OutputClasses:
    """Assign a class to each output.

    Args:
        classes: The setting `classes`. With None, each output is a class.
        output_names: The model's own name of each output.

    Raises:
        UserError: `classes` does not fit the outputs, or leaves only one class.
    """
    output_count = len(output_names)
    if classes is None:
        return OutputClasses(tuple(output_names), tuple(output_names), np.arange(output_count))
    if isinstance(classes, tuple) and len(classes) != output_count:
        raise UserError(
            f"--classes lists {len(classes):,} names, but the model has {output_count:,} outputs. List one name per "
            "output, or pass a file that maps outputs to classes, with the columns output and class."
        )
    name_by_output = dict(enumerate(classes)) if isinstance(classes, tuple) else _select_outputs(classes, output_names)
    unmapped_outputs = set(range(output_count)) - name_by_output.keys()
    # ImageNet's English names repeat `crane` and `maillot` for different classes.
    is_complete_head = len(name_by_output) == output_count == 1000
    homonym_outputs = {
        output for output, name in name_by_output.items() if is_complete_head and is_homonym(name, output)
    }
    _check_distinct_names(
        [name for output, name in name_by_output.items() if output not in homonym_outputs],
        {output: output_names[output] for output in sorted(unmapped_outputs)},
    )
    index_by_key: dict[str | int, int] = {}
    names, class_indices = list[str](), list[int]()
    for output, output_name in enumerate(output_names):
        name = name_by_output.get(output, output_name)
        key = output if output in unmapped_outputs or output in homonym_outputs else name
        if key not in index_by_key:
            index_by_key[key] = len(names)
            names.append(name)
        class_indices.append(index_by_key[key])
    if len(names) < 2:
        raise UserError(f"--classes maps every output to '{names[0]}'. A classifier needs two or more classes.")
    return OutputClasses(tuple(output_names), tuple(names), np.array(class_indices), frozenset(unmapped_outputs))


def _check_distinct_names(names: Sequence[str], unmapped_names: dict[int, str]) -> None:
    """Reject names that may or may not be meant to denote one class."""
    for name, spelling in unify_spellings(names).items():
        if name != spelling:
            raise UserError(f"--classes has both '{name}' and '{spelling}'. Spell one class alike, or rename one.")
    keys = set(map(normalize_class_name, names))
    for output, name in unmapped_names.items():
        if normalize_class_name(name) in keys:
            raise UserError(
                f"--classes omits output {output}, whose name '{name}' is also that of a class. "
                "Add the output to a class."
            )


def _select_outputs(outputs_by_class: dict[str, tuple[str, ...]], output_names: Sequence[str]) -> dict[int, str]:
    """Return the class name of each output that an index, a range of indices or a name selects."""
    selectors = [(selector, name) for name, outputs in outputs_by_class.items() for selector in outputs]
    named_selectors = [selector for selector, _ in selectors if not _INDEX_RANGE.fullmatch(selector)]
    matches = dict(zip(named_selectors, find_outputs(named_selectors, output_names), strict=True))
    name_by_output: dict[int, str] = {}
    for selector, name in selectors:
        outputs: Sequence[int]
        if match := _INDEX_RANGE.fullmatch(selector):
            outputs = range(int(match[1]), int(match[2] or match[1]) + 1)
            if not outputs or outputs[-1] >= len(output_names):
                raise UserError(
                    f"--classes maps the outputs {selector} to '{name}', but the model's outputs are "
                    f"0-{len(output_names) - 1}."
                )
        elif not (outputs := matches[selector]):
            raise UserError(
                f"--classes maps '{selector}' to '{name}', but it is not the index or the name of an output, nor a "
                f"range such as 0-4. {format_suggestion(selector, output_names)}"
            )
        elif len(outputs) > 1:
            raise create_match_error(selector, "--classes", outputs, output_names)
        for output in outputs:
            if name_by_output.setdefault(output, name) != name:
                raise UserError(f"--classes maps output {output} to both '{name_by_output[output]}' and '{name}'.")
    return name_by_output
