"""The Python state of a model that a captured graph treats as constant."""

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from robustkit.models.classifier import StageHook

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BASE_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}


def compute_fingerprint(model: nn.Module) -> list[object]:
    """Return a value that changes with the model's structure, attributes and tensor addresses, but not its weights."""
    return [
        _compute_value_fingerprint(value)
        for module in model.modules()
        for value in (
            module,
            *module._parameters.values(),
            *module._buffers.values(),
            *(value for name, value in vars(module).items() if name not in _BASE_ATTRIBUTES),
        )
    ]


def _compute_value_fingerprint(value: object) -> object:
    if isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, Tensor):
        return id(value), value.data_ptr() if type(value) in (Tensor, nn.Parameter) else None, value.requires_grad
    if isinstance(value, list | dict):
        return [_compute_value_fingerprint(item) for item in (value.values() if isinstance(value, dict) else value)]
    return id(value)


class HookMonitor:
    """Detects module hooks, which a replay would not call. The check is fast enough to run before every pass."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [vars(module).get(name, {}) for module in model.modules() for name in _HOOK_TABLES]
        self._tables += [getattr(torch_module, f"_global{name}") for name in _HOOK_TABLES]

    def has_external_hooks(self) -> bool:
        """Return True if any hook other than a `StageHook` is registered on the model or globally."""
        hooks = (hook for table in filter(None, self._tables) for hook in table.values())
        return any(not isinstance(getattr(hook, "__self__", None), StageHook) for hook in hooks)
