"""Captured execution equals eager execution: on a GPU if there is one, and otherwise on simulated graphs."""

import copy
import random
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import robustkit
from robustkit import Adversary, Plugin, Stream, Target, Threat, hookimpl
from robustkit.builders.attacks import build_attack_runner
from robustkit.models.graphs import cache
from robustkit.models.graphs.cache import CaptureWarning
from robustkit.models.graphs.graph import Graph
from robustkit.runtime.device import DeviceConfig
from robustkit.runtime.seeding import Seeds
from robustkit.testing import check_plugin, create_phase, simulate_graphs, toy_images
from robustkit_models.architectures import find_architecture
from tests.helpers import EPS, FunctionModule

pytestmark = pytest.mark.filterwarnings("error::robustkit.models.graphs.cache.CaptureWarning")
HAS_CUDA = torch.cuda.is_available()
SHAPE = (3, 16, 16)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with nullcontext() if HAS_CUDA else simulate_graphs():
        yield torch.device("cuda", 0) if HAS_CUDA else torch.device("cpu")


@pytest.fixture
def replay_counts(monkeypatch):
    """The replay counts by output name: logits, gradient, view, or the name of a loss."""
    counts, replay = Counter(), Graph.replay

    def count_replay(*arguments, **keywords):
        outputs = replay(*arguments, **keywords)
        counts.update(name for name in outputs if isinstance(name, str))
        return outputs

    monkeypatch.setattr(Graph, "replay", count_replay)
    return counts


@pytest.fixture
def run_captured_and_eager(monkeypatch):
    """A function that calls its argument with graphs enabled and then disabled, and returns both results."""

    def call_attack_twice(function):
        results = []
        for flag in ("1", "0"):
            monkeypatch.setenv("ROBUSTKIT_CUDA_GRAPHS", flag)
            results.append(function())
        return results

    return call_attack_twice


@pytest.fixture
def network(device):
    return find_architecture("small_cnn")(SHAPE, 3).to(device).eval()


@pytest.fixture
def batch(device):
    return tuple(tensor.to(device) for tensor in toy_images(6, SHAPE))


def run_updates(device, update_count=5, **settings):
    """Return the model's state before and after some updates on different batches, during an ε warm-up."""
    images, labels = toy_images(8 * update_count, SHAPE)
    settings = {"precision": "fp32", "lr": 0.02, "batch_size": 8, "epochs": 2, "eps_warmup": 1} | settings
    phase = create_phase((images, labels), device=str(device), **settings)
    initial_weights = copy.deepcopy(phase.model.state_dict())
    for index, batch in enumerate(zip(images.to(device).split(8), labels.to(device).split(8), strict=True)):
        microbatches = list(zip(*(tensor.chunk(settings.get("accumulate", 1)) for tensor in batch), strict=True))
        phase.apply_update(phase.create_update(microbatches, index))
    return initial_weights, phase.model.state_dict()


def assert_same_training(captured_result, eager):
    (initial_weights, actual), (_, expected) = captured_result, eager
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert (actual["backbone.head.weight"] - initial_weights["backbone.head.weight"]).abs().max() > 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"plugins": "at", "pgd.steps": 2, "precision": "bf16", "attack.mode": "train"},
        {"plugins": "sdf,gad", "attack": "fast-fgsm", "norm": "l2"},
        {"plugins": "trades,awp,ema,dfm", "pgd.steps": 1, "accumulate": 2},
        {"plugins": "mart,fsr,jitter", "attack": "apgd2", "augment": "shift,flip"},
        {"plugins": "consistency", "attack": "fgsm", "consistency.strong_from": 0.3, "augment": "resized_crop"},
        {"plugins": "trades,mixup", "attack": "fgsm"},
        {"plugins": "guarded,meansparse", "attack": "n-fgsm", "guarded.strong_from": 0.4, "optimizer": "muon"},
    ],
    ids=lambda settings: settings["plugins"],
)
def test_captured_training_equals_eager_training(device, replay_counts, run_captured_and_eager, settings):
    assert_same_training(*run_captured_and_eager(lambda: run_updates(device, **settings)))
    assert replay_counts["view"] >= 4
    assert sum(replay_counts[loss] for loss in ("adversarial", "trades", "mart")) >= 4


class ProgressDependentLoss(Plugin):
    """A plugin whose loss reads `progress` on the host, so a replay would use a stale value."""

    @hookimpl
    def loss_stream(self):
        return [Stream("scheduled", ("clean",), lambda step, logits: float(step.progress) * logits.square().mean())]


class IncorrectlyCapturableLoss(ProgressDependentLoss):
    capturable = True


def test_non_capturable_plugin_runs_eagerly_with_replayed_attack(device, replay_counts, run_captured_and_eager):
    assert_same_training(
        *run_captured_and_eager(lambda: run_updates(device, plugins=["at", ProgressDependentLoss()], pgd={"steps": 2}))
    )
    assert replay_counts.keys() == {"logits", "gradient"}


def test_failed_capture_falls_back_to_eager_execution(device, run_captured_and_eager):
    with pytest.warns(CaptureWarning):
        results = run_captured_and_eager(
            lambda: run_updates(device, plugins=["at", IncorrectlyCapturableLoss()], attack="fgsm")
        )
    assert_same_training(*results)


def test_conformance_check_rejects_incorrect_capturable_flag():
    (failure,) = (check for check in check_plugin(IncorrectlyCapturableLoss()) if not check["passed"])
    assert (failure["name"], "CaptureWarning" in failure["message"]) == ("capture", True)


def test_capturable_is_not_inherited():
    assert not type("Subclass", (IncorrectlyCapturableLoss,), {}).capturable


def run_attack(model, images, labels, name="pgd", bf16=False, **options):
    with Seeds(0, images.device).seed_global_rng():
        target = Target(model, images[:2], DeviceConfig(images.device, bf16), allow_batch_dependence=True)
        with target.freeze_model():
            examples = build_attack_runner(name, options, "linf")(target, images, labels, Threat("linf", 0.002))
    return examples, vars(target.passes)


@pytest.mark.parametrize(
    "preprocessor",
    [
        nn.Identity(),
        FunctionModule(lambda x: x + 0.1 * torch.randn_like(x)),
        FunctionModule(lambda x: (x * 255).round() / 255),
    ],
    ids=["identity", "random", "rounding"],
)
@pytest.mark.parametrize(("name", "options"), [("pgd", {"steps": 6, "bf16": True}), ("apgd", {"steps": 6})])
def test_captured_attack_matches_eager_examples_and_pass_counts(
    network, batch, replay_counts, run_captured_and_eager, preprocessor, name, options
):
    model, images = nn.Sequential(preprocessor, network), batch[0]
    labels = network(images).argmax(1)
    torch.testing.assert_close(*run_captured_and_eager(lambda: run_attack(model, images, labels, name, **options)))
    assert replay_counts["gradient"] >= 3


def test_overlapping_passes_repeated_backward_and_second_derivatives_match_eager(
    network, batch, replay_counts, run_captured_and_eager
):
    model, images = (
        nn.Sequential(FunctionModule(lambda inputs: (inputs * torch.rand_like(inputs)).sin()), network),
        batch[0],
    )

    def compute_gradients():
        with Seeds(0, images.device).seed_global_rng(), Target(model, images).freeze_model() as target:
            for _ in range(4):
                first_batch, second_batch = images.clone().requires_grad_(), images.flip(0).requires_grad_()
                logits = target(first_batch) * target(second_batch)
                gradients = [
                    torch.autograd.grad(column.sum(), (first_batch, second_batch), retain_graph=True)
                    for column in logits.T[:2]
                ]
                (input_gradient,) = torch.autograd.grad(logits.sum(), first_batch, create_graph=True)
            return gradients, torch.autograd.grad(input_gradient.square().sum() * 1e6, first_batch)

    torch.testing.assert_close(*run_captured_and_eager(compute_gradients), atol=1e-7, rtol=1e-3)
    assert replay_counts["gradient"] >= 4


def test_graph_count_is_bounded(network, batch, replay_counts, monkeypatch):
    monkeypatch.setattr(cache, "_MAX_GRAPH_COUNT", 2)
    with Target(network, batch[0]).freeze_model() as target:
        for batch_size in (1, 2, 3, 4):
            replay_counts.clear()
            for _ in range(5):
                target.compute_mean_logits(batch[0][:batch_size])
            assert bool(replay_counts) == (batch_size <= 2)


def create_private_noise_module():
    generator = np.random.default_rng(0)
    return FunctionModule(lambda inputs: inputs * generator.uniform(0.2, 1))


@pytest.mark.parametrize(
    "create_preprocessor",
    [
        lambda: FunctionModule(lambda x: x / x.max().item()),
        lambda: FunctionModule(lambda x: x.flip(3) if random.random() < 1e-3 else x),
        create_private_noise_module,
    ],
    ids=["synchronisation", "rare host draw", "private generator"],
)
def test_model_with_host_operations_is_not_replayed(network, batch, replay_counts, create_preprocessor):
    with pytest.warns(CaptureWarning):
        run_attack(nn.Sequential(create_preprocessor(), network), *batch, steps=8, keep="last")
    assert replay_counts["logits"] <= 1  # At most the check that failed.


@pytest.mark.skipif(not HAS_CUDA, reason="needs CUDA")
def test_capture_succeeds_after_invalidated_capture(network, batch, replay_counts, run_captured_and_eager):
    def synchronize_device(images):
        torch.cuda.synchronize()
        return images

    with pytest.warns(CaptureWarning):
        torch.testing.assert_close(
            *run_captured_and_eager(
                lambda: run_attack(nn.Sequential(FunctionModule(synchronize_device), network), *batch)
            )
        )
    torch.cuda.empty_cache()
    torch.testing.assert_close(*run_captured_and_eager(lambda: run_attack(network, *batch)))
    assert replay_counts["gradient"]


class ScalingModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def forward(self, images):
        return images * self.scale


def test_adversary_matches_eager_after_model_mutations(network, batch, replay_counts, run_captured_and_eager):
    def attack_after_mutations():
        model = nn.Sequential(ScalingModule(), copy.deepcopy(network))
        convolution, activations = model[1].layer1[0], []
        adversary = Adversary(model, eps=EPS, steps=7, precision="fp32")
        mutations = [
            lambda: None,
            lambda: convolution.weight.data.neg_(),
            lambda: setattr(model[0], "scale", -1.0),
            lambda: setattr(model[1].head.weight, "data", -model[1].head.weight.data),
            lambda: model[1].layer2.register_forward_hook(
                lambda _module, _inputs, output: activations.append(output.detach().sum())
            ),
        ]
        examples = []
        for mutate_model in mutations:
            mutate_model()
            examples.append(adversary(*batch))
        return examples, activations

    torch.testing.assert_close(*run_captured_and_eager(attack_after_mutations))
    assert replay_counts["gradient"] >= 10


def test_model_that_stores_activations_is_not_replayed(network, batch):
    class ActivationStoringModel(nn.Module):
        def forward(self, images):
            self.features = images.sin()
            return network(self.features)

    model = ActivationStoringModel()
    adversary = Adversary(model, eps=EPS, steps=6, precision="fp32")
    with pytest.warns(CaptureWarning, match="attributes"):
        examples = adversary(*batch, loss=lambda _, logits: model.features.sum((1, 2, 3)))
    torch.testing.assert_close(examples, (batch[0] + EPS).clamp(0, 1), atol=EPS / 2 + 1e-6, rtol=0)


def test_captured_evaluation_equals_eager_evaluation(device, toy_problem, replay_counts, run_captured_and_eager):
    model, *data = toy_problem
    settings = {"eps": EPS, "device": str(device), "batch_size": 16, "quiet": True}
    captured_result, eager = run_captured_and_eager(lambda: robustkit.evaluate(model, data, **settings))
    assert captured_result.per_image == eager.per_image
    assert captured_result.backward_passes == eager.backward_passes
    assert replay_counts["gradient"]


def test_model_can_disable_autocast(network, batch):
    class AutocastDisabledModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, images):
            with torch.autocast(images.device.type, enabled=False):
                return self.network(images.float())

    images, labels = batch
    with Target(AutocastDisabledModel(), images, DeviceConfig(images.device, bf16=True)).freeze_model() as target:
        _, _, logits = target.gradient(images, lambda _, logits: F.cross_entropy(logits, labels, reduction="none"))
        torch.testing.assert_close(logits, target.compute_fp32_logits(images), atol=1e-3, rtol=0)
