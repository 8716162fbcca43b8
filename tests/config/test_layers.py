"""`train`, `eval` and `ablate` merge their settings by one precedence rule."""

from pathlib import Path

import pytest

from robustkit.config.layers import merge_layers, read_toml
from robustkit.config.runs import Run
from robustkit.config.schema import EvalConfig, TrainConfig
from robustkit.config.serialization import format_toml, read_stored_config
from robustkit.evaluation.request import resolve_eval_config
from robustkit.sweeps.cells import SweepTable, enumerate_cells
from robustkit.training.request import resolve_train_config


def list_cell_settings(file_layer, flags, **vary):
    return [cell.settings for cell in enumerate_cells(file_layer, flags, SweepTable(), False, vary, (), 1)]


def test_upper_layer_wins_and_tables_merge_by_key():
    merged_settings = merge_layers(
        {"seed": 1, "lr": 1, "pgd": {"steps": 1}}, {"seed": 2, "pgd": {"step": 2}}, flags={"lr": 3}
    )
    assert merged_settings == {"seed": 2, "lr": 3, "pgd": {"steps": 1, "step": 2}}


@pytest.mark.parametrize(
    ("lower", "upper", "expected_eps"),
    [
        ({"eps": 0.1}, {"norm": "l2"}, 0.1),
        ({"eps": 0.1, "norm": "linf"}, {"norm": "l2"}, None),
        ({"eps": 0.1}, {"norm": "Linf"}, 0.1),
        ({"eps": 0.1}, {"norm": "l2", "eps": 0.5}, 0.5),
        ({"eps": 0.5, "norm": "l2"}, {}, 0.5),
        ({"eps": 0.5, "norm": "l2"}, {"norm": "linf"}, None),
    ],
)
def test_changed_norm_drops_lower_eps(lower, upper, expected_eps):
    assert merge_layers(lower, upper).get("eps") == merge_layers(lower, flags=upper).get("eps") == expected_eps


def test_only_flags_override_phase_epochs():
    lower_layer = {"phases": [{"epochs": 0}, {"epochs": 5, "lr": 0.1}]}
    assert merge_layers(lower_layer, {"epochs": 1})["phases"] == lower_layer["phases"]
    assert merge_layers(lower_layer, flags={"epochs": 1})["phases"] == [{"epochs": 0}, {"lr": 0.1}]


def test_train_ranks_init_run_below_file_below_flags(run):
    Path("settings.toml").write_text("eps = 0.2\nweight_decay = 5")
    config = resolve_train_config({"init": run, "weight_decay": 6}, "settings.toml", None, None)
    assert (config.augment, config.eps, config.weight_decay) == (("none",), 0.2, 6)


def test_changed_norm_drops_eps_of_run_and_recipe(run):
    Path("settings.toml").write_text('extends = "at"\nnorm = "l2"')
    assert resolve_train_config({"init": run, "norm": "l2"}, None, None, None).eps is None
    assert resolve_train_config({"norm": "l2"}, None, "at", None).eps is None
    assert resolve_train_config({}, "settings.toml", None, None).eps is None
    assert resolve_eval_config({"norm": "l2"}, Run.open(run)).eps == ()
    assert resolve_eval_config({}, Run.open(run)).eps == (Run.open(run).read_config()["eps"],)


def test_varied_norm_drops_file_eps_and_keeps_flag_eps():
    file_layer = {"norm": "linf", "eps": 0.1, "eval": {"eps": 0.2}}
    cells = list_cell_settings(file_layer, {}, norm="linf,l2")
    assert [(cell.get("eps"), cell["eval"].get("eps")) for cell in cells] == [(0.1, 0.2), (None, None)]
    assert [cell["eps"] for cell in list_cell_settings(file_layer, {"eps": 0.3}, norm="linf,l2")] == [0.3, 0.3]


def test_implicit_settings_depend_on_config_class():
    path = Path("config.toml")
    path.write_text(format_toml(EvalConfig(eps=0.1)))
    assert read_stored_config(path, EvalConfig) == read_toml(path)
    assert read_stored_config(path, TrainConfig) == read_toml(path) | {"balance": "none", "head_warmup": 0.0}
