"""Modules that a plugin uses in its views and losses are trained, saved, resumed and synchronised."""

import copy
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from robustkit import Plugin, Stream, UserError, View, hookimpl
from robustkit.models.graphs.cache import CaptureWarning
from robustkit.testing import check_plugin, create_phase, simulate_graphs, toy_images
from tests.helpers import ROOT
from tests.training.helpers import train_small_run
from tests.training.test_distributed import run_torchrun

DATA = toy_images(30, (3, 8, 8))
BATCH = DATA[0][:8], DATA[1][:8]
SETTINGS = {"device": "cpu", "precision": "fp32", "augment": "none", "batch_size": 8, "attack.steps": 1}


def create_model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 3))


def create_test_phase(*plugins, **settings):
    return create_phase(DATA, create_model(), plugins=list(plugins), **SETTINGS | settings)


class Head(Plugin):
    """A loss with a head in an attribute and a bare parameter in a dict."""

    capturable = True

    @hookimpl
    def start_phase(self):
        self.head = nn.Linear(3, 3)
        self.scalars = {"temperature": nn.Parameter(torch.ones(()))}

    @hookimpl
    def loss_stream(self):
        def compute_loss(step, logits):
            return F.cross_entropy(self.head(logits) / self.scalars["temperature"], step.labels)

        return [Stream("head", ("clean",), compute_loss)]


class Filter(Plugin):
    """A convolution that only a closure refers to. Two loss groups use it, one through a second view."""

    capturable = True

    @hookimpl
    def input_transform(self, image_shape):
        convolution = nn.Conv2d(image_shape[0], image_shape[0], 3, padding=1)
        return [
            View("filtered", lambda step: convolution(step.clean).sigmoid()),
            View("squared", lambda step: step.view("filtered").square()),
        ]

    @hookimpl
    def loss_stream(self):
        return [Stream.cross_entropy("squared"), Stream.cross_entropy("filtered")]


class GradientPenalty(Plugin):
    capturable = True

    @hookimpl
    def loss_stream(self):
        def compute_loss(step, logits):
            loss = F.cross_entropy(logits, step.labels, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, step.clean, create_graph=True)
            return gradient.square().sum() / len(gradient)

        return [Stream("penalty", ("clean",), compute_loss)]


@pytest.mark.parametrize("microbatch_count", [1, 2])
def test_gradients_equal_those_of_plain_autograd(microbatch_count):
    phase = create_test_phase("natural", Head(), Filter(), GradientPenalty())
    model, modules = phase.model, phase.learned_modules
    assert list(modules) == ["head/head", "head/scalars/temperature", "view filtered/convolution"]
    head, (temperature,), convolution = modules.values()
    images, labels = BATCH[0].clone().requires_grad_(), BATCH[1]
    logits, filtered = model(images), convolution(images).sigmoid()
    (input_gradient,) = torch.autograd.grad(F.cross_entropy(logits, labels) * 8, images, create_graph=True)
    outputs = logits, head(logits) / temperature, model(filtered), model(filtered.square())
    loss = sum(F.cross_entropy(output, labels) for output in outputs) + input_gradient.square().sum() / 8
    parameters = [*model.parameters(), *modules.parameters()]
    expected = list(torch.autograd.grad(loss, parameters))
    update = phase.create_update(list(zip(*(tensor.chunk(microbatch_count) for tensor in BATCH), strict=True)))
    for _ in range(2):
        update.backward()
        assert_close([parameter.grad for parameter in parameters], expected)


@pytest.mark.parametrize(("plugin_class", "optimizer"), [(Head, "adamw"), (Filter, "muon"), (GradientPenalty, "sgd")])
def test_captured_steps_equal_eager_steps_under_awp_and_accumulation(plugin_class, optimizer):
    states = []
    for context in (nullcontext(), simulate_graphs()):
        with context, warnings.catch_warnings(action="error", category=CaptureWarning):
            phase = create_test_phase("at", "awp", "ema", plugin_class(), accumulate=2, optimizer=optimizer)
            initial_state = copy.deepcopy(phase.learned_modules.state_dict())
            list(phase.train_epoch(0))
        assert not any(map(torch.equal, initial_state.values(), phase.learned_modules.state_dict().values()))
        states.append([phase.model.state_dict(), phase.learned_modules.state_dict()])
    assert_close(*states)


class LearnedClean(Plugin):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 3, 1)

    @hookimpl
    def input_transform(self):
        return [View("clean", lambda step: self.convolution(step.augmented()).sigmoid())]


@pytest.mark.parametrize("plugins", [["at"], ["trades", "sdf", "gad"], ["guarded"], ["mart"]])
def test_gradient_reaches_learned_view_through_attack(plugins):
    phase = create_test_phase(*plugins, plugin := LearnedClean())
    phase.apply_update(phase.create_update([BATCH]))
    assert plugin.convolution.weight.grad.any()


class Bystanders(Plugin):
    @hookimpl
    def start_phase(self, phase):
        self.phase, self.model, self.layer = phase, phase.model, phase.model.backbone[0]
        self.model_copy = copy.deepcopy(phase.model)
        self.teachers = [nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3).eval()]
        self.critic = nn.Linear(3, 3)
        self.optimizer = torch.optim.SGD(self.critic.parameters())
        self.wrapper = nn.Sequential(phase.model.backbone, nn.Linear(3, 3))


def test_model_teachers_and_separately_optimized_modules_are_excluded():
    assert list(create_test_phase(Bystanders(), "ema").learned_modules) == ["bystanders/wrapper/1"]


class LateHead(Plugin):
    @hookimpl
    def loss_stream(self):
        return [Stream("late", ("clean",), lambda step, logits: nn.Linear(3, 1)(logits).mean())]


def test_module_created_during_a_step_is_refused():
    with pytest.raises(UserError, match=r"The loss 'late' uses a parameter .* never be trained"):
        create_test_phase(LateHead()).create_update([BATCH]).backward()


def test_learned_modules_continue_in_next_phase():
    phases = [{"epochs": 1}, {"epochs": 0}]
    weights = []
    for phase_count in (1, 2):
        run = train_small_run(DATA, model=create_model(), plugins=["natural", Head()], phases=phases[:phase_count]).run
        weights.append(torch.load(run / "resume.pt")["phase"]["learned_modules"])
    assert weights[0]
    assert_close(*weights)


def test_constructor_is_seeded():
    source = "from robustkit import Plugin\nfrom torch import nn\nclass Idea(Plugin):\n    def __init__(self):\n"
    Path("idea.py").write_text(source + "        super().__init__()\n        self.head = nn.Linear(3, 3)\n")
    heads = [train_small_run(DATA, model=create_model(), plugins="natural,idea.py", epochs=0) for _ in range(2)]
    assert_close(
        *(torch.load(training_result.run / "resume.pt")["phase"]["learned_modules"] for training_result in heads)
    )


class LearnedInput(Plugin):
    """An object that holds its parameter before training."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    @hookimpl
    def input_transform(self):
        return [View("clean", lambda step: (self.gain * step.augmented()).sigmoid())]


@pytest.mark.slow
@pytest.mark.parametrize("plugin_class", [Head, Filter, LearnedInput])
def test_learned_plugins_conform(plugin_class):
    assert [check for check in check_plugin(plugin_class()) if not check["passed"]] == []


@pytest.mark.slow
def test_two_ranks_match_single_process():
    Path("script.py").write_text(f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from tests.training.test_learned_modules import train_learned_plugins
train_learned_plugins("two")
""")
    run_torchrun("script.py")
    train_learned_plugins("one")
    assert_close(*(torch.load(f"{run}/resume.pt")["phase"]["learned_modules"] for run in ("one", "two")))


def train_learned_plugins(output_directory):
    plugins = ["natural", "awp", Head(), Filter()]
    train_small_run(DATA, model=create_model(), plugins=plugins, out=output_directory, **SETTINGS)
