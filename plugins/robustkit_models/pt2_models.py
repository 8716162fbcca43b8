"""Programs from `torch.export.save`."""

import zipfile
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from robustkit import ModelDefinition, ModelSource, UserError, hookimpl
from robustkit.data import Shape
from robustkit_models import pt2_graph
from robustkit_models.exported import (
    FixedBatch,
    create_exported_definition,
    describe_fixed_batch,
    hash_file,
    resolve_file,
    verify_outputs,
)
from robustkit_models.pt2_archive import UnsupportedProgramError, read_archive


class ExportedProgramSource(ModelSource):
    """A program from `torch.export.save`. One that holds more than tensors and ATen operators needs `trust_code`."""

    syntax = "a .pt2 file"

    def recognizes(self, value: str) -> bool:
        return value.lower().endswith(".pt2")

    @hookimpl
    def model_source(self, model: str, trust_code: bool) -> ModelDefinition:
        path = resolve_file(model)
        try:
            return _open_as_data(path)
        except UserError:
            raise
        except UnsupportedProgramError as error:
            if trust_code:
                return _open_with_torch(path)
            raise UserError(
                f"{path} can be read only by torch.export.load, which can run code from it, because {error}. "
                "If you trust it, pass --trust-code (trust_code=True in Python)."
            ) from None
        except (zipfile.BadZipFile, OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
            raise UserError(
                f"{path} is not a valid file from torch.export.save, and may be truncated: {error}"
            ) from error


def _open_as_data(path: Path) -> ModelDefinition:
    archive = read_archive(path)
    module, input_shape = pt2_graph.build_module(archive), pt2_graph.get_input_shape(archive)
    if not (dtype := pt2_graph.get_input_dtype(archive)).is_floating_point:
        raise UserError(f"The input of {path} has the type {dtype}. Export the model with a floating-point input.")
    notes = [] if dtype == torch.float32 else [f"The model's {dtype} weights are converted to float32."]

    def create_network(shape: Shape) -> tuple[nn.Module, list[str]]:
        if not (batch_size := input_shape[0]):
            return pt2_graph.build_module(archive), notes
        fixed_network = FixedBatch(module, batch_size)
        with suppress(RuntimeError, ValueError, IndexError, UnsupportedProgramError):
            relaxed_network = pt2_graph.build_module(archive, relax_batch_size=True)
            verify_outputs(relaxed_network, fixed_network, shape)
            return relaxed_network, notes
        return fixed_network, [*notes, describe_fixed_batch(path, batch_size)]

    return create_exported_definition(path, create_network, input_shape, hash_file(path), archive.extra_files)


def _open_with_torch(path: Path) -> ModelDefinition:
    extra_files = {"": ""}  # torch replaces an empty dict instead of filling it.
    try:
        program = torch.export.load(path, extra_files=extra_files)
    except Exception as error:  # Unpickling can raise any type of error.
        raise UserError(
            f"torch.export.load cannot read {path}: {error}\n"
            "Export the model again with torch.export.save. A package from AOTInductor has no graph to attack."
        ) from error
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1:
        raise UserError(f"The exported program must have one input, the images; got {len(inputs)} inputs.")
    input_shape = [size if isinstance(size, int) else None for size in inputs[0].shape]

    def create_network(_shape: Shape) -> tuple[nn.Module, list[str]]:
        if batch_size := input_shape[0]:
            return FixedBatch(program.module(), batch_size), [describe_fixed_batch(path, batch_size)]
        return program.module(), []

    return create_exported_definition(path, create_network, input_shape, hash_file(path), extra_files)
