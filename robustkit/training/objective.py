"""Combines the views and loss streams that plugins declare into one training loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from robustkit.hooks.registry import PluginManager
from robustkit.hooks.streams import Stream, View
from robustkit.models.classifier import Classifier
from robustkit.runtime.errors import UserError, format_suggestion
from robustkit.runtime.seeding import Seeds

BASE_VIEWS = (
    View("clean", lambda step: step.augmented(), at_inference=True),
    View("adversarial", lambda step: step.attack(step.clean), at_inference=True),
)


BASE_STREAMS = (Stream.cross_entropy("clean"), Stream.cross_entropy("adversarial"))


@dataclass(frozen=True)
class Objective:
    """The training loss: all views and loss streams of a phase."""

    views: Mapping[str, View]
    groups: Sequence[Sequence[Stream]]
    """Streams that read the same logits, directly or transitively. Each group has a separate backward pass."""

    @classmethod
    def from_plugins(
        cls, plugins: PluginManager, model: Classifier, seeds: Seeds, attack_accepts_loss: bool, attack_name: str
    ) -> Objective:
        """Collect the views and streams that `plugins` declare.

        Args:
            plugins: The plugins of the phase.
            model: The classifier, with the plugins' modules attached.
            seeds: Seeds the global generators during each plugin's hooks.
            attack_accepts_loss: True if the training attack accepts a custom loss.
            attack_name: The name of the training attack, for error messages.

        Returns:
            The objective. It includes `BASE_STREAMS` unless a plugin replaces the base loss.

        Raises:
            UserError: If a view or stream name is declared twice, a stream reads an undeclared view, or a view
                requires a custom loss that the attack does not accept.
        """
        views = {view.name: view for view in BASE_VIEWS}
        streams = [] if any(plugin.objective for plugin in plugins.values()) else list(BASE_STREAMS)
        declared_by = {("stream", stream.name): "the base loss" for stream in streams}

        def register_name(category: str, name: str, plugin_name: str) -> None:
            if (category, name) in declared_by:
                raise UserError(
                    f"Both '{declared_by[category, name]}' and '{plugin_name}' supply a {category} named '{name}'."
                )
            declared_by[category, name] = plugin_name

        for name in plugins:
            with seeds.seed_global_rng("declare", name):
                plugin_views = None
                if name not in model.front:
                    plugin_views = plugins.call_hook(name, "input_transform", image_shape=model.spec.image_shape)
                plugin_streams = plugins.call_hook(name, "loss_stream", model=model)
            for view in plugin_views or ():
                register_name("view", view.name, name)
                if view.sets_attack_loss and not attack_accepts_loss:
                    raise UserError(
                        f"Plugins '{name}' and '{attack_name}' conflict: the view '{view.name}' requires a custom "
                        f"attack loss, which '{attack_name}' does not accept."
                    )
                views[view.name] = view
            for stream in plugin_streams or ():
                register_name("stream", stream.name, name)
                streams.append(stream)
        for stream in streams:
            for view_name in stream.views:
                if view_name not in views:
                    raise UserError(
                        f"Plugin '{declared_by['stream', stream.name]}' needs a view named '{view_name}'. "
                        f"{format_suggestion(view_name, views)}"
                    )
        return cls(views, _group_streams(streams))


def _group_streams(streams: Sequence[Stream]) -> list[list[Stream]]:
    """Partition `streams` into connected components, where two streams are connected if they read a common view."""
    groups: list[list[Stream]] = []
    for stream in streams:
        overlapping_groups = [
            group for group in groups if any(set(stream.views) & set(other_stream.views) for other_stream in group)
        ]
        merged_streams = [other_stream for group in overlapping_groups for other_stream in group]
        groups = [*(group for group in groups if group not in overlapping_groups), [*merged_streams, stream]]
    return groups
