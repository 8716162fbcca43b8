"""One phase of training: its plugins, its optimiser and its epochs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from robustkit.attacks.runner import AttackCapabilities
from robustkit.attacks.target import Target
from robustkit.attacks.threat import Threat
from robustkit.builders.data import open_dataset
from robustkit.builders.models import load_frozen_model
from robustkit.builders.plugin_modules import attach_plugins
from robustkit.data.classes import map_classes_to_outputs
from robustkit.data.loader import Batch, Loader
from robustkit.hooks.plugin import Plugin
from robustkit.models.compilation import CompiledModel
from robustkit.models.graphs.cache import supports_graphs
from robustkit.runtime.device import autotune_convolutions
from robustkit.runtime.errors import UserError
from robustkit.runtime.seeding import Seeds
from robustkit.training.captured_step import CapturedStep, StepGraphs
from robustkit.training.context import PhaseSpec, TrainingContext
from robustkit.training.head import HEAD_LR_FACTOR, get_body_parameters
from robustkit.training.learned_modules import LearnedModules
from robustkit.training.objective import Objective
from robustkit.training.optimization import compute_lr_factor, compute_warmup_factor, create_optimizer
from robustkit.training.step import StepContext, TrainingStep, TrainingUpdate
from robustkit.training.workload import MIN_FLOPS_TO_AUTOTUNE, MIN_FLOPS_TO_COMPILE, estimate_training_flops

__all__ = ["PhaseSpec", "TrainingContext", "TrainingPhase"]


class TrainingPhase:
    """Implements `hooks.contexts.Phase`, and runs the updates of the phase.

    The constructor attaches the plugins' modules to the model and calls each plugin's `start_phase`. It then finds
    their `learned_modules`, which are optimised with the model but are not part of it.

    Args:
        context: The objects that are common to all phases.
        spec: The plugins, epoch count and learning rate of this phase.

    Raises:
        UserError: If the model returns probabilities or has no trainable parameters, or the plugins conflict.
    """

    def __init__(self, context: TrainingContext, spec: PhaseSpec) -> None:
        self.model, self.device = context.model, context.device_config.device
        self.epochs, self.updates = spec.epochs, spec.epochs * context.updates_per_epoch
        self._context, self._spec = context, spec
        self._seeds = Seeds(context.config.seed, self.device).derive_seed("phase", spec.index)
        self.learned_modules = LearnedModules()
        self._step_context = self._build_step_context()
        self._head_update_count = 0 if spec.index else round((context.config.head_warmup or 0) * self.updates)
        self._body_parameters = get_body_parameters(self.model) if self._head_update_count else []
        self._initial_pass_count, self._has_attacked_before_resume = self._step_context.target.passes.forward, False
        for name in spec.plugins:
            with self._seeds.seed_global_rng("start", name):
                spec.plugins.call_hook(name, "start_phase", phase=self)
        self.learned_modules.collect_modules(spec.plugins, self._step_context.objective, self.model)
        context.distributed.broadcast_weights(self.learned_modules.to(self.device))
        self._optimizer = create_optimizer(self.model, context.config, context.device_config, self.learned_modules)
        self._graphs = StepGraphs(self._step_context.trained_modules, self.device) if self._is_capturable() else None

    def _is_capturable(self) -> bool:
        """Return True if steps can be captured. With `config.source` they cannot: examples are cached on the host."""
        plugins: list[Plugin | AttackCapabilities] = [*self._spec.plugins.values(), self._context.attack_runner.plugin]
        is_capturable = all(plugin.capturable for plugin in plugins)
        return supports_graphs(self.device) and not self._context.config.source and is_capturable

    def batches(self) -> Iterator[Batch]:
        for images, labels in self._context.train_loader.iterate_sequential_batches(self._context.batch_size):
            yield self._context.augment(images), labels

    def open_model(self, spec: str) -> Target:
        model = load_frozen_model(spec, self.model.spec, trust_code=self._context.trust_code).to(self.device)
        return Target(model, self._read_probe_images(), self._context.device_config, source=spec)

    def open_data(self, data: str) -> Loader:
        dataset = open_dataset(data, preferred_splits=("train",))
        images = self._context.extra_data_filter.select_images(dataset)
        output_indices = map_classes_to_outputs(dataset, self.model.spec.classes)
        # At the canvas size and not yet augmented, like the images that `training_batch` receives.
        return Loader(images.map_labels(output_indices), self._context.augment.decode_resize_crop, self.device)

    @property
    def has_only_clean_views(self) -> bool:
        """True if every loss stream takes only the logits of the clean images."""
        return all(set(stream.views) <= {"clean"} for group in self._step_context.objective.groups for stream in group)

    def _read_probe_images(self) -> Tensor:
        images, _ = self._context.train_loader.read_batch(np.arange(2))
        with self._seeds.seed_global_rng("examples"):
            return self._context.augment(images)

    def _build_step_context(self) -> StepContext:
        context, plugins = self._context, self._spec.plugins
        attach_plugins(self.model, plugins, self._seeds)
        self.model.to(self.device).train()
        context.distributed.broadcast_weights(self.model)
        live_target = Target(
            self.model,
            self._read_probe_images(),
            context.device_config,
            train_mode=context.config.attack.mode == "train",
            requires_gradient=True,
            detect_rare_randomness=False,
        )
        if live_target.traits.probabilities:
            raise UserError("The model returns probabilities. Training needs logits: remove its final softmax.")
        self.model.to(memory_format=live_target.traits.layout)
        objective = Objective.from_plugins(
            plugins, self.model, self._seeds, context.attack_runner.accepts_loss, context.attack_runner.name
        )
        forward: Callable[[Tensor], Tensor] = self.model
        if context.config.compile or (context.config.compile is None and self._gpu_flops >= MIN_FLOPS_TO_COMPILE):
            live_target.use_compiled_model(forward := CompiledModel(self.model))
        target = self.open_model(context.config.source) if context.config.source else live_target
        return StepContext(
            self.model,
            forward,
            objective,
            context.attack_runner,
            target,
            context.augment,
            context.device_config,
            live_target.traits.layout,
            context.distributed,
            self.learned_modules,
            has_masked_logits=live_target.traits.masked,
        )

    @cached_property
    def _gpu_flops(self) -> float:
        """The estimated FLOP count of the phase on this rank, or 0 if the device is not CUDA."""
        context = self._context
        if self.device.type != "cuda":
            return 0.0
        with self._seeds.seed_global_rng("flops"):
            flops_per_image = estimate_training_flops(
                self.model, self._read_probe_images(), context.attack_runner.plugin
            )
        return flops_per_image * self.updates * context.batch_size / context.distributed.world_size

    @property
    def has_attacked_live_model(self) -> bool:
        """True if any update so far used adversarial examples generated against the model being trained."""
        has_attacked = (
            self._has_attacked_before_resume or self._step_context.target.passes.forward > self._initial_pass_count
        )
        return has_attacked and not self._context.config.source

    def train_epoch(self, epoch: int, start_update: int = 0) -> Iterator[dict[str, Tensor]]:
        """Run the updates of one epoch.

        Args:
            epoch: The zero-based epoch index within the phase.
            start_update: The index within the epoch of the first update to run.

        Yields:
            The losses of each update by stream name, summed over all ranks.
        """
        context = self._context
        indices = context.iterate_microbatch_indices(self._seeds.derive_seed("order", epoch), start_update)
        microbatches = context.train_loader.iterate_batches(indices)
        for index in range(epoch * context.updates_per_epoch + start_update, (epoch + 1) * context.updates_per_epoch):
            losses = self.apply_update(
                self.create_update([next(microbatches) for _ in range(context.config.accumulate)], index, epoch)
            )
            context.distributed.all_reduce_sum_(list(losses.values()))
            context.distributed.average_buffers(self._step_context.trained_modules)
            yield losses

    def compute_learning_rate(self, index: int) -> float:
        """Return the learning rate of the update at `index` within the phase."""
        peak_lr = self._spec.lr * (HEAD_LR_FACTOR if index < self._head_update_count else 1)
        return peak_lr * compute_lr_factor(self._context.config, index, self.updates)

    def create_update(self, batches: Sequence[Batch], index: int = 0, epoch: int = 0) -> TrainingUpdate:
        """Pass each microbatch through the `training_batch` hooks, and create its step.

        Args:
            batches: This rank's microbatches, not yet augmented.
            index: The update index within the phase, which determines the seeds and the warmed-up ε.
            epoch: The zero-based epoch index within the phase.

        Returns:
            The update to pass to `apply_update`. No view or gradient has been computed yet.
        """
        context = self._context
        warmup_fraction = 0.0 if self._spec.index else context.config.eps_warmup
        eps = context.threat.eps * compute_warmup_factor(index, self.updates, warmup_fraction)
        threat, progress = Threat(context.threat.norm, eps), index / max(self.updates, 1)
        seeds = self._seeds.derive_seed("update", index)
        steps = []
        if self._graphs:
            self._graphs.cache.discard_stale_graphs()
        create_step = partial(CapturedStep, self._graphs) if self._graphs else TrainingStep
        for microbatch_index, (images, labels) in enumerate(batches):
            step_seeds = seeds.derive_seed(context.distributed.rank, microbatch_index)
            for name in self._spec.plugins.list_implementers("training_batch"):
                with step_seeds.seed_global_rng("batch", name):
                    images, labels = self._spec.plugins.call_hook(name, "training_batch", images=images, labels=labels)
            steps.append(create_step(self._step_context, images, labels, threat, step_seeds, progress))
        return TrainingUpdate(self._step_context, steps, context.batch_size, index, epoch)

    def apply_update(self, update: TrainingUpdate) -> dict[str, Tensor]:
        """Compute the gradients and step the optimiser, inside the `around_update` hooks.

        Args:
            update: The result of `create_update`.

        Returns:
            This rank's contribution to each stream's loss, by stream name.
        """
        plugins, seeds = self._spec.plugins, self._seeds.derive_seed("update", update.index)
        for group in self._optimizer.param_groups:
            group["lr"] = self.compute_learning_rate(update.index)
        with ExitStack() as stack:
            if self._gpu_flops >= MIN_FLOPS_TO_AUTOTUNE:
                stack.enter_context(autotune_convolutions())
            for name in plugins.list_implementers("around_update"):
                stack.enter_context(seeds.seed_global_rng("around", name))
                stack.enter_context(plugins.call_hook(name, "around_update", update=update))
            losses = update.backward()
            for parameter in self._body_parameters if update.index < self._head_update_count else ():
                parameter.grad = None
            self._optimizer.step()
        return losses

    def get_inference_model(self) -> nn.Module:
        """Return the model to validate and save: the last one that a plugin supplies, or else the trained one."""
        plugins = self._spec.plugins
        supplied_models = [
            plugins.call_hook(name, "inference_model") for name in plugins.list_implementers("inference_model")
        ]
        return supplied_models[-1] if supplied_models else self.model

    def state_dict(self) -> dict[str, Any]:
        plugin_states = {name: plugin.state_dict() for name, plugin in self._spec.plugins.items()}
        return {
            "model": self.model.state_dict(),
            "optimizer": self._optimizer.state_dict()["state"],
            "plugins": plugin_states,
            "learned_modules": self.learned_modules.state_dict(),
            "attacked_live_model": self.has_attacked_live_model,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        if "learned_modules" in state:
            self.learned_modules.load_state_dict(state["learned_modules"])
        # Load only the per-parameter state: options such as `fused` depend on the device, which may have changed.
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["optimizer"]})
        self._has_attacked_before_resume = state["attacked_live_model"]
        for name, plugin in self._spec.plugins.items():
            plugin.load_state_dict(state["plugins"][name])
