"""Streaming output of a table to stdout, or atomically to a file."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

import polars as pl

from mtl.atomic_write import PathLike, check_writable, replace_atomically
from mtl.errors import MtlError
from mtl.formatting import escape_control_characters
from mtl.tabular.frames import is_text, select_column, translate_polars_errors

type _Sink = Callable[[pl.LazyFrame, IO[bytes]], object]

_CSV_SINK = partial(pl.LazyFrame.sink_csv, check_extension=False)
_TSV_SINK = partial(_CSV_SINK, separator="\t")
# Compression dominates the time to score a file. Level 1 saves 30% of it, for 7% more bytes.
_PARQUET_SINK = partial(pl.LazyFrame.sink_parquet, compression_level=1)
_COLUMNAR_SINKS: dict[str, _Sink] = {
    **dict.fromkeys((".parquet", ".pq"), _PARQUET_SINK),
    **dict.fromkeys((".arrow", ".ipc", ".feather"), pl.LazyFrame.sink_ipc),
}
_TEXT_SINKS: dict[str, _Sink] = {
    ".csv": _CSV_SINK,
    ".tsv": _TSV_SINK,
    ".csv.gz": partial(_CSV_SINK, compression="gzip"),
    ".tsv.gz": partial(_TSV_SINK, compression="gzip"),
    ".csv.zst": partial(_CSV_SINK, compression="zstd"),
    ".tsv.zst": partial(_TSV_SINK, compression="zstd"),
}


def check_output(path: PathLike | None, *, inputs: Iterable[PathLike] = ()) -> None:
    """Raise MtlError if `path` is unwritable, is one of `inputs` or has an unsupported extension.

    Call this before a long computation, so that it fails early.
    """
    if path is not None:
        check_writable(path, inputs=inputs)
        _get_sink(path)


def is_text_output(path: PathLike | None) -> bool:
    """Return whether `path` is stdout or a text format, for which `Table.to_verbatim` applies."""
    return path is None or _get_sink(path) in _TEXT_SINKS.values()


def write_result(frame: pl.LazyFrame, path: PathLike | None) -> None:
    """Write `frame` as `write_table` does, and escape spreadsheet formulas in text output."""
    if is_text_output(path):
        schema = frame.collect_schema()
        escaped_columns = (
            _escape_formula(select_column(name).cast(pl.String))
            for name, dtype in schema.items()
            if is_text(dtype)
        )
        escaped_names = pl.select(_escape_formula(pl.lit(pl.Series(schema.names())))).to_series()
        renames = dict(zip(schema, escaped_names, strict=True))
        frame = frame.with_columns(escaped_columns).rename(renames)
    write_table(frame, path)


def write_table(frame: pl.LazyFrame, path: PathLike | None) -> None:
    """Stream `frame` to `path` in the format of its extension, or as CSV to stdout for None."""
    if is_text_output(path):
        frame = _convert_for_csv(frame)
    with translate_polars_errors(f"cannot write {path or 'the table'}"):
        if path is None:
            _write_stdout(frame)
            return
        sink = _get_sink(path)
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
            sink(frame, stream)


def _write_stdout(frame: pl.LazyFrame) -> None:
    sys.stdout.flush()
    # The header is written with the first batch, so that an early error prints nothing. The final
    # empty batch supplies the header of a table without rows.
    batches = chain(frame.collect_batches(), [pl.DataFrame(schema=frame.collect_schema())])
    for batch_index, batch in enumerate(batches):
        text = batch.write_csv(include_header=batch_index == 0)
        if sys.stdout.isatty():
            text = "\n".join(map(escape_control_characters, text.split("\n")))
        sys.stdout.buffer.write(text.encode())


def _escape_formula(text: pl.Expr) -> pl.Expr:
    """Prefix an apostrophe to each cell that a spreadsheet would evaluate as a formula."""
    is_safe = text.cast(pl.Float64, strict=False).is_not_null() | text.str.contains("^-+$")
    return pl.when(is_safe).then(text).otherwise(text.str.replace(r"^\s*[-+=@]", "'$0"))


def _convert_for_csv(frame: pl.LazyFrame) -> pl.LazyFrame:
    """Convert Duration and Binary columns, which the CSV writer does not support, to strings."""
    columns = []
    for name, dtype in frame.collect_schema().items():
        if dtype.is_nested() or dtype == pl.Object:
            raise MtlError(
                f'cannot write column "{name}" as text: it has dtype {dtype}, expected a scalar '
                "dtype. Use .parquet or .arrow"
            )
        if dtype == pl.Duration:
            columns.append(select_column(name).dt.to_string("iso"))
        elif dtype == pl.Binary:
            columns.append(select_column(name).bin.encode("hex"))
    return frame.with_columns(columns)


def _get_sink(path: PathLike) -> _Sink:
    sinks = _COLUMNAR_SINKS | _TEXT_SINKS
    for extension, sink in sinks.items():
        if Path(path).name.lower().endswith(extension):
            return sink
    raise MtlError(
        f"cannot write {path}: its extension is not supported, expected one of {', '.join(sinks)}"
    )
