"""Reads and writes state dicts, and executes code from a file only with `trust_code`."""

import argparse
import errno
import hashlib
import pickle
import tomllib
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from robustkit.config.shipped import get_template_path
from robustkit.runtime.errors import UserError
from robustkit.runtime.files import write_bytes
from robustkit.runtime.user_code import get_consent

Weights = dict[str, Tensor]
_CHECKPOINT_KEYS = tomllib.loads(get_template_path("checkpoints.toml").read_text(encoding="utf-8"))
_STATE_DICT_KEYS, _CLASS_KEYS = _CHECKPOINT_KEYS["state_dict_keys"], _CHECKPOINT_KEYS["class_keys"]
_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_SIGNATURE = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")


def copy_weights(model: nn.Module) -> Weights:
    """Return a contiguous copy of the state dict of `model` on the CPU."""
    return {
        key: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, value in model.state_dict().items()
    }


def write_weights(weights: Weights, path: Path, metadata: dict[str, str]) -> None:
    """Write `weights` and `metadata` to `path` in the safetensors format."""
    write_bytes(path, safetensors.torch.save(weights, metadata or None))


def hash_weights(model: nn.Module) -> str:
    """Return the SHA-256 hex digest of the tensors in the state dict of `model`, excluding their keys."""
    hasher = hashlib.sha256()
    for value in model.state_dict().values():
        if isinstance(value, Tensor):
            # A copy, because `numpy()` would prevent the model from resizing its buffer.
            hasher.update(value.to_dense().to("cpu", copy=True).flatten().contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


@dataclass(frozen=True)
class WeightsFile:
    """The result of `read_weights_file`."""

    weights: Weights
    metadata: dict[str, str]
    """The metadata of a safetensors file."""
    notes: list[str]
    """Which state dict was selected, if the file holds several."""
    classes: tuple[str, ...] = ()
    """The class names that a training script saved beside the weights, in output order."""


def read_weights(path: Path) -> Weights:
    """Return the state dict of `read_weights_file(path)`."""
    return read_weights_file(path).weights


def read_weights_file(path: Path) -> WeightsFile:
    """Read a state dict, removing the nesting and key prefixes that training scripts add.

    Args:
        path: A safetensors file, or a file from `torch.save`. Its content determines the format, not its suffix.

    Returns:
        The tensors on the CPU, by key, with the file's metadata.

    Raises:
        UserError: The file is unreadable, needs a full unpickler without `trust_code`, or contains no state dict.
    """
    content, metadata = _deserialize_file(path)
    notes, classes = [], _find_class_names(content)
    while isinstance(content, Mapping) and (keys := _find_state_dict_keys(content, path)):
        if len(keys) > 1:
            notes.append(f"{path.name} holds the weights {', '.join(keys)}; {keys[0]} is used.")
        content = content[keys[0]]
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if not _is_state_dict(content):
        description = f"the keys {list(content)[:8]}" if isinstance(content, Mapping) else type(content).__name__
        raise UserError(f"{path} contains no state dict; got {description}.")
    # The counter of torch's AveragedModel, which holds the network under `module`.
    weights = {key: value for key, value in content.items() if key != "n_averaged"}
    prefix = _find_wrapper_prefix(weights)
    return WeightsFile({key.removeprefix(prefix): value for key, value in weights.items()}, metadata, notes, classes)


def _is_state_dict(content: object) -> bool:
    return isinstance(content, Mapping) and bool(content) and all(isinstance(item, Tensor) for item in content.values())


def _find_state_dict_keys(content: Mapping[str, Any], path: Path) -> list[str]:
    """Return the keys of the nested state dicts: the conventional ones in order of preference, then any other."""
    keys = [key for key in _STATE_DICT_KEYS if isinstance(content.get(key), Mapping | nn.Module)]
    other_keys = [str(key) for key, value in content.items() if key not in keys and _is_state_dict(value)]
    if not keys and len(other_keys) > 1:
        raise UserError(f"{path} holds several state dicts: {', '.join(other_keys)}. Save the one to use by itself.")
    return keys + other_keys


def _find_class_names(content: object) -> tuple[str, ...]:
    for key in _CLASS_KEYS if isinstance(content, Mapping) else ():
        names = cast(Mapping[str, Any], content).get(key)
        if isinstance(names, Mapping) and set(map(repr, names.values())) == set(map(repr, range(len(names)))):
            names = sorted(names, key=names.__getitem__)
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            return tuple(names)
    return ()


def _deserialize_file(path: Path) -> tuple[Any, dict[str, str]]:
    try:
        with path.open("rb") as file:
            header = file.read(32)
        if header.startswith(_ZIP_SIGNATURE) or _LEGACY_SIGNATURE in header:
            return _unpickle_checkpoint(path), {}
        with safetensors.safe_open(path, "pt") as tensors:
            return {key: tensors.get_tensor(key) for key in tensors.offset_keys()}, tensors.metadata() or {}
    except UserError:
        raise
    except OSError as error:
        hint = " The file may be truncated." if error.errno == errno.EINVAL else ""  # torch seeks before its start.
        raise UserError(f"Cannot read the weights {path}: {error}.{hint}") from None
    except (ImportError, AttributeError) as error:
        raise UserError(f"{path} holds Python objects whose classes cannot be imported: {error}") from None
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
        raise UserError(
            f"{path} is not a valid weights file. It may be truncated, or a saved web page. "
            "Save `model.state_dict()`, or download the file again."
        ) from None


def _unpickle_checkpoint(path: Path) -> Any:
    # A file object, because torch.load infers the format of a path from its suffix.
    with path.open("rb") as file:
        if get_consent().trust_code:
            return torch.load(file, map_location="cpu", weights_only=False)
        try:
            with torch.serialization.safe_globals(_list_data_globals()):
                return torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError) as error:
            file.seek(0)
            if isinstance(error, RuntimeError) and file.read(4) == _ZIP_SIGNATURE:
                raise
            if checkpoint := _read_lightning_checkpoint(path):
                return checkpoint
            raise UserError(
                f"{path} holds pickled Python objects or predates torch 1.6, so reading it could run code. "
                "If you trust it, pass --trust-code (trust_code=True in Python)."
            ) from None


class _SkippedObject:
    """Replaces a class or a function that a pickle names, so that it is neither imported nor called."""

    def __new__(cls, *_arguments: object) -> Any:
        return OrderedDict()  # torch's restricted unpickler can assign both attributes and items to it.


def _read_lightning_checkpoint(path: Path) -> dict[str, Any] | None:
    """Read a checkpoint of Lightning without the objects in its hyperparameters. Return None for any other file."""
    with suppress(pickle.UnpicklingError, RuntimeError, ValueError, TypeError, AttributeError), path.open("rb") as file:
        with torch.serialization.safe_globals(_list_data_globals()):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
            file.seek(0)
            with torch.serialization.safe_globals([(_SkippedObject, name) for name in names]):
                content = torch.load(file, map_location="cpu", weights_only=True)
        if "pytorch-lightning_version" in content and _is_state_dict(content.get("state_dict")):
            return dict(content)
    return None


def _list_data_globals() -> list[Any]:
    """List the constructors of the plain data that training scripts save beside the weights."""
    numpy_functions: list[Any] = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    numpy_1_aliases = [(function, f"numpy.core.multiarray.{function.__name__}") for function in numpy_functions]
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]
    return [argparse.Namespace, np.ndarray, np.dtype, *dtypes, *numpy_functions, *numpy_1_aliases]


def _find_wrapper_prefix(weights: Weights) -> str:
    """Return the prefix that `DataParallel` and `torch.compile` added to every key of `weights`."""
    # timm's `clean_state_dict` strips each key separately, which corrupts the keys of a submodule named `module`.
    prefix = ""
    while weights and (
        matches := [name for name in _WRAPPER_PREFIXES if all(key.startswith(prefix + name) for key in weights)]
    ):
        prefix += matches[0]
    return prefix


def _find_submodule_prefix(weights: Weights, expected: Weights, path: Path) -> str | None:
    """Return the prefix under which `weights` has every key of `expected`, such as `model.` in a Lightning module."""
    first_key = next(iter(expected), "")
    candidates = [key.removesuffix(first_key) for key in weights if key.endswith(f".{first_key}")]
    prefixes = [prefix for prefix in candidates if all(prefix + key in weights for key in expected)]
    if len(prefixes) > 1:
        names = ", ".join(prefix[:-1] for prefix in prefixes)
        raise UserError(f"{path} holds the model's weights under each of {names}. Save the one to use by itself.")
    return prefixes[0] if prefixes else None


def load_weights(model: nn.Module, weights: Weights, path: Path) -> list[str]:
    """Load a state dict strictly, except that BatchNorm's `num_batches_tracked` may be missing.

    Args:
        model: The module to load into.
        weights: The state dict from `read_weights`, which has no wrapper prefix even if `model` is a wrapper.
        path: The file that `weights` was read from, for messages.

    Returns:
        A note if `model` is a submodule of the saved module, as in a checkpoint of Lightning.

    Raises:
        UserError: A key is missing or unexpected, or a tensor has a different shape.
    """
    expected = model.state_dict()
    prefix = _find_wrapper_prefix(expected)
    weights = {prefix + key: value for key, value in weights.items()}
    notes = []
    if weights.keys().isdisjoint(expected) and (submodule := _find_submodule_prefix(weights, expected, path)):
        other_keys = [key for key in weights if not key.startswith(submodule)]
        omitted = f", and {len(other_keys)} others are not ({', '.join(other_keys[:3])})" if other_keys else ""
        notes.append(f"The weights under '{submodule[:-1]}' in {path.name} are used{omitted}.")
        weights = {key.removeprefix(submodule): value for key, value in weights.items() if key.startswith(submodule)}
    mismatched_keys = {
        "missing": [key for key in expected if key not in weights and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in weights if key not in expected],
        "of a different shape": [
            key for key in expected if key in weights and weights[key].shape != expected[key].shape
        ],
    }
    if any(mismatched_keys.values()):
        details = (f"{len(keys)} {reason} ({', '.join(keys[:3])})" for reason, keys in mismatched_keys.items() if keys)
        raise UserError(f"The weights in {path} do not match the model: {'; '.join(details)}.")
    model.load_state_dict(weights, strict=False)
    return notes
