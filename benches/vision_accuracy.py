"""Measure the test accuracy of the vision methods. Each run also prints a JSON line to stderr.

python benches/vision_accuracy.py DATA --methods auto admtl probe --seeds 0 1 2
"""

import argparse
import itertools
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from vision_pairs import PAIRS, extract_archives, split_pair

from mtl import vision


class AccuracyCase(NamedTuple):
    method: str
    pair_name: str
    seed: int


def measure_accuracy(root: Path, args: argparse.Namespace, case: AccuracyCase) -> list[float]:
    """Fit one model, and return the test accuracy of each task."""
    if args.jobs > 1:
        torch.set_num_threads(1)
    training, test = split_pair(root, case.pair_name, validation=args.validation)
    options = {key: getattr(args, key) for key in ("weights", "size", "epochs", "learning_rate")}
    start_time = time.perf_counter()
    model = vision.fit(training, case.method, args.backbone, case.seed, **options)
    result = {
        "case": [model.backbone, model.size, *case],
        "seconds": round(time.perf_counter() - start_time, 1),
        "accuracy": [score.accuracy for score in model.evaluate(test).values()],
        "last_loss": [round(losses[-1], 3) for losses in model.losses.values()],
        "parameters": [model.count_parameters(), model.count_parameters(trained=True)],
        "flops": model.count_flops(),
    }
    print(json.dumps(result), file=sys.stderr, flush=True)
    return result["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of zip files")
    parser.add_argument("--methods", nargs="+", default=[*vision.METHODS], choices=vision.METHODS)
    parser.add_argument("--pairs", nargs="+", default=["few", "overlap", "disjoint"], choices=PAIRS)
    parser.add_argument("--seeds", nargs="+", default=[0], type=int)
    parser.add_argument("--backbone")
    parser.add_argument("--size", type=int)
    parser.add_argument("--weights")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--validation", action="store_true", help="do not use the test images")
    parser.add_argument("--jobs", default=1, type=int, help="the number of parallel runs")
    args = parser.parse_args()

    cases = itertools.starmap(AccuracyCase, itertools.product(args.methods, args.pairs, args.seeds))
    with (
        extract_archives(args.data) as root,
        ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool,
    ):
        results = np.array([*pool.map(partial(measure_accuracy, root, args), cases)])
    accuracies = results.reshape(len(args.methods), len(args.pairs), len(args.seeds), -1)
    column_names = [
        f"{pair_name} {task_name}"
        for pair_name in args.pairs
        for task_name in PAIRS[pair_name].class_slices
    ]
    print("method", *column_names, "mean", sep="\t")
    for method, means in zip(args.methods, accuracies.mean(axis=2), strict=True):
        print(method, *(f"{value:.3f}" for value in (*means.flat, means.mean())), sep="\t")


if __name__ == "__main__":
    main()
