import json
from pathlib import Path

import pytest
import torch
from PIL import Image

from robustkit.testing import toy_images
from tests.helpers import run_python, save_image_directory, save_npz

REPORT_IMPORTS_SCRIPT = """
import sys
from robustkit.cli import main
try:
    main(sys.argv[1:])
except SystemExit as exit_error:
    print("exit", exit_error.code, "torch" in sys.modules, "pydantic" in sys.modules)
"""


def test_eval_reproduces_final_evaluation_of_train(run_cli, npz):
    training_result = run_cli(
        "train", "--plugins", "sdf", "--plugins", "gad", "--data", npz, "--epochs", 1, "--eps", "4/255", "--json"
    ).json
    assert training_result["history"][0]["losses"].keys() == {
        "clean",
        "adversarial",
        "sdf",
        "clean_gad",
        "adversarial_gad",
    }
    result = run_cli("eval", training_result["run"], "--json").json
    assert result["threat"] == {"norm": "linf", "eps": 4 / 255, "access": "white-box"}
    assert (result["clean_accuracy"], result["robust_accuracy"]) == (
        training_result["clean_accuracy"],
        training_result["robust_accuracy"],
    )
    assert {
        "samples",
        "randomized",
        "attacks",
        "checks",
        "forward_passes",
        "backward_passes",
        "seconds",
    } < result.keys()


def test_summary_shows_threat_and_labels_transfer_accuracy(run_cli, run):
    cli_result = run_cli(
        "eval", run, "--attacks", "pgd,ddn", "--eps", "8/255,0.2", "--source", run, "--set", "groups.[red]x=0,1"
    )
    for expected in ("white-box, L∞ ε = 8/255", "L2, no budget", "not robust accuracy", "L∞ ε = 51/255", "[red]x"):
        assert expected in cli_result.out


def test_fail_under_sets_exit_code(run_cli, run):
    assert run_cli("eval", run, "--eps", 0, "--fail-under", 0.5).code == 0
    failed_result = run_cli("eval", run, "--eps", 0.9, "--fail-under", 0.5, "--json")
    assert (failed_result.code, json.loads(failed_result.out)["robust_accuracy"]) == (1, 0)


def test_fail_under_rejects_constant_predictor_on_imbalanced_data(run_cli):
    data = save_npz(Path("imbalanced.npz"), toy_images(100)[0], (torch.arange(100) % 10 == 0).long())
    Path("constant.py").write_text(
        "import torch\n"
        "class Constant(torch.nn.Module):\n"
        "    def forward(self, x): return 0 * x.flatten(1)[:, :2] + torch.tensor([1.0, 0.0])"
    )
    flags = ["--model", "constant.py:Constant", "--data", data, "--attacks", "fgsm"]
    cli_result = run_cli("eval", *flags, "--fail-under", 0.85, "--json")
    assert (cli_result.code, json.loads(cli_result.out)["robust_accuracy"]) == (1, pytest.approx(0.9))
    for text in ("constant_predictor", "unbounded_attack", "chance_accuracy", "not clearly above chance (90.0%)"):
        assert text in cli_result.err
    assert run_cli("eval", *flags).code == 0


def test_json_output_excludes_model_stdout(run_cli, npz):
    Path("verbose.py").write_text(
        "from torch.nn import *\nprint('hello')\nmake = lambda: Sequential(Flatten(), Linear(768, 3))"
    )
    assert run_cli("eval", "--model", "verbose.py:make", "--data", npz, "--json").json["samples"] == 90


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --plugins sfd", "Did you mean 'sdf'"),
        ("train --eps 8", "Did you mean 8/255"),
        ("train --eps 8/0", "a fraction such as 8/255"),
        ("train --plugins gad --set gad.nett=conv", "Did you mean 'gad.net'"),
        ("train --set gad.net=conv", "not in use"),
        ("train --set epoch=3", "Did you mean 'epochs'"),
        ("train --plugins adaad", "--set adaad.teacher="),
        ("train --data nowhere", "Found no data"),
        ("train --model resnet81", "Did you mean"),
        ("train --device tpu", "no device 'tpu'"),
        ("train --config nothing.toml", "Cannot read the config"),
        ("train --recipe trads", "Did you mean 'trades'"),
        ("train --resume", "needs --out"),
        ("eval", "Name a run"),
        ("eval nowhere", "not a run directory"),
        ("show nothing.png", "Cannot read the image"),
    ],
)
def test_invalid_input_prints_error_and_exits_with_code_2(run_cli, arguments, message):
    cli_result = run_cli(*arguments.split())
    assert (cli_result.code, cli_result.out) == (2, "")
    assert message in cli_result.err
    assert not Path("runs").exists()


def test_help_imports_neither_torch_nor_pydantic():
    assert run_python("-c", REPORT_IMPORTS_SCRIPT, "--help").endswith("exit 0 False False\n")


def test_command_help_does_not_import_torch():
    # Typer itself imports pydantic to parse a subcommand's flags.
    assert "exit 0 False" in run_python("-c", REPORT_IMPORTS_SCRIPT, "train", "--help").splitlines()[-1]


@pytest.mark.parametrize("arguments", ["train --plugins sfd", "eval --model lenet --eps 8", "ablate --plugins sfd"])
def test_invalid_flags_are_rejected_before_importing_torch(arguments):
    assert run_python("-c", REPORT_IMPORTS_SCRIPT, *arguments.split()).endswith("exit 2 False True\n")


def test_model_flag_accepts_run_directory(run_cli, run):
    flags = ["--attacks", "fgsm", "--limit", 8, "--json"]
    by_flag, by_argument = run_cli("eval", "--model", run, *flags).json, run_cli("eval", run, *flags).json
    assert [by_flag[key] for key in ("threat", "robust_accuracy")] == [
        by_argument[key] for key in ("threat", "robust_accuracy")
    ]


def test_flags_override_config_file_with_bom_and_crlf(run_cli, npz):
    Path("my.toml").write_bytes(
        '\ufeffeps = "2/255"\r\nepochs = 9\r\nplugins = ["sdf"]\r\n[sdf]\r\nbeta = 0.1\r\n'.encode()
    )
    training_result = run_cli("train", "--config", "my.toml", "--data", npz, "--epochs", 1, "--json").json
    assert (training_result["threat"]["eps"], len(training_result["history"])) == (2 / 255, 1)
    assert "beta = 0.1" in Path(training_result["run"], "config.toml").read_text()


def test_plugin_list_includes_options(run_cli):
    entries = {entry["name"]: entry for entry in run_cli("plugins", "list", "--json").json}
    assert not [entry["error"] for entry in entries.values() if entry["error"]]
    assert entries["sdf"]["options"]["beta"]["default"] == 0.5
    assert all(option["help"] for entry in entries.values() for option in entry["options"].values())
    assert "signed distance" in run_cli("plugins").out


def test_show_draws_eight_sdf_panels(run_cli, tmp_path):
    image = next(save_image_directory(tmp_path, *toy_images(1)).glob("a/*.png"))
    assert (
        run_cli("show", image, "--out", "one.png").code
        == run_cli("show", image, image, "--plugins", "sdf,gad", "--out", "four.png").code
        == 0
    )
    with Image.open("one.png") as one_row, Image.open("four.png") as four_rows:
        assert (one_row.width // 224, one_row.height // 224, four_rows.height // 224) == (8, 1, 4)
    assert "Choose another --out" in run_cli("show", image, "--out", image).err
