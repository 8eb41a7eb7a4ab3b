"""Measure the time and peak memory of every tabular feature through each of its interfaces.

    python benches/interfaces.py [FEATURE ...]

Each case runs in a new process (Linux only). A library call starts with its table in memory, and
its memory is the increase in peak resident memory. A command is measured as a complete process,
including file I/O.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from memory import read_peak_mib, reset_peak_memory
from timer import Call, time_call


class TableSize(NamedTuple):
    row_count: int
    unit_count: int


TABLE_SIZES = {"small": TableSize(2_000, 4), "large": TableSize(2_000_000, 200)}
NEW_UNIT_ROW_COUNT = 50
METRICS_FILE_NAME = "metrics.json"
ROLE_FLAGS = "--target power --by turbine --time time --circular direction"
PREDICT_COMMAND = "predict fleet.mtl rows.parquet --out out.parquet"
COMMANDS = {
    "fit": f"fit rows.parquet {ROLE_FLAGS} --rules 16",
    "predict": PREDICT_COMMAND,
    "intervals": f"{PREDICT_COMMAND} --interval 0.9",
    "infer": "predict fleet.mtl missing.parquet --out out.parquet --missing infer",
    "explain": "explain fleet.mtl rows.parquet --out out.parquet",
    "rules": "rules fleet.mtl --json",
    "evaluate": "evaluate fleet.mtl rows.parquet --every 1w",
    "adapt": "adapt fleet.mtl new.parquet --out out.mtl",
    "grey": f"relate rows.parquet {ROLE_FLAGS}",
    "report": "report fleet.mtl rows.parquet",
}
PREDICT_OPTIONS: dict[str, dict[str, Any]] = {
    "predict": {},
    "intervals": {"interval": 0.9},
    "infer": {"missing": "infer"},
}
FEATURES = [*COMMANDS, "save", "load"]


def list_interfaces(feature: str) -> list[str]:
    interfaces = ["library"]
    if feature in PREDICT_OPTIONS:
        interfaces += ["expression", "array"]
    if feature in COMMANDS:
        interfaces.append("command")
    if feature in ("fit", "predict", "evaluate"):
        interfaces.append("command, CSV")
    return interfaces


def build_calls(feature: str) -> dict[str, Call]:
    """Return the Python calls of `feature` by interface, using files in the working directory."""
    import polars as pl

    import mtl

    table = pl.read_parquet("missing.parquet" if feature == "infer" else "rows.parquet")
    roles: dict[str, Any] = {"by": "turbine", "time": "time", "circular": {"direction": 360}}
    if feature == "fit":
        fit_model = partial(mtl.fit, table, "power", method=mtl.Auto(rules=16), **roles)
        return {"library": lambda: fit_model().save("fleet.mtl")}
    model, new_unit_table = mtl.load("fleet.mtl"), pl.read_parquet("new.parquet")
    if (options := PREDICT_OPTIONS.get(feature)) is not None:
        x = table.select(model.features).to_numpy(order="c")
        return {
            "library": lambda: model.predict(table, **options),
            "expression": lambda: table.lazy().select(model.expr(**options)).collect(),
            "array": lambda: model.predict_array(x, table["turbine"], **options),
        }
    library_calls: dict[str, Call] = {
        "explain": lambda: model.explain(table),
        "rules": model.rules,
        "evaluate": lambda: model.evaluate(table, "1w"),
        "adapt": lambda: model.adapt(new_unit_table),
        "grey": lambda: mtl.grey.relate(table, "power", **roles),
        "report": lambda: mtl.report.write(model, table, "report.html"),
        "save": lambda: model.save("out.mtl"),
        "load": lambda: mtl.load("fleet.mtl"),
    }
    return {"library": library_calls[feature]}


def measure_case(feature: str, interface: str) -> None:
    """Run one case in this process, and write its metrics to `METRICS_FILE_NAME`."""
    metrics = {}
    if interface.startswith("command"):
        from mtl.cli import app

        extension = ".csv" if interface.endswith("CSV") else ".parquet"
        app(COMMANDS[feature].replace(".parquet", extension).split(), standalone_mode=False)
        metrics["MiB"] = read_peak_mib()
    else:
        call = build_calls(feature)[interface]
        baseline_mib = reset_peak_memory()
        cold_seconds = time_call(call, min_seconds=0)
        metrics["MiB"] = read_peak_mib() - baseline_mib
        metrics["seconds"] = cold_seconds if cold_seconds > 1 else time_call(call, min_seconds=0.1)
    Path(METRICS_FILE_NAME).write_text(json.dumps(metrics))


def write_tables(directory: Path, size: TableSize) -> None:
    """Write a table, a copy in which 10% of the temperatures are null, and rows of a new unit."""
    import polars as pl
    import scale_dataset

    table = scale_dataset.generate_rows(0, size.row_count, size.unit_count).drop("truth")
    table.write_parquet(directory / "rows.parquet")
    table.write_csv(directory / "rows.csv")
    table_with_nulls = table.with_columns(pl.when(pl.row_index() % 10 > 0).then("temperature"))
    table_with_nulls.write_parquet(directory / "missing.parquet")
    new_unit_table = table.filter(turbine="T0000").head(NEW_UNIT_ROW_COUNT)
    new_unit_table.with_columns(turbine=pl.lit("new")).write_parquet(directory / "new.parquet")


def run_case(directory: Path, feature: str, interface: str) -> str:
    """Run one case in a child process, and return its time and memory as two Markdown cells."""
    command = [sys.executable, str(Path(__file__).resolve()), "--child", feature, interface]
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    process_seconds = time.perf_counter() - start_time
    if process.returncode:
        sys.exit(process.stderr)
    metrics = json.loads((directory / METRICS_FILE_NAME).read_text())
    milliseconds = 1000 * metrics.get("seconds", process_seconds)
    time_text = f"{milliseconds:.2g}" if milliseconds < 10 else f"{milliseconds:,.0f}"
    return f"{time_text} | {metrics['MiB']:.0f}"


def main(features: list[str]) -> None:
    size_headers = " | ".join(f"ms, {name} | MiB, {name}" for name in TABLE_SIZES)
    print(f"| Feature | Interface | {size_headers} |")
    print("|---|---|" + "--:|--:|" * len(TABLE_SIZES))
    with tempfile.TemporaryDirectory() as temporary_directory:
        # An installed package has cached bytecode, so the cache is enabled for the child processes
        # even if PYTHONDONTWRITEBYTECODE is set.
        if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
            os.environ["PYTHONPYCACHEPREFIX"] = str(Path(temporary_directory, "bytecode"))
        subprocess.run([sys.executable, "-c", "import mtl.cli, mtl.report.page"], check=True)
        directories = [Path(temporary_directory, name) for name in TABLE_SIZES]
        for directory, size in zip(directories, TABLE_SIZES.values(), strict=True):
            directory.mkdir()
            write_tables(directory, size)
        # `fit` always runs first, because the other features load the model that it saves.
        for feature in dict.fromkeys(["fit", *features]):
            for interface in list_interfaces(feature) if feature in features else ["library"]:
                cells = [run_case(directory, feature, interface) for directory in directories]
                print(f"| {feature} | {interface} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        measure_case(*sys.argv[2:])
    elif set(sys.argv[1:]) <= set(FEATURES):
        main(sys.argv[1:] or FEATURES)
    else:
        sys.exit(f"{__doc__}\nFeatures: {', '.join(FEATURES)}")
