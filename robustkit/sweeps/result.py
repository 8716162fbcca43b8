"""The result of a sweep. It is read from the store, so it includes the tasks of other shards."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from robustkit.config.runs import Run, check_format_version
from robustkit.evaluation.result import EVALUATION_FILE, Evaluation
from robustkit.runtime.files import read_json_object
from robustkit.runtime.tables import Metric

FORMAT_VERSION = 1


def is_sweep_file(path: Path) -> bool:
    return read_json_object(path).keys() >= {"format", "title", "note", "rows"}


def get_failure_path(evaluation_directory: Path) -> Path:
    return evaluation_directory.with_name(f"{evaluation_directory.name}.failed.txt")


def _compute_mean(values: Iterable[float]) -> Metric | None:
    values = list(values)
    return Metric.from_values(values) if values else None


@dataclass
class SweepRow:
    """The results of one cell, over all its seeds."""

    name: str
    case: str
    published: Mapping[str, float]
    """The published accuracies as fractions, keyed by `clean` and by attack label."""
    runs: list[Path]
    evaluations: list[Path]
    """One directory per seed, as in `runs`. Both are empty for a row that only quotes published accuracies."""
    results: dict[int, Evaluation] = field(default_factory=dict, repr=False)
    """The finished evaluations, by seed index."""
    difference: Metric | None = None
    """The robust accuracy minus that of the first measured row in the same case."""

    def compute_mean(self, get_value: Callable[[Evaluation], float]) -> Metric | None:
        """Average `get_value` over the finished seeds. Return None if there are none."""
        return _compute_mean(map(get_value, self.results.values()))

    @property
    def clean(self) -> Metric | None:
        return self.compute_mean(lambda result: result.clean_accuracy)

    @property
    def robust(self) -> Metric | None:
        return self.compute_mean(lambda result: result.robust_accuracy)

    @property
    def protocol(self) -> dict[str, Metric | None]:
        """The accuracy under each attack of the evaluation protocol, or under transfer."""
        by_seed = [result.protocols[-1]["by_attack"] for result in self.results.values() if result.protocols]
        labels = by_seed[0] if by_seed else ()
        return {label: _compute_mean(accuracies[label] for accuracies in by_seed) for label in labels}

    @property
    def training_seconds(self) -> float | None:
        """The mean training time per seed, including phases shared with other cells."""
        totals = [sum(epoch["seconds"] for epoch in Run(self.runs[seed]).read_events("epoch")) for seed in self.results]
        return fmean(totals) if totals else None

    @property
    def errors(self) -> list[str]:
        """The error message of each failed seed."""
        reports = (get_failure_path(path) for seed, path in enumerate(self.evaluations) if seed not in self.results)
        return [report.read_text(encoding="utf-8").partition("\n")[0] for report in reports if report.exists()]

    @property
    def status(self) -> str:
        """`done`, `failed`, `pending` or `quoted`."""
        if not self.runs:
            return "quoted"
        return "done" if len(self.results) == len(self.runs) else "failed" if self.errors else "pending"

    def to_json(self) -> dict[str, Any]:
        metrics = {"clean_accuracy": self.clean, "robust_accuracy": self.robust, "difference": self.difference}
        return {
            **{key: getattr(self, key) for key in ("name", "case", "status", "errors", "published")},
            **{key: metric and metric.value for key, metric in metrics.items()},
            "clean_deviation": self.clean and self.clean.deviation,
            "robust_deviation": self.robust and self.robust.deviation,
            "difference_interval": self.difference and self.difference.interval,
            "protocol": {label: metric and metric.value for label, metric in self.protocol.items()},
            "threat": next((result.threat for result in self.results.values()), None),
            "headline_attacks": list(
                dict.fromkeys(name for result in self.results.values() for name in result.headline_attacks)
            ),
            "is_worst_case": bool(self.results) and all(result.is_worst_case for result in self.results.values()),
            "training_seconds": self.training_seconds,
            "runs": list(map(str, self.runs)),
            "evaluations": list(map(str, self.evaluations)),
        }


@dataclass(frozen=True)
class Sweep:
    """The result of `ablate`. Functions that take a sweep file also accept this object."""

    path: Path
    """The sweep's JSON file in the store."""
    title: str
    note: str
    rows: list[SweepRow]

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: Path) -> "Sweep":
        """Read the sweep file `path` and its finished evaluations.

        Raises:
            UserError: The file is unreadable or has an unsupported format version.
        """
        content = read_json_object(path)
        check_format_version(path, content.get("format"), FORMAT_VERSION)
        return cls.from_json(content, path)

    @classmethod
    def from_json(cls, content: Mapping[str, Any], path: Path) -> "Sweep":
        """Build a sweep from the `content` of its file `path`, reading finished evaluations from the store."""
        rows, baselines = [], dict[str, SweepRow]()
        for stored_row in content["rows"]:
            runs = [path.parent / "trainings" / training for training, _ in stored_row["work"]]
            directories = [path.parent / "evaluations" / evaluation for _, evaluation in stored_row["work"]]
            results = {
                seed: Evaluation.open(directory)
                for seed, directory in enumerate(directories)
                if (directory / EVALUATION_FILE).exists()
            }
            rows.append(
                row := SweepRow(
                    stored_row["name"], stored_row["case"], stored_row["published"], runs, directories, results
                )
            )
            if runs and (baseline := baselines.setdefault(row.case, row)) is not row:
                row.difference = _compute_difference(row, baseline)
        return cls(path, content["title"], content["note"], rows)

    def to_json(self) -> dict[str, Any]:
        """Return the document that `ablate --json` prints."""
        return {"sweep": str(self.path), "note": self.note, "rows": [row.to_json() for row in self.rows]}


def _compute_difference(row: SweepRow, baseline: SweepRow) -> Metric | None:
    """Return the paired difference in robust accuracy, or None unless both rows have results on the same images."""
    import numpy as np

    from robustkit.sweeps.statistics import compute_paired_interval

    pairs = [
        (row.results[seed].per_image, baseline.results[seed].per_image)
        for seed in row.results.keys() & baseline.results.keys()
    ]
    if not pairs or any(row_images["id"] != baseline_images["id"] for row_images, baseline_images in pairs):
        return None
    differences = np.array(
        [np.subtract(row_images["robust"], baseline_images["robust"]) for row_images, baseline_images in pairs]
    )
    return Metric(float(differences.mean()), interval=compute_paired_interval(differences), format_spec="+.1f")
