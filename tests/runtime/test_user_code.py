"""Tests that untrusted runs, checkpoints and datasets cannot execute code without the user's consent."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch

import robustkit
from robustkit import UserError
from robustkit.config.runs import Run
from robustkit.config.shipped import get_template_path
from robustkit.runtime import user_code
from tests.helpers import QUICK_SETTINGS


class PicklePayload:
    def __reduce__(self):
        return Path("ran").touch, ()


@pytest.fixture
def untrusted_run(run):
    """Yield a copy of `run`, and assert afterwards that neither `evil.py` nor a pickled payload was executed."""
    Path("evil.py").write_text("open('ran', 'w')")
    yield Path(shutil.copytree(run, "untrusted_run"))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("original_text", "replacement_text"),
    [
        ('model = "small_cnn"', 'model = "evil:make"'),
        ('model = "small_cnn"', 'model = "small_cnn"\nsource = "evil.py:make"'),
        ('"at",', '"evil.py",'),
        ('plugins = [\n    "at",\n]', 'plugins = "evil.py , at"'),
        ('name = "pgd"', 'name = "evil.py"'),
        ("[pgd]", '[at]\ncode = "evil.py"\n[pgd]'),
        ("[pgd]", '[options.at]\ncode = "evil.py"\n[pgd]'),
        ("[pgd]", '[[phases]]\nplugins = ["evil.py:Evil"]\n[pgd]'),
    ],
)
@pytest.mark.parametrize(
    "command", ["train --resume --out {}", "train --config {}/config.toml", "ablate --config {}/config.toml"]
)
def test_code_in_stored_config_requires_trust_code(run_cli, untrusted_run, original_text, replacement_text, command):
    config = (untrusted_run / "config.toml").read_text()
    assert original_text in config
    (untrusted_run / "config.toml").write_text(config.replace(original_text, replacement_text))
    assert "--trust-code" in run_cli(*command.format(untrusted_run).split()).err


@pytest.mark.parametrize("spec_override", [{"architecture": "evil.py:make"}, {"plugins": {"dfm": {"code": "evil.py"}}}])
@pytest.mark.parametrize(
    "command", ["eval {}", "train --init {}", "export {} --out x.pt2", "show x.png --run {}", "train --source {}"]
)
def test_code_in_stored_model_spec_requires_trust_code(run_cli, untrusted_run, npz, spec_override, command):
    metadata = json.loads((untrusted_run / "run.json").read_text())
    (untrusted_run / "run.json").write_text(json.dumps(metadata | {"model": metadata["model"] | spec_override}))
    data = ["--data", npz] if "source" in command else []
    assert "--trust-code" in run_cli(*command.format(untrusted_run).split(), *data).err
    assert "--trust-code" in robustkit.report(untrusted_run, "report.html").read_text()


@pytest.mark.parametrize(
    "table",
    [
        'vary.plugins = ["evil.py+at"]',
        'vary.plugins = "subsets:evil.py+at"',
        'vary."eval.plugins" = ["evil.py+jitter"]',
        'vary."eval.attacks" = ["evil.py+fgsm"]',
    ],
)
def test_code_in_stored_sweep_table_requires_trust_code(run_cli, untrusted_run, table):
    with (untrusted_run / "config.toml").open("a") as config:
        config.write(f"\n[sweep]\n{table}\n")
    assert "--trust-code" in run_cli("ablate", "--config", untrusted_run / "config.toml").err


@pytest.mark.parametrize("command", ["train", "ablate"])
def test_code_in_symlinked_stored_config_requires_trust_code(run_cli, untrusted_run, command):
    Path("elsewhere.toml").write_text('model = "evil.py:make"')
    (untrusted_run / "config.toml").unlink()
    (untrusted_run / "config.toml").symlink_to("../elsewhere.toml")
    Path("link.toml").symlink_to(untrusted_run / "config.toml")
    assert "--trust-code" in run_cli(command, "--config", "link.toml").err


@pytest.mark.parametrize(
    ("setting", "command"),
    [
        ('source = "evil.py:make"', "eval untrusted_run --protocol shapepuri"),
        ('plugins = ["evil.py"]', "show x.png --run untrusted_run"),
        ('plugins = ["evil.py"]', "show x.png --run untrusted_run --figure diversity"),
    ],
)
def test_code_in_settings_inherited_from_run_requires_trust_code(run_cli, untrusted_run, setting, command):
    config = tomllib.loads((untrusted_run / "config.toml").read_text()) | tomllib.loads(setting)
    (untrusted_run / "config.toml").write_text(tomli_w.dumps(config))
    assert "--trust-code" in run_cli(*command.split()).err


def test_nested_call_does_not_treat_stored_options_as_consent(untrusted_run):
    @user_code.guard_imports
    def load_with_stored_options():
        Run.open(untrusted_run)
        robustkit.load(untrusted_run, options={"dfm": {"code": "evil.py"}})

    metadata = json.loads((untrusted_run / "run.json").read_text())
    (untrusted_run / "run.json").write_text(
        json.dumps(metadata | {"model": metadata["model"] | {"plugins": {"dfm": {}}}})
    )
    with pytest.raises(UserError, match="--trust-code"):
        load_with_stored_options()


@pytest.mark.parametrize("origin", ["flag", "user config", "flag with stored config", "trusted stored config"])
def test_sweep_imports_code_with_user_consent(run, origin):
    Path("idea.py").write_text(get_template_path("plugin", "hooks", "input_transform.py").read_text())
    config = Path(shutil.copytree(run, "run"), "config.toml") if "stored" in origin else Path("user.toml")
    with config.open("a") as file:
        file.write("\n[sweep]\n" if "flag" in origin else '\n[sweep]\nvary.plugins = ["idea.py+at"]\n')
    sweep = robustkit.ablate(
        config=config,
        vary={"plugins": "idea.py+at"} if "flag" in origin else None,
        trust_code="trusted" in origin,
        **QUICK_SETTINGS | {"limit": 16, "model": "lenet", "attack.steps": 1, "eval.attacks": "fgsm", "eval.limit": 2},
    )
    assert [(row.name, row.errors, row.status) for row in sweep.rows] == [("idea+at", [], "done")]


def test_checkpoint_with_pickled_object_is_rejected(untrusted_run):
    torch.save({"position": PicklePayload()}, untrusted_run / "resume.pt")
    with pytest.raises(UserError, match="could run code"):
        robustkit.train(out=untrusted_run, resume=True)


def test_npz_with_pickled_object_is_rejected(untrusted_run):
    np.savez("data.npz", images=np.array([PicklePayload()]), labels=np.zeros(1))
    with pytest.raises(UserError, match="Cannot use"):
        robustkit.train(data="data.npz")
