"""Parsing of delimited text into rows and cells.

Polars scans a well-formed file in place. Any other file is first normalized row by row with the
`csv` module, which reports the line number of each error.
"""

import csv
import re
import statistics
from collections.abc import Callable, Collection, Iterator
from copy import replace
from dataclasses import dataclass
from itertools import chain, islice
from typing import Self

import polars as pl

from mtl.errors import MtlError, emit_warning
from mtl.formatting import format_count, format_list
from mtl.tabular.io.archives import ScratchDirectory, SourceFile
from mtl.tabular.io.cell_types import CsvRecord, is_comment
from mtl.tabular.io.decoding import build_decode_error
from mtl.tabular.io.footers import is_footer_row, iter_data_records
from mtl.tabular.io.header import TableHeader, find_header
from mtl.tabular.io.options import FileLayout

_HEADER_SAMPLE_ROWS = 400
_DIALECT_SAMPLE_LINES = 80
_SAMPLE_BYTES = 1 << 16
_SEPARATORS = [",", ";", "\t", "|", " "]
_DECIMAL_COMMA_PATTERN = r"\d,\d"


@dataclass(frozen=True)
class CsvFile:
    """A delimited UTF-8 file whose separator and header are known."""

    file: SourceFile
    separator: str
    header: TableHeader

    @classmethod
    def from_file(cls, file: SourceFile, separator: str | None, layout: FileLayout) -> Self:
        """Detect the header of `file`, and its separator if that is None, from the first rows."""
        start_line = min(layout.header_line, default=1)
        separator = separator or _detect_separator(file, start_line)
        records = list(islice(_iter_records(file, separator, start_line), _HEADER_SAMPLE_ROWS))
        return cls(file, separator, find_header(records, file.name, layout))

    def scan_cells(self, float_keys: Collection[str] = ()) -> pl.LazyFrame:
        """Scan the data rows as strings, or as Float64 in the columns `float_keys`.

        Each column is named by its key, which is its index as a string: "0", "1" and so on.
        """
        keys = map(str, range(len(self.header.names)))
        return pl.scan_csv(
            self.file.path,
            has_header=False,
            separator=self.separator,
            skip_lines=self.header.first_data_line - 1,
            schema={key: pl.Float64 if key in float_keys else pl.String for key in keys},
            glob=False,
        )

    def iter_records(
        self, on_excluded: Callable[[CsvRecord], object] = lambda _: None
    ) -> Iterator[CsvRecord]:
        """Yield the data rows, and pass footer and subtotal rows to `on_excluded`.

        Comments and repeated headers are skipped.
        """
        header, column_count = self.header, len(self.header.names)
        records = (
            record
            for record in _iter_records(self.file, self.separator, header.first_data_line)
            if not (is_comment(record.cells, column_count) or header.is_repeated_by(record.cells))
        )
        return iter_data_records(records, header, self.file.name, on_excluded)

    def find_line_number(self, row_index: int) -> int:
        """Return the number of the line on which the data row at `row_index` starts."""
        return next(islice(self.iter_records(), row_index, None)).line_number

    def read_last_row(self) -> list[str]:
        """Return the cells of the last line that has a non-empty cell."""
        with self.file.path.open("rb") as stream:
            stream.seek(max(0, self.file.path.stat().st_size - _SAMPLE_BYTES))
            lines = stream.read().decode(errors="replace").splitlines()
        nonblank_lines = [line for line in lines if line.strip(f' "{self.separator}')]
        return next(csv.reader(nonblank_lines[-1:], delimiter=self.separator), [])

    def is_scannable(self) -> bool:
        """Return whether the start and the end of the file have nothing that Polars misparses."""
        with self.file.path.open("rb") as stream:
            has_padded_quote = re.search(
                re.escape(self.separator.encode()) + b' +"', stream.read(_SAMPLE_BYTES)
            )
        last_row = self.read_last_row()
        has_footer = last_row and is_footer_row(self.header, last_row, is_detached=True)
        return not (self.separator == " " or has_padded_quote or has_footer)

    def has_irregular_lines(self) -> bool:
        """Return whether a line is a comment or is ragged. Polars pads short lines silently."""
        lines = pl.scan_lines(self.file.path, glob=False).slice(self.header.first_data_line - 1)
        line = pl.col("line")
        unquoted_text = line.str.replace_all('"[^"]*"', "")
        separator_count = unquoted_text.str.count_matches(self.separator, literal=True)
        is_ragged = (separator_count != len(self.header.names) - 1) & (line.str.strip_chars() != "")
        first_match = lines.filter(is_ragged | line.str.starts_with("# ")).head(1)
        return first_match.collect(engine="streaming").height > 0

    def write_normalized_copy(self, scratch: ScratchDirectory) -> CsvFile:
        """Write only the data rows to a comma-separated file in `scratch`, and return that file."""
        path, excluded_records = scratch.create_file(), list[CsvRecord]()
        with path.open("w", encoding="utf-8", newline="") as stream:
            records = self.iter_records(excluded_records.append)
            csv.writer(stream).writerows(record.cells for record in records)
        if excluded_records:
            descriptions = [
                f'"{next(filter(str.strip, cells))[:40]}" on line {line_number}'
                for line_number, cells in excluded_records
            ]
            emit_warning(
                f"excluded {format_count(len(excluded_records), 'row')} of totals or notes in "
                f"{self.file.name}: {format_list(descriptions, 3)}"
            )
        return CsvFile(replace(self.file, path=path), ",", replace(self.header, first_data_line=1))


def _detect_separator(file: SourceFile, start_line: int) -> str:
    with file.path.open(encoding="utf-8-sig", errors="replace") as stream:
        first_lines = islice(stream, start_line - 1, start_line + _HEADER_SAMPLE_ROWS)
        lines = list(filter(str.strip, first_lines))
    if separator := _find_unambiguous_separator(lines):
        return separator
    # This import takes a fifth of the run time of a small command.
    import clevercsv

    # A power failure can leave NUL bytes in a logger's file, which cause an internal error in
    # clevercsv.
    sample = "".join(lines[-_DIALECT_SAMPLE_LINES:]).replace("\0", "")
    dialect = clevercsv.Detector().detect(sample, delimiters=_SEPARATORS)
    separator = (dialect and dialect.delimiter) or ","
    if lines and (dialect is None or separator == " "):
        # Dates and labels contain spaces too, so any other separator in most lines has precedence.
        for candidate in ";\t|,":
            modal_count = statistics.mode(line.count(candidate) for line in lines)
            is_decimal_comma = candidate == "," and all(
                re.search(_DECIMAL_COMMA_PATTERN, line)
                for line in lines
                if line.count(candidate) == modal_count
            )
            if modal_count and not is_decimal_comma:
                return candidate
    return separator


def _find_unambiguous_separator(lines: list[str]) -> str | None:
    """Return the only non-space separator in the first line, if all lines have equally many."""
    first_line = lines[0] if lines else ""
    candidates = [
        separator for separator in _SEPARATORS if separator in first_line and separator != " "
    ]
    if len(candidates) != 1 or re.search(_DECIMAL_COMMA_PATTERN, first_line):
        return None
    return candidates[0] if len({line.count(candidates[0]) for line in lines}) == 1 else None


def _iter_records(file: SourceFile, separator: str, start_line: int) -> Iterator[CsvRecord]:
    """Yield every non-blank row from the line `start_line` on."""
    with file.path.open(encoding="utf-8-sig", newline="") as stream:
        raw_lines = islice(stream, start_line - 1, None)
        lines = map(str.strip, raw_lines) if separator == " " else raw_lines
        # The appended line parses as an empty row, unless it is inside an unclosed quote.
        reader = csv.reader(chain(lines, ["\n"]), delimiter=separator, skipinitialspace=True)
        line_number, previous_record = start_line, CsvRecord(0, [])
        try:
            for row in reader:
                if any(map(str.strip, previous_record.cells)):
                    yield previous_record
                previous_record = CsvRecord(line_number, row)
                line_number = reader.line_num + start_line
            if previous_record.cells:
                line_number = previous_record.line_number
                raise csv.Error("the file ends inside a quoted cell")
        except UnicodeError as error:
            raise build_decode_error(file) from error
        except csv.Error as error:
            raise MtlError(
                f"cannot read line {line_number} of {file.name}: {error}. Check for an unclosed "
                "quote"
            ) from error
