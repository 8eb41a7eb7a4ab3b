"""Lazy scans of a single Parquet, Arrow or delimited text file."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from mtl.errors import emit_warning
from mtl.tabular.frames import allow_unknown_time_zones, match_columns, normalize_time_zones
from mtl.tabular.io.archives import ScratchDirectory, SourceFile
from mtl.tabular.io.csv import CsvFile
from mtl.tabular.io.excel import decode_sheet_cells, decode_sheet_header
from mtl.tabular.io.footers import has_totals_row, is_totals_candidate
from mtl.tabular.io.number_formats import CellCounts, cast_text, normalize_decimal_mark
from mtl.tabular.io.schema_inference import InferredSchema, infer_schema


@dataclass(frozen=True)
class FileScan:
    """The rows of one file."""

    typed: pl.LazyFrame
    """The rows with their inferred dtypes."""
    verbatim: pl.LazyFrame
    """The same rows with each cell's source text, but with a decimal point."""
    describe_row: Callable[[int], str]
    """Maps a zero-based row index to its location in the file."""
    is_in_memory: bool = False
    """Whether `typed` is materialized, and so remains valid if the file is deleted."""
    is_reparsed: bool = False
    """Whether every query on `typed` parses the text again."""
    ambiguity_errors: Mapping[str, str] = field(default_factory=dict)
    """The error message for each numeric column that stays text because its mark is ambiguous."""


class _ParsedColumn(NamedTuple):
    """The expressions for one column of `FileScan.typed` and of `FileScan.verbatim`."""

    typed: pl.Expr
    verbatim: pl.Expr


def scan_columnar_file(file: SourceFile, scratch: ScratchDirectory) -> FileScan | None:
    """Scan a Parquet or Arrow file, or return None if `file` is neither."""
    with allow_unknown_time_zones():
        if file.has_signature(b"PAR1"):
            frame = pl.scan_parquet(file.path, glob=False, hive_partitioning=False)
        elif file.has_signature(b"ARROW1"):
            frame = pl.scan_ipc(file.path, glob=False, hive_partitioning=False)
        elif file.has_signature(b"\xff\xff\xff\xff"):
            frame = pl.read_ipc_stream(file.path).lazy()
        else:
            return None
        if time_zone_casts := normalize_time_zones(frame.collect_schema()):
            # A scan of the original file outside this block would fail on the unknown time zone.
            path = scratch.create_file()
            frame.with_columns(time_zone_casts).sink_parquet(path, compression="lz4")
            frame = pl.scan_parquet(path, glob=False)
    return FileScan(frame, frame, lambda row_index: f"row {row_index + 1} of {file.name}")


def scan_csv_file(
    csv_file: CsvFile,
    scratch: ScratchDirectory,
    *,
    text_columns: Collection[str],
    decimal: str | None,
    fallback_decimal: str | None,
    in_memory: bool,
) -> FileScan:
    """Validate every row of `csv_file`, and infer the dtypes of its columns.

    Args:
        csv_file: The file to scan.
        scratch: The directory for a normalized copy, if one is needed.
        text_columns: The columns that stay text even if they are numeric.
        decimal: The decimal mark, or None to infer it.
        fallback_decimal: The decimal mark for the columns in which it cannot be inferred.
        in_memory: Whether to materialize the rows.
    """
    header_names, is_sheet = csv_file.header.names, csv_file.file.is_sheet
    if is_sheet:
        header_names = list(map(decode_sheet_header, header_names))
    names_by_key = {
        str(index): name or _generate_column_name(index, header_names)
        for index, name in enumerate(header_names)
    }
    text_names = {
        match for name in text_columns for match in match_columns(name, names_by_key.values())
    }
    text_keys = {key for key, name in names_by_key.items() if name in text_names}

    schema = _infer_schema_with_fallback(csv_file, scratch, text_keys, decimal, in_memory)
    parser = _ColumnParser(schema, csv_file, decimal, fallback_decimal)
    typed_columns, verbatim_columns, ambiguity_errors = [], [], {}
    for key, name in names_by_key.items():
        # A trailing separator creates a column with neither a name nor values.
        if key in schema.counts and not (schema.counts[key].present or header_names[int(key)]):
            continue
        values, text = parser.parse_column(key, name)
        if parser.has_ambiguous_points(key):
            values = text
            ambiguity_errors[name] = _format_ambiguity_error(name, key, csv_file, schema)
        if is_sheet:
            text = decode_sheet_cells(text)
            if schema.parsed_frame.select(values).collect_schema().dtypes() == [pl.String]:
                values = text
        typed_columns.append(values.alias(name))
        verbatim_columns.append(text.alias(name))

    typed = schema.parsed_frame.select(typed_columns)
    verbatim = schema.text_frame.select(verbatim_columns)
    if in_memory:
        typed = typed.collect().lazy()

    def describe_row(row_index: int) -> str:
        return f"line {csv_file.find_line_number(row_index)} of {csv_file.file.name}"

    # `has_totals_row` scans a file that is not in memory twice, so that case has a stricter filter.
    last_row = schema.scanned_file.read_last_row()
    if is_totals_candidate(last_row, require_empty_cell=not in_memory) and has_totals_row(typed):
        last_index = typed.select(pl.len()).collect(engine="streaming").item() - 1
        emit_warning(
            f"excluded the totals on {describe_row(last_index)}, which are the sums of the "
            "preceding rows"
        )
        typed, verbatim = typed.head(last_index), verbatim.head(last_index)
    return FileScan(
        typed,
        verbatim,
        describe_row,
        is_in_memory=in_memory,
        is_reparsed=not in_memory,
        ambiguity_errors=ambiguity_errors,
    )


def _infer_schema_with_fallback(
    csv_file: CsvFile,
    scratch: ScratchDirectory,
    text_keys: Collection[str],
    decimal: str | None,
    in_memory: bool,
) -> InferredSchema:
    """Infer the schema of `csv_file`, or of a normalized copy if Polars would misparse the file."""
    if csv_file.is_scannable():
        with suppress(pl.exceptions.PolarsError):
            schema = infer_schema(csv_file, text_keys, decimal, in_memory)
            if not schema.needs_normalization:
                return schema
    return infer_schema(csv_file.write_normalized_copy(scratch), text_keys, decimal, in_memory)


class _ColumnParser:
    """Builds the expressions that parse the columns of one file, each with its decimal mark.

    In order of precedence, the mark is `decimal`, the one that the column's cells imply, the one
    that the other columns imply, or `fallback_decimal`.
    """

    def __init__(
        self,
        schema: InferredSchema,
        csv_file: CsvFile,
        decimal: str | None,
        fallback_decimal: str | None,
    ) -> None:
        self._schema = schema
        self._csv_file = csv_file
        self._decimal = decimal
        self._fallback_decimal = fallback_decimal
        self._file_marks = {
            mark for counts in schema.counts.values() for mark in counts.get_implied_marks()
        } | {
            number_format.decimal
            for number_format in schema.plain_formats.values()
            if number_format.decimal
        }
        # In a comma-separated file with decimal points, "1,2" is as likely a list as a number.
        self._ignores_decimal_comma = (
            csv_file.separator == "," and "." in self._file_marks and decimal is None
        )

    def parse_column(self, key: str, name: str) -> _ParsedColumn:
        """Return the expressions for the column `key`, which is called `name` in messages."""
        text, number_format = pl.col(key), self._schema.plain_formats.get(key)
        if number_format and not (self._ignores_decimal_comma and number_format.decimal == ","):
            return _ParsedColumn(number_format.parse_text(text), number_format.normalize_text(text))
        if not (counts := self._schema.counts.get(key)):
            return _ParsedColumn(text, text)
        decimal = self._fallback_decimal if self._is_unresolved(counts) else self._decimal
        mark = counts.select_decimal_mark(self._file_marks, decimal)
        if self._ignores_decimal_comma and mark == ",":
            mark = None
        if mark and self._file_marks and not self._decimal and counts.is_valid_with_both_marks():
            emit_warning(
                f'inferred the decimal mark "{mark}" for column "{name}" of '
                f"{self._csv_file.file.name} from its other columns. Pass --decimal to override it"
            )
        if mark:
            text = normalize_decimal_mark(text, mark)
        return _ParsedColumn(cast_text(text, counts.infer_dtype(mark)), text)

    def has_ambiguous_points(self, key: str) -> bool:
        """Return whether the points in the column `key` may be decimal marks or group separators.

        Ambiguous commas need no such test: they do not parse, so using the column raises an error.
        """
        if (counts := self._schema.counts.get(key)) is None:
            return False
        return (
            self._is_unresolved(counts)
            and not self._fallback_decimal
            and counts.castable >= counts.numeric
        )

    def _is_unresolved(self, counts: CellCounts) -> bool:
        if self._file_marks or self._decimal:
            return False
        return counts.is_ambiguous(self._csv_file.separator)


def _format_ambiguity_error(name: str, key: str, csv_file: CsvFile, schema: InferredSchema) -> str:
    has_point = pl.col(key).str.contains(".", literal=True)
    example = schema.text_frame.select(key).filter(has_point).head(1).collect().item().strip()
    return (
        f'the point of "{example}" in column "{name}" of {csv_file.file.name} may be a decimal '
        'mark or a thousands separator. Specify the decimal mark with --decimal "." or '
        '--decimal "," (decimal= in mtl.read)'
    )


def _generate_column_name(column_index: int, existing_names: Collection[str]) -> str:
    name = f"column_{column_index + 1}"
    while name in existing_names:
        name += "_"
    return name
