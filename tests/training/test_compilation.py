"""Training with `torch.compile`."""

import re
from functools import partial

import pytest
import torch

import robustkit
from robustkit.models.compilation import CompiledModel
from robustkit.testing import create_phase, toy_images
from tests.helpers import QUICK_SETTINGS, read_run_weights


@pytest.mark.filterwarnings("error:torch.compile failed")
@pytest.mark.parametrize("plugins", ["at", "trades,gad,dfm", "at,fsr"])
def test_step_compiles_without_graph_breaks_or_recompilation(monkeypatch, plugins):
    graphs, data = [], toy_images(20)
    torch._dynamo.reset()
    monkeypatch.setattr(
        torch,
        "compile",
        partial(torch.compile, fullgraph=True, backend=lambda graph, _, **__: graphs.append(graph) or graph),
    )
    phases = [
        create_phase(data, plugins=plugins, compile=is_compiled, precision="fp32", lr=1e-3, attack="fgsm")
        for is_compiled in (True, False)
    ]
    counts = []
    for index in range(3):
        torch.testing.assert_close(
            *(phase.apply_update(phase.create_update([data], index)) for phase in phases), atol=1e-2, rtol=1e-2
        )
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[-1] <= 4


def assert_same_updates(compiled_run, eager, untrained_run, prefix):
    """Assert that the weights under `prefix` changed from `untrained_run`, and equally in both other runs."""
    actual, expected, initial_weights = (
        torch.cat(
            [value.flatten() for key, value in read_run_weights(run).items() if re.fullmatch(f"{prefix}.*weight", key)]
        )
        for run in (compiled_run, eager, untrained_run)
    )
    assert (actual - expected).norm() < 0.05 * (expected - initial_weights).norm()


@pytest.mark.filterwarnings("error:torch.compile failed")
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_run_trains_modules_added_in_later_phase(npz, monkeypatch, backend):
    """Cover also a compiled run that follows another one in the same process: the second loop iteration."""
    if backend == "eager":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _, **__: graph))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = QUICK_SETTINGS | {
        "data": npz,
        "plugins": "at",
        "lr": 1e-3,
        "device": "auto",
        "attack": "fgsm",
        "epochs": None,
    }
    for first_phase in ([{"epochs": 1}], []):
        compiled_run, eager, untrained_run = (
            robustkit.train(
                compile=is_compiled, phases=[*first_phase, {"plugins": "dfm", "epochs": epochs}], **settings
            )
            for is_compiled, epochs in ((True, 1), (False, 1), (False, 0))
        )
        for prefix in ("features", "backbone"):
            assert_same_updates(compiled_run, eager, untrained_run, prefix)


@pytest.mark.filterwarnings("error:torch.compile failed")
def test_models_beyond_recompile_limit_are_compiled(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _, **__: graphs.append(graph) or graph)
    )
    widths = range(2, torch._dynamo.config.recompile_limit + 5)
    for width in widths:
        CompiledModel(torch.nn.Linear(2, width))(torch.ones(1, 2))
    assert len(graphs) == len(widths)
