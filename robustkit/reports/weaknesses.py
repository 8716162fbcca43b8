"""Tabulates the worst classes and the weakest images of evaluations."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from robustkit.evaluation.ranking import GALLERY_SIZE, rank_images
from robustkit.evaluation.result import Evaluation, get_class_name
from robustkit.reports import tables
from robustkit.reports.names import format_class_name, format_image_name
from robustkit.runtime.tables import Metric, Table, TableCell

_WORST_CLASS_COUNT = 5
_CLEAN_ERROR_COUNT = 4


def build_worst_class_table(result: Evaluation) -> Table:
    """Tabulate the classes with the lowest robust accuracy, lowest first."""
    names = sorted(result.per_class, key=lambda name: result.per_class[name]["robust_accuracy"])[:_WORST_CLASS_COUNT]
    worst_classes = {format_class_name(name): result.per_class[name] for name in names}
    caption = (
        f"Lowest {result.robust_term} first, in percent, with 95% intervals. "
        f"Classes shown: {len(names)} of {len(result.per_class):,}."
    )
    return replace(tables.build_class_table({"": replace(result, per_class=worst_classes)}), caption=caption)


def build_weakest_image_table(results: Mapping[str, Evaluation]) -> Table:
    """Tabulate the weakest images of each model. A result that has no per-image margins adds no row."""
    rows = [
        {"model": name if len(results) > 1 else None, **row}
        for name, result in results.items()
        if "margin" in result.per_image
        for row in _build_image_rows(result)
    ]
    caption = (
        f"Images that fail even without an attack come first (at most {_CLEAN_ERROR_COUNT}), then those that an attack "
        "changed. The margin is the lead of the image's class over the next class, before the attack: the lower, the "
        "weaker."
    )
    return Table("weakest", caption, rows)


def _build_image_rows(result: Evaluation) -> Iterator[dict[str, TableCell]]:
    columns = result.per_image
    is_correct = [
        label == prediction for label, prediction in zip(columns["label"], columns["prediction"], strict=True)
    ]
    ranking, correct_count = rank_images(is_correct, columns["robust"], columns["margin"]), sum(is_correct)

    def format_class(class_index: int) -> str:
        return format_class_name(get_class_name(result.classes, class_index))

    for index in (*ranking[correct_count:][:_CLEAN_ERROR_COUNT], *ranking[:correct_count][:GALLERY_SIZE]):
        margin, adversarial_class = columns["margin"][index], columns["adversarial_class"][index]
        if not is_correct[index]:
            outcome = f"wrong without an attack: {format_class(columns['prediction'][index])}"
        elif adversarial_class is not None:
            outcome = f"changed by an attack to {format_class(adversarial_class)}"
        elif (score := columns["robust"][index]) < 1:
            outcome = f"changed in {1 - score:.0%} of the random draws"
        else:
            outcome = "withstood the attacks"
        yield {
            "image": format_image_name(columns["name"][index]),
            "class": format_class(columns["label"][index]),
            "outcome": outcome,
            "margin": None if margin is None else Metric(margin, format_spec="+.2f", scale=1),
        }
