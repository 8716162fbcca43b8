"""Tests the logic of the benchmarks. No test asserts a speed."""

import subprocess
import sys

import pytest

from benchmarks import gpu
from tests.helpers import ROOT


def test_gpu_stages_report_timeout_failure_and_success():
    table_program = "print('| a | b |\\n|---|---|\\n| 1 | 2 |\\n| 3 | 4 |')"
    programs = [(1, "import time; time.sleep(600)"), (60, "raise SystemExit(3)"), (60, table_program)]
    stages = [gpu.Stage("", "", timeout, ["-c", program], gpu.select_columns("b")) for timeout, program in programs]
    expected = [(False, "timed out"), (False, "failed with exit code 3"), (True, "b: 2; b: 4")]
    assert list(gpu.run_stages(stages)) == expected


def test_gpu_test_paths_exist():
    assert [path for path in gpu.TEST_PATHS if not (ROOT / path).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("command", [("training", "--only=gad small"), ("untrained", "--only=small", "--timeout=1")])
def test_benchmark_prints_selected_row(command):
    module, *flags = command
    stdout = subprocess.check_output([sys.executable, "-m", f"benchmarks.{module}", *flags], cwd=ROOT, text=True)
    assert sum(line.startswith("| ") and "small_cnn" in line and "×" in line for line in stdout.splitlines()) == 1
