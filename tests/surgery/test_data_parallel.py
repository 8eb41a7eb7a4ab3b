"""Two data-parallel processes, compared with one process on the combined batch."""

import os
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from surgery import ddp_worker  # noqa: E402
from surgery.models import MultiHeadModel, parametrize_modes  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from mtl.torch import Surgery  # noqa: E402

TIMEOUT_SECONDS = 300


@pytest.fixture(scope="module")
def results_by_rank(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ddp")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ranks = range(ddp_worker.WORLD_SIZE)
    command = [sys.executable, ddp_worker.__file__]
    processes = [
        subprocess.Popen([*command, str(rank), output_directory], env=environment) for rank in ranks
    ]
    try:
        assert [process.wait(TIMEOUT_SECONDS) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(output_directory / f"{rank}.pt") for rank in ranks]


@pytest.mark.parametrize("case", ddp_worker.CASES, ids=str)
def test_two_processes_match_one_process_on_combined_batch(results_by_rank, case):
    assert results_by_rank[0][case].equal(results_by_rank[1][case])
    assert_close(results_by_rank[0][case], ddp_worker.train_model(*case), atol=1e-12, rtol=0)


def test_parameter_mismatch_raises_in_every_process_without_deadlock(results_by_rank):
    assert "has 3 losses and 8 parameters" in results_by_rank[0]["mismatch_error"]
    assert "has 3 losses and 10 parameters" in results_by_rank[1]["mismatch_error"]
    assert all("specific=" in results["mismatch_error"] for results in results_by_rank)


def test_distributed_false_disables_averaging(results_by_rank):
    for rank, results in enumerate(results_by_rank):
        model = MultiHeadModel()
        Surgery("jgda", model.trunk).backward(model.compute_losses(rank))
        assert_close(results["local_gradient"], model.trunk[0].weight.grad)


@parametrize_modes
def test_input_gradients_are_not_averaged(results_by_rank, use_features):
    expected = ddp_worker.compute_physics_informed_gradients(use_features)
    gradients_by_rank = [results["physics_informed"][use_features] for results in results_by_rank]
    for gradients in gradients_by_rank:
        assert_close(gradients["trunk"], expected["trunk"])
    # The loss of each process is a mean over half as many rows.
    input_gradients = torch.cat([gradients["inputs"] for gradients in gradients_by_rank])
    assert_close(input_gradients, 2 * expected["inputs"])


def test_sharded_parameters_are_rejected(results_by_rank):
    for results in results_by_rank:
        assert ["FSDP" in message for message in results["fsdp_errors"]] == [True] * 4
