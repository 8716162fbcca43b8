"""Converts an ONNX graph with onnx2pytorch, to a module that attacks run as fast as the original network."""

import copy
import warnings

import onnx
import torch
from onnx import numpy_helper
from torch import nn

from robustkit_models.deferred_imports import defer_imports

# Importing torchvision takes as long as importing torch, and only operators for object detection call it.
with defer_imports("torchvision", "torchvision.io", "torchvision.ops"):
    from onnx2pytorch import ConvertModel
    from onnx2pytorch.operations import Cast

# Its operators use deprecated forms of indexing, about which a user can do nothing.
warnings.filterwarnings("ignore", "Using a non-tuple sequence|Truncating the start/stop/step", UserWarning)


def convert_graph(model: onnx.ModelProto) -> nn.Module:
    """Convert `model`, which is modified, to a float32 module. The caller must verify its outputs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # onnx2pytorch would call the function of torch that has the name of an unknown operator.
        warnings.filterwarnings("error", "No explicit conversion")
        network = ConvertModel(model)
    # Each pass would deep-copy this table, only to free activations that the backward pass needs anyway.
    network.needed_by = {}
    # These duplicate the layers' weights, and would be hashed and snapshotted with the state dict.
    for name, buffer in list(network.named_buffers(recurse=False)):
        network.register_buffer(name, buffer, persistent=False)
    for module in list(network.modules()):
        if isinstance(module, Cast) and module.dtype in (torch.float16, torch.float64):
            module.dtype = torch.float32
        for name, child in list(module.named_children()):
            if type(child) is nn.Conv2d:
                setattr(module, name, _append_identity_norm(child))
    return network.float()  # type: ignore[no-any-return]


def _append_identity_norm(convolution: nn.Conv2d) -> nn.Module:
    """Restore the pair that the exporter fused, for which attacks cache weights in their precision and layout."""
    norm = nn.BatchNorm2d(convolution.out_channels, eps=0.5, affine=False)
    norm.running_var = torch.full((convolution.out_channels,), 1 - norm.eps)
    return nn.Sequential(convolution, norm)


def relax_batch_size(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy in which each constant target shape has a free first axis. The caller must verify its outputs."""
    model = copy.deepcopy(model)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for index, node in enumerate(model.graph.node):
        if node.op_type == "Reshape" and node.input[-1] in tensors:
            shape = numpy_helper.to_array(tensors[node.input[-1]]).copy()
            shape[:1] = 0 if -1 in shape[1:] else -1  # Without `allowzero`, 0 copies the size of the input.
            node.input[-1] = f"relaxed_shape_{index}"
            node.ClearField("attribute")
            model.graph.initializer.append(numpy_helper.from_array(shape, node.input[-1]))
    return model
