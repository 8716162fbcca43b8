"""ONNX files. The libraries of the extra `onnx` are imported only when one is opened."""

import importlib.util

from robustkit import ModelDefinition, ModelSource, UserError, hookimpl
from robustkit_models.exported import resolve_file

_REQUIRED_PACKAGES = ("onnx", "onnxruntime", "onnx2pytorch")


class OnnxSource(ModelSource):
    """An ONNX file, converted to PyTorch for gradient attacks and checked against onnxruntime."""

    syntax = "a .onnx file"

    def recognizes(self, value: str) -> bool:
        return value.lower().endswith(".onnx")

    @hookimpl
    def model_source(self, model: str) -> ModelDefinition:
        if not all(map(importlib.util.find_spec, _REQUIRED_PACKAGES)):
            raise UserError(
                "ONNX models require onnxruntime and onnx2pytorch. Install them: pip install onnxruntime onnx2pytorch"
            )
        from robustkit_models.onnx_loading import open_onnx_file

        return open_onnx_file(resolve_file(model))
