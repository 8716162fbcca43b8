import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import robustkit
from robustkit.cli import main
from robustkit.testing import toy_images
from tests.helpers import QUICK_SETTINGS, save_npz, train_toy_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        yield


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """Return the directory of reference data and models, which is not part of the repository."""
    directory = os.environ.get("ROBUSTKIT_SHARED")
    if not directory:
        pytest.skip("ROBUSTKIT_SHARED is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def npz(tmp_path_factory):
    return save_npz(tmp_path_factory.mktemp("data") / "toy.npz", *toy_images(90))


@pytest.fixture(scope="session")
def run(tmp_path_factory, npz):
    """Return a finished run on `npz`. Tests must not modify it."""
    settings = QUICK_SETTINGS | {"epochs": 4, "augment": "none", "lr": 0.01, "batch_size": 8, "test_images": 100}
    return robustkit.train(data=npz, plugins="at", out=tmp_path_factory.mktemp("run"), **settings).run


@pytest.fixture(scope="session")
def toy_problem():
    """Return a model, images and labels whose robust accuracy at ε = 0.08 is strictly between 0 and 1."""
    return train_toy_model((3, 12, 12), class_count=5)


@pytest.fixture(scope="session")
def diffusion(tmp_path_factory):
    """Return the directory of a tiny diffusion model with random weights."""
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = UNet2DModel(8, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
    DDPMPipeline(network, DDPMScheduler()).save_pretrained(directory := tmp_path_factory.mktemp("diffusion"))
    return directory


@pytest.fixture(scope="session")
def get_required_options(run, npz, diffusion):
    """Return a function from plugin names to the options that they need in order to run, or to run quickly."""
    purifier_options = {"model": str(diffusion), "steps": 2, "rounds": 1}
    extra_data = save_npz(npz.with_name("extra.npz"), *toy_images(20, seed=5))
    options_by_plugin = {
        "adaad": {"teacher": str(run)},
        "extra": {"data": str(extra_data)},
        "diffpure": purifier_options,
        "gdmp": purifier_options,
    }
    return lambda *plugins: {name: options_by_plugin[name] for name in plugins if name in options_by_plugin}


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_command
