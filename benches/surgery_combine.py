"""Time the combination of float32 gradients against TorchJD, interleaved in one process.

python benches/surgery_combine.py [--shapes 3x1000 10x5000000] [--methods upgrad pcgrad]
"""

import argparse
from functools import partial

import numpy as np
import torch
from timer import time_interleaved
from torchjd import aggregation

import mtl

TORCHJD_AGGREGATORS = {
    "sum": aggregation.Sum,
    "pcgrad": aggregation.PCGrad,
    "gradvac": aggregation.GradVac,
    "mgda": aggregation.MGDA,
    "upgrad": aggregation.UPGrad,
    "cagrad": partial(aggregation.CAGrad, c=0.5),
    "config": aggregation.ConFIG,
    "imtl-g": aggregation.IMTLG,
    "aligned": aggregation.AlignedMTL,
    "dualproj": aggregation.DualProj,
}
DEFAULT_SHAPES = ["3x1000", "10x1000", "40x1000", "3x11000000", "10x5000000"]


def main() -> None:
    method_names = list(TORCHJD_AGGREGATORS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=DEFAULT_SHAPES, help="TASKSxPARAMETERS")
    parser.add_argument("--methods", nargs="+", default=method_names, choices=method_names)
    parser.add_argument("--rounds", dest="round_count", type=int, default=5)
    args = parser.parse_args()

    print(f"threads: mtl {mtl.threads()}, torch {torch.get_num_threads()}")
    print(f"{'shape':>12} {'method':>9} {'mtl ms':>9} {'TorchJD ms':>11} {'ratio':>7}")
    for shape in args.shapes:
        dimensions = [int(dimension) for dimension in shape.split("x")]
        gradients = np.random.default_rng(0).standard_normal(dimensions, np.float32)
        for method in args.methods:
            calls = {
                "mtl": partial(mtl.surgery.Combiner(method), gradients),
                "torchjd": partial(TORCHJD_AGGREGATORS[method](), torch.from_numpy(gradients)),
            }
            seconds = time_interleaved(calls, args.round_count)
            mtl_ms, torchjd_ms = 1e3 * seconds["mtl"], 1e3 * seconds["torchjd"]
            speedup = torchjd_ms / mtl_ms
            print(
                f"{shape:>12} {method:>9} {mtl_ms:9.4f} {torchjd_ms:11.4f} {speedup:6.1f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
