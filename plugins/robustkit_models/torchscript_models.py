"""TorchScript files, which recent releases of torch can load only through a private function."""

import warnings
import zipfile
from pathlib import Path

import torch
from torch import nn

from robustkit import ModelDefinition, ModelSource, UserError, hookimpl
from robustkit_models.exported import create_exported_definition, hash_file, resolve_file


class TorchScriptSource(ModelSource):
    """A file from `torch.jit.save`. It holds code, so it needs `trust_code`."""

    syntax = "a TorchScript file"
    is_fallback = True

    def recognizes(self, value: str) -> bool:
        path = Path(value).expanduser()
        if not (path.is_file() and zipfile.is_zipfile(path)):
            return False
        with zipfile.ZipFile(path) as archive:
            return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())

    @hookimpl
    def model_source(self, model: str, trust_code: bool) -> ModelDefinition:
        path = resolve_file(model)
        if not trust_code:
            raise UserError(
                f"{path} is TorchScript, so loading it runs code from the file. If you trust it, pass --trust-code "
                "(trust_code=True in Python). Otherwise export the model to .pt2 or .onnx."
            )
        return create_exported_definition(path, lambda _: (_load_module(path), []), [None] * 4, hash_file(path), {})


def _load_module(path: Path) -> nn.Module:
    try:
        from torch.jit._serialization import load  # It is `torch.jit.load` in the releases that have that name.

        with warnings.catch_warnings(action="ignore"):
            # The container restores the methods, such as `requires_grad_`, that a ScriptModule rejects.
            return nn.Sequential(load(path, map_location="cpu")).eval()
    except Exception as error:  # The file's own code runs, and can raise any type of error.
        raise UserError(
            f"torch {torch.__version__} cannot load the TorchScript file {path}: {error}\n"
            "With the release of torch that saved it, convert it to ONNX: "
            "torch.onnx.export(torch.jit.load(FILE), (images,), 'model.onnx', dynamo=False)."
        ) from error
