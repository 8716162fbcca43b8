"""The ONNX model source, on graphs whose outputs NumPy computes independently."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx.helper import make_node

import robustkit
from robustkit import UserError
from robustkit.testing import toy_images
from robustkit_models import onnx_loading
from robustkit_models.exported import FixedBatch
from tests.helpers import FunctionModule, run_python
from tests.plugins.models.model_files import open_model, save_onnx_graph

IMAGES = toy_images(5, (3, 4, 6))[0]
WEIGHT = np.random.default_rng(0).normal(size=(72, 3)).astype(np.float32)
LOGITS = torch.from_numpy(IMAGES.flatten(1).numpy() @ WEIGHT)
RESHAPE, MATMUL = make_node("Reshape", ["x", "shape"], ["flat"]), make_node("MatMul", ["flat", "weight"], ["y"])


def save_linear_model(batch_size="n", dtype=np.float32, weight=WEIGHT, **options):
    weights = {"shape": [-1, 72] if batch_size == "n" else [batch_size, -1], "weight": weight.astype(dtype)}
    return save_onnx_graph([RESHAPE, MATMUL], weights, [batch_size, 3, 4, 6], dtype=dtype, **options)


def assert_matches_with_gradient(model, tolerance=1e-5):
    torch.testing.assert_close(
        logits := model(images := IMAGES.clone().requires_grad_()), LOGITS, atol=tolerance, rtol=0
    )
    (gradient,) = torch.autograd.grad(logits[:, 1].sum(), images)
    torch.testing.assert_close(gradient[-1].flatten(), torch.from_numpy(WEIGHT[:, 1]), atol=tolerance, rtol=0)


@pytest.mark.parametrize("batch_size", ["n", 1, 4])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-5), (np.float16, 2e-2)])
def test_converted_model_takes_any_batch(batch_size, dtype, tolerance):
    model = open_model(save_linear_model(batch_size, dtype), IMAGES)
    assert_matches_with_gradient(model, tolerance)
    assert "agree with onnxruntime" in model.notes[0]
    assert not any("at a time" in note for note in model.notes)


def test_graph_that_mixes_a_larger_batch_runs_one_image_at_a_time():
    nodes = [
        make_node("ReduceMean", ["x", "axes"], ["mean"]),
        make_node("Reshape", ["mean", "shape"], ["flat"]),
        MATMUL,
    ]
    model = open_model(save_onnx_graph(nodes, {"axes": [0], "shape": [1, 72], "weight": WEIGHT}, [1, 3, 4, 6]), IMAGES)
    assert_matches_with_gradient(model)
    assert "only batches of 1" in model.notes[1]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_fixed_batch_of_one_has_correct_gradient_through_batch_norm(layout):
    class Tokens(torch.nn.BatchNorm2d):
        def forward_tokens(self, images):
            tokens = self(images.contiguous(memory_format=layout)).flatten(2).transpose(1, 2)
            return torch.cat([torch.zeros_like(tokens[:, :1]), tokens], 1)

    norm, images, weights = Tokens(3).eval(), IMAGES.clone().requires_grad_(), torch.randn(5, 75)
    network = FunctionModule(norm.forward_tokens)
    network.norm = norm
    (gradient,) = torch.autograd.grad(FixedBatch(network, 1)(images), images, weights)
    torch.testing.assert_close(gradient.flatten(2), weights.view(5, 25, 3)[:, 1:].mT, atol=1e-4, rtol=0)


def test_channels_last_input_is_transposed():
    nodes = [
        make_node("Transpose", ["x"], ["nchw"], perm=[0, 3, 1, 2]),
        make_node("Flatten", ["nchw"], ["flat"]),
        MATMUL,
    ]
    model = open_model(save_onnx_graph(nodes, {"weight": WEIGHT}, ["n", 4, 6, 3]), IMAGES)
    assert model.spec.image_shape == (3, 4, 6)
    assert_matches_with_gradient(model)


def test_external_data_is_read_and_fingerprinted():
    options = {"save_as_external_data": True, "location": "weights.data", "size_threshold": 100}
    model = open_model(path := save_linear_model(**options), IMAGES)
    assert_matches_with_gradient(model)
    Path("weights.data").write_bytes((2 * WEIGHT).tobytes())
    assert open_model(path, IMAGES).fingerprint != model.fingerprint
    Path("weights.data").unlink()
    with pytest.raises(UserError, match="external data file may be missing"):
        open_model(path, IMAGES)


def raise_unsupported(_model):
    raise NotImplementedError("Conversion not implemented for op_type=Example.")


def convert_wrongly(_model):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(72, 3))


@pytest.mark.parametrize(("convert", "reason"), [(raise_unsupported, "Example"), (convert_wrongly, "outputs differ")])
def test_failed_conversion_is_attacked_by_queries(monkeypatch, capsys, convert, reason):
    monkeypatch.setattr(onnx_loading, "convert_graph", convert)
    result = robustkit.evaluate(
        Path(save_linear_model(1)), (IMAGES, LOGITS.argmax(1)), eps=0.4, verdict={"queries": 50}
    )
    assert (result.clean_accuracy, result.attacks[0]["access"]) == (1, "queries")
    assert result.robust_accuracy < 1
    assert reason in " ".join(capsys.readouterr())


def test_single_probability_without_gradient_is_thresholded_at_one_half(monkeypatch):
    monkeypatch.setattr(onnx_loading, "convert_graph", raise_unsupported)
    nodes = [RESHAPE, make_node("MatMul", ["flat", "weight"], ["z"]), make_node("Sigmoid", ["z"], ["y"])]
    path = save_onnx_graph(nodes, {"shape": [-1, 72], "weight": WEIGHT[:, :1]}, ["n", 3, 4, 6])
    torch.testing.assert_close(open_model(path, IMAGES, 2)(IMAGES)[:, 1], LOGITS[:, 0], atol=1e-2, rtol=0)


def write_web_page():
    Path("page.onnx").write_text("<!DOCTYPE html>")
    return "page.onnx"


@pytest.mark.parametrize(
    ("write_file", "settings", "message"),
    [
        (lambda: "absent.onnx", {}, "does not exist"),
        (write_web_page, {}, "Cannot read .* as ONNX"),
        (save_linear_model, {"size": 8}, "takes images of shape 3×4×6; got 3×8×8"),
        (lambda: save_linear_model(dtype=np.uint8), {}, "has the type uint8"),
        (lambda: save_onnx_graph([make_node("Relu", ["x"], ["y"])], {}, ["n", 72]), {}, "4 axes"),
        (
            lambda: save_onnx_graph([make_node("Unknown", ["x"], ["y"])], {}, ["n", 3, 4, 6]),
            {},
            "onnxruntime cannot load",
        ),
    ],
)
def test_invalid_file_is_rejected(write_file, settings, message):
    with pytest.raises(UserError, match=message):
        open_model(write_file(), IMAGES, **settings)


def test_training_is_rejected(npz):
    with pytest.raises(UserError, match="evaluated but not trained"):
        robustkit.train(model=save_linear_model(), data=npz)


def test_missing_extra_prints_install_line(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "onnx2pytorch" else find_spec(name))
    with pytest.raises(UserError, match="pip install onnxruntime onnx2pytorch"):
        open_model("model.onnx", IMAGES)


@pytest.mark.slow
def test_torchvision_is_imported_only_by_an_operator_that_calls_it():
    run_python(
        "-c",
        """if True:
        import sys, torch, robustkit_models.onnx_conversion
        from onnx2pytorch.operations.deformconv import deform_conv2d
        assert "torchvision" not in sys.modules
        images, weight = torch.rand(1, 1, 2, 2), torch.full((1, 1, 1, 1), 2.0)
        assert torch.equal(deform_conv2d(images, torch.zeros(1, 2, 2, 2), weight), 2 * images)
        """,
    )
