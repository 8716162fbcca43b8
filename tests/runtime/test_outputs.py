"""Tests that robustkit replaces or removes only the files that it created."""

import ast
import errno
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import robustkit
from robustkit import UserError
from robustkit.evaluation.chunk_evaluator import ChunkEvaluator
from robustkit.reports import export
from robustkit.reports.figures.context import FigureContext
from robustkit.reports.inputs import ReportInputs
from robustkit.runtime import files, outputs
from robustkit.testing import toy_images
from robustkit.training.phase import TrainingPhase
from tests.helpers import ROOT, save_image_directory

TRAINING_FLAGS = "--data {data} --model lenet --plugins natural --epochs 1 --limit 8 --set validation_attack=fgsm"
EVAL_COMMAND = "eval {run} --attacks fgsm --limit 2"
COMMANDS = {
    "train": f"train {TRAINING_FLAGS} --set test_images=0 --out {{out}}",
    "train-resume": f"train {TRAINING_FLAGS} --set test_images=0 --out {{out}} --resume",
    "eval": f"{EVAL_COMMAND} --out {{out}}",
    "eval-resume": f"{EVAL_COMMAND} --out {{out}} --resume",
    "save-adversarial": f"{EVAL_COMMAND} --save-adversarial {{out}}/best.safetensors",
    "ablate": f"ablate {TRAINING_FLAGS} --set eval.attacks=fgsm --out {{out}}",
    "report": "report {run} --out {out}/paper.tex",
    "show": "show {image} --out {out}/examples/a/0.png",
    "export": "export {run} --out {out}/best.safetensors",
    "plugins-new": "plugins new my-idea --hook attack --out {out}",
}
FILE_COMMANDS = {"save-adversarial": "best.safetensors", "report": "paper.tex", "show": "examples/a/0.png"}
NEAR_MISS_NAMES = [
    ".x.partial",
    ".config.toml.0a1b2c3d.partial",
    "examples/a/1.png",
    f"examples/{'0' * 64}.safetensors",
    "progress/notes.pt",
    "sweep-user.json",
    "trainings/notes.txt",
]
"""Names that resemble those of robustkit's outputs, or that lie in its subdirectories."""
OUTPUT_NAMES = [
    *FILE_COMMANDS.values(),
    *(".robustkit.lock", "config.toml", "split.json", "run.json", "resume.pt", "metrics.jsonl", "best.safetensors.md"),
    *("evaluation.json", "images.jsonl", "gallery.pt", "subject.sha256", "progress/000000000000.pt"),
    *("README.md", "pyproject.toml", "tests/test_plugin.py"),
]
FILE_CONTENTS = [
    b"",
    b"user\n",
    b'plugins = ["at"]\nepochs = 3\n',
    b'{"format": 1, "test": "user"}',
    b"[1]",
    safetensors.torch.save({"images": torch.zeros(1, 3, 4, 4), "labels": torch.zeros(1)}),
]
USER_FILES = st.dictionaries(
    st.sampled_from(NEAR_MISS_NAMES + OUTPUT_NAMES), st.sampled_from(FILE_CONTENTS), min_size=1
)


def read_tree(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_tree(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


@pytest.fixture
def run_command(run_cli, run, npz):
    """Return a function that runs an entry of `COMMANDS` with an output directory and extra flags."""
    image = next(save_image_directory(Path("images"), *toy_images(1)).glob("*/*.png"))
    return lambda name, output_directory, *flags: run_cli(
        *COMMANDS[name].format(run=run, data=npz, image=image, out=output_directory).split(), *flags
    )


@pytest.fixture
def computation_calls(monkeypatch, run):
    """Record each call that trains, attacks, renders a figure, reports or exports."""
    calls = []
    methods = [(TrainingPhase, "train_epoch"), (ChunkEvaluator, "evaluate_chunk"), (ReportInputs, "open")]
    for owner, name in [*methods, (FigureContext, "open"), (export, "load")]:
        original_function = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, call=original_function, **kwargs: calls.append(call) or call(*args, **kwargs)
        )
    return calls


@pytest.mark.parametrize("command", COMMANDS)
@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(user_files=USER_FILES)
@example(user_files={".x.partial": b"user"})
@example(user_files={"examples/a/1.png": b"user"})
@example(user_files={".robustkit.lock": b"user"})
@example(user_files={".robustkit.lock": b"", "config.toml": FILE_CONTENTS[2]})
@example(user_files={".robustkit.lock": b"", "split.json": FILE_CONTENTS[3]})
@example(user_files={".robustkit.lock": b"", "subject.sha256": b"user"})
@example(user_files=dict.fromkeys(FILE_COMMANDS.values(), FILE_CONTENTS[-1]))
def test_command_preserves_user_files(run_command, computation_calls, command, user_files):
    directory = write_tree(Path(tempfile.mkdtemp(dir=".")), user_files)
    computation_calls.clear()
    result = run_command(command, directory)
    assert read_tree(directory).items() >= user_files.items()
    if result.code == 0:
        assert read_tree(directory).keys() > user_files.keys()
    else:
        assert (result.code, computation_calls, read_tree(directory)) == (2, [], user_files)
        assert directory.name in result.err


@pytest.mark.parametrize("command", ["train-resume", "eval-resume", "ablate"])
def test_resumed_command_preserves_user_files(run_command, monkeypatch, command):
    def raise_interrupt(*_arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingPhase, "train_epoch", raise_interrupt)
        patch.setattr(robustkit.Evaluation, "save", raise_interrupt)
        assert run_command(command, "out").code == 130
    user_files = dict.fromkeys(NEAR_MISS_NAMES, b"user")
    write_tree(Path("out"), user_files)
    assert run_command(command, "out").code == 0
    assert read_tree(Path("out")).items() >= user_files.items()


@pytest.mark.parametrize(("command", "name"), FILE_COMMANDS.items())
def test_output_file_requires_force_only_after_user_edit(run_command, command, name):
    assert run_command(command, "out").code == run_command(command, "out").code == 0
    edited_content = Path("out", name).read_bytes() + b" "
    Path("out", name).write_bytes(edited_content)
    assert "--force" in run_command(command, "out").err
    assert read_tree(Path("out")) == {name: edited_content}
    assert run_command(command, "out", "--force").code == 0
    assert Path("out", name).read_bytes() != edited_content


def test_force_preserves_inputs_directories_and_symlink_targets(run):
    run = Path(shutil.copytree(run, "run"))
    initial_tree = read_tree(run)
    with pytest.raises(UserError, match="is an input"):
        robustkit.export(run, run / "best.safetensors", force=True)
    with pytest.raises(UserError, match="is an input"):
        robustkit.evaluate(run, save_adversarial=run / "last.safetensors", force=True)
    with pytest.raises(UserError, match="never overwritten"):
        robustkit.report(run, write_tree(Path("directory.md"), {"notes": b""}), force=True)
    Path("link.safetensors").symlink_to(run / "config.toml")
    robustkit.export(run, "link.safetensors", force=True)
    assert read_tree(run) == initial_tree


def test_file_created_during_write_is_preserved():
    output = outputs.OutputFile(Path("a.md"))
    with pytest.raises(UserError, match="--force"), output.write_atomically() as temporary_path:  # noqa: PT012
        temporary_path.write_text("output")
        Path("a.md").write_text("user")
    assert read_tree(Path()) == {"a.md": b"user"}


def test_unwritable_path_fails_before_any_computation(run_command, computation_calls):
    Path("file").touch()
    assert all("not a writable directory" in run_command(command, "file/out").err for command in COMMANDS)
    assert not computation_calls


@pytest.mark.parametrize(
    ("command", "initial_names"), [("train-resume", ["split.json"]), ("eval-resume", ["subject.sha256"])]
)
def test_directory_of_command_killed_at_startup_is_reused(run_command, command, initial_names):
    assert run_command(command, "finished").code == 0
    contents = {
        name: Path("finished", name).read_bytes() for name in [".robustkit.lock", "config.toml", *initial_names]
    }
    write_tree(Path("killed"), contents | {".robustkit-0a1b2c3d-0a1b2c3d.partial": b"truncated"})
    assert run_command(command, "killed").code == 0
    assert read_tree(Path("killed")).keys() == read_tree(Path("finished")).keys()


def test_retry_removes_temporary_file_of_killed_save_adversarial(run_command):
    with files.write_atomically(Path("out/best.safetensors")) as temporary_path:
        temporary_path.touch()
    Path("out/best.safetensors").rename(temporary_path)
    assert run_command("save-adversarial", "out").code == 0
    assert list(read_tree(Path("out"))) == ["best.safetensors"]


def test_directory_names_are_unique_within_one_second():
    assert len({outputs.generate_output_directory_path("eval") for _ in range(5)}) == 5


@pytest.mark.parametrize("successful_sync_count", [0, 1])
def test_export_on_full_disk_leaves_no_files_and_can_be_retried(run, monkeypatch, successful_sync_count):
    remaining_syncs = iter(range(successful_sync_count))

    def sync_until_full(_file):
        if next(remaining_syncs, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_until_full)
        with pytest.raises(UserError, match="disk is full"):
            robustkit.export(run, "model.safetensors")
    assert not read_tree(Path())
    assert robustkit.export(run, "model.safetensors").exists()


@pytest.mark.slow
def test_failed_pt2_write_does_not_abort_process(run):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    command = [sys.executable, "-B", "-m", "robustkit", "export", run, "--out", "model.pt2"]
    process = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert (process.returncode, read_tree(Path())) == (2, {})
    assert "File too large" in process.stderr


def test_only_output_modules_remove_or_rename_files():
    destructive_methods = {"unlink", "rmdir", "rmtree", "rename", "move", "truncate"}
    modules = {
        path.name
        for directory in ("robustkit", "plugins")
        for path in (ROOT / directory).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in destructive_methods
    }
    assert modules == {"files.py", "outputs.py"}


def test_outputs_do_not_replace_exports_or_source_weights(run):
    settings = {"attacks": "fgsm", "limit": 2, "quiet": True}
    export_path, source = robustkit.export(run, "model.safetensors"), Path(shutil.copytree(run, "source"))
    contents = {
        path: path.read_bytes() for path in (export_path, Path(f"{export_path}.md"), source / "best.safetensors")
    }
    with pytest.raises(UserError, match="--force"):
        robustkit.evaluate(run, save_adversarial=export_path, **settings)
    with pytest.raises(UserError, match="--force"):
        robustkit.report(run, f"{export_path}.md")
    with pytest.raises(UserError, match="is an input"):
        robustkit.evaluate(run, source=source, save_adversarial=source / "best.safetensors", force=True, **settings)
    assert {path: path.read_bytes() for path in contents} == contents
