"""The sources of exported programs and TorchScript, against the modules that were exported."""

import zipfile
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from robustkit import Target, UserError
from robustkit.runtime.user_code import Consent, use_consent
from robustkit.testing import toy_images
from tests.plugins.models.model_files import open_model, save_onnx, save_program, save_torchscript

IMAGES = toy_images(5, (3, 8, 8))[0]


class VariedNetwork(nn.Module):
    """Uses each kind of stored tensor, argument and output that a program can have."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.Linear(36, 3)
        self.norm.running_mean.normal_()
        self.constant = torch.tensor([2.0])
        self.register_buffer("offset", torch.rand(1), persistent=False)

    def forward(self, images):
        features = self.norm(self.conv(images + self.offset)).relu_() + torch.ones(1, device=images.device).to(images)
        with torch.no_grad():
            scale = self.constant * 2
        features = F.gelu(torch.cat(features.chunk(2, 1)[::-1], 1), approximate="tanh").clamp(max=float("inf"))
        logits = self.head(features.reshape(images.shape[0], -1)) * scale.to(features.dtype)
        return {"auxiliary": features.flatten(2).max(2)[0][:, :3], "logits": logits}


@pytest.fixture(scope="module")
def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return VariedNetwork().eval()


@pytest.fixture(scope="module")
def program(network, tmp_path_factory):
    return save_program(network, IMAGES, tmp_path_factory.mktemp("program") / "model.pt2")


def assert_same_function(actual, expected, images=IMAGES, tolerance=1e-5):
    results = []
    for model in (actual, expected):
        logits = model(inputs := images.clone().requires_grad_())
        results.append((logits, *torch.autograd.grad(logits[:, 0].sum(), inputs)))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def rewrite_archive(source, replace_content):
    with zipfile.ZipFile(source) as archive, zipfile.ZipFile("edited.pt2", "w") as edited:
        for name in archive.namelist():
            edited.writestr(name, replace_content(name, archive.read(name)))
    return "edited.pt2"


def test_program_is_read_without_unpickling(network, program, monkeypatch):
    monkeypatch.delattr(torch, "load")
    monkeypatch.delattr(torch.export, "load")
    model = open_model(program, IMAGES)
    assert model.spec.image_shape == (3, 8, 8)
    for images in (IMAGES, IMAGES[:1]):
        assert_same_function(model, lambda inputs: network(inputs)["logits"], images)


def test_batchnorm_of_program_is_folded(program):
    assert len(Target(open_model(program, IMAGES), IMAGES)._folded_pairs.overrides) == 2


@pytest.mark.parametrize(("batch_size", "dtype"), [(1, torch.float32), (3, torch.float64)])
def test_static_program_takes_any_batch(batch_size, dtype):
    network = VariedNetwork().eval()
    model = open_model(save_program(network.to(dtype), IMAGES[:batch_size].to(dtype), is_dynamic=False), IMAGES)
    assert_same_function(model, lambda inputs: network.float()(inputs)["logits"])
    assert not any("at a time" in note for note in model.notes)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (b"torch.ops.aten.gelu.default", b"torch.manual_seed", "calls torch.manual_seed"),
        (b"torch.ops.aten.relu_.default", b"torch.ops.aten.from_file.default", "calls torch.ops.aten.from_file"),
        (b'"approximate"', b'"unknown keyword"', "calls torch.ops.aten.gelu"),
        (b'"use_pickle": false', b'"use_pickle": true', "is a pickled object"),
    ],
)
def test_program_with_more_than_data_requires_trust_code(program, old, new, reason):
    with pytest.raises(UserError, match=f"{reason}.*--trust-code"):
        open_model(rewrite_archive(program, lambda _, content: content.replace(old, new)), IMAGES)


def test_corrupt_program_is_rejected(program):
    Path("truncated.pt2").write_bytes(Path(program).read_bytes()[:500])
    short_weights = rewrite_archive(program, lambda name, content: content[:4] if "weight_0" in name else content)
    for path in ("truncated.pt2", short_weights):
        with pytest.raises(UserError, match="may be truncated"):
            open_model(path, IMAGES)


def test_program_in_training_mode_is_rejected():
    with pytest.raises(UserError, match=r"model\.eval\(\)"):
        open_model(save_program(VariedNetwork(), IMAGES), IMAGES)


class AutocastNetwork(nn.Sequential):
    def forward(self, images):
        with torch.autocast("cpu", enabled=False):
            return super().forward(images)


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_program_with_other_operators_loads_with_trust_code(is_dynamic):
    path = save_program(network := AutocastNetwork(nn.Flatten(), nn.Linear(192, 3)), IMAGES[:2], is_dynamic=is_dynamic)
    with pytest.raises(UserError, match="--trust-code"):
        open_model(path, IMAGES)
    with use_consent(Consent(trust_code=True)):
        assert_same_function(open_model(path, IMAGES), network)


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_program, save_onnx])
@pytest.mark.parametrize(("name", "batch_size"), [("test_efficientnet", 1), ("test_vit", 1), ("test_vit", 2)])
def test_timm_architecture_keeps_outputs_and_gradients(save, name, batch_size):
    options = {"img_size": 32} if "vit" in name else {}
    network, images = timm.create_model(name, num_classes=3, **options).eval(), toy_images(5, (3, 32, 32))[0]
    model = open_model(save(network, images[:batch_size], is_dynamic=batch_size > 1), images)
    assert_same_function(model, network, images, 1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_requires_trust_code_and_names_the_way_out(monkeypatch):
    network = nn.Sequential(nn.Conv2d(3, 3, 8), nn.BatchNorm2d(3), nn.Flatten()).eval()
    with pytest.raises(UserError, match=r"TorchScript.*--trust-code"):
        open_model(path := save_torchscript(network, IMAGES), IMAGES)
    with use_consent(Consent(trust_code=True)):
        assert_same_function(open_model(path, IMAGES), network)
        monkeypatch.delattr(torch.jit._serialization, "load")
        with pytest.raises(UserError, match="convert it to ONNX"):
            open_model(path, IMAGES)
