"""Measure the time and peak memory of a three-head training step against TorchJD's exact modes.

python benches/surgery_step.py [--models mlp resnet18]

Each mode runs UPGrad and SGD on a separate copy of the model. Peak memory is the maximum that the
step has allocated in tensors at one time, excluding the parameters and the batch.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torchvision
from timer import time_interleaved
from torch import Tensor, nn
from torchjd import aggregation, autogram, autojac

from mtl.torch import Surgery

TASK_COUNT = 3
CLASS_COUNT = 10
FEATURE_COUNT = 512

type BackwardFunction = Callable[[list[Tensor], Tensor], object]
"""Sets the gradients from the task losses and the trunk's output."""


class Workload(NamedTuple):
    trunk: nn.Module
    inputs: Tensor


def build_mlp() -> Workload:
    layers = []
    for _ in range(4):
        layers += [nn.Linear(FEATURE_COUNT, FEATURE_COUNT), nn.ReLU()]
    return Workload(nn.Sequential(*layers), torch.randn(128, FEATURE_COUNT))


def build_resnet18() -> Workload:
    # TorchJD's autogram engine does not support batch normalisation with running statistics.
    trunk = torchvision.models.resnet18(
        norm_layer=partial(nn.BatchNorm2d, track_running_stats=False)
    )
    trunk.fc = nn.Identity()
    return Workload(trunk, torch.randn(16, 3, 64, 64))


def create_plain_backward(trunk: nn.Module) -> BackwardFunction:
    return lambda losses, _: torch.autograd.backward(losses)


def create_mtl_backward(trunk: nn.Module, *, use_features: bool) -> BackwardFunction:
    surgery = Surgery("upgrad", shared=trunk.parameters())
    return lambda losses, features: surgery.backward(
        losses, features=features if use_features else None
    )


def create_autojac_backward(
    trunk: nn.Module, *, chunk_size: int | None = None, optimize_gramian: bool = False
) -> BackwardFunction:
    parameters, aggregator = list(trunk.parameters()), aggregation.UPGrad()

    def run_backward(losses: list[Tensor], features: Tensor) -> None:
        autojac.mtl_backward(losses, features, parallel_chunk_size=chunk_size)
        autojac.jac_to_grad(parameters, aggregator, optimize_gramian_computation=optimize_gramian)

    return run_backward


def create_autogram_backward(trunk: nn.Module) -> BackwardFunction:
    engine, weighting = autogram.Engine(trunk, batch_dim=None), aggregation.UPGradWeighting()

    def run_backward(losses: list[Tensor], _: Tensor) -> None:
        loss_vector = torch.stack(losses)
        loss_vector.backward(weighting(engine.compute_gramian(loss_vector)))

    return run_backward


MODELS = {"mlp": build_mlp, "resnet18": build_resnet18}
MODES: dict[str, Callable[[nn.Module], BackwardFunction]] = {
    "no surgery": create_plain_backward,
    "mtl": partial(create_mtl_backward, use_features=False),
    "mtl features=": partial(create_mtl_backward, use_features=True),
    "TorchJD autogram": create_autogram_backward,
    "TorchJD autojac": create_autojac_backward,
    "TorchJD autojac, optimised Gramian": partial(create_autojac_backward, optimize_gramian=True),
    "TorchJD autojac, chunks of 1": partial(create_autojac_backward, chunk_size=1),
    "TorchJD autojac, both": partial(create_autojac_backward, chunk_size=1, optimize_gramian=True),
}


def create_training_step(model_name: str, mode: str) -> Callable[[], None]:
    torch.manual_seed(0)
    trunk, inputs = MODELS[model_name]()
    heads = nn.ModuleList(nn.Linear(FEATURE_COUNT, CLASS_COUNT) for _ in range(TASK_COUNT))
    labels = torch.randint(CLASS_COUNT, (TASK_COUNT, len(inputs)))
    optimizer = torch.optim.SGD([*trunk.parameters(), *heads.parameters()], lr=1e-4)
    run_backward = MODES[mode](trunk)

    def run_step() -> None:
        features = trunk(inputs)
        pairs = zip(heads, labels, strict=True)
        run_backward(
            [nn.functional.cross_entropy(head(features), y) for head, y in pairs], features
        )
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def measure_peak_mebibytes(run_step: Callable[[], None]) -> float:
    with torch.profiler.profile(profile_memory=True) as profile:
        run_step()
    events = profile.profiler.kineto_results.events()
    memory_events = [event for event in events if event.name() == "[memory]"]
    memory_events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in memory_events)) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--rounds", dest="round_count", type=int, default=7)
    args = parser.parse_args()

    for model_name in args.models:
        steps = {mode: create_training_step(model_name, mode) for mode in MODES}
        seconds = time_interleaved(steps, args.round_count, min_seconds=0.1)
        baseline_seconds = min(seconds[mode] for mode in MODES if mode.startswith("TorchJD"))
        peak_mebibytes = {mode: measure_peak_mebibytes(step) for mode, step in steps.items()}
        thread_count = torch.get_num_threads()
        print(f"{model_name}, {thread_count} threads: ms, MiB, speed over TorchJD's fastest")
        for mode in MODES:
            speedup = baseline_seconds / seconds[mode]
            print(
                f"  {mode:36} {1e3 * seconds[mode]:8.1f} {peak_mebibytes[mode]:8.1f} "
                f"{speedup:6.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
