"""Writes a network in each model format."""

from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from robustkit.builders.models import build_classifier
from robustkit.config.schema import Config
from robustkit.data.in_memory import create_tensor_dataset

DYNAMIC_BATCH = ({0: torch.export.Dim.DYNAMIC},)


def save_program(network, images, path="model.pt2", is_dynamic=True):
    program = torch.export.export(network, (images,), dynamic_shapes=DYNAMIC_BATCH if is_dynamic else None)
    torch.export.save(program, path)
    return str(path)


def save_onnx(network, images, path="model.onnx", is_dynamic=True):
    """Export with torch's defaults, which store the weights in an external data file."""
    torch.onnx.export(network, (images,), path, dynamic_shapes=DYNAMIC_BATCH if is_dynamic else None, verbose=False)
    return str(path)


def save_torchscript(network, images, path="traced.pt"):
    from torch.jit._serialization import save
    from torch.jit._trace import trace

    save(trace(network, images), str(path))
    return str(path)


def save_onnx_graph(nodes, weights, input_shape, path="graph.onnx", dtype=np.float32, **options):
    """Write a graph from the input `x` to the output `y`."""
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info("x", element_type, input_shape)],
        [helper.make_tensor_value_info("y", element_type, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path, **options)
    return str(Path(path))


def save_transformers_model(path="transformers-model", processor=None, labels=("c", "a", "b")):
    import transformers

    options = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}
    config = transformers.ResNetConfig(id2label=dict(enumerate(labels)), **options)
    transformers.ResNetForImageClassification(config).save_pretrained(path)
    (processor or transformers.ConvNextImageProcessor(size={"shortest_edge": 16})).save_pretrained(path)
    return path


def open_model(model, images, class_count=3, **settings):
    dataset = create_tensor_dataset(images, torch.arange(len(images)) % class_count)
    return build_classifier(Config(model=str(model), **settings), dataset, for_training=False)[0].eval()
