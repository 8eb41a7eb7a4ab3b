"""Measure each engine's throughput on an exported model, and its maximum difference from `predict`.

python benches/export.py [--rows 100000]
"""

import argparse
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import onnxruntime
import polars as pl
from inference_cases import (
    build_table,
    fit_synthetic_model,
    generate_features,
    generate_unit_indices,
)

import mtl

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import export_engines

type PredictionCall = Callable[[], np.ndarray]

# PostgreSQL and SQLite evaluate one row at a time, so their row count is divided by this.
ROW_STORE_DIVISOR = 20


class TimedPredictions(NamedTuple):
    predictions: np.ndarray
    seconds: float


def time_prediction(call: PredictionCall) -> TimedPredictions:
    start_time = time.perf_counter()
    predictions = call()
    return TimedPredictions(predictions, time.perf_counter() - start_time)


def compare_engines(
    name: str, model: mtl.Model, table: pl.DataFrame, postgres_connection: Any, directory: Path
) -> None:
    """Print a Markdown row with each engine's rows per second, and the maximum difference."""
    table = table.select(model.schema.roles.input_columns)
    table = table.with_columns(row_index=pl.int_range(pl.len())).cast({pl.Float32: pl.Float64})
    expected = model.predict(table).to_series().to_numpy()
    small_table = table.head(table.height // ROW_STORE_DIVISOR)
    sql_path, onnx_path = directory / "model.sql", directory / "model.onnx"

    def prepare_query(connection: Any, dialect: str | None) -> PredictionCall:
        model.export(sql_path, table="t", dialect=dialect)
        query = (
            f"SELECT {model.targets[0]}_pred FROM ({sql_path.read_text()}) AS q ORDER BY row_index"
        )
        return lambda: np.array(connection.execute(query).fetchall())[:, 0]

    model.export(onnx_path)
    session = onnxruntime.InferenceSession(onnx_path)
    onnx_inputs = {node.name: table[node.name].to_numpy() for node in session.get_inputs()}
    duckdb_connection, sqlite_connection = duckdb.connect(), sqlite3.connect(":memory:")
    export_engines.load_duckdb(duckdb_connection, table, "t")
    export_engines.load_sqlite(sqlite_connection, small_table, "t")
    export_engines.load_postgres(postgres_connection, small_table, "t")
    calls = [
        lambda: session.run(None, onnx_inputs)[0],
        prepare_query(duckdb_connection, "duckdb"),
        prepare_query(duckdb_connection, None),
        prepare_query(postgres_connection, None),
        prepare_query(sqlite_connection, None),
    ]
    results = [time_prediction(call) for call in calls]
    postgres_connection.execute("DROP TABLE t")
    max_difference = max(
        abs(result.predictions - expected[: len(result.predictions)]).max() for result in results
    )
    throughputs = (f"{len(result.predictions) / result.seconds:,.0f}" for result in results)
    print(
        f"| {name} | {' | '.join(throughputs)} | {max_difference / expected.std():.0e} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    row_count = parser.parse_args().rows
    wind = mtl.presets.load("wind")
    synthetic_table = build_table(
        generate_features(row_count, 6), generate_unit_indices(row_count, 1000, grouped=False)
    )
    print(
        "| Model | ONNX Runtime | DuckDB, DuckDB dialect | DuckDB | PostgreSQL | SQLite "
        "| Maximum difference, in standard deviations |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        export_engines.start_postgres_server() as connection,
    ):
        wind_table = wind.test.sample(row_count, with_replacement=True, seed=0)
        model = mtl.fit(wind.train, **wind.fit)
        compare_engines("`wind`", model, wind_table, connection, Path(directory))
        model = fit_synthetic_model(feature_count=6, rule_count=16, unit_count=1000)
        compare_engines("6 × 16, 1,000 units", model, synthetic_table, connection, Path(directory))


if __name__ == "__main__":
    main()
