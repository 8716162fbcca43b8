"""Loads the inputs of a report: runs, evaluations and sweeps."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from robustkit.config.runs import Run
from robustkit.evaluation.result import EVALUATION_FILE, Evaluation
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import PathLike
from robustkit.runtime.sanitizing import escape_control_characters, redact_text
from robustkit.sweeps.result import Sweep


def _deduplicate_name(name: str, used_names: Container[str]) -> str:
    unique_name, occurrence = name, 1
    while unique_name in used_names:
        unique_name = f"{name} ({(occurrence := occurrence + 1)})"
    return unique_name


@dataclass(frozen=True)
class ReportEntry:
    """One model in a report."""

    name: str
    results: list[Evaluation]
    """One per finished seed for a row of a sweep, and otherwise at most one."""
    runs: list[Run] = field(default_factory=list)
    directory: Path | None = None
    """The directory of the first result, if it has one."""
    is_in_sweep: bool = False

    @property
    def results_by_name(self) -> dict[str, Evaluation]:
        if len(self.results) == 1:
            return {self.name: self.results[0]}
        return {
            f"{self.name}, run {number} of {len(self.results)}": result for number, result in enumerate(self.results, 1)
        }


@dataclass
class ReportInputs:
    sweeps: list[Sweep] = field(default_factory=list)
    entries: dict[str, ReportEntry] = field(default_factory=dict)
    """The entries by name. A sweep contributes one per row."""

    @classmethod
    def open(cls, paths: Sequence[PathLike]) -> "ReportInputs":
        """Load each path as a run, an evaluation or a sweep. A directory of sweeps stands for its latest."""
        inputs = cls()
        for path in dict.fromkeys(Path(path).expanduser().resolve() for path in paths):
            latest_sweep = max(
                path.glob("sweep-*.json"), key=lambda sweep_path: sweep_path.stat().st_mtime_ns, default=None
            )
            if Run(path).exists():
                test_events = (run := Run.open(path)).read_events("test")
                results = [Evaluation.from_json(event) for event in test_events[-1:]]
                inputs._add_entry(ReportEntry(path.name, results, [run]))
            elif (path / EVALUATION_FILE).exists():
                inputs._add_entry(ReportEntry(path.name, [Evaluation.open(path)], directory=path))
            elif latest_sweep or (path.is_file() and path.match("sweep-*.json")):
                inputs._add_sweep(Sweep.open(latest_sweep or path))
            else:
                raise UserError(f"{path} is not a run, a finished evaluation or a sweep.")
        return inputs

    def _add_sweep(self, sweep: Sweep) -> None:
        self.sweeps.append(sweep)
        names_by_case: dict[str, list[str]] = {}
        for row in sweep.rows:  # `--vary` puts paths into row names, which may differ only in their directories.
            row.name = _deduplicate_name(redact_text(row.name), names_by_case.setdefault(row.case, []))
            names_by_case[row.case].append(row.name)
        for row in (row for row in sweep.rows if row.results):
            seeds, name = sorted(row.results), ", ".join(filter(None, (row.case, row.name)))
            results, runs = [row.results[seed] for seed in seeds], [Run(row.runs[seed]) for seed in seeds]
            self._add_entry(ReportEntry(name, results, runs, row.evaluations[seeds[0]], is_in_sweep=True))

    def _add_entry(self, entry: ReportEntry) -> None:
        name = _deduplicate_name(escape_control_characters(entry.name), self.entries)
        self.entries[name] = replace(entry, name=name)

    def collect_results(self, *, include_sweeps: bool = True) -> dict[str, Evaluation]:
        entries = (entry for entry in self.entries.values() if include_sweeps or not entry.is_in_sweep)
        return {name: result for entry in entries for name, result in entry.results_by_name.items()}
