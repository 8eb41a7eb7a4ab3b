"""Validation of a text file's rows, and inference of its column types, in one pass.

Classifying every cell is slow. A sample of the first rows therefore proposes a format for each
column, the pass verifies it, and only the columns that fail have their cells counted by kind.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from mtl.tabular.frames import is_missing
from mtl.tabular.io.csv import CsvFile
from mtl.tabular.io.number_formats import CellCounts, has_version_labels

_SAMPLE_ROWS = 400
# A column with this many words and no number in the sample is text, without a full count.
_MIN_TEXT_CELLS = 100


class PlainNumberFormat(NamedTuple):
    """The format of numbers without padding or thousands separators."""

    decimal: str | None
    """The decimal mark, or None for integers."""

    def normalize_text(self, text: pl.Expr) -> pl.Expr:
        """Return `text` with a decimal point."""
        return text.str.replace(",", ".", literal=True) if self.decimal == "," else text

    def parse_text(self, text: pl.Expr) -> pl.Expr:
        """Return `text` as Float64 or Int64, with null where the cast fails."""
        dtype = pl.Float64 if self.decimal else pl.Int64
        return self.normalize_text(text).cast(dtype, strict=False)

    def matches_column(self, text: pl.Expr) -> pl.Expr:
        """Return whether every cell of `text` has this format or is missing."""
        values = self.parse_text(text)
        is_mismatch = values.is_null() if self.decimal else values.cast(pl.String).ne_missing(text)
        if self.decimal == ",":
            is_mismatch |= text.str.contains(".", literal=True)
        return is_missing(text.filter(is_mismatch)).all()


@dataclass(frozen=True)
class InferredSchema:
    """The non-blank rows of a file and the kind of each column, by the keys of `scan_cells`."""

    scanned_file: CsvFile
    text_frame: pl.LazyFrame
    """Every column as text."""
    parsed_frame: pl.LazyFrame
    """The same rows, in which some of the columns of `plain_formats` are already Float64."""
    plain_formats: Mapping[str, PlainNumberFormat]
    """The format of each column that has only plain numbers."""
    counts: Mapping[str, CellCounts]
    """The cell counts of each other column that may be numeric."""
    needs_normalization: bool
    """Whether some row may be truncated, a comment, a subtotal or a repeated header."""


class _VerificationResult(NamedTuple):
    """The result of the pass over all rows."""

    frame: pl.LazyFrame
    valid_keys: set[str]
    """The columns that have their proposed format."""
    has_null_in_last_column: bool
    has_blank_rows: bool
    has_repeated_header: bool
    max_date_text: object
    """The lexicographic maximum of the first date column, if there is one."""


def infer_schema(
    csv_file: CsvFile, text_keys: Collection[str], decimal: str | None, in_memory: bool
) -> InferredSchema:
    """Infer the kind of each column other than `text_keys`. Materialize the rows if `in_memory`."""
    text_frame = csv_file.scan_cells()
    sample_cells = text_frame.head(_SAMPLE_ROWS).collect().unpivot()
    sample = sample_cells.group_by("variable").agg(CellCounts.build_expression(pl.col("value")))
    sample_counts = {
        key: CellCounts(**fields) for key, fields in sample.iter_rows() if key not in text_keys
    }
    proposed_formats = {
        key: number_format
        for key, counts in sample_counts.items()
        if (number_format := _propose_format(counts, decimal))
    }

    checks, float_keys = {}, set()
    for key, number_format in proposed_formats.items():
        checks[key] = number_format.matches_column(pl.col(key))
        if number_format.decimal == "." and sample_counts[key].has_low_cardinality():
            checks[key] &= ~has_version_labels(pl.col(key))
        elif number_format.decimal == ".":
            float_keys.add(key)
    try:
        result = _verify_rows(csv_file, float_keys, checks, in_memory)
    except pl.exceptions.ComputeError:
        result = _verify_rows(csv_file, (), checks, in_memory)

    parsed_frame = result.frame
    if result.has_blank_rows:
        text_frame = text_frame.filter(~_is_blank_row(text_frame))
        parsed_frame = parsed_frame.filter(~_is_blank_row(parsed_frame))
    plain_formats = {
        key: proposed_formats[key] for key in proposed_formats if key in result.valid_keys
    }
    count_query = parsed_frame.select(
        CellCounts.build_expression(pl.col(key)).alias(key)
        for key, counts in sample_counts.items()
        if key not in plain_formats and (counts.numeric or counts.present < _MIN_TEXT_CELLS)
    )
    full_counts = {
        column.name: CellCounts(**column.item())
        for column in count_query.collect(engine="streaming")
    }

    needs_normalization = result.has_repeated_header or (
        result.has_null_in_last_column and csv_file.has_irregular_lines()
    )
    if not needs_normalization and str(result.max_date_text or "").strip()[:1].isalpha():
        date_text = pl.col(str(csv_file.header.date_indices[0]))
        is_label = ~is_missing(date_text) & ~date_text.str.contains("[0-9]")
        needs_normalization = parsed_frame.select(is_label.any()).collect(engine="streaming").item()
    return InferredSchema(
        csv_file, text_frame, parsed_frame, plain_formats, full_counts, needs_normalization
    )


def _propose_format(sample_counts: CellCounts, decimal: str | None) -> PlainNumberFormat | None:
    if sample_counts.infer_dtype(None) == pl.Int64:
        return PlainNumberFormat(None)
    for mark in sample_counts.get_implied_marks():
        if sample_counts.infer_dtype(mark) == pl.Float64 and decimal in (None, mark):
            return PlainNumberFormat(mark)
    return None


def _verify_rows(
    csv_file: CsvFile, float_keys: Collection[str], checks: Mapping[str, pl.Expr], in_memory: bool
) -> _VerificationResult:
    """Evaluate `checks` on all rows.

    The columns `float_keys` are instead verified by Polars' CSV parser, which raises ComputeError
    if a cell is not a float.
    """
    header, frame = csv_file.header, csv_file.scan_cells(float_keys)
    if in_memory:
        frame = frame.collect().lazy()
    keys = frame.collect_schema().names()
    header_matches = [
        pl.col(key).str.strip_chars() == name
        for key, name in zip(keys, header.source_cells, strict=False)
        if name
    ]
    # A repeated header in a file with float columns would have raised ComputeError.
    if float_keys or not header_matches:
        has_repeated_header = pl.lit(False)
    else:
        has_repeated_header = pl.all_horizontal(header_matches[-2:]).any()
    query = frame.select(
        **{key: pl.lit(True) if key in float_keys else check for key, check in checks.items()},
        has_null_in_last_column=pl.col(keys[-1]).is_null().any(),
        # This expression reads every column, which forces Polars to parse and count all cells.
        has_blank_rows=_is_blank_row(frame).any(),
        has_repeated_header=has_repeated_header,
        # Letters sort after digits, so the maximum cheaply detects a "Total" among the dates.
        max_date_text=pl.col(str(header.date_indices[0])).max() if header.date_indices else None,
    )
    aggregates = query.collect(engine="streaming").row(0, named=True)
    valid_keys = {key for key in checks if aggregates.pop(key)}
    return _VerificationResult(frame, valid_keys, **aggregates)


def _is_blank_row(frame: pl.LazyFrame) -> pl.Expr:
    return pl.all_horizontal(
        pl.col(key).is_null() | (pl.col(key).str.strip_chars() == "")
        if dtype == pl.String
        else pl.col(key).is_null()
        for key, dtype in frame.collect_schema().items()
    )
