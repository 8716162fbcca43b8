"""Builds attack runners from plugin names."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from robustkit.attacks.runner import AttackRunner
from robustkit.hooks.plugin import Attack
from robustkit.hooks.registry import PluginManager, create_plugin
from robustkit.runtime.errors import UserError


def build_attack_runner(name: str, options: Mapping[str, Any], norm: str, *, training: bool = False) -> AttackRunner:
    """Create the attack plugin `name` and wrap it in a runner.

    Args:
        name: The plugin's name, optionally with a variant.
        options: The plugin's options.
        norm: The norm that the attack must support.
        training: Use the plugin's `training_options` as defaults.

    Returns:
        The runner.

    Raises:
        UserError: The plugin is missing, is not an attack, rejects `options` or does not support `norm`.
    """
    plugin = create_plugin(name, options, training=training)
    if not isinstance(plugin, Attack):
        raise UserError(f"The plugin '{name}' is not an attack. `robustkit plugins list` shows the attacks.")
    if norm not in plugin.norms:
        raise UserError(f"The attack '{name}' supports norm {' or '.join(plugin.norms)}; got {norm}.")
    manager = PluginManager({name: plugin})
    accepts_loss = manager.accepts_argument(name, "attack", "loss")
    return AttackRunner(
        name, plugin, manager.dump_options()[name], accepts_loss, partial(manager.call_hook, name, "attack")
    )
