"""Time prediction against JAX, torch.compile and ONNX Runtime with the same weights, interleaved.

python benches/inference.py                     # all parts; compiling the baselines takes minutes
python benches/inference.py arrays --sizes 6x16 20x32 --rows 1000000 --peers jax onnx
"""

import argparse
import ctypes
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl
from inference_baselines import VARIANT_BUILDERS, Float32Array, fit_lightgbm_surrogate
from inference_cases import (
    build_table,
    fit_synthetic_model,
    format_unit_labels,
    generate_features,
    generate_unit_indices,
)
from timer import Call, time_call, time_interleaved

import mtl
from mtl import _native

MILLION = 1_000_000
DEFAULT_SIZES = ("3x4", "3x64", "6x16", "20x32", "100x4", "100x64")
DEFAULT_ROW_COUNTS = (1, 1000, MILLION, 20 * MILLION)
# Larger arrays are skipped so that the benchmark runs in 4 GB of memory.
MAX_ARRAY_SIZE = 400 * MILLION
# LightGBM would take minutes on large arrays, so its time is extrapolated from this many rows.
MAX_LIGHTGBM_ROW_COUNT = 20_000

# Parameter numbers of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def select_baseline_calls(
    model: mtl.Model, x: Float32Array, baseline_names: list[str]
) -> dict[str, Call]:
    """Return each baseline's fastest variant, after checking every variant's predictions."""
    expected = model.predict_array(x, model.units[0])[:, 0]
    calls: dict[str, Call] = {}
    for name in baseline_names:
        if name not in VARIANT_BUILDERS:
            continue
        variant_calls = []
        for variant in VARIANT_BUILDERS[name](model, len(x), mtl.threads()):
            np.testing.assert_allclose(
                variant.predict(x), expected, atol=2e-3, err_msg=f"{name}, {variant.name}"
            )
            variant_calls.append(partial(variant.predict, x))
        calls[name] = min(variant_calls, key=time_call)
    return calls


def format_speed(row_count: int, seconds: float) -> str:
    """Format the latency if `row_count` is 1, and otherwise million rows per second."""
    return f"{seconds * 1e6:.1f} µs" if row_count == 1 else f"{row_count / seconds / 1e6:.1f}"


def format_speedup(durations: dict[str, float], baseline_names: Collection[str], name: str) -> str:
    """Format the speedup of call `name` over the fastest baseline, if there is a baseline."""
    if not baseline_names:
        return ""
    return f"{min(durations[baseline] for baseline in baseline_names) / durations[name]:.2f}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def benchmark_arrays(arguments: argparse.Namespace) -> None:
    """Time predict_array on float32 rows of one unit: million rows per second, or latency."""
    print_row("Features × rules", "Rows", "mtl", *arguments.peers, "Ratio to the fastest")
    for size in arguments.sizes:
        feature_count, rule_count = map(int, size.split("x"))
        model = fit_synthetic_model(feature_count, rule_count, unit_count=1)
        predict_lightgbm = (
            fit_lightgbm_surrogate(model, mtl.threads()) if "lightgbm" in arguments.peers else None
        )
        for row_count in arguments.rows:
            if row_count * feature_count > MAX_ARRAY_SIZE:
                continue
            x = generate_features(row_count, feature_count)
            baseline_calls = select_baseline_calls(model, x, arguments.peers)
            if predict_lightgbm:
                baseline_calls["lightgbm"] = partial(predict_lightgbm, x[:MAX_LIGHTGBM_ROW_COUNT])
            durations = time_interleaved(
                {"mtl": partial(model.predict_array, x), **baseline_calls}, arguments.rounds
            )
            if predict_lightgbm:
                durations["lightgbm"] *= max(1, row_count / MAX_LIGHTGBM_ROW_COUNT)
            print_row(
                f"{feature_count} × {rule_count}",
                f"{row_count:,}",
                *(format_speed(row_count, durations[name]) for name in ("mtl", *arguments.peers)),
                format_speedup(durations, baseline_calls, "mtl"),
            )


def make_expression_call(
    table: pl.DataFrame, model: mtl.Model, engine: Literal["in-memory", "streaming"]
) -> Call:
    return lambda: table.lazy().select(model.expr()).collect(engine=engine)


def benchmark_inputs(arguments: argparse.Namespace) -> None:
    """Time a million rows at 6 × 16 in each input format, against baselines on a float32 array."""
    fit_model = partial(fit_synthetic_model, feature_count=6, rule_count=16)
    x, model = generate_features(MILLION, 6), fit_model(unit_count=100)
    circular_model = fit_model(unit_count=100, circular_count=1)
    multi_target_model = fit_model(unit_count=100, target_count=3)
    unit, predict_array = model.units[0], model.predict_array
    calls: dict[str, Call] = {
        "array": partial(predict_array, x, unit),
        "array, Fortran order": partial(predict_array, np.asfortranarray(x), unit),
        "array, strided": partial(predict_array, np.repeat(x, 2, axis=1)[:, ::2], unit),
        "array, float64": partial(predict_array, x.astype(np.float64), unit),
        "array, 1 circular feature": partial(circular_model.predict_array, x, unit),
        "array, 3 targets": partial(multi_target_model.predict_array, x, unit),
        "array, with intervals": partial(predict_array, x, unit, interval=0.9),
    }
    for unit_count in (100, 1000):
        fleet_model = fit_model(unit_count=unit_count)
        for order in ("grouped", "interleaved"):
            unit_indices = generate_unit_indices(MILLION, unit_count, grouped=order == "grouped")
            table, case = build_table(x, unit_indices), f"{unit_count} units {order}"
            unit_labels = format_unit_labels(unit_indices).to_numpy().astype(str)
            calls[f"array, {case}"] = partial(fleet_model.predict_array, x, unit_labels)
            calls[f"predict, {case}"] = partial(fleet_model.predict, table)
            if unit_count == 100:
                categorical_table = table.cast({"unit": pl.Categorical})
                calls |= {
                    f"predict, {case}, Categorical": partial(
                        fleet_model.predict, categorical_table
                    ),
                    f"expr in memory, {case}": make_expression_call(
                        table, fleet_model, "in-memory"
                    ),
                    f"expr streaming, {case}": make_expression_call(
                        table, fleet_model, "streaming"
                    ),
                }
    baseline_calls = select_baseline_calls(model, x, arguments.peers)
    durations = time_interleaved(calls | baseline_calls, arguments.rounds)
    print_row("Call", "Million rows per second", "Ratio to the fastest baseline")
    for name, seconds in durations.items():
        speedup = format_speedup(durations, baseline_calls, name)
        print_row(name, format_speed(MILLION, seconds), speedup)


def benchmark_processes(arguments: argparse.Namespace) -> None:
    """Time complete processes, including interpreter start-up."""
    # Without cached bytecode, compilation would dominate the import time.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def make_python_call(*python_arguments: str | Path) -> Call:
        command = [sys.executable, *python_arguments]
        return partial(subprocess.run, command, env=environment, check=True, capture_output=True)

    row_count = arguments.file_rows
    with tempfile.TemporaryDirectory() as directory:
        model_path, input_path, output_path = (
            Path(directory, name) for name in ("model.mtl", "input.parquet", "output.parquet")
        )
        fit_synthetic_model(feature_count=6, rule_count=16, unit_count=100).save(model_path)
        build_table(
            generate_features(row_count, 6), generate_unit_indices(row_count, 100, grouped=True)
        ).write_parquet(input_path)
        # The baseline also writes an extra column. Like a prediction, it uses all 64 bits, so it
        # is equally expensive to compress.
        copy_script = (
            f"import polars as pl; pl.scan_parquet({str(input_path)!r})"
            f".with_columns(y0_pred=pl.col('x0') * 1.1).sink_parquet({str(output_path)!r})"
        )
        calls = {
            f"mtl predict, {row_count:,} rows": make_python_call(
                "-m", "mtl", "predict", model_path, input_path, "--out", output_path
            ),
            "Polars reading and writing the same columns": make_python_call("-c", copy_script),
            "import polars": make_python_call("-c", "import polars"),
            "import polars, mtl": make_python_call("-c", "import polars, mtl"),
            "import polars, mtl; mtl.load": make_python_call("-c", "import polars, mtl; mtl.load"),
            "mtl --help": make_python_call("-m", "mtl", "--help"),
        }
        print_row("Process", "Seconds")
        for name, seconds in time_interleaved(calls, arguments.rounds).items():
            print_row(name, f"{seconds:.3f}")


def disable_malloc_trimming() -> None:
    """Stop glibc from unmapping freed memory.

    Otherwise the baselines' intermediate arrays cause page faults on every call.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in ((M_TRIM_THRESHOLD, 2**31 - 1), (M_MMAP_MAX, 0)):
            ctypes.CDLL(None).mallopt(parameter, value)


BENCHMARKS = {
    "arrays": benchmark_arrays,
    "inputs": benchmark_inputs,
    "terminal": benchmark_processes,
}


def main() -> None:
    baseline_names = [*VARIANT_BUILDERS, "lightgbm"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=BENCHMARKS, help="default: all parts")
    parser.add_argument("--sizes", nargs="+", default=DEFAULT_SIZES, metavar="FEATURESxRULES")
    parser.add_argument("--rows", nargs="+", type=int, default=DEFAULT_ROW_COUNTS)
    parser.add_argument("--peers", nargs="*", choices=baseline_names, default=baseline_names)
    parser.add_argument("--file-rows", type=int, default=20 * MILLION)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    disable_malloc_trimming()
    # XLA's thread count cannot be limited, so every library uses all available cores. Use `taskset`
    # to restrict them equally.
    mtl.set_threads(len(os.sched_getaffinity(0)) if sys.platform == "linux" else None)
    print(f"{mtl.threads()} threads, {_native.get_instruction_set()}")
    for benchmark in [BENCHMARKS[arguments.part]] if arguments.part else BENCHMARKS.values():
        print(f"\n{benchmark.__doc__}\n", flush=True)
        benchmark(arguments)


if __name__ == "__main__":
    main()
