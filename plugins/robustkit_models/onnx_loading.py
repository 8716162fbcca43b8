"""Opens an ONNX file as a verified PyTorch conversion, or else as an onnxruntime session without gradients."""

import hashlib
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from robustkit import ModelDefinition, UserError
from robustkit.data import Shape
from robustkit_models.exported import (
    FixedBatch,
    InputShape,
    create_exported_definition,
    describe_fixed_batch,
    hash_file,
    verify_outputs,
)
from robustkit_models.onnx_conversion import convert_graph, relax_batch_size

_INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_HALF_TOLERANCE = 2e-2
_CHANNEL_COUNTS = (1, 3)
_FATAL_LOG_LEVEL = 4


class _Session(nn.Module):
    """Runs onnxruntime on the CPU. Its outputs have no gradient."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        super().__init__()
        self._session = session

    def forward(self, images: Tensor) -> list[Tensor]:
        (model_input,) = self._session.get_inputs()
        pixels = np.ascontiguousarray(images.detach().float().cpu().numpy(), _INPUT_DTYPES[model_input.type])
        outputs = self._session.run(None, {model_input.name: pixels})
        return [torch.from_numpy(output).to(images.device) for output in outputs]


class _OnnxNetwork(nn.Module):
    """Passes NCHW images to a graph in its layout. Returns its only output as a matrix, or several by name."""

    def __init__(self, graph: nn.Module, output_names: list[str], is_nhwc: bool) -> None:
        super().__init__()
        self.graph, self._output_names, self._is_nhwc = graph, output_names, is_nhwc

    def forward(self, images: Tensor) -> Tensor | dict[str, Tensor]:
        outputs = self.graph(images.permute(0, 2, 3, 1) if self._is_nhwc else images)
        matrices = [
            output if output.ndim == 2 and len(output) == len(images) else output.reshape(len(images), -1)
            for output in ([outputs] if isinstance(outputs, Tensor) else outputs)
        ]
        return matrices[0] if len(matrices) == 1 else dict(zip(self._output_names, matrices, strict=True))


def open_onnx_file(path: Path) -> ModelDefinition:
    """Read the input, the metadata and the fingerprint of an ONNX file, with any external data.

    Raises:
        UserError: The file or its external data is unreadable, or the model does not take one batch of float images.
    """
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:  # The errors of onnx and protobuf have no other common base class.
        raise UserError(
            f"Cannot read {path} as ONNX: {error}\nIt may be truncated, or its external data file may be missing."
        ) from error
    input_shape = _read_input_shape(model, path)
    is_nhwc = len(input_shape) == 4 and input_shape[3] in _CHANNEL_COUNTS and input_shape[1] not in _CHANNEL_COUNTS
    if is_nhwc:
        input_shape = [input_shape[axis] for axis in (0, 3, 1, 2)]
    fingerprint = hashlib.sha256(hash_file(path).encode())
    for tensor in model.graph.initializer:  # They may be stored in other files.
        fingerprint.update(tensor.raw_data)
    is_half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
    return create_exported_definition(
        path,
        lambda shape: _create_network(path, shape, input_shape[0], is_nhwc, is_half),
        input_shape,
        fingerprint.hexdigest(),
        {entry.key: entry.value for entry in model.metadata_props},
    )


def _read_input_shape(model: onnx.ModelProto, path: Path) -> InputShape:
    weight_names = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weight_names]
    if len(inputs) != 1:
        raise UserError(f"{path} must have one input, the images; got the inputs {[value.name for value in inputs]}.")
    tensor_type = inputs[0].type.tensor_type
    if f"tensor({(dtype := onnx.TensorProto.DataType.Name(tensor_type.elem_type).lower())})" not in _INPUT_DTYPES:
        raise UserError(f"The input of {path} has the type {dtype}. Export the model with a floating-point input.")
    return [axis.dim_value if axis.dim_value > 0 else None for axis in tensor_type.shape.dim]


def _create_session(path: Path, simplified_path: Path | None = None) -> onnxruntime.InferenceSession:
    """Open `path`. With `simplified_path`, optimise it only within standard ONNX, and save the result there."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _FATAL_LOG_LEVEL
    if simplified_path:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(simplified_path)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors derive directly from Exception.
        raise UserError(f"onnxruntime cannot load {path}: {error}") from error


def _create_network(
    path: Path, shape: Shape, batch_size: int | None, is_nhwc: bool, is_half: bool
) -> tuple[nn.Module, list[str]]:
    # onnx2pytorch requires each weight to be an initializer, which onnxruntime's constant folding ensures.
    with TemporaryDirectory() as directory:
        session = _create_session(path, simplified_path := Path(directory, "model.onnx"))
        model = onnx.load(simplified_path)
    output_names = [output.name for output in session.get_outputs()]

    def wrap_graph(graph: nn.Module, batch_size: int | None) -> nn.Module:
        network = _OnnxNetwork(graph, output_names, is_nhwc).eval()
        return FixedBatch(network, batch_size) if batch_size else network

    def convert_and_verify(model: onnx.ModelProto, batch_size: int | None) -> nn.Module:
        network = wrap_graph(convert_graph(model), batch_size)
        verify_outputs(network, reference, shape, *([_HALF_TOLERANCE] if is_half else []))
        return network

    reference = wrap_graph(_Session(session), batch_size)
    try:
        reference(torch.zeros(2, *shape))
    except Exception as error:
        raise UserError(
            f"onnxruntime cannot run {path} on images of shape {shape}: {error}\n"
            "The model must return tensors. Specify its input shape with --size and --set channels=1 or 3."
        ) from error
    notes = [f"{path.name} is converted to PyTorch, and its outputs agree with onnxruntime's."]
    if batch_size:
        with suppress(Exception):
            return convert_and_verify(relax_batch_size(model), None), notes
        notes.append(describe_fixed_batch(path, batch_size))
    try:
        return convert_and_verify(model, batch_size), notes
    except Exception as error:  # onnx2pytorch raises many types of error for a graph that it does not support.
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        return wrap_graph(_Session(_create_session(path)), batch_size), [
            f"onnx2pytorch cannot reproduce {path.name} ({reason}). It runs in onnxruntime and is attacked by "
            "queries only, which overestimates robustness. For gradient attacks, export the model to .pt2."
        ]
