"""Files stored by earlier releases still open. The samples in tests/stored must never be regenerated."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import robustkit
from tests.helpers import ROOT, assert_same_weights


@pytest.mark.parametrize("sample_directory", sorted(ROOT.glob("tests/stored/*/")), ids=lambda path: path.name)
def test_stored_sweep_run_and_evaluation_open(sample_directory):
    sweep = Path(shutil.copytree(sample_directory, "sweep"))
    (run,), (evaluation,) = sweep.glob("trainings/*"), sweep.glob("evaluations/*")
    expected = load_file(sample_directory.with_suffix(".safetensors"))
    torch.testing.assert_close(robustkit.load(run)(expected["images"]), expected["logits"])
    assert "at+ema+dfm" in robustkit.report([sweep, run, evaluation], "report.html").read_text()
    assert_same_weights(robustkit.train(out=run, resume=True, quiet=True), sample_directory / "trainings" / run.name)
