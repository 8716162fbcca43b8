"""Converts cells into training and evaluation tasks, deduplicates them by key, and validates them before any runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from robustkit.builders.config import build_config, select_plugin_tables
from robustkit.builders.data import open_dataset
from robustkit.builders.model_definitions import resolve_model
from robustkit.builders.models import load_frozen_model
from robustkit.config import layers
from robustkit.config.applicability import InertSetting, find_inert_evaluation_settings, reject_inert_settings
from robustkit.config.fields import resolve_if_path
from robustkit.config.layers import Settings
from robustkit.config.runs import resolve_model_name
from robustkit.config.schema import SETTINGS_EXCLUDED_FROM_TASK_KEY, UNDEFENDED, EvalConfig, PhaseConfig, TrainConfig
from robustkit.config.shipped import BASELINE_PLUGINS, DEFAULT_DATA, DEFAULT_MODEL
from robustkit.data.classes import is_imagenet
from robustkit.data.splits import TrainingSplits
from robustkit.evaluation.inputs import prepend_input_transforms
from robustkit.evaluation.protocols import build_protocol_runners, build_white_box_runners
from robustkit.hooks.plugin import Plugin
from robustkit.hooks.protocol_spec import load_protocol_spec
from robustkit.hooks.registry import PluginManager, create_plugin
from robustkit.models.classifier import Classifier
from robustkit.runtime import user_code
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.distributed import DistributedContext
from robustkit.runtime.errors import UserError, format_suggestion
from robustkit.runtime.seeding import Seeds
from robustkit.sweeps.cells import Cell, SweepTable, list_cell_plugins
from robustkit.sweeps.identity import TaskHasher
from robustkit.sweeps.tasks import EvaluationTask, TrainingTask
from robustkit.training.phase import TrainingPhase
from robustkit.training.preparation import extract_attack_plugin, prepare_training
from robustkit.training.request import build_train_config, find_inert_settings
from robustkit.training.trainer import validate_phases

_IMAGE_SETTINGS = ("data", "size", "channels", "normalize", "mean", "std")
_INHERITED_FROM_CELL = (*_IMAGE_SETTINGS, "norm", "eps", "limit", "split_seed", "precision", "device")
"""The settings that an auxiliary training (`@NAME`) takes from the cell that refers to it."""
_INHERITED_FROM_FLAGS = ("model", "epochs", "batch_size", "attack")
"""The flags that also apply to auxiliary trainings, so that scaling a sweep down scales them down too."""


@dataclass
class Planner:
    """Parses each cell's settings into typed configs, and names each task by a hash of its inputs."""

    store: Path
    sweep_table: SweepTable
    flags: Settings
    trust_code: bool
    used_plugins: set[str] = field(default_factory=set)
    """The plugins of all cells planned so far. Those of an evaluation are recorded as `eval.NAME`."""

    def __post_init__(self) -> None:
        self._open_dataset, self._splits = cache(open_dataset), dict[tuple[object, ...], TrainingSplits]()
        self._hasher, self._validated_keys = TaskHasher(self.store, self._open_dataset), set[str]()
        self._inert_by_cell: list[dict[str, InertSetting]] = []
        self._has_imagenet_classes = cache(lambda data: is_imagenet(self._open_dataset(_resolve_path(data)).classes))

    def plan_cell(self, cell: Cell, seed_offset: int) -> EvaluationTask:
        """Create the tasks for one seed of a cell.

        Args:
            cell: The cell.
            seed_offset: The number to add to the cell's `seed`. The tasks are validated only for offset 0.

        Returns:
            The evaluation task, which refers to the training tasks.

        Raises:
            UserError: The cell's settings are invalid. The message names the cell.
        """
        with _prefix_errors(cell):
            train_settings = {key: value for key, value in cell.settings.items() if key != "eval"}
            config, dependencies = self._build_train_config(train_settings)
            seed = config.seed + seed_offset
            training = self._plan_training(config.model_copy(update={"seed": seed}), dependencies)
            eval_defaults = {
                "limit": min(filter(None, (config.limit, config.test_images)), default=None),
                "seed": seed,
                "attacks": config.test_attacks,
                "source": config.source,
                "precision": config.precision,
            }
            eval_settings = layers.expand_dotted_keys(eval_defaults)
            eval_settings |= layers.expand_dotted_keys(cell.settings.get("eval", {}))
            task = self._plan_evaluation(training, config, eval_settings, train_settings)
            if not seed_offset:
                self._validate_task(task, config)
                self._record_inert_settings(config, task.config, cell.settings)
            return task

    def _record_inert_settings(self, config: TrainConfig, eval_config: EvalConfig, settings: Settings) -> None:
        inert = find_inert_settings(config, {key: value for key, value in settings.items() if key != "eval"})
        inert = {key: inert[key] for key in inert.keys() & TrainConfig.model_fields.keys() - {"test_attacks"}}
        if "attacks" in settings.get("eval", {}):
            inert["test_attacks"] = InertSetting("because eval.attacks replaces it. Remove that", ("attacks",))
        self._inert_by_cell.append(inert | find_inert_evaluation_settings(eval_config, has_run=True))

    def _build_train_config(self, settings: Settings) -> tuple[TrainConfig, list[TrainingTask]]:
        """Validate `settings`, replacing each `@NAME` and any unavailable pretrained weights with a training task."""
        plugin_names, dependencies = list_cell_plugins(settings), list[TrainingTask]()
        self.used_plugins |= plugin_names
        relevant_settings = {
            key: value
            for key, value in settings.items()
            if key in (*TrainConfig.model_fields, *plugin_names) or not isinstance(value, dict)
        }
        resolved_settings = self._resolve_model_references(relevant_settings, settings, dependencies)
        is_pretrained = TrainConfig.parse({"pretrained": settings.get("pretrained", False)}).pretrained
        if not _has_pretrained_weights(settings) and is_pretrained:
            resolved_settings |= {
                "pretrained": False,
                "init": self._resolve_model_references("@model", settings, dependencies),
            }
        # A dependency's run may not exist yet, so `init` is withheld from `build_train_config`, which opens it.
        is_init_planned = any(str(task.directory) == resolved_settings.get("init") for task in dependencies)
        init = resolved_settings.pop("init") if is_init_planned else None
        if init:  # The name of the model must not imply pretrained weights.
            resolved_settings.setdefault("pretrained", False)
        config = extract_attack_plugin(build_train_config(layers.expand_dotted_keys(resolved_settings), {}, {}))
        return config.model_copy(update={"init": init or config.init}), dependencies

    def _resolve_model_references(self, value: Any, cell_settings: Settings, dependencies: list[TrainingTask]) -> Any:
        """Replace each `@NAME` in `value` with a pretrained model, or with a task that is added to `dependencies`."""
        if isinstance(value, dict):
            return {
                key: self._resolve_model_references(item, cell_settings, dependencies) for key, item in value.items()
            }
        if not (isinstance(value, str) and value.startswith("@")):
            return value
        name, model = value[1:], cell_settings.get("model", DEFAULT_MODEL)
        inherited_settings = {key: cell_settings[key] for key in _INHERITED_FROM_CELL if key in cell_settings}
        flags: Settings = {key: self.flags[key] for key in _INHERITED_FROM_FLAGS if key in self.flags}
        if name in self.sweep_table.models:
            settings = layers.merge_layers(
                inherited_settings, layers.expand_dotted_keys(self.sweep_table.models[name]), flags
            )
        else:
            has_weights = _has_pretrained_weights(cell_settings)
            if has_weights and self._has_imagenet_classes(cell_settings.get("data", DEFAULT_DATA)):
                return model if name == "model" else name
            # Standard training on the cell's data substitutes for ImageNet weights, with one seed per name.
            settings = (
                inherited_settings | flags | {"model": model, "plugins": BASELINE_PLUGINS, "pretrained": has_weights}
            )
            settings["seed"] = 0 if name == "model" else Seeds(0).derive_seed(name).value % 2**31
        dependencies.append(self._plan_training(*self._build_train_config(settings)))
        return str(dependencies[-1].directory)

    def _plan_training(self, config: TrainConfig, dependencies: list[TrainingTask]) -> TrainingTask:
        """Normalise `config`, so that equivalent configs have equal keys, and create its task."""
        earlier_phases, phases = None, config.phases or (PhaseConfig(),)
        if len(phases) > 1:
            earlier_phases = self._plan_training(config.model_copy(update={"phases": phases[:-1]}), dependencies)
        else:  # A single phase is equivalent to the same settings at the top level.
            phase = phases[0].model_dump(exclude_none=True) | {"plugins": (*config.plugins, *phases[0].plugins)}
            config = config.model_copy(update=phase | {"phases": ()})
        paths = {key: _resolve_path(path) for key in ("data", "weights", "init") if (path := getattr(config, key))}
        config = config.model_copy(
            update={
                **paths,
                "plugins": tuple(sorted(set(config.plugins))),
                "model": resolve_model(config.model).name,
                "source": config.source and resolve_model_name(config.source),
                "test_images": 0,
                "test_attacks": (),
                "options": {
                    name: config.options[name] for name in config.list_plugin_names() if name in config.options
                },
            }
        )
        plugins = {
            name: create_plugin(name, config.options.get(name, {}), training=True)
            for name in config.list_plugin_names()
        }
        referenced_strings = set(user_code.iterate_strings(dict(config)))
        return TrainingTask(
            self.store / "trainings" / self._compute_task_key(config, plugins),
            config,
            tuple(task for task in dependencies if str(task.directory) in referenced_strings),
            earlier_phases,
        )

    def _plan_evaluation(
        self, training: TrainingTask, train_config: TrainConfig, eval_settings: Settings, train_settings: Settings
    ) -> EvaluationTask:
        dependencies: list[TrainingTask] = []
        trained_options = {name: train_config.options.get(name, {}) for name in train_config.list_plugin_names()}
        del trained_options[train_config.attack.name]
        resolved_settings = self._resolve_model_references(eval_settings, train_settings, dependencies)
        config = build_config(EvalConfig, {"norm": train_config.norm} | resolved_settings, {}, trained_options)
        self.used_plugins |= {
            f"eval.{name}" for name in (*config.list_plugin_names(), *config.options, *trained_options)
        }
        if config.source and config.source != UNDEFENDED:
            config = config.model_copy(update={"source": resolve_model_name(config.source)})
        if "data" in config.model_fields_set:
            config = config.model_copy(update={"data": _resolve_path(config.data)})
        elif "data" in train_config.model_fields_set:  # The run may be from before the data set was moved.
            config = config.model_copy(update={"data": training.config.data})
        plugins = {
            name: create_plugin(name, trained_options.get(name, {}) | config.options.get(name, {}))
            for name in dict.fromkeys([*config.list_plugin_names(), *config.options])
        }
        key = self._compute_task_key(config, plugins, training.directory.name)
        return EvaluationTask(self.store / "evaluations" / key, config, training, tuple(dependencies))

    def _compute_task_key(
        self, config: TrainConfig | EvalConfig, plugins: Mapping[str, Plugin], training_key: str = ""
    ) -> str:
        # Each plugin's complete options replace `config.options`, so that stating a default does not change the key.
        options = {name: PluginManager({name: plugin}).dump_options()[name] for name, plugin in plugins.items()}
        inputs = config.model_dump(mode="json", exclude={*SETTINGS_EXCLUDED_FROM_TASK_KEY, "options"})
        if "data" not in config.model_fields_set and isinstance(config, EvalConfig):
            del inputs["data"]  # The run supplies it.
        inputs |= options | {"of": training_key}
        if isinstance(config, TrainConfig) and (fingerprint := resolve_model(config.model).fingerprint):
            inputs["fingerprint"] = fingerprint
        return self._hasher.compute_key(inputs, plugins)

    def _validate_task(self, task: EvaluationTask, train_config: TrainConfig) -> None:
        """Build the model, the loss and the attacks on the CPU, skipping whatever needs a dependency's run."""
        if task.is_finished() or task.directory.name in self._validated_keys:
            return
        self._validated_keys.add(task.directory.name)
        planned_runs = {str(dependency.directory) for dependency in (*task.training.dependencies, *task.dependencies)}
        init = None if train_config.init in planned_runs else train_config.init
        split_key = task.training.config.data, train_config.split_seed, init, train_config.weights
        setup = prepare_training(
            train_config.model_copy(update={"init": init}),
            None,
            None,
            DeviceConfig.from_settings("cpu", "fp32"),
            DistributedContext(),
            self.trust_code,
            dataset=self._open_dataset(task.training.config.data),
            splits=self._splits.get(split_key),
        )
        self._splits[split_key] = setup.splits
        validate_phases(setup.context, setup.phase_specs)
        if not task.training.dependencies:
            for phase_spec in setup.phase_specs:
                TrainingPhase(setup.context, phase_spec)
        self._validate_evaluation(task.config, setup.context.model, train_config, planned_runs)

    def _validate_evaluation(
        self, config: EvalConfig, model: Classifier, train_config: TrainConfig, planned_runs: set[str]
    ) -> None:
        build_white_box_runners(config.attacks, config.options, config.norm)
        prepend_input_transforms(model, config)
        if config.protocol:
            build_protocol_runners(config)
            has_source = config.source or train_config.init or train_config.pretrained
            if load_protocol_spec(config.protocol).is_transfer and not has_source:
                raise UserError(f"The {config.protocol} protocol attacks a frozen model. Name it with --source.")
        if config.source and config.source not in (*planned_runs, UNDEFENDED):
            load_frozen_model(config.source, model.spec, trust_code=self.trust_code)

    def check_inert_settings(self, settings: Settings, upper_settings: Settings | None = None) -> None:
        """Raise a UserError if one of `settings` is inert in every planned cell, unless due to `upper_settings`."""
        first_cell_settings, *others = self._inert_by_cell or [{}]
        inert = {
            key: reason
            for key, reason in first_cell_settings.items()
            if all(key in cell_settings for cell_settings in others)
        }
        upper_keys = [*upper_settings, *upper_settings.get("eval", {})] if upper_settings else []
        reject_inert_settings(inert, settings.get("eval", {}) | settings, upper_keys)

    def check_file_options(self, settings: Settings) -> None:
        """Raise a UserError if a config file's `settings` have a table for an unknown plugin, or an unknown option."""
        non_plugin_keys = (*TrainConfig.model_fields, "eval", "sweep")
        tables = {
            key: value for key, value in settings.items() if isinstance(value, dict) and key not in non_plugin_keys
        }
        select_plugin_tables(tables, self.used_plugins, explicit_names=())

    def check_unused_options(self, settings: Settings) -> None:
        """Raise a UserError if `settings` has options for a plugin that no planned cell uses."""
        table_names = {key for key, value in settings.items() if isinstance(value, dict)}
        table_names -= {*TrainConfig.model_fields, "eval"}
        eval_settings = layers.expand_dotted_keys(settings.get("eval", {}))
        table_names |= {f"eval.{key}" for key in eval_settings.keys() - EvalConfig.model_fields.keys()}
        if unused_names := table_names - self.used_plugins:
            name = min(unused_names)
            is_eval_plugin = f"eval.{name}" in self.used_plugins
            advice = f"Write eval.{name}.OPTION." if is_eval_plugin else format_suggestion(name, self.used_plugins)
            raise UserError(f"Options are set for '{name}', which no cell uses. {advice}")


def _has_pretrained_weights(settings: Settings) -> bool:
    return resolve_model(settings.get("model", DEFAULT_MODEL)).has_pretrained_weights


def _resolve_path(path: str) -> str:
    return path if path == DEFAULT_DATA else resolve_if_path(path)


@contextmanager
def _prefix_errors(cell: Cell) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In the cell '{', '.join(filter(None, (cell.case, cell.name)))}': {error}") from None
