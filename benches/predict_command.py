"""Time `mtl predict` on Parquet against Polars reading and writing the same columns, interleaved.

    python benches/predict_command.py [--rows 10000000]

Both are timed as complete processes. Polars copies the command's output, so it processes the same
values: once with its default compression level, and once with the lower level of the command.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from inference_cases import (
    build_table,
    fit_synthetic_model,
    generate_features,
    generate_unit_indices,
)
from timer import Call, time_interleaved

COPY_SCRIPT = "import sys, polars as pl; pl.scan_parquet(sys.argv[1]).sink_parquet(sys.argv[2], {})"
BASELINE_SINK_OPTIONS = {"Polars": "", "Polars at zstd level 1": "compression_level=1"}


def make_python_call(*python_arguments: str | Path) -> Call:
    command = [sys.executable, *python_arguments]
    return partial(subprocess.run, command, check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--units", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        model_path, input_path, output_path, copy_path = (
            Path(directory, name)
            for name in ("model.mtl", "input.parquet", "output.parquet", "copy.parquet")
        )
        model = fit_synthetic_model(feature_count=6, rule_count=16, unit_count=arguments.units)
        model.save(model_path)
        unit_indices = generate_unit_indices(arguments.rows, arguments.units, grouped=False)
        build_table(generate_features(arguments.rows, 6), unit_indices).write_parquet(input_path)
        run_predict_command = make_python_call(
            "-m", "mtl", "predict", model_path, input_path, "--out", output_path
        )
        run_predict_command()
        baseline_calls = {
            name: make_python_call("-c", COPY_SCRIPT.format(options), output_path, copy_path)
            for name, options in BASELINE_SINK_OPTIONS.items()
        }
        durations = time_interleaved(
            {"mtl": run_predict_command, **baseline_calls}, arguments.rounds
        )
    print(f"mtl predict: {durations['mtl']:.2f} s")
    for name in BASELINE_SINK_OPTIONS:
        print(f"{name}: {durations[name]:.2f} s, ratio {durations['mtl'] / durations[name]:.2f}")


if __name__ == "__main__":
    main()
