from pathlib import Path

import numpy as np
import pytest
import torch

import robustkit
from robustkit import UserError
from robustkit.attacks.runner import AttackRunner
from robustkit.config.runs import Run
from robustkit.config.shipped import get_template_path
from robustkit.sweeps import scheduler
from robustkit.testing import toy_images
from robustkit.training.phase import TrainingPhase
from tests.helpers import assert_same_weights, save_npz
from tests.sweeps.helpers import SMALL_SETTINGS


@pytest.fixture
def ablate(npz):
    return lambda **settings: robustkit.ablate(**SMALL_SETTINGS | {"data": npz, "eval.attacks": "fgsm"} | settings)


@pytest.fixture
def trained_epochs(monkeypatch):
    """A list that records the plugin names of every trained epoch."""
    plugin_lists, train_epoch = [], TrainingPhase.train_epoch
    monkeypatch.setattr(
        TrainingPhase,
        "train_epoch",
        lambda self, *arguments: plugin_lists.append([*self._spec.plugins]) or train_epoch(self, *arguments),
    )
    return plugin_lists


def list_row_names(sweep):
    return [row.name for row in sweep.rows]


def test_subsets_produce_four_rows_and_train_once(run_cli, npz, trained_epochs):
    command = ["ablate", "--plugins", "sdf,gad", "--subsets", "--data", npz, "--epochs", 1]
    assert run_cli(*command, "--dry-run").out.count("pending") == 4
    assert not Path("runs").exists()
    first_result = run_cli(*command)
    assert [line.split()[0] for line in first_result.out.splitlines()[3:7]] == ["none", "sdf", "gad", "sdf+gad"]
    assert (run_cli(*command).out, len(trained_epochs)) == (first_result.out, 4)

    rows = run_cli(*command, "--vary", "gad.net=conv,linear", "--json").json["rows"]
    assert [row["name"] for row in rows][1:4] == ["sdf", "gad, gad.net=conv", "gad, gad.net=linear"]
    assert (len(rows), len(trained_epochs)) == (6, 6)


def test_cells_share_common_first_phase(ablate, npz, trained_epochs):
    settings = {"plugins": "at", "phases": [{"lr": 0.02}, {"plugins": ["dfm"], "lr": 0.01}]}
    sweep = ablate(vary={"dfm.stages": "subsets:1+2+3+4"}, **settings, **{"eval.draws": 2})
    assert trained_epochs == [["at"]] + [["at", "dfm"]] * 15
    row = sweep.rows[list_row_names(sweep).index("dfm.stages=1+2+4")]
    standalone_result = robustkit.train(
        data=npz, dfm={"stages": [1, 2, 4]}, test_images=0, **SMALL_SETTINGS, **settings
    )
    assert_same_weights(row.runs[0], standalone_result)
    assert (
        row.results[0].per_image == robustkit.evaluate(standalone_result, attacks="fgsm", draws=2, quiet=True).per_image
    )


def test_cells_differing_only_in_evaluation_share_training(ablate, trained_epochs):
    sweep = ablate(plugins="at", vary={"eval.eps": "0,0.3", "eval.plugins": "none,jitter"}, seeds=2, epochs=3, lr=0.02)
    assert (len(sweep.rows), len(trained_epochs)) == (4, 2 * 3)
    first_row, _, large_eps, _ = sweep.rows
    assert first_row.robust.deviation == pytest.approx(
        np.std([result.robust_accuracy for result in first_row.results.values()], ddof=1)
    )
    assert large_eps.difference.value == pytest.approx(large_eps.robust.value - first_row.robust.value)
    assert large_eps.difference.interval[0] < large_eps.difference.value < 0


def test_transfer_examples_are_generated_once(ablate, npz, run, monkeypatch):
    model_identities, original_attack = [], AttackRunner._call_attack_hook
    monkeypatch.setattr(
        AttackRunner,
        "_call_attack_hook",
        lambda self, images, arguments: (
            model_identities.append(arguments["model"].source_identity) or original_attack(self, images, arguments)
        ),
    )
    sweep = ablate(plugins="sdf,gad", subsets=True, source=run)
    assert sum(map(bool, model_identities)) == 2 + 1  # The training batches, and the test images.
    assert not Path("runs/ablations/examples").exists()
    assert_same_weights(
        sweep.rows[3].runs[0], robustkit.train(data=npz, plugins="sdf,gad", source=run, test_images=0, **SMALL_SETTINGS)
    )


def test_failed_cell_does_not_abort_sweep(run_cli, npz):
    cli_result = run_cli(
        "ablate", "--plugins", "natural", "--model", "lenet", "--data", npz, "--epochs", 3, "--vary", "lr=1e+12,0.01"
    )
    failed_line, succeeded_line = cli_result.out.splitlines()[3:5]
    assert cli_result.code == 1
    assert "not finite" in failed_line
    assert "failed" not in succeeded_line


def test_interrupted_sweep_resumes(ablate, trained_epochs, monkeypatch):
    def interrupt_fourth_epoch(*_):
        if len(trained_epochs) == 4:
            raise KeyboardInterrupt
        return 0.01

    with monkeypatch.context() as patch:
        patch.setattr(TrainingPhase, "compute_learning_rate", interrupt_fourth_epoch)
        with pytest.raises(KeyboardInterrupt):
            ablate(vary={"plugins": "at,trades"}, epochs=2)
    assert [row.status for row in ablate(vary={"plugins": "at,trades"}, epochs=2).rows] == ["done"] * 2
    assert trained_epochs[4:] == [["trades"]]


def test_shards_partition_cells(ablate, trained_epochs):
    shard_sweeps = [ablate(plugins="at", vary={"lr": [0.1, 0.2, 0.3]}, shard=f"{index}/2") for index in (1, 0)]
    assert [[row.status for row in sweep.rows] for sweep in shard_sweeps] == [["done", "pending", "done"], ["done"] * 3]
    assert len(trained_epochs) == 3


@pytest.mark.slow
def test_multi_device_sweep_matches_serial_sweep(ablate, trained_epochs):
    settings = {"plugins": "at", "phases": [{}, {"plugins": ["dfm"]}], "vary": {"dfm.r2": "0.1,0.2,0.3"}}
    parallel_sweep = ablate(device="cpu,cpu", **settings)
    assert not trained_epochs
    for parallel_row, serial_row in zip(parallel_sweep.rows, ablate(out="serial", **settings).rows, strict=True):
        assert_same_weights(parallel_row.runs[0], serial_row.runs[0], 1e-5)


def test_parent_process_selects_no_gpu(ablate, monkeypatch):
    selected_devices, dispatched_arguments = [], []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", selected_devices.append)
    monkeypatch.setattr(
        scheduler, "run_tasks", lambda _tasks, _worker, devices: dispatched_arguments.append(devices) or ()
    )
    ablate(vary={"lr": [0.1, 0.2]})
    assert (selected_devices, dispatched_arguments) == ([], [["cuda:0", "cuda:1"]])
    with pytest.raises(UserError, match="no device 'cuda:2'"):
        ablate(device="cuda:0,cuda:2")


def test_changed_data_or_code_invalidates_training(ablate, trained_epochs):
    Path("custom.py").write_text(code := get_template_path("plugin", "hooks", "loss_stream.py").read_text())
    data = save_npz(Path("data.npz"), *toy_images(40))
    for change in (
        lambda: None,
        lambda: Path("custom.py").write_text(code.replace("mse_", "l1_")),
        lambda: save_npz(data, *toy_images(40, seed=1)),
    ):
        change()
        for _ in range(2):
            ablate(data=data, plugins="custom.py")
    assert len(trained_epochs) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"plugins": "gad", "vary": {"gad.net": "conv,liner"}}, r"cell 'gad\.net=liner'"),
        ({"plugins": "dfm", "vary": {"dfm.stages": "1,9"}}, "no stage 9"),
        ({"plugins": "trades,mart", "subsets": True}, "conflict"),
        ({"vary": {"model": "lenet,resnet81"}}, "Unknown model"),
        ({"vary": {"gad.net": "conv,linear"}}, "no cell uses"),
        ({"vary": {"epoch": "1,2"}}, "Did you mean 'epochs'"),
        ({"vary": {"eval.attacks": "pgd,pdg"}}, "No plugin named 'pdg'"),
        ({"vary": {"source": "nowhere"}}, "Unknown model"),
        ({"protocol": "shapepuri"}, "--source"),
        ({"vary": {"dfm.stages": "subsets:" + "+".join(map(str, range(40)))}}, "limit is 10,000"),
        ({"seeds": 10**9}, "limit is 10,000"),
        ({"shard": "3/2"}, "--shard takes"),
        ({"recipe": "dfm-table2", "rows": "AT+DMF"}, r"Did you mean 'AT\+DFM'"),
    ],
)
def test_invalid_cell_is_rejected_before_any_cell_runs(ablate, settings, message):
    with pytest.raises(UserError, match=message):
        ablate(**settings)
    assert not Path("runs").exists()


def test_planned_init_run_supplies_unset_settings(ablate):
    Path("sweep.toml").write_text('init = "@base"\n[sweep.models.base]\noptimizer = "sgd"\neps = 0.02\n')
    (row,) = ablate(config="sweep.toml", plugins="at", limit=16).rows
    stored_settings = Run.open(row.runs[0]).read_config()
    assert (stored_settings["optimizer"], stored_settings["eps"], row.results[0].threat["eps"]) == ("sgd", 0.02, 0.02)


def test_eval_options_of_plugin_outside_model_fail_cell(ablate):
    (row,) = ablate(plugins="trades", limit=16, eval={"trades": {"beta": 1}}).rows
    assert "not in use" in row.errors[0]
