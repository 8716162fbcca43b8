"""Finds the modules that plugins use only in training, such as a projection head, so that they can be optimised."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from robustkit.attacks.target import Target
from robustkit.hooks.plugin import Plugin
from robustkit.models.classifier import Classifier
from robustkit.runtime.errors import UserError
from robustkit.training.objective import Objective


class LearnedModules(nn.ModuleDict):
    """The plugins' trainable modules and parameters outside the model, keyed by their path from the plugin."""

    def __init__(self) -> None:
        super().__init__()
        self._known_parameters: set[Tensor] = set()

    def collect_modules(self, plugins: Mapping[str, Plugin], objective: Objective, model: Classifier) -> None:
        """Search the plugins' attributes, and the closures of the views and losses, and add what is trainable.

        Excluded are the parts of `model`, other classifiers, modules that are frozen or in eval mode, and parameters
        that a plugin's own optimiser holds.

        Args:
            plugins: The plugins of the phase, after `start_phase`.
            objective: Their views and streams.
            model: The model in training.

        Raises:
            UserError: A module has lazy parameters, whose shapes are not known yet.
        """
        roots: dict[str, object] = {
            **plugins,
            **{f"view {name}": view.make for name, view in objective.views.items()},
            **{f"stream {stream.name}": stream.loss for group in objective.groups for stream in group},
        }
        packages = {get_package_name(type(plugin).__module__) for plugin in plugins.values()}
        visited_objects: dict[int, object] = {}
        found = [
            entry
            for name, root in roots.items()
            for entry in _find_torch_objects(name, root, packages, visited_objects)
        ]
        excluded: set[Tensor] = set(model.parameters())
        for _, value in found:
            if isinstance(value, torch.optim.Optimizer):
                excluded.update(parameter for group in value.param_groups for parameter in group["params"])
            elif isinstance(value, nn.Module):
                self._known_parameters.update(value.parameters())
                classifiers = (module for module in value.modules() if isinstance(module, Classifier | Target))
                excluded.update(parameter for module in classifiers for parameter in module.parameters())
        self._known_parameters |= excluded
        for path, value in found:
            if isinstance(value, nn.Module | nn.Parameter):
                self._add_trainable_parts(path, value, excluded)

    def _add_trainable_parts(self, path: str, value: nn.Module | nn.Parameter, excluded: set[Tensor]) -> None:
        module = value if isinstance(value, nn.Module) else nn.ParameterList([value])
        parameters = set(module.parameters())
        if not (any(parameter.requires_grad for parameter in parameters - excluded) and module.training):
            return
        if any(map(nn.parameter.is_lazy, parameters)):
            raise UserError(f"The plugin's module '{path}' has lazy parameters. Create it with explicit sizes.")
        if parameters.isdisjoint(excluded):
            self[path.replace(".", "_")] = module
            self._known_parameters |= parameters
            excluded |= parameters
            return
        for name, parameter in module.named_parameters(recurse=False):
            self._add_trainable_parts(f"{path}/{name}", parameter, excluded)
        for name, child in module.named_children():
            self._add_trainable_parts(f"{path}/{name}", child, excluded)

    def load_shared_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load the entries of `weights` whose key and shape occur here. They may come from another phase."""
        shapes = {key: tensor.shape for key, tensor in self.state_dict().items()}
        self.load_state_dict(
            {key: value for key, value in weights.items() if shapes.get(key) == value.shape}, strict=False
        )

    def require_known_parameters(self, leaves: Iterable[Tensor], description: str) -> None:
        """Reject a parameter that receives a gradient, but that `collect_modules` could not find.

        Args:
            leaves: The leaves of an autograd graph.
            description: The subject of the error message, such as "The view 'blurred'".

        Raises:
            UserError: One of `leaves` is such a parameter.
        """
        for leaf in leaves:
            if isinstance(leaf, nn.Parameter) and leaf not in self._known_parameters:
                raise UserError(
                    f"{description} uses a parameter of shape {tuple(leaf.shape)} that would never be trained. "
                    "Assign its module to an attribute of the plugin in `start_phase` or earlier, or freeze it with "
                    "`requires_grad_(False)`."
                )


def holds_modules(plugin: Plugin) -> bool:
    """Return True if a module, a parameter or an optimiser is reachable from the attributes of `plugin`."""
    return any(_find_torch_objects("", plugin, {get_package_name(type(plugin).__module__)}, {}))


def get_package_name(module_name: str) -> str:
    """Return the top-level package of the Python module `module_name`."""
    return module_name.partition(".")[0]


def _find_torch_objects(
    path: str, value: object, packages: Collection[str], visited_objects: dict[int, object]
) -> Iterator[tuple[str, object]]:
    """Yield the path and the value of each module, parameter and optimiser that is reachable from `value`."""
    if id(value) in visited_objects:
        return
    visited_objects[id(value)] = value
    if isinstance(value, nn.Module | nn.Parameter | torch.optim.Optimizer):
        yield path, value
    # A plugin may itself be a module.
    if isinstance(value, Plugin) or not isinstance(value, nn.Module):
        for name, member in _iterate_members(value, packages):
            yield from _find_torch_objects(f"{path}/{name}", member, packages, visited_objects)


def _iterate_members(value: object, packages: Collection[str]) -> Iterator[tuple[object, object]]:
    """Yield the named references of a container, a function, or an instance of a class from `packages`."""
    if isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, dict):
        yield from ((key if isinstance(key, str) else index, value[key]) for index, key in enumerate(value))
    elif isinstance(value, partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, MethodType):
        yield "self", value.__self__
    elif isinstance(value, FunctionType):
        yield "defaults", (value.__defaults__, value.__kwdefaults__)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is unassigned.
                yield name, cell.cell_contents
    elif isinstance(value, SimpleNamespace) or get_package_name(type(value).__module__) in packages:
        yield from getattr(value, "__dict__", {}).items()


def find_graph_leaves(output: Tensor, boundary: Iterable[Tensor] = ()) -> set[Tensor]:
    """Find the leaves of an autograd graph.

    Args:
        output: The root of the graph.
        boundary: Intermediate tensors at which the search stops.

    Returns:
        The leaf tensors to which a gradient of `output` flows.
    """
    pending: list[Any] = [get_gradient_edge(output).node] if output.requires_grad else []
    visited_nodes, leaves = {None, *(tensor.grad_fn for tensor in boundary)}, set()
    while pending:
        if (node := pending.pop()) not in visited_nodes:
            visited_nodes.add(node)
            pending.extend(next_node for next_node, _ in node.next_functions)
            if hasattr(node, "variable"):
                leaves.add(node.variable)
    return leaves
