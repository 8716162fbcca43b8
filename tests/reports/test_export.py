from pathlib import Path

import pyautoattack
import pytest
import torch
import torchattacks

import robustkit
from robustkit import UserError
from robustkit.testing import toy_images
from tests.helpers import QUICK_SETTINGS, run_python

IMAGES, LABELS = toy_images(7, seed=4)
STANDALONE_INFERENCE_SCRIPT = """
import json, sys, onnxruntime, safetensors.torch, timm, torch
sys.modules["robustkit"] = None
images, logits = torch.load("images.pt"), {}
for name in sys.argv[1:]:
    if name.endswith(".pt2"):
        logits[name] = torch.export.load(name).module()(images)
    elif name.endswith(".onnx"):
        logits[name] = torch.tensor(onnxruntime.InferenceSession(name).run(["logits"], {"images": images.numpy()})[0])
    else:
        metadata = safetensors.safe_open(name, "pt").metadata()
        spec = {key: json.loads(metadata[key]) for key in ("architecture", "classes", "mean", "std")}
        model = timm.create_model(spec["architecture"], num_classes=len(spec["classes"])).eval()
        model.load_state_dict(safetensors.torch.load_file(name), strict=True)
        mean, std = torch.tensor([spec["mean"], spec["std"]]).view(2, 3, 1, 1)
        logits[name] = model((images - mean) / std)
torch.save(logits, "logits.pt")
"""


def assert_exported_logits_match(model, *names):
    torch.save(IMAGES, "images.pt")
    run_python("-c", STANDALONE_INFERENCE_SCRIPT, *names)
    torch.testing.assert_close(torch.load("logits.pt"), dict.fromkeys(names, model(IMAGES)), atol=1e-4, rtol=0)


def test_exported_files_reproduce_logits_without_robustkit(run_cli, npz):
    training_result = robustkit.train(
        data=npz, model="test_resnet", plugins="sdf,gad", **QUICK_SETTINGS | {"test_images": 9, "pgd.steps": 1}
    )
    names = ["model.safetensors", "model.pt2", "model.onnx"]
    assert [run_cli("export", training_result.run, "--out", name).code for name in names] == [0] * 3
    assert_exported_logits_match(robustkit.load(training_result), *names)
    model_card = Path("model.onnx.md").read_text()
    assert all(
        text in model_card
        for text in ("L∞ ε = 8/255", f"{100 * training_result.evaluation.robust_accuracy:.1f} (", "verdict")
    )
    assert str(npz.parent) not in model_card
    assert "never overwritten" in run_cli("export", training_result.run, "--out", "model.onnx").err


@pytest.mark.slow
def test_randomized_model_export_requires_deterministic_options(npz):
    training_result = robustkit.train(data=npz, plugins="dfm,fsr", **QUICK_SETTINGS | {"test_images": 2})
    deterministic_options = {"test_masks": "mean"}
    with pytest.raises(UserError, match="randomized at test time"):
        robustkit.export(training_result, "model.onnx")
    with pytest.raises(UserError, match="would omit the modules of"):
        robustkit.export(training_result, "model.safetensors", dfm=deterministic_options)
    assert not list(Path().glob("*model*"))
    names = [
        robustkit.export(training_result, name, dfm=deterministic_options).name for name in ("model.pt2", "model.onnx")
    ]
    assert_exported_logits_match(robustkit.load(training_result, options={"dfm": deterministic_options}), *names)
    assert "has no test results" in Path("model.pt2.md").read_text()


def test_loaded_model_works_with_external_attack_libraries(run):
    model = robustkit.load(run)
    suite = pyautoattack.AutoAttack(model, eps=0.3, device="cpu", version="custom", attacks=["apgd-ce"])
    assert not model.training
    assert (model(IMAGES).argmax(1) == LABELS).any()
    for examples in (
        torchattacks.PGD(model, 0.3, 0.1)(IMAGES, LABELS),
        suite.run_standard_evaluation(IMAGES, LABELS)[0],
    ):
        assert (model(examples).argmax(1) != LABELS).all()
