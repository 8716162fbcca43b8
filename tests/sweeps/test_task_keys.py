"""Cells are identified by the content of their inputs, and a sweep rejects settings that no cell reads."""

import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import robustkit
from robustkit import UserError
from robustkit.config.runs import Run
from robustkit.config.shipped import get_template_path
from robustkit.sweeps import planner
from robustkit.sweeps.identity import TaskHasher
from robustkit.testing import toy_images
from robustkit.training import preparation
from tests.helpers import save_image_directory
from tests.sweeps.helpers import SMALL_SETTINGS


@pytest.fixture
def ablate(npz):
    defaults = SMALL_SETTINGS | {"data": npz, "model": "lenet", "limit": 8, "eval.attacks": "fgsm", "dry_run": True}
    return lambda **settings: robustkit.ablate(**defaults | settings)


def test_data_is_keyed_by_content(ablate):
    data = save_image_directory(Path("photos"), *toy_images(30))
    expected = ablate(data=data).rows[0].runs
    moved = shutil.copytree(data, Path("moved"), copy_function=shutil.copy)
    (moved / "a" / "0.png").rename(moved / "a" / "renamed.png")
    assert ablate(data=moved).rows[0].runs == expected
    save_image_directory(data, toy_images(1, seed=1)[0], [0])
    assert ablate(data=data).rows[0].runs != expected


@pytest.mark.parametrize("setting", ["model", "plugins", "source"])
def test_edited_import_changes_key(ablate, setting):
    plugin_source = get_template_path("plugin", "hooks", "loss_stream.py").read_text()
    factory_source = "from torch import nn\ncreate = lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 3))"
    Path("entry.py").write_text(f"{plugin_source}\nimport {setting}_helper\n{factory_source}")
    runs = []
    for value in (1, 1, 22):
        Path(f"{setting}_helper.py").write_text(f"VALUE = {value}")
        runs.append(ablate(**{setting: "entry.py" if setting == "plugins" else "entry.py:create"}).rows[0].runs)
    assert runs[0] == runs[1] != runs[2]


def test_dry_run_opens_and_splits_data_once(ablate, monkeypatch):
    spies = []
    for module, name in ((planner, "open_dataset"), (preparation, "open_dataset"), (preparation, "split_dataset")):
        spies.append(Mock(wraps=getattr(module, name)))
        monkeypatch.setattr(module, name, spies[-1])
    assert len(ablate(vary={"lr": [0.1, 0.2, 0.3]}).rows) == 3
    assert [spy.call_count for spy in spies] == [1, 0, 1]


def test_weights_are_keyed_by_content():
    def compute_key(name, value):
        torch.save({"weight": torch.tensor(value)}, "weights.pt")
        os.utime(path := Path("weights.pt").rename(name).resolve(), (0, 0))
        return TaskHasher(Path("store").resolve()).compute_key({"weights": str(path)}, {})

    assert compute_key("b.pt", 1.0) == compute_key("a.pt", 1.0) != compute_key("a.pt", 2.0)


def test_plugin_files_with_one_name_give_two_rows(ablate):
    for directory in map(Path, ("v1", "v2")):
        directory.mkdir()
        shutil.copy(get_template_path("plugin", "hooks", "loss_stream.py"), directory / "idea.py")
    rows = ablate(vary={"plugins": "v1/idea.py,v2/idea.py"}).rows
    assert [row.name for row in rows] == ["v1/idea.py", "v2/idea.py"]


def test_plugin_instances_with_one_name_give_two_rows(ablate):
    from robustkit_training.trades import Trades

    rows = ablate(vary={"plugins": [Trades(beta=1), Trades(beta=2)]}).rows
    assert [row.name for row in rows] == ["trades", "trades (2)"]


def test_sweep_is_widened_without_checkpoint(ablate):
    settings = {"plugins": "natural", "dry_run": False}
    (first_row,) = ablate(**settings).rows
    Run(first_row.runs[0]).checkpoint_path.unlink()
    (row,) = ablate(phases=[{}, {"lr": 0.01}], **settings).rows
    assert (row.status, row.errors) == ("done", [])


def test_setting_is_rejected_only_if_inert_in_every_cell(ablate):
    assert len(ablate(gamma=0.5, vary={"schedule": "step,cosine"}).rows) == 2
    for settings in ({"gamma": 0.5}, {"vary": {"gamma": "0.1,0.5"}}, {"protocol_attacks": "PGD"}):
        with pytest.raises(UserError, match="has no effect"):
            ablate(**settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [("gamma = 0.5", "has no effect"), ("nosuch.x = 1", "not an installed plugin"), ("gad.x = 1", "Unknown option")],
)
def test_ignored_setting_of_config_file_is_rejected(ablate, text, message):
    Path("sweep.toml").write_text(f"# My sweep\n{text}")
    with pytest.raises(UserError, match=message):
        ablate(config="sweep.toml")
