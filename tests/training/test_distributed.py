"""Training and evaluation on two CPU ranks, over gloo on the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import robustkit
from robustkit.testing import toy_images
from tests.helpers import METHODS, assert_same_weights, run_python, save_npz, wait_until

TRAINING_SCRIPT = """
import atexit, os, torch, robustkit
from robustkit.testing import toy_images

torch.distributed.init_process_group("gloo")
atexit.register(torch.distributed.destroy_process_group)
rank = os.environ["RANK"]
settings = {"data": toy_images(60), "epochs": 1, "batch_size": 14, "device": "cpu", "precision": "fp32"}
trained = robustkit.train(plugins="trades,awp,sdf,gad,dfm", pgd={"steps": 2}, test_images=0, out="run", **settings)
torch.save(trained.model.state_dict(), f"rank{rank}.pt")
"""
COLLECTIVES_SCRIPT = """
import weakref, torch, torch.distributed as dist
from robustkit.runtime.distributed import DistributedContext

# Host data placed on the meta device could not be read back.
with DistributedContext.join_process_group(torch.device("meta")) as distributed:
    import torch.distributed.nn  # Holds references to the default group, as creating an optimiser does.

    host_group = weakref.ref(distributed._groups["cpu"])
    assert distributed.all_reduce_max([distributed.rank, 5 - distributed.rank]) == [1, 5]
    parameters = torch.nn.ParameterList(torch.ones(2) for _ in range(3))
    (parameters[0] + parameters[1] * 3 if distributed.rank else parameters[0]).sum().backward()
    distributed.sum_gradients(parameters)
    gradients = [None if parameter.grad is None else parameter.grad.tolist() for parameter in parameters]
    assert gradients == [[2, 2], [3, 3], None]
assert host_group() is None and not dist.is_initialized()
"""
FAILING_RANK_SCRIPT = """
import torch, torch.distributed as dist
from robustkit.runtime.distributed import DistributedContext

init_process_group = dist.init_process_group
dist.init_process_group = lambda backend, **options: init_process_group("gloo", **options)  # Substitutes for NCCL.
try:
    with DistributedContext.join_process_group(torch.device("cuda")) as distributed:
        distributed.wait_for_ranks()
        if distributed.rank == 1:
            raise KeyError
        distributed.wait_for_ranks()
except (KeyError, RuntimeError) as error:
    assert isinstance(error, KeyError) == (distributed.rank == 1)
    assert dist.is_initialized(), "the NCCL group was shut down after a failure"
    dist.barrier()
    dist.destroy_process_group()
else:
    raise SystemExit("rank 0 did not detect the failure")
"""
DETERMINISTIC_COMMAND = """train --model lenet --epochs 1 --batch-size 15 --device cpu --json
--set augment=none --set pgd.random_start=false --set precision=fp32"""


def run_torchrun(*arguments):
    return run_python(
        "-m", "torch.distributed.run", "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1", *arguments
    )


@pytest.mark.slow
def test_two_ranks_end_with_equal_weights():
    Path("script.py").write_text(TRAINING_SCRIPT)
    run_torchrun("script.py")
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), atol=0, rtol=0)


@pytest.mark.parametrize("script", [COLLECTIVES_SCRIPT, FAILING_RANK_SCRIPT], ids=["success", "failure"])
@pytest.mark.slow
def test_process_groups_are_shut_down_safely(script):
    Path("script.py").write_text(script)
    run_torchrun("script.py")


def test_two_ranks_match_single_process(run_cli, npz):
    two_rank_result = json.loads(run_torchrun("-m", "robustkit", *DETERMINISTIC_COMMAND.split(), "--data", npz))
    assert_same_weights(
        two_rank_result["run"], run_cli(*DETERMINISTIC_COMMAND.split(), "--data", npz).json["run"], 1e-5
    )


@pytest.mark.slow
def test_two_ranks_count_each_of_101_images_once(run_cli, run):
    command = ["eval", run, "--data", save_npz(Path("101.npz"), *toy_images(101, seed=3)), "--eps", 0.07, "--json"]
    two_rank_result = json.loads(
        run_torchrun("-m", "robustkit", *command, "--out", "two", "--save-adversarial", "two.safetensors")
    )
    one_rank_result = run_cli(*command, "--out", "one").json
    assert two_rank_result["samples"] == len(load_file("two.safetensors")["images"]) == 101
    assert 0 < one_rank_result["robust_accuracy"] == two_rank_result["robust_accuracy"] < 1
    two_rank_columns, one_rank_columns = (robustkit.Evaluation.open(Path(out)).per_image for out in ("two", "one"))
    for columns in (two_rank_columns, one_rank_columns):  # Of several reachable classes, the first found can differ.
        columns["adversarial_class"] = [index is None for index in columns["adversarial_class"]]
    assert two_rank_columns.pop("margin") == pytest.approx(one_rank_columns.pop("margin"), abs=0.002)
    assert two_rank_columns == one_rank_columns


@pytest.mark.slow
def test_two_nodes_match_single_process(run_cli, npz):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch_arguments = (
        f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {port}"
    )
    command = f"-m robustkit {DETERMINISTIC_COMMAND} --data {npz} --out run"
    second_node = subprocess.Popen(
        [sys.executable, *f"{launch_arguments} --node-rank 1 {command}".split()], stdout=subprocess.PIPE
    )
    assert json.loads(run_python(*f"{launch_arguments} --node-rank 0 {command}".split()))["samples"] == 18
    assert (second_node.communicate(timeout=60)[0], second_node.returncode) == (b"", 0)
    assert_same_weights("run", run_cli(*DETERMINISTIC_COMMAND.split(), "--data", npz).json["run"], 1e-5)


@pytest.mark.slow
def test_killed_rank_stops_launch_and_run_resumes_exactly(npz):
    command = f"-m robustkit train --plugins trades,awp,sdf,gad,dfm --data {npz} --epochs 6 --batch-size 8 --device cpu"
    command += " --lr 0.01"  # Five losses on batches of 8 diverge at the default rate.
    command = [*command.split(), "--set", "checkpoint_seconds=0", "--set", "pgd.steps=2", "--set", "test_images=0"]
    launch_arguments = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
    launcher = subprocess.Popen(
        [sys.executable, *launch_arguments.split(), *command, "--out", "interrupted"], stderr=subprocess.DEVNULL
    )
    wait_until(Path("interrupted/metrics.jsonl").exists)
    rank_pids = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    os.kill(int(rank_pids[-1]), signal.SIGKILL)
    assert launcher.wait(60) != 0
    assert len(Path("interrupted/metrics.jsonl").read_text().splitlines()) < 6
    run_torchrun(*command, "--out", "interrupted", "--resume")
    run_torchrun(*command, "--out", "uninterrupted")
    assert_same_weights("interrupted", "uninterrupted")


@pytest.mark.slow
@pytest.mark.slow
def test_two_ranks_end_with_equal_weights_for_every_plugin(get_required_options):
    options_by_plugin = {name: get_required_options(name) for name in METHODS}
    plugin_loop = f"""
for name, options in {options_by_plugin!r}.items():
    trained = robustkit.train(plugins=name, pgd={{"steps": 1}}, test_images=0, out=name, **options, **settings)
    torch.save(trained.model.state_dict(), f"{{name}}{{rank}}.pt")
"""
    Path("script.py").write_text(TRAINING_SCRIPT + plugin_loop)
    run_torchrun("script.py")
    for name in METHODS:
        torch.testing.assert_close(torch.load(f"{name}0.pt"), torch.load(f"{name}1.pt"), atol=0, rtol=0)
