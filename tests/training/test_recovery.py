"""Training after process kills, signals, full disks, non-finite values and concurrent writers."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch

import robustkit
from robustkit import Plugin, UserError, hookimpl
from robustkit.runtime import files
from tests.helpers import QUICK_SETTINGS, assert_same_weights, read_run_weights, wait_until

STACKED_PLUGIN_SETTINGS = {
    "plugins": ["trades", "awp", "ema", "sdf", "gad"],
    "phases": [{}, {"plugins": ["dfm"]}],
    "pgd.steps": 2,
}


class FaultInjector(Plugin):
    """Calls `fault` once, after the update with index 5, in the middle of the second epoch."""

    def __init__(self, inject_failure=lambda update: None):
        super().__init__()
        self.pending_faults = [inject_failure]

    @hookimpl
    @contextmanager
    def around_update(self, update):
        yield
        if update.index == 5 and self.pending_faults:
            self.pending_faults.pop()(update)


def train_with_fault(npz, inject_failure=lambda update: None, plugins=(), **settings):
    settings = QUICK_SETTINGS | {"epochs": 3, "out": "run", "pgd.steps": 1} | settings
    return robustkit.train(data=npz, plugins=[*plugins, "dfm", FaultInjector(inject_failure)], **settings)


def read_history(run):
    """Return the events of metrics.jsonl without their durations."""
    events = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [event | {"seconds": None} for event in events]


def train_single_threaded(settings):
    torch.set_num_threads(1)
    robustkit.train(**settings)


@pytest.mark.slow
def test_run_killed_twenty_times_matches_uninterrupted_run(npz):
    settings = (
        QUICK_SETTINGS
        | STACKED_PLUGIN_SETTINGS
        | {"data": npz, "epochs": 12, "batch_size": 8, "checkpoint_seconds": 0.05, "resume": True}
    )
    context, rng = get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["robustkit.training.api", "robustkit_shape.sdf", "torch._dynamo"])

    def start_training(out):
        process = context.Process(target=train_single_threaded, args=(settings | {"out": Path(out).absolute()},))
        process.start()
        return process

    def read_checkpoint_mtimes():
        return {path: path.stat().st_mtime_ns for path in Path("interrupted").glob("resume.pt")}

    reference_process = start_training("uninterrupted")
    wait_until(Path("uninterrupted/run.json").exists)
    start_time = time.monotonic()
    reference_process.join()
    run_seconds, checkpoint_positions = time.monotonic() - start_time, set()
    for _ in range(20):
        process = start_training("interrupted")
        initial_mtimes = read_checkpoint_mtimes()
        # Kill the process after a new checkpoint in 80% of the iterations, and otherwise during its start-up.
        if rng.random() < 0.8:
            wait_until(lambda: read_checkpoint_mtimes() != initial_mtimes)  # noqa: B023
        time.sleep(rng.uniform(0, run_seconds / 20))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        for state in (files.read_state(path)["position"] for path in Path("interrupted").glob("resume.pt")):
            checkpoint_positions.add((state["phase"], state["epoch"], state["update"]))
    start_training("interrupted").join()
    assert len(checkpoint_positions) >= 12
    assert_same_weights("interrupted", "uninterrupted")
    torch.testing.assert_close(
        read_run_weights("interrupted", "best"), read_run_weights("uninterrupted", "best"), atol=0, rtol=0
    )
    assert read_history("interrupted") == read_history("uninterrupted")


@pytest.fixture
def sigint_fault():
    """A fault that raises SIGINT. It sets the default handler, since background processes inherit SIG_IGN."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda _: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous_handler)


def test_sigint_saves_checkpoint_and_stops(npz, sigint_fault):
    with pytest.raises(KeyboardInterrupt):
        train_with_fault(npz, sigint_fault)
    state = files.read_state(Path("run/resume.pt"))["position"]
    assert (state["epoch"], state["update"]) == (1, 2)
    with pytest.raises(UserError, match=r"lr was 0\.1 and is now 0\.5"):
        train_with_fault(npz, resume=True, lr=0.5)
    assert_same_weights(train_with_fault(npz, resume=True), train_with_fault(npz, out="uninterrupted"))
    assert read_history("run") == read_history("uninterrupted")


def test_fast_recipe_resumes_exactly(npz, sigint_fault):
    settings = {"recipe": "fast", "plugins": ["guarded"], "pgd.steps": None}
    with pytest.raises(KeyboardInterrupt):
        train_with_fault(npz, sigint_fault, **settings)
    assert_same_weights(
        train_with_fault(npz, resume=True, **settings), train_with_fault(npz, out="uninterrupted", **settings)
    )


def test_option_missing_from_stored_config_resumes_only_with_default(npz):
    settings = QUICK_SETTINGS | {"data": npz, "attack": "n-fgsm", "out": "run", "resume": True}
    config = robustkit.train(**settings).run / "config.toml"
    text_before, line, text_after = config.read_text().partition("step = 1.0\n")
    assert line
    config.write_text(text_before + text_after)
    with pytest.raises(UserError, match="n-fgsm was"):
        robustkit.train(**settings | {"n-fgsm.step": 1.5})
    assert robustkit.train(**settings).history


@pytest.mark.slow
def test_sigterm_saves_checkpoint_and_stops(npz):
    command = f"-m robustkit train --data {npz} --epochs 5000 --out run"
    process = subprocess.Popen([sys.executable, *command.split()], stderr=subprocess.PIPE, text=True)
    wait_until(Path("run/metrics.jsonl").exists)
    process.terminate()
    assert "Saved a checkpoint on SIGTERM" in process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGTERM
    assert files.read_state(Path("run/resume.pt"))["position"]["update"] > 0


def test_full_disk_preserves_last_checkpoint(npz, monkeypatch):
    def raise_disk_full(_file):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="disk is full"):
        train_with_fault(npz, lambda _: patch.setattr(os, "fsync", raise_disk_full))
    assert not list(Path("run").glob("*.partial"))
    assert_same_weights(train_with_fault(npz, resume=True), train_with_fault(npz, out="uninterrupted"))


def test_non_finite_weights_are_not_saved(npz):
    with pytest.raises(UserError, match="not finite in epoch 2"):
        train_with_fault(
            npz, lambda update: next(update.model.parameters()).detach().fill_(torch.nan), checkpoint_seconds=0
        )
    assert all(value.isfinite().all() for value in files.read_state(Path("run/resume.pt"))["phase"]["model"].values())


def test_non_finite_loss_stops_training(npz):
    with pytest.raises(UserError, match="not finite"):
        robustkit.train(data=npz, model="lenet", plugins="natural", lr=1e12, **QUICK_SETTINGS)


def test_concurrent_writer_is_rejected(npz):
    def start_second_writer(_update):
        with pytest.raises(UserError, match="Another process is writing"):
            train_with_fault(npz, resume=True)
        rejections.append(True)

    rejections = []
    train_with_fault(npz, start_second_writer)
    assert rejections
