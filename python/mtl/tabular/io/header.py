"""The column names and first data row of a delimited file, as specified or as detected."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, zip_longest
from typing import NamedTuple

from mtl.errors import MtlError
from mtl.tabular.frames import deduplicate_names
from mtl.tabular.io.cell_types import CsvRecord, get_cells, get_trimmed_length, is_value
from mtl.tabular.io.options import FileLayout
from mtl.tabular.io.preamble import HeaderDetector

HEADER_OPTIONS_HINT = (
    "specify the header's line with --header-line or the names with --column-names "
    "(header_line= and column_names= in mtl.read)"
)


class TableNotFoundError(MtlError):
    """A file has no column names or no data rows. `column_count` is the width of its rows, or 0."""

    def __init__(self, message: str, column_count: int = 0) -> None:
        super().__init__(message)
        self.column_count = column_count


@dataclass(frozen=True)
class TableHeader:
    """The structure of a delimited file, as inferred from its first rows."""

    names: list[str]
    """The unique name of each column, or "" for an unnamed column."""
    first_data_line: int
    """The one-based number of the line on which the data starts."""
    source_cells: tuple[str, ...]
    """The cells of the header in the file. It is empty if the file has no header."""
    preamble_rows: frozenset[tuple[str, ...]]
    """The rows above the data, which recur in a file that is a concatenation of exports."""
    value_indices: tuple[int, ...]
    """The indices of the columns of numbers or dates."""
    date_indices: tuple[int, ...]
    """The indices of the columns of dates."""

    def is_repeated_by(self, row: Sequence[str]) -> bool:
        """Return whether `row` duplicates the header or another row of the preamble."""
        first_cell = row[0].strip()
        return first_cell in self._preamble_first_cells and (
            first_cell.startswith("#") or _trim_row(row) in self.preamble_rows
        )

    @cached_property
    def _preamble_first_cells(self) -> set[str]:
        return {row[0] for row in self.preamble_rows}


class _HeaderLocation(NamedTuple):
    detector: HeaderDetector
    header_cells: list[str]
    """The cells of the header, or [] if the file has none."""
    first_data_index: int | None
    """The index of the first data row in `detector.rows`, or None if there is no data."""


def find_header(records: Sequence[CsvRecord], file_name: str, layout: FileLayout) -> TableHeader:
    """Find the header among `records`, which are the first non-blank rows of a file.

    Raises:
        TableNotFoundError: If the file has no column names or no data rows, or if it does not
            match `layout`.
    """
    if not records and not layout.header_line:
        raise TableNotFoundError(f"{file_name} is empty, expected column names and rows")
    if layout.header_line:
        location = _read_header_lines(records, file_name, layout.header_line)
    else:
        location = _detect_header(HeaderDetector(records), has_names=bool(layout.column_names))
    detector, header_cells, first_data_index = location
    if first_data_index is None:
        raise TableNotFoundError(f"{file_name} has no rows after its header, expected at least one")
    if header_cells:
        # The header may be written as a comment.
        header_cells = [re.sub(r"^#+\s*(?=[^#\s])", "", header_cells[0]), *header_cells[1:]]

    names, column_count = list(layout.column_names) or header_cells, detector.column_count
    max_name_count = max(column_count, len(header_cells))
    if layout.column_names and not detector.min_column_count <= len(names) <= max_name_count:
        raise TableNotFoundError(
            f"column_names has {len(names)} names, expected {column_count} for the columns of "
            f"{file_name}",
            column_count,
        )
    if not any(names):
        raise TableNotFoundError(
            f"{file_name} has no column names. Add a header line, or {HEADER_OPTIONS_HINT}",
            column_count,
        )
    padded_names = [*names, *[""] * column_count][: max(column_count, get_trimmed_length(names))]

    first_data_line = detector.line_numbers[first_data_index]
    rows_above_data = (
        _trim_row(cells) for line_number, cells in records if line_number < first_data_line
    )
    # A metadata row with a value, such as "Height,80", could also be a later data row.
    preamble_rows = {
        row
        for row in rows_above_data
        if not any(map(is_value, get_cells(row, detector.value_indices)))
    }
    source_cells = _trim_row(header_cells) if any(header_cells) else ()
    if source_cells:
        preamble_rows.add(source_cells)
    return TableHeader(
        names=deduplicate_names(padded_names),
        first_data_line=first_data_line,
        source_cells=source_cells,
        preamble_rows=frozenset(preamble_rows),
        value_indices=tuple(detector.value_indices),
        date_indices=tuple(detector.date_indices),
    )


def _detect_header(detector: HeaderDetector, *, has_names: bool) -> _HeaderLocation:
    """Detect the header. If the caller `has_names` for the columns, a header is less likely."""
    header_index = detector.find_header_index()
    row = detector.rows[header_index]
    is_data_row = detector.is_data_row(header_index)
    is_headerless = detector.date_indices and is_data_row and len(row) >= detector.column_count
    if has_names:
        is_headerless = (
            is_headerless
            or len(row) < detector.min_column_count
            or (detector.value_indices and is_data_row)
        )
    if is_headerless or detector.score_names(header_index) == 0:
        return _HeaderLocation(detector, [], detector.find_data_start())
    if has_names:
        return _HeaderLocation(detector, row, detector.find_data_start(header_index + 1))
    return _HeaderLocation(detector, row, detector.find_row_after_header(header_index))


def _read_header_lines(
    records: Sequence[CsvRecord], file_name: str, line_numbers: Sequence[int]
) -> _HeaderLocation:
    """Join the cells of each column on the sorted `line_numbers` into one name."""
    if missing_lines := set(line_numbers) - {record.line_number for record in records}:
        raise TableNotFoundError(
            f"line {min(missing_lines)} of {file_name} is empty or absent, expected column names"
        )
    *group_rows, name_row = (
        [cell.strip() for cell in cells]
        for line_number, cells in records
        if line_number in line_numbers
    )
    column_count = max(map(len, (*group_rows, name_row)))
    # The name of a column group is only in its first cell, as in a merged cell.
    filled_rows = (_fill_forward([*row, *[""] * column_count][:column_count]) for row in group_rows)
    header_cells = [" ".join(filter(None, parts)) for parts in zip_longest(*filled_rows, name_row)]
    body_records = [record for record in records if record.line_number > line_numbers[-1]]
    if not body_records:
        return _HeaderLocation(HeaderDetector(records), header_cells, None)
    detector = HeaderDetector(body_records)
    return _HeaderLocation(detector, header_cells, detector.find_data_start())


def _fill_forward(cells: list[str]) -> list[str]:
    def fill_cell(previous_cell: str, cell: str) -> str:
        return cell or previous_cell

    return list(accumulate(cells, fill_cell))


def _trim_row(row: Sequence[str]) -> tuple[str, ...]:
    """Strip each cell of `row`, and drop the trailing empty cells."""
    cells = [cell.strip() for cell in row]
    return tuple(cells[: get_trimmed_length(cells)])
