"""Compares two evaluations image by image."""

from collections.abc import Iterator, Mapping

import numpy as np

from robustkit.evaluation.result import Evaluation
from robustkit.reports import tables
from robustkit.reports.inputs import ReportEntry, ReportInputs
from robustkit.runtime.tables import Metric, Table, TableCell
from robustkit.sweeps.statistics import compute_paired_interval

IndexPairs = list[tuple[int, int]]
"""For each distinct image of both evaluations, its index in the first and in the second."""


def build_comparison_table(inputs: ReportInputs) -> Table:
    """Tabulate the paired differences between two inputs, or the reason that they cannot be paired.

    The table has no rows unless `inputs` holds exactly two runs or evaluations.
    """
    if inputs.sweeps or len(inputs.entries) != 2:
        return Table("comparison", "", [])
    before, after = inputs.entries.values()
    if reason := next(_iterate_mismatches(before, after), None):
        return Table("comparison", f"No paired comparison of {before.name} and {after.name}.", [{"reason": reason}])
    return _tabulate_differences(before.name, before.results[0], after.name, after.results[0])


def _iterate_mismatches(before_entry: ReportEntry, after_entry: ReportEntry) -> Iterator[str]:
    """Yield reasons that the entries cannot be paired. Each test requires that the earlier ones passed."""
    for entry in (before_entry, after_entry):
        if entry.runs:
            yield f"{entry.name} is a training run, which stores no per-image results. Pass the --out of its `eval`."
        if "hash" not in entry.results[0].per_image:
            yield f"{entry.name} is from a release that did not record the images' content. Evaluate it again."
    before, after = before_entry.results[0], after_entry.results[0]
    if any(before.threat[key] != after.threat[key] for key in ("norm", "eps")):
        threats = " and ".join(map(tables.format_primary_threat, (before, after)))
        yield f"The threats differ: {threats}. Evaluate both with the same --norm and --eps."
    if before.labels != after.labels:
        yield "Only one was evaluated with --labels predicted, and stability is not comparable with accuracy."
    pairs, counts = _pair_images(before, after), [len(set(result.per_image["hash"])) for result in (before, after)]
    if len(pairs) < min(counts):
        yield (
            f"The images differ: {len(pairs):,} are in both, of {counts[0]:,} and {counts[1]:,}. "
            "Evaluate both with the same --data and --limit."
        )
    if before.labels == "given" and not _have_same_labels(before, after):
        yield "The same images have different labels. Evaluate both with the same --data and --classes."
    if before.labels == "predicted" and len(before.classes) != len(after.classes):
        yield (
            f"The models predict among {len(before.classes):,} and {len(after.classes):,} classes, so their stability "
            "is not comparable. Evaluate both with the same --classes."
        )


def _index_images(result: Evaluation) -> Mapping[str, int]:
    """Map each content hash to the index of one image, so that identical copies count once."""
    columns = result.per_image
    # Of copies with conflicting labels, select by class name, which does not depend on the order of the images.
    order = sorted(range(result.samples), key=lambda index: result.classes[columns["label"][index]])
    return {columns["hash"][index]: index for index in order}


def _pair_images(before: Evaluation, after: Evaluation) -> IndexPairs:
    after_indices = _index_images(after)
    return [(index, after_indices[key]) for key, index in _index_images(before).items() if key in after_indices]


def _have_same_labels(before: Evaluation, after: Evaluation) -> bool:
    """Return True if the classes correspond one to one. Two models may have different names for one class."""
    name_pairs = {
        (before.classes[before.per_image["label"][before_index]], after.classes[after.per_image["label"][after_index]])
        for before_index, after_index in _pair_images(before, after)
    }
    before_names, after_names = map(set, zip(*name_pairs, strict=True))
    return len(before_names) == len(after_names) == len(name_pairs) and all(
        before_name == after_name or before_name not in after_names for before_name, after_name in name_pairs
    )


def _tabulate_differences(before_name: str, before: Evaluation, after_name: str, after: Evaluation) -> Table:
    before_indices, after_indices = np.array(_pair_images(before, after)).T
    rows: list[dict[str, TableCell]] = []
    terms = {"robust": before.robust_term} | ({"clean": "clean accuracy"} if before.labels == "given" else {})
    for column, term in terms.items():
        before_scores = np.array(before.per_image[column])[before_indices]
        after_scores = np.array(after.per_image[column])[after_indices]
        differences = after_scores - before_scores
        low, high = compute_paired_interval(differences[None])
        rows.append(
            {
                "figure": term,
                "before": Metric(float(before_scores.mean())),
                "after": Metric(float(after_scores.mean())),
                "difference": Metric(float(differences.mean()), interval=(low, high), format_spec="+.1f"),
                "images gained": Metric(int((differences > 0).sum()), format_spec=",.0f", scale=1),
                "images lost": Metric(int((differences < 0).sum()), format_spec=",.0f", scale=1),
                "conclusion": "better" if low > 0 else "worse" if high < 0 else "no clear difference",
                "note": " ".join(_iterate_caveats(before, after)) if column == "robust" else None,
            }
        )
    caption = (
        f"From {before_name} to {after_name}, in percent, on the same {len(before_indices):,} images at "
        f"{tables.format_primary_threat(before)}. The difference is paired by image, with a 95% interval."
    )
    if len(before_indices) < max(before.samples, after.samples):
        caption += (
            f" They were evaluated on {before.samples:,} and {after.samples:,} images; only the distinct images "
            "that both have count here."
        )
    return Table("comparison", caption, rows)


def _iterate_caveats(before: Evaluation, after: Evaluation) -> Iterator[str]:
    """Yield the differences in measurement that may explain a difference in robust accuracy."""
    if len(set(attacks := [_describe_attacks(result) for result in (before, after)])) > 1:
        yield f"The attacks differ: {' and '.join(attacks)}."
    shapes = [result.provenance["image_shape"] for result in (before, after) if result.provenance]
    if len(set(sizes := ["×".join(map(str, shape)) for shape in shapes])) > 1:
        yield f"The images were attacked at different sizes: {' and '.join(sizes)}."


def _describe_attacks(result: Evaluation) -> str:
    return f"{', '.join(sorted(result.headline_attacks))} ({result.threat['access']})"
