"""Corrupt files in a run or evaluation directory cause an error message instead of a traceback."""

import shutil
from pathlib import Path

import pytest

import robustkit
from robustkit import UserError


@pytest.mark.parametrize(
    "command",
    ["eval run", "train --resume --out run", "train --init run", "export run --out x.pt2", "show x.png --run run"],
)
@pytest.mark.parametrize(("name", "content"), [("config.toml", ""), ("run.json", "[]")])
def test_corrupt_run_file_exits_with_code_2(run_cli, run, command, name, content):
    Path(shutil.copytree(run, "run"), name).write_text(content)
    command_result = run_cli(*command.split())
    assert command_result.code == 2
    assert f"is corrupt: {name}" in command_result.err


@pytest.mark.parametrize("line_count", [0, 1])
def test_truncated_images_file_raises_user_error(run, line_count):
    robustkit.evaluate(run, attacks="fgsm", limit=2, out="out", quiet=True)
    path = Path("out/images.jsonl")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:line_count]))
    with pytest.raises(UserError, match=f"images.jsonl has {line_count} of 2 lines"):
        robustkit.report("out", "report.md")
