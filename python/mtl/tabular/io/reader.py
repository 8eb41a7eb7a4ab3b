"""`read`: one or more files as a single lazy table."""

import dataclasses
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import Self, Unpack, override

import polars as pl

from mtl.argument_validation import to_list
from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.formatting import format_list
from mtl.tabular.frames import Table, match_columns, translate_read_errors
from mtl.tabular.io.archives import ScratchDirectory, SourceFile, unpack_files
from mtl.tabular.io.concat import concat_scans, describe_concatenated_row
from mtl.tabular.io.csv import CsvFile
from mtl.tabular.io.decoding import transcode_to_utf8
from mtl.tabular.io.excel import convert_sheet_to_csv
from mtl.tabular.io.file_scan import FileScan, scan_columnar_file, scan_csv_file
from mtl.tabular.io.header import HEADER_OPTIONS_HINT, TableNotFoundError
from mtl.tabular.io.options import FileLayout, ReadOptions, check_options
from mtl.tabular.io.partitions import (
    build_file_labels,
    build_partition_columns,
    count_matching_columns,
    select_table_files,
)
from mtl.tabular.io.pivot import pivot_table

# Text files up to this cumulative size are parsed once into memory. Every query rescans the rest.
_MAX_IN_MEMORY_BYTES = 64 << 20
# The temporary directory may be backed by memory, so the size of an optional cache is limited.
_MAX_CACHE_BYTES = 2 << 30
# A LazyFrame cannot own the temporary files that it scans, so they are retained until exit.
_RETAINED_DIRECTORIES: list[ScratchDirectory] = []

type _OpenResult = FileScan | CsvFile | TableNotFoundError


@dataclass(frozen=True, eq=False, kw_only=True)
class FileTable(Table):
    """The rows of one or more files, with a numeric dtype for each column where it is lossless."""

    verbatim_frame: pl.LazyFrame
    """The frame of `to_verbatim`."""
    scratch: ScratchDirectory
    is_reparsed: bool
    """Whether every query parses some text file again."""
    layout: FileLayout
    is_delimited_text: bool
    """Whether all files are delimited text, so that every cell can be written back verbatim."""

    @override
    def to_verbatim(self) -> Table:
        return self.with_frame(self.verbatim_frame)

    @override
    def suggest_remedy(self, name: str) -> str:
        return (
            super().suggest_remedy(name)
            or f"If these are not the column names, {HEADER_OPTIONS_HINT}"
        )

    def to_lazy_frame(self) -> pl.LazyFrame:
        """Return `frame`, or raise MtlError if any column has an ambiguous decimal mark."""
        self._check_decimal_marks()
        return self.frame

    def to_wide_format(self, pivot: Sequence[str], unit_columns: Collection[str]) -> Self:
        """Return the in-memory result of `pivot_table` on this long-format table."""
        self._check_decimal_marks()
        with translate_read_errors(self.name):
            wide_frame = pivot_table(self, pivot, unit_columns).lazy()

        def describe_row(row_index: int) -> str:
            return f"row {row_index + 1} of the pivoted {self.name}"

        return dataclasses.replace(
            self,
            frame=wide_frame,
            verbatim_frame=wide_frame,
            describe_row=describe_row,
            is_reparsed=False,
        )

    def cache_query(self, query: pl.LazyFrame, row_count: int) -> pl.LazyFrame:
        """Return an equivalent of `query`, which has `row_count` rows, for repeated execution.

        If each execution would parse text, and there is enough disk space, the result is cached in
        a temporary Parquet file.
        """
        estimated_bytes = 8 * row_count * len(query.collect_schema())
        if not self.is_reparsed:
            return query
        if estimated_bytes > min(_MAX_CACHE_BYTES, _get_free_temporary_bytes() // 4):
            return query
        _RETAINED_DIRECTORIES.append(self.scratch)
        with translate_read_errors(self.name):
            path = self.scratch.create_file()
            query.sink_parquet(path, compression="lz4", statistics=False)
        return pl.scan_parquet(path, glob=False)

    def _check_decimal_marks(self) -> None:
        if self.ambiguity_errors:
            raise MtlError(next(iter(self.ambiguity_errors.values())))


def _get_free_temporary_bytes() -> int:
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:
        return 0


def read(paths: PathLike | Iterable[PathLike], **options: Unpack[ReadOptions]) -> pl.LazyFrame:
    """Read CSV, text, Parquet, Arrow or Excel files, optionally compressed, as one lazy table.

    The format, encoding, separator, decimal mark and header are detected from the content. Titles,
    comments and rows of units are skipped, and a footer is excluded with an `MtlWarning`. Multiple
    files are concatenated, with their columns matched by name.

    Args:
        paths: A file, directory, zip archive or glob, or an iterable of them.
        file_column: The name of a column to add, with each row's file name without its extension.
        text: The columns to keep as strings even if they are numeric, such as the unit labels 1.1
            and 1.10.
        decimal: The decimal mark, "." or ",", for a file in which "1,234" is ambiguous.
        separator: The character between cells, if it is not detected.
        encoding: The text encoding, if it is neither Unicode nor Windows-1252.
        sheet: The name of the sheet to read, if a workbook has several tables.
        header_line: The one-based line number of the header, or the numbers of several lines whose
            cells are joined.
        column_names: A name for each column. They replace the file's header if it has one.
        pivot: For a long-format table, the column of variable names, optionally followed by the
            column of values. The result has one column per variable.

    Returns:
        A Polars LazyFrame. A text column is Int64 or Float64 if that conversion is lossless, and
        String otherwise, which includes timestamps. Parquet and Arrow columns keep their dtypes.

    Raises:
        MtlError: If a path matches no file, a file is unreadable or malformed, an option is
            invalid, or the content does not determine the sheet or a column's decimal point.
        TypeError: If a keyword argument is unknown.

    Example:
        >>> from pathlib import Path
        >>> import mtl
        >>> _ = Path("T1.csv").write_text("speed;power\\n4,5;120\\n7,25;610\\n")
        >>> _ = Path("T2.csv").write_text("speed,power\\n5.5,240\\n")
        >>> mtl.read("T*.csv", file_column="turbine").collect().rows()
        [(4.5, 120, 'T1'), (7.25, 610, 'T1'), (5.5, 240, 'T2')]
    """
    return open_files(paths, **options).to_lazy_frame()


def open_files(
    paths: PathLike | Iterable[PathLike],
    expected_columns: Collection[str] = (),
    stored_layout: FileLayout | None = None,
    **options: Unpack[ReadOptions],
) -> FileTable:
    """Read files as `read` does, and keep their source text and the location of each row.

    Args:
        paths: As in `read`.
        expected_columns: The columns that the caller needs. They distinguish the table from
            sidecar files, and determine whether `stored_layout` applies.
        stored_layout: The layout from a model. It applies to the files in which it yields expected
            columns, unless `options` specify another layout.
        options: As in `read`.
    """
    check_options(options)
    scratch = ScratchDirectory()
    files = unpack_files([paths] if isinstance(paths, str | os.PathLike) else paths, scratch)
    return concat_files(files, scratch, options, expected_columns, stored_layout)


def concat_files(
    files: list[SourceFile],
    scratch: ScratchDirectory,
    options: ReadOptions,
    expected_columns: Collection[str] = (),
    stored_layout: FileLayout | None = None,
) -> FileTable:
    """Read `files`, which `unpack_files` returned, as one table. See `open_files`."""
    layout = replace(FileLayout.from_options(options), decimal=options.get("decimal"))
    stored_layout = stored_layout or FileLayout()
    pivot, text_columns = layout.pivot or stored_layout.pivot, to_list(options.get("text"))
    opener = _FileOpener(scratch, options, layout, stored_layout, [*expected_columns, *pivot])
    open_results = list(map(opener.open_file, files))
    selected_indices = select_table_files(
        files, list(map(_get_column_names, open_results)), opener.expected_columns
    )
    files = [files[index] for index in selected_indices]
    open_results = [open_results[index] for index in selected_indices]

    scans, total_bytes = [], 0
    for file, result in zip(files, open_results, strict=True):
        total_bytes += file.path.stat().st_size
        if isinstance(result, CsvFile):
            if layout.column_names and layout.replaced_header is None:
                layout = replace(layout, replaced_header=result.header.source_cells)
            with translate_read_errors(file.name):
                result = scan_csv_file(
                    result,
                    scratch,
                    text_columns=[*text_columns, *pivot[:1]],
                    decimal=layout.decimal,
                    fallback_decimal=stored_layout.decimal,
                    in_memory=total_bytes <= _MAX_IN_MEMORY_BYTES,
                )
        assert isinstance(result, FileScan)
        scans.append(result)
    if scratch.path and not all(scan.is_in_memory for scan in scans):
        _RETAINED_DIRECTORIES.append(scratch)

    origin = format_list([file.name for file in files], 1)
    with translate_read_errors(origin):
        scans = _add_path_columns(files, scans, options.get("file_column"), text_columns, origin)
        frames = concat_scans(files, scans)
    table = FileTable(
        frames.typed,
        origin,
        partial(describe_concatenated_row, scans),
        ambiguity_errors={
            name: message for scan in scans for name, message in scan.ambiguity_errors.items()
        },
        verbatim_frame=frames.verbatim,
        scratch=scratch,
        is_reparsed=any(scan.is_reparsed for scan in scans),
        layout=layout,
        is_delimited_text=all(
            isinstance(result, CsvFile) and not result.file.is_sheet for result in open_results
        ),
    )
    # A stored pivot applies only to a table that is still in long format.
    if layout.pivot or (
        pivot and table.has_columns(*pivot) and not table.has_columns(*expected_columns)
    ):
        return table.to_wide_format(pivot, text_columns)
    return table


@dataclass(frozen=True)
class _FileOpener:
    """Determines the format and the column names of a file, without parsing all of its rows."""

    scratch: ScratchDirectory
    options: ReadOptions
    layout: FileLayout
    stored_layout: FileLayout
    expected_columns: list[str]

    def open_file(self, file: SourceFile) -> _OpenResult:
        """Open `file`. A TableNotFoundError is returned, because the file may be a sidecar file."""
        try:
            with translate_read_errors(file.name):
                return scan_columnar_file(file, self.scratch) or self._open_as_csv(file)
        except TableNotFoundError as error:
            return error

    def _open_as_csv(self, file: SourceFile) -> CsvFile:
        separator = self.options.get("separator")
        if file.is_workbook():
            file = convert_sheet_to_csv(file, self.options.get("sheet"), self.scratch)
            separator = ","
        else:
            file = transcode_to_utf8(file, self.options.get("encoding"), self.scratch)
        if self.stored_layout.has_explicit_header and not self.layout.has_explicit_header:
            with suppress(MtlError):
                csv_file = CsvFile.from_file(file, separator, self.stored_layout)
                header = csv_file.header
                # Stored column names are valid only for files with the header that they replaced.
                is_same_header = self.stored_layout.replaced_header in (None, header.source_cells)
                if is_same_header and count_matching_columns(self.expected_columns, header.names):
                    return csv_file
        return CsvFile.from_file(file, separator, self.layout)


def _get_column_names(result: _OpenResult) -> Collection[str] | TableNotFoundError:
    match result:
        case FileScan():
            return result.typed.collect_schema().names()
        case CsvFile():
            return list(filter(None, result.header.names))
    return result


def _add_path_columns(
    files: list[SourceFile],
    scans: list[FileScan],
    file_column: str | None,
    text_columns: Collection[str],
    origin: str,
) -> list[FileScan]:
    """Add each file's Hive partition columns, and its label as `file_column`, to its scan."""
    labels = build_file_labels(files) if file_column is not None else [""] * len(files)
    partitions = build_partition_columns(files, text_columns)
    extended_scans = []
    for file, scan, partition, label in zip(files, scans, partitions, labels, strict=True):
        schema = scan.typed.collect_schema()
        # The directory of a single text file is more likely named after a run than a partition.
        if len(files) == 1 and not file.container and (scan.is_in_memory or scan.is_reparsed):
            partition = {}
        constants = {
            name: value for name, value in partition.items() if not match_columns(name, schema)
        }
        if file_column is not None:
            if match_columns(file_column, schema):
                raise MtlError(
                    f'{origin} already has a column "{file_column}". Pass a different name as '
                    "--file-column (file_column= in mtl.read)"
                )
            constants[file_column] = pl.lit(label)
        if columns := [value.alias(name) for name, value in constants.items()]:
            typed, verbatim = scan.typed.with_columns(columns), scan.verbatim.with_columns(columns)
            scan = replace(scan, typed=typed, verbatim=verbatim)
        extended_scans.append(scan)
    return extended_scans
