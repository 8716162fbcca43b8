"""The run directory, which holds the config, weights, checkpoint and metrics of one training."""

import json
import platform
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from robustkit.config.layers import Settings, read_toml
from robustkit.config.schema import CODE_KEY, TrainConfig
from robustkit.config.serialization import is_stored_config, read_stored_config
from robustkit.runtime import outputs, user_code
from robustkit.runtime.entry_points import format_package, get_entry_point, list_entry_points
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import PathLike, read_json, read_json_object, write_json, write_text

FORMAT_VERSION = 2
_RECORD_FILE = "split.safetensors"


def collect_versions(plugins: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the versions of Python, the main libraries and `plugins`, which maps plugin names to their options."""
    libraries = {name: version(name) for name in ("robustkit-torch", "torch", "timm", "numpy")}
    packages = {
        name: options.get(CODE_KEY) or format_package(get_entry_point(name)) for name, options in plugins.items()
    }
    return {"python": platform.python_version(), **libraries, "plugins": packages}


def check_format_version(path: Path, stored_version: object, supported_version: int) -> None:
    """Raise a UserError if `stored_version`, read from `path`, is not from 1 to `supported_version`."""
    if stored_version not in range(1, supported_version + 1):
        raise UserError(
            f"{path} has format {stored_version}, and this robustkit reads formats up to {supported_version}. "
            "Upgrade robustkit."
        )


@dataclass(frozen=True)
class Run:
    """A run directory. Use `open` to validate an existing one."""

    path: Path

    @classmethod
    def open(cls, path: PathLike) -> "Run":
        """Open an existing run. From then on the command imports only code that the user named or trusts.

        Raises:
            UserError: `path` is not a run directory, or has an unsupported format version.
        """
        run = cls(Path(path).expanduser().resolve())
        if not run.exists():
            raise UserError(f"{path} is not a run directory: it has no run.json.")
        run.read_format_version()
        user_code.mark_origin_untrusted(run.path)
        return run

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def read_format_version(self) -> int:
        """Return the format version, or raise a UserError if it is unsupported."""
        stored_version = self.read_json("run").get("format", 0)
        check_format_version(self.path, stored_version, FORMAT_VERSION)
        return int(stored_version)

    @property
    def record_path(self) -> Path:
        """The content identities of the run's images. A run of format 1 has no such file."""
        return self.path / _RECORD_FILE

    @property
    def config_path(self) -> Path:
        return self.path / "config.toml"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "resume.pt"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    def get_weights_path(self, checkpoint: str) -> Path:
        """Return the path of the `best` or `last` weights."""
        return self.path / f"{checkpoint}.safetensors"

    def get_weight_paths(self) -> list[Path]:
        return [self.get_weights_path("best"), self.get_weights_path("last")]

    def read_json(self, name: str) -> dict[str, Any]:
        return read_json_object(self.path / f"{name}.json")

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.path / f"{name}.json", content)

    def read_config(self) -> Settings:
        return read_stored_config(self.config_path, TrainConfig)

    def read_events(self, event_type: str) -> list[dict[str, Any]]:
        """Return the entries of `metrics.jsonl` whose `event` is `event_type`, such as `epoch` or `test`."""
        return (
            [event for event in read_json(self.metrics_path) if event["event"] == event_type]
            if self.metrics_path.exists()
            else []
        )

    def describe_unfinished_training(self) -> str | None:
        """Return a sentence that says where training stopped, or None if it finished its last epoch."""
        config, events = read_toml(self.config_path), self.read_events("epoch")
        epoch_counts = [phase.get("epochs", config.get("epochs")) for phase in config.get("phases") or [{}]]
        phase, epoch = (events[-1]["phase"], events[-1]["epoch"]) if events else (1, 0)
        if not events or (phase, epoch) >= (len(epoch_counts), epoch_counts[-1]):
            return None
        phase_text = f" in phase {phase} of {len(epoch_counts)}" if len(epoch_counts) > 1 else ""
        return (
            f"The run is unfinished: its weights are from at most epoch {epoch} of {epoch_counts[phase - 1]}"
            f"{phase_text}. Finish it with `train --resume`."
        )

    def write_metrics(self, events: Iterable[Mapping[str, Any]]) -> None:
        write_text(self.metrics_path, "".join(json.dumps(event) + "\n" for event in events))

    def require_plugins(self, plugins: Iterable[str]) -> None:
        """Raise a UserError naming the package to install if one of `plugins` is no longer installed."""
        packages = self.read_json("run")["versions"]["plugins"]
        for name in packages.keys() & set(plugins):
            package, _, package_version = packages[name].partition(" ")
            if package_version[:1].isdecimal() and name.partition(":")[0] not in list_entry_points():
                requirement = shlex.quote(f"{package}=={package_version}")
                raise UserError(
                    f"The run {self.path} needs the plugin '{name}', which is not installed. It came from the package "
                    f"{requirement}: install that with pip, from a source that you trust."
                )


def is_run_directory(directory: Path) -> bool:
    return Run(directory).read_json("run").keys() >= {"format", "versions", "model"}


def is_unstarted_run_directory(directory: Path) -> bool:
    """Return True if `directory` holds at most the files that `train` writes before run.json."""

    def is_split_file(path: Path) -> bool:
        split = read_json_object(path)
        return split.keys() <= {"validation", "test"} and all(isinstance(ids, list) for ids in split.values())

    def is_record_file(path: Path) -> bool:
        with path.open("rb") as file:
            header = file.read(512)
        return all(key in header for key in (b'"hashes":', b'"roles":', b'"thumbnails":'))

    initial_files = {"config.toml": is_stored_config, "split.json": is_split_file, _RECORD_FILE: is_record_file}
    return outputs.is_unused_directory(directory, initial_files)


def resolve_model_name(spec: str) -> str:
    """Make the path in `spec` absolute if it names a run, a file or a factory. Return any other name unchanged."""
    path = Path(spec).expanduser()
    if path.is_file():  # A link keeps its name, whose suffix may select the model source.
        return str(path.parent.resolve() / path.name)
    return str(path.resolve()) if Run(path).exists() else user_code.resolve_code_spec(spec)
