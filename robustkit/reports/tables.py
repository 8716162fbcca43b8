"""Builds the tables of evaluations and sweeps."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from robustkit.config.formatting import format_threat
from robustkit.evaluation.result import Evaluation, SubsetAccuracy, format_attack_name
from robustkit.reports.gates import format_outcome
from robustkit.runtime.tables import Metric, Table, TableCell
from robustkit.sweeps.result import Sweep, SweepRow


def format_primary_threat(result: Evaluation) -> str:
    """Format the norm and eps at which `result.robust_accuracy` was measured."""
    return format_threat(result.threat["norm"], result.threat["eps"])


def format_attack_names(result: Evaluation) -> str:
    """Format the names of the attacks that `result.robust_accuracy` was measured under."""
    return ", ".join(result.headline_attacks)


def format_conditions(result: Evaluation) -> str:
    """Format the access and threat of `result.robust_accuracy`, and its attacks unless it is the worst case."""
    conditions = f"{result.threat['access']}, {format_primary_threat(result)}"
    return conditions if result.is_worst_case else f"{conditions}, under {format_attack_names(result)} only"


def _name_figures(results: Iterable[Evaluation]) -> str:
    """Return "Accuracy", "Stability" if the labels of `results` are predicted, or both terms if they are mixed."""
    terms = sorted({"stability" if result.labels == "predicted" else "accuracy" for result in results})
    return (" and ".join(terms) or "accuracy").capitalize()


def _name_robust_columns(results: Iterable[Evaluation]) -> str:
    columns = sorted({"stability" if result.labels == "predicted" else "robust" for result in results})
    return " or ".join(columns) or "robust"


def _build_figure_cells(results: Collection[Evaluation], clean: TableCell, robust: TableCell) -> dict[str, TableCell]:
    """Build the columns `clean` and `robust`, or only `stability` if the labels of `results` are predicted."""
    if any(result.labels == "predicted" for result in results):
        return {"stability": robust}
    return {"clean": clean, "robust": robust}


def _are_worst_cases(results: Iterable[Evaluation]) -> bool:
    return all(result.is_worst_case for result in results)


def _describe_robust_column(results: Collection[Evaluation]) -> str:
    is_worst_case = results and _are_worst_cases(results)
    return "the white-box worst case" if is_worst_case else "measured under each row's attacks"


def _build_attack_cells(results: Collection[Evaluation], is_shown: bool) -> dict[str, TableCell]:
    """Build the columns that qualify a robust accuracy. They are columns because a CSV file has no caption."""
    if not is_shown:
        return {}
    return {
        "access": ", ".join(dict.fromkeys(result.threat["access"] for result in results)),
        "attacks": ", ".join(dict.fromkeys(name for result in results for name in result.headline_attacks)),
    }


def _create_metric(value: float | None, format_spec: str, scale: float = 1) -> Metric | None:
    return None if value is None else Metric(value, format_spec=format_spec, scale=scale)


def _format_failed_checks(*results: Evaluation) -> str:
    names = (check["name"] for result in results for check in result.checks if not check["passed"])
    return ", ".join(name.replace("_", " ") for name in dict.fromkeys(names))


def build_summary_table(results: Mapping[str, Evaluation]) -> Table:
    """Tabulate clean and robust accuracy, with one row per model name in `results`."""
    show_attacks = not _are_worst_cases(results.values())
    rows: list[dict[str, TableCell]] = [
        {
            "model": name,
            "threat": format_primary_threat(result),
            "images": _create_metric(result.samples, ",.0f"),
            **_build_figure_cells(
                [result],
                Metric(result.clean_accuracy, interval=result.clean_interval),
                Metric(result.robust_accuracy, interval=result.robust_interval),
            ),
            **_build_attack_cells([result], show_attacks),
            "inference, ms": _create_metric(result.inference_seconds, ",.2f", 1000),
            "failed checks": _format_failed_checks(result),
            "gates": format_outcome(result),
        }
        for name, result in results.items()
    ]
    caption = (
        f"{_name_figures(results.values())} in percent, with 95% intervals. "
        f"{_name_robust_columns(results.values()).capitalize()} is {_describe_robust_column(results.values())}."
    )
    return Table("summary", caption, rows)


def build_attack_table(results: Mapping[str, Evaluation]) -> Table:
    """Tabulate accuracy and cost, with one row per model, attack and eps."""
    rows: list[dict[str, TableCell]] = [
        {
            "model": name if len(results) > 1 else None,
            "attack": format_attack_name(row),
            "access": row["access"],
            "threat": format_threat(row["norm"], row["eps"]),
            **_build_figure_cells([result], None, Metric(row["robust_accuracy"])),
            "adversarial accuracy": Metric(row["accuracy"]) if result.labels == "given" else None,
            "median norm": _create_metric(row["median_size"], ".3g"),
            "passes": _create_metric(row["forward_passes"] + row["backward_passes"], ",.0f"),
            "seconds": _create_metric(row["seconds"], ",.1f"),
        }
        for name, result in results.items()
        for row in result.attacks
    ]
    return Table("attacks", f"{_name_figures(results.values())} in percent per attack.", rows)


def build_curve_table(result: Evaluation) -> Table:
    """Tabulate robust accuracy, with one row per eps."""
    rows: list[dict[str, TableCell]] = [
        {
            "threat": format_threat(result.threat["norm"], point["eps"]),
            **_build_figure_cells([result], None, Metric(point["robust_accuracy"], interval=point["robust_interval"])),
            **_build_attack_cells([result], not result.is_worst_case),
        }
        for point in result.curve
    ]
    return Table("curve", f"{result.robust_term.capitalize()} in percent per ε.", rows)


def build_class_table(results: Mapping[str, Evaluation]) -> Table:
    """Tabulate accuracy, with one row per model and class."""
    return _build_subset_table("classes", "class", results, lambda result: result.per_class)


def build_group_table(results: Mapping[str, Evaluation]) -> Table:
    """Tabulate accuracy, with one row per model and group of classes."""
    return _build_subset_table("groups", "group", results, lambda result: result.groups)


def _build_subset_table(
    table_name: str,
    column: str,
    results: Mapping[str, Evaluation],
    get_subsets: Callable[[Evaluation], Mapping[str, SubsetAccuracy]],
) -> Table:
    show_attacks = not _are_worst_cases(results.values())
    attack_cells = {model: _build_attack_cells([result], show_attacks) for model, result in results.items()}
    rows: list[dict[str, TableCell]] = [
        {
            "model": model if len(results) > 1 else None,
            column: name,
            "images": _create_metric(subset["samples"], ",.0f"),
            **_build_figure_cells(
                [result],
                Metric(subset["clean_accuracy"]),
                Metric(subset["robust_accuracy"], interval=subset["robust_interval"]),
            ),
            **attack_cells[model],
        }
        for model, result in results.items()
        for name, subset in get_subsets(result).items()
    ]
    return Table(table_name, f"{_name_figures(results.values())} in percent by {column}.", rows)


def build_provenance_table(results: Mapping[str, Evaluation]) -> Table:
    """Tabulate the date, the fingerprints and the versions of each result that recorded them."""
    rows: list[dict[str, TableCell]] = [
        {"model": name if len(results) > 1 else None, "property": key, "value": value}
        for name, result in results.items()
        if (provenance := result.provenance)
        for key, value in {
            "evaluated on": provenance["date"],
            "model fingerprint": provenance["model_fingerprint"],
            "data fingerprint": provenance["data_fingerprint"],
            "versions": ", ".join(f"{package} {version}" for package, version in provenance["versions"].items()),
            "hardware": result.hardware,
        }.items()
    ]
    return Table(
        "provenance", "What was evaluated. A fingerprint changes if the model, an image or a label does.", rows
    )


def build_evaluation_tables(results: Mapping[str, Evaluation]) -> list[Table]:
    """Build the tables `summary`, `attacks`, `classes` and `groups`, omitting empty ones."""
    builders = (build_summary_table, build_attack_table, build_class_table, build_group_table)
    return [table for build_table in builders if (table := build_table(results)).rows]


def build_sweep_tables(sweep: Sweep) -> list[Table]:
    """Build the tables `published` and `sweep`, omitting empty ones."""
    results = [result for row in sweep.rows for result in row.results.values()]
    threats, show_attacks = set(map(format_primary_threat, results)), not _are_worst_cases(results)
    sample_counts = " or ".join(f"{count:,}" for count in sorted({result.samples for result in results}))
    threat_suffix = f" at {min(threats)}" if len(threats) == 1 else ""
    robust_terms = " or ".join(sorted({result.robust_term for result in results})) or "robust accuracy"
    caption = (
        f"{_name_figures(results)} in percent on {sample_counts or 'the'} test images; "
        f"{_name_robust_columns(results)} is {_describe_robust_column(results)}{threat_suffix}. "
        f"± is the standard deviation over seeds. The difference in {robust_terms} is relative to the first row, "
        "with a paired 95% interval."
    )
    sweep_table = Table(
        "sweep", caption, [_build_sweep_row(row, len(threats) > 1, show_attacks) for row in sweep.rows if row.runs]
    )
    published_table = Table(
        "published",
        f"Accuracy in percent: as published, under the paper's protocol, and {_describe_robust_column(results)}. "
        f"{sweep.note}",
        [table_row for row in sweep.rows for table_row in _build_published_rows(row, show_attacks)],
    )
    return [table for table in (published_table, sweep_table) if table.rows]


def _build_sweep_row(row: SweepRow, include_threat: bool, show_attacks: bool) -> dict[str, TableCell]:
    results = list(row.results.values())
    evaluation_time = row.compute_mean(lambda result: result.seconds)
    inference_time = row.compute_mean(lambda result: result.inference_seconds)
    progress = f" ({len(results)} of {len(row.runs)} seeds done)" if results else ""
    return {
        "case": row.case,
        "cell": row.name,
        "threat": format_primary_threat(results[0]) if results and include_threat else None,
        **_build_figure_cells(results, row.clean, row.robust),
        "difference": row.difference,
        **_build_attack_cells(results, show_attacks),
        "training, s": _create_metric(row.training_seconds, ",.0f"),
        "evaluation, s": _create_metric(evaluation_time.value if evaluation_time else None, ",.0f"),
        "inference, ms": _create_metric(inference_time.value if inference_time else None, ",.2f", 1000),
        "failed checks": _format_failed_checks(*results),
        "gates": "; ".join(dict.fromkeys(map(format_outcome, results))),
        "status": None if row.status == "done" else ": ".join([row.status + progress, *row.errors[:1]]),
    }


def _build_published_rows(row: SweepRow, show_attacks: bool) -> Iterator[dict[str, TableCell]]:
    if not (row.published or row.protocol):
        return
    measurements = {"clean": row.clean, **row.protocol}
    for label in dict.fromkeys(["clean", *row.published, *measurements]):
        yield {
            "case": row.case,
            "cell": row.name,
            "attack": "none" if label == "clean" else label,
            "published": _create_metric(row.published.get(label), ".2f", 100),
            "paper's protocol": measurements.get(label),
            "robust" if show_attacks else "white-box": row.clean if label == "clean" else row.robust,
            **_build_attack_cells(row.results.values(), show_attacks),
            "note": "quoted as published; not run" if row.status == "quoted" else None,
        }
