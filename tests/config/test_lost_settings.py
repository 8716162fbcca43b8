"""No layer loses a setting silently, and sound combinations of layers are accepted."""

import shutil
from pathlib import Path
from types import MappingProxyType

import pytest

import robustkit
from robustkit import UserError
from robustkit.cli.flags import collect_overrides
from robustkit.config.defaults import apply_training_defaults
from robustkit.config.recipes import list_recipe_files, read_settings
from robustkit.config.runs import Run
from robustkit.evaluation.request import resolve_eval_config
from robustkit.sweeps.cells import SweepTable, enumerate_cells
from robustkit.training.request import read_config_layer, resolve_train_config


def resolve_config(text=None, recipe=None, **flags):
    Path("settings.toml").write_text(text or "")
    return resolve_train_config(flags, None if text is None else "settings.toml", recipe, None)


@pytest.mark.parametrize(
    ("text", "norm", "expected_eps"),
    [
        ("eps = 0.01", "Linf", 0.01),
        ('norm = "L2"\neps = 2', "l2", 2),
        ("eps = 2", "l2", 2),
        ('extends = "at"\neps = 2', "l2", 2),
        ('extends = "at"', "l2", None),
    ],
)
def test_train_and_ablate_keep_user_eps(text, norm, expected_eps):
    assert resolve_config(text, norm=norm).eps == expected_eps
    flags = {"norm": norm}
    (cell,) = enumerate_cells(read_config_layer("settings.toml", None, flags), flags, SweepTable(), False, {}, (), 1)
    assert cell.settings.get("eps") == expected_eps


def test_file_eps_survives_norm_of_init_run(run):
    assert resolve_config("eps = 2", init=run, norm="l2").eps == 2


@pytest.mark.parametrize("eps", ["0,5", "1,5", "0,03", "0,5/255"])
def test_decimal_comma_is_rejected(eps):
    with pytest.raises(UserError, match="ambiguous"):
        resolve_eval_config(collect_overrides({"norm": "l2", "eps": [eps]}, None), None)


@pytest.mark.parametrize("arguments", [["1", "5"], ["1.0,5"], ["1, 5"]])
def test_unambiguous_budgets_are_accepted(arguments):
    assert resolve_eval_config(collect_overrides({"norm": "l2", "eps": arguments}, None), None).eps == (1, 5)


@pytest.mark.parametrize(("key", "value"), [("eps", ""), ("eps", []), ("data", " "), ("attacks", ","), ("weights", "")])
def test_empty_value_is_rejected(key, value):
    with pytest.raises(UserError, match=f"{key} is empty"):
        resolve_eval_config({key: value}, None)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("# Nothing", {}, "has no settings"),
        ("gad.nonsense = 1", {"plugins": "at"}, "Unknown option 'gad.nonsense'"),
        ('gad.net = "conv"', {}, "gad has no effect"),
        ("options.nosuch.x = 1", {}, "not an installed plugin"),
        (None, {"options.nosuch.x": 1}, "not an installed plugin"),
        (None, {"options": {"gad": {"net": "conv"}}}, "not in use"),
        ('extends = "dfm"\nepochs = 3', {}, "every phase sets epochs"),
        ("lr = 0.1", {"pretrained": True}, "optimizer=sgd"),
        (None, {"recipe": ""}, "no recipe"),
        (None, {"recipe": "trades", "plugins": "awp"}, "--plugins trades,awp"),
        (None, {"recipe": "awp", "plugins": "trades"}, "--plugins awp,trades"),
    ],
)
def test_ignored_setting_is_rejected(text, flags, message):
    with pytest.raises(UserError, match=message):
        resolve_config(text, **flags)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ('schedule = "step"\ngamma = 0.5', {"schedule": "cosine"}),
        ("gamma = 0.5", {"schedule": "step"}),
        ('extends = "at"\nschedule = "cosine"', {}),
        ('gad.net = "conv"\nadaad.mean_over_classes = true', {"plugins": "at"}),
        (None, {"recipe": "fast", "pretrained": True}),
        (None, {"recipe": "dfm", "plugins": "trades"}),
        (None, {"recipe": "shapepuri", "plugins": "sdf"}),
    ],
)
def test_overridden_setting_is_accepted(text, flags):
    assert resolve_config(text, **flags)


def test_stored_config_with_inert_settings_resumes_and_serves_as_config(run):
    stored_run = Run(Path(shutil.copytree(run, "run")))
    text = stored_run.config_path.read_text()
    assert resolve_config(f"# My copy\n{text}").gamma == 0.1
    with pytest.raises(UserError, match="gamma has no effect"):
        resolve_config("# My copy\n" + text.replace("gamma = 0.1", "gamma = 0.5"))
    stored_run.config_path.write_text(text.replace("gamma = 0.1", "gamma = 0.5"))
    assert resolve_train_config({}, stored_run.config_path, None, None).gamma == 0.5
    assert resolve_train_config({"gamma": 0.5}, None, None, stored_run).gamma == 0.5


@pytest.mark.parametrize("recipe", list_recipe_files())
def test_recipe_states_norm_of_eps_and_optimizer_of_lr(recipe):
    settings = read_settings(list_recipe_files()[recipe])
    assert "norm" in settings or "eps" not in settings
    assert "optimizer" in settings or not settings.keys() & {"lr", "weight_decay", "phases"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"pretrained": True}, ("sgd", 0.1)),
        ({"weights": "weights.pt"}, ("sgd", 0.1)),
        ({"optimizer": "adamw"}, ("adamw", 1e-3)),
        ({"optimizer": "adamw", "lr": 0.2}, ("adamw", 0.2)),
    ],
)
def test_recipe_lr_applies_only_to_recipe_optimizer(flags, expected):
    config = apply_training_defaults(resolve_config(recipe="at", **flags), 32)
    assert (config.optimizer, config.lr) == expected


def test_changed_optimizer_drops_lr_of_phases():
    assert [phase.lr for phase in resolve_config(recipe="dfm", optimizer="adamw").phases] == [None, None]


def test_default_attack_accepts_options_if_it_runs():
    assert resolve_eval_config({"attacks": "ddn", "verdict": {"effort": 2}}, None).options == {"verdict": {"effort": 2}}
    with pytest.raises(UserError, match="not in use"):
        resolve_eval_config({"attacks": "pgd", "verdict": {"effort": 2}}, None)


def test_resume_without_run_or_settings_is_rejected(run_cli):
    assert "no run to resume" in run_cli("train", "--resume", "--out", "typo", "--device", "cpu").err
    with pytest.raises(UserError, match="no run to resume"):
        robustkit.train(resume=True, out="typo")
    assert not Path("typo").exists()


def test_nested_mappings_are_accepted():
    table = MappingProxyType({"beta": 0.3})
    phases = (MappingProxyType({"plugins": "sdf"}),)
    config = resolve_config("sdf.beta = 0.1", options=MappingProxyType({"sdf": table}), phases=phases)
    assert config.options == {"sdf": {"beta": 0.3}}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"attacks": "pgd", "verdict.effort": 2}, ("verdict", "pgd")),
        ({"attacks": "pgd,verdict"}, ("pgd", "verdict")),
        ({"attacks": "pgd", "norm": "L1"}, ("apgd", "apgd-t", "pgd")),
    ],
)
def test_gate_includes_default_attacks(flags, expected):
    assert resolve_eval_config(flags | {"fail_under": 0}, None).attacks == expected


def test_fail_under_runs_default_attack(run_cli, run):
    result = run_cli("eval", run, "--attacks", "fgsm", "--limit", 9, "--eps", 0, "--fail-under", 0, "--json")
    assert '"verdict"' in result.out
