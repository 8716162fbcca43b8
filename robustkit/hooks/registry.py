"""Loads plugins by name, and calls their hooks."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import permutations
from typing import TYPE_CHECKING, Any

import pluggy

from robustkit.config.schema import CODE_KEY, IN_MEMORY
from robustkit.hooks.plugin import Attack, Plugin
from robustkit.hooks.specs import Hooks
from robustkit.hooks.unpackaged import import_plugin_class
from robustkit.runtime.entry_points import (
    PLUGIN_GROUP,
    format_package,
    get_entry_point,
    list_entry_points,
    load_entry_point,
)
from robustkit.runtime.errors import UserError, format_suggestion

if TYPE_CHECKING:
    from robustkit.runtime.seeding import Seeds

HOOK_NAMES = tuple(name for name in vars(Hooks) if not name.startswith("_"))
SOURCE_FLAGS = {"data_source": "--data", "model_source": "--model"}
"""For each source hook, the flag whose value it opens."""


def find_installed_name(plugin: Plugin) -> str | None:
    """Return the entry-point name of the class of `plugin`, or None if it is not installed."""
    import_path = f"{type(plugin).__module__}:{type(plugin).__qualname__}"
    return next((name for name, candidates in list_entry_points().items() if candidates[0].value == import_path), None)


def load_plugin_class(name: str, options: Mapping[str, Any] | None = None) -> type[Plugin]:
    """Import the class of a plugin.

    Args:
        name: The plugin's name, optionally with a variant: `name:variant`.
        options: Its options. If they have the key `code`, the class comes from that file or object.

    Returns:
        The class.

    Raises:
        UserError: The plugin is missing, fails to import, is not a subclass of `Plugin`, or is a source.
    """
    if code := (options or {}).get(CODE_KEY):
        plugin_class = import_plugin_class(name, code)
    else:
        plugin_class = load_entry_point(name)
        if not (isinstance(plugin_class, type) and issubclass(plugin_class, Plugin)):
            package = format_package(get_entry_point(name))
            raise UserError(f"Plugin '{name}' of {package} is not a subclass of robustkit.Plugin.")
    if hook := _find_source_hook(plugin_class):
        raise UserError(
            f"'{name}' is a {hook.replace('_', ' ')}, so it cannot be selected as a plugin. Install it in the "
            f"entry-point group robustkit.{hook}s, and pass a value that it recognises to {SOURCE_FLAGS[hook]}."
        )
    return plugin_class


def create_plugin(name: str, options: Mapping[str, Any], *, training: bool = False) -> Plugin:
    """Instantiate a plugin with validated options.

    Args:
        name: The plugin's name, optionally with a variant: `name:variant`.
        options: Its options, and under the key `code` its file or object if it is not installed.
        training: Use an attack's `training_options` as defaults.

    Returns:
        A new instance.

    Raises:
        UserError: `load_plugin_class` fails, or `options` are invalid.
    """
    plugin_class, code = load_plugin_class(name, options), options.get(CODE_KEY)
    options = {key: value for key, value in options.items() if key != CODE_KEY}
    if isinstance(code, Plugin):
        options = code.options.model_dump(exclude_unset=True) | options
    if training and issubclass(plugin_class, Attack):
        options = {**plugin_class.training_options, **options}
    if variant := name.partition(":")[2]:
        options = {**options, "variant": variant}
    parsed_options = plugin_class.get_options_class().parse(options, prefix=f"{name}.")
    if isinstance(code, Plugin):
        # A shallow copy shares mutable attributes with the caller's object, and leaves that object's options unchanged.
        plugin = copy.copy(code)
        plugin.options = parsed_options
    else:
        plugin = plugin_class(**dict(parsed_options))
    plugin.code = IN_MEMORY if isinstance(code, Plugin) else code
    return plugin


class PluginManager(Mapping[str, Plugin]):
    """Maps names to plugins in order of application, and calls their hooks through a private pluggy manager.

    Args:
        plugins: The plugins by name, in any order.

    Raises:
        UserError: Two plugins conflict, or a hook implementation does not match its specification.
    """

    def __init__(self, plugins: Mapping[str, Plugin]) -> None:
        self._plugins = dict(sorted(plugins.items(), key=lambda item: (item[1].priority, item[0])))
        for (name, plugin), (other_name, other_plugin) in permutations(self._plugins.items(), 2):
            if reason := plugin.conflict(other_plugin):
                raise UserError(f"Plugins '{name}' and '{other_name}' conflict: {reason}. Remove one.")
        manager = pluggy.PluginManager("robustkit")
        manager.add_hookspecs(Hooks)
        for name, plugin in self._plugins.items():
            _register_plugin(manager, name, plugin)
        # One caller per plugin and hook, so that each call can be seeded and attributed separately.
        self._callers = {
            (name, hook.name): manager.subset_hook_caller(hook.name, manager.get_plugins() - {plugin})
            for name, plugin in self._plugins.items()
            for hook in manager.get_hookcallers(plugin) or ()
        }

    @classmethod
    def from_names(
        cls,
        names: Iterable[str],
        options: Mapping[str, Mapping[str, Any]],
        *,
        training: bool = False,
        seeds: "Seeds | None" = None,
    ) -> "PluginManager":
        """Create plugins with `create_plugin`, and a manager for them.

        Args:
            names: The plugins' names.
            options: The options of each plugin, by name.
            training: Use an attack's `training_options` as defaults.
            seeds: Seeds each plugin's constructor, which may initialise modules.

        Returns:
            The manager.
        """
        plugins = {}
        for name in names:
            with seeds.seed_global_rng("construct", name) if seeds else nullcontext():
                plugins[name] = create_plugin(name, options.get(name, {}), training=training)
        return cls(plugins)

    def list_implementers(self, hook: str) -> list[str]:
        """Return the names of the plugins that implement `hook`, in order of application."""
        return [name for name in self._plugins if (name, hook) in self._callers]

    def accepts_argument(self, name: str, hook: str, argument: str) -> bool:
        """Return True if the implementation of `hook` in the plugin `name` has the parameter `argument`."""
        return any(argument in implementation.argnames for implementation in self._callers[name, hook].get_hookimpls())

    def call_hook(self, name: str, hook: str, **arguments: Any) -> Any:
        """Call one plugin's implementation of a hook. An exception gains a note that names the plugin.

        Args:
            name: The plugin's name.
            hook: The hook's name.
            **arguments: Every argument of the hook's specification.

        Returns:
            The implementation's result, or None if the plugin does not implement `hook`.
        """
        caller = self._callers.get((name, hook))
        try:
            return next(iter(caller(**arguments)), None) if caller else None
        except Exception as error:
            # A source's UserError describes the user's input, not a defect of the plugin.
            if not (isinstance(error, UserError) and hook in SOURCE_FLAGS):
                error.add_note(f"In the hook {hook} of the plugin '{name}', from {_format_origin(name, self[name])}.")
            raise

    def dump_options(self) -> dict[str, dict[str, Any]]:
        """Return the JSON-serialisable options from which `from_names` recreates each plugin."""
        return {
            name: plugin.options.model_dump(mode="json", exclude_none=True)
            | ({CODE_KEY: plugin.code} if plugin.code else {})
            for name, plugin in self.items()
        }

    def __getitem__(self, name: str) -> Plugin:
        return self._plugins[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._plugins)

    def __len__(self) -> int:
        return len(self._plugins)


def _find_source_hook(plugin_class: type[Plugin]) -> str | None:
    return next((hook for hook in SOURCE_FLAGS if callable(getattr(plugin_class, hook, None))), None)


def _format_origin(name: str, plugin: Plugin) -> str:
    group = getattr(plugin, "group", PLUGIN_GROUP) if _find_source_hook(type(plugin)) else PLUGIN_GROUP
    packages = map(format_package, list_entry_points(group).get(name.partition(":")[0], ()))
    return plugin.code or ", ".join(packages) or type(plugin).__module__


def _register_plugin(manager: pluggy.PluginManager, name: str, plugin: Plugin) -> None:
    def create_error(error_reason: str) -> UserError:
        return UserError(f"Plugin '{name}' of {_format_origin(name, plugin)} {error_reason}")

    try:
        manager.register(plugin, name)
    except pluggy.PluginValidationError as error:
        raise create_error(f"does not match robustkit's hook specifications: {error}") from None
    implemented_hooks = {hook.name for hook in manager.get_hookcallers(plugin) or ()}
    if unknown_hook := min(implemented_hooks - set(HOOK_NAMES), default=None):
        suggestion = format_suggestion(unknown_hook, HOOK_NAMES)
        raise create_error(f"implements an unknown hook '{unknown_hook}'. {suggestion}")
    for hook in HOOK_NAMES:
        if hook not in implemented_hooks and callable(getattr(plugin, hook, None)):
            raise create_error(f"has a method '{hook}' that is not registered as a hook. Decorate it with @hookimpl.")
