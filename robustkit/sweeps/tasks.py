"""The units of work in a sweep. Each task writes to a directory that is named by its key."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from robustkit.config.schema import EvalConfig, TrainConfig
from robustkit.evaluation.result import EVALUATION_FILE


@dataclass(frozen=True)
class TrainingTask:
    directory: Path
    config: TrainConfig
    dependencies: tuple[TrainingTask, ...] = ()
    """The auxiliary trainings that `config` refers to, such as a teacher."""
    earlier_phases: TrainingTask | None = None
    """The same training without its last phase."""

    @property
    def completion_marker(self) -> Path:
        return self.directory / "finished"

    def is_finished(self) -> bool:
        return self.completion_marker.exists()


@dataclass(frozen=True)
class EvaluationTask:
    directory: Path
    config: EvalConfig
    training: TrainingTask
    """The training whose run is evaluated."""
    dependencies: tuple[TrainingTask, ...] = ()
    """The auxiliary trainings that `config` refers to, such as a transfer source."""

    def is_finished(self) -> bool:
        return (self.directory / EVALUATION_FILE).exists()
