"""Run exported models in ONNX Runtime, DuckDB, SQLite and a temporary PostgreSQL server."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
import numpy as np
import onnx
import onnxruntime
import polars as pl
import psycopg

POSTGRES_TYPES = {
    pl.Boolean: "boolean",
    pl.Float32: "real",
    pl.Float64: "double precision",
    pl.Int64: "bigint",
    pl.String: "text",
}


def find_postgres_bin_directory():
    """Return the directory of the PostgreSQL executables, or None if they are not installed."""
    # Debian does not put the server executables on the PATH.
    initdb_path = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return initdb_path and Path(initdb_path).resolve().parent


@contextmanager
def start_postgres_server():
    """Yield a connection to a new server that listens only on a socket in a temporary directory."""
    # PostgreSQL cannot run as root.
    user = "nobody" if os.geteuid() == 0 else None
    bin_directory = find_postgres_bin_directory()
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(program, *arguments):
            command = [bin_directory / program, "--pgdata", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        run_program(
            "initdb", "--username=mtl", "--auth=trust", "--encoding=UTF8", "--no-locale", "-N"
        )
        server_options = f"-c listen_addresses='' -k '{directory}' -p 5432 -c fsync=off"
        run_program("pg_ctl", "start", "--wait", "--log", f"{directory}/log", "-o", server_options)
        try:
            with psycopg.connect(
                host=directory, port=5432, user="mtl", dbname="postgres", autocommit=True
            ) as connection:
                yield connection
        finally:
            run_program("pg_ctl", "stop", "--wait", "--mode=immediate")


def quote_identifier(name):
    return '"' + name.replace('"', '""') + '"'


def fetch_frame(cursor):
    column_names = [column[0] for column in cursor.description]
    return pl.DataFrame(cursor.fetchall(), column_names, orient="row", infer_schema_length=None)


def load_duckdb(connection, frame, table_name):
    relation = connection.from_arrow(frame.to_arrow())
    relation.query("arrow_rows", f"CREATE TABLE {quote_identifier(table_name)} AS FROM arrow_rows")


def load_sqlite(connection, frame, table_name):
    table = quote_identifier(table_name)
    connection.execute(f"CREATE TABLE {table} ({','.join(map(quote_identifier, frame.columns))})")
    placeholders = ",".join("?" * frame.width)
    connection.executemany(f"INSERT INTO {table} VALUES ({placeholders})", frame.rows())


def load_postgres(connection, frame, table_name):
    table = quote_identifier(table_name)
    column_definitions = (
        f"{quote_identifier(name)} {POSTGRES_TYPES[type(dtype)]}"
        for name, dtype in frame.schema.items()
    )
    connection.execute(f"CREATE TABLE {table} ({','.join(column_definitions)})")
    with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for row in frame.rows():
            copy.write_row(row)
    connection.execute(f"ANALYZE {table}")


def run_duckdb(query, frame, table_name):
    with duckdb.connect() as connection:
        load_duckdb(connection, frame, table_name)
        return fetch_frame(connection.execute(query))


def run_sqlite(query, frame, table_name):
    with closing(sqlite3.connect(":memory:")) as connection:
        load_sqlite(connection, frame, table_name)
        return fetch_frame(connection.execute(query))


def run_postgres(connection, query, frame, table_name):
    with connection.transaction(force_rollback=True):
        load_postgres(connection, frame, table_name)
        return fetch_frame(connection.execute(query))


def run_onnx(model_path, frame):
    """Validate the ONNX model at `model_path`, and return `frame` with its outputs appended."""
    onnx.checker.check_model(model_path, full_check=True)
    session = onnxruntime.InferenceSession(model_path)
    inputs = {
        tensor.name: frame[tensor.name].cast(pl.String).fill_null("").to_numpy()
        if tensor.type == "tensor(string)"
        else frame[tensor.name].cast(pl.Float64, strict=False).to_numpy()
        for tensor in session.get_inputs()
    }
    output_names = [tensor.name for tensor in session.get_outputs()]
    outputs = dict(zip(output_names, map(np.asarray, session.run(None, inputs)), strict=True))
    return frame.hstack(pl.DataFrame(outputs, nan_to_null=True))
