"""Detection of the header row among the titles, comments, metadata and unit rows of a preamble.

The second half of the sampled rows is most likely data, and determines the kind of each column.
The preamble ends at the first row that matches those kinds, and the header is the preamble row with
the most column names.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mtl.tabular.frames import MISSING_TOKENS
from mtl.tabular.io.cell_types import (
    CsvRecord,
    get_cells,
    is_comment,
    is_date,
    is_measurement_unit,
    is_value,
    is_word,
)

_MAX_PREAMBLE_ROWS = 60
_BODY_SAMPLE_ROWS = 50
# In a row's header score, a name has weight 1. These are the weights of a unit of measurement and
# of a blank line above the row.
_UNIT_WEIGHT, _BLANK_LINE_WEIGHT = 0.6, 0.5


class _HeaderRank(NamedTuple):
    """The sort key of a header candidate. A later row wins a tie."""

    is_valid: bool
    """Whether the row has a name, and no cell after the last column."""
    score: float
    row_index: int


class HeaderDetector:
    """An analysis of the first non-blank rows of a file. Row indices refer to `rows`.

    Attributes:
        rows: The stripped cells of each row.
        line_numbers: The one-based line number of each row.
        column_count: The most common number of cells in a data row.
        min_column_count: The number of columns up to the last one that is not empty.
        value_indices: The indices of the columns of numbers or dates.
        date_indices: The indices of the columns of dates.
    """

    def __init__(self, records: Sequence[CsvRecord]) -> None:
        self.rows = [[cell.strip() for cell in record.cells] for record in records]
        self.line_numbers = [record.line_number for record in records]
        self._indices_after_blank = {
            index
            for index in range(1, len(records))
            if self.line_numbers[index] > self.line_numbers[index - 1] + 1
        }
        body_rows = [
            row for row in self.rows if len(row) > 1 and not row[0].startswith("# ")
        ] or self.rows
        body_rows = body_rows[len(body_rows) // 2 :][-_BODY_SAMPLE_ROWS:]
        self.column_count = Counter(map(len, reversed(body_rows))).most_common(1)[0][0]
        columns = [
            [row[index] for row in body_rows if index < len(row)]
            for index in range(self.column_count)
        ]
        self.value_indices = [
            index for index, cells in enumerate(columns) if _is_mostly_values(cells[1:] or cells)
        ]
        self.date_indices = [
            index for index in self.value_indices if _is_mostly_dates(columns[index])
        ]
        self._label_indices = [
            index
            for index, cells in enumerate(columns)
            if any(cells) and index not in self.value_indices
        ]
        self.min_column_count = max([*self.value_indices, *self._label_indices], default=-1) + 1

    def find_header_index(self) -> int:
        """Return the index of the best header candidate, even if the file has no header."""
        return self._find_header_below_metadata() or max(
            range(self._find_preamble_end()), key=self._rank_header_candidate
        )

    def is_data_row(self, row_index: int) -> bool:
        """Return whether the row has dates in the date columns, or else values and no words."""
        row = self.rows[row_index]
        if self.date_indices:
            return all(map(is_date, get_cells(row, self.date_indices) or [""]))
        cells = get_cells(row, self.value_indices)
        return any(cells) and not any(map(is_word, cells))

    def score_names(self, row_index: int) -> float:
        """Return the weighted count of the row's distinct words that do not recur in their column.

        A later copy of the entire row does not count as a recurrence.
        """
        row = self.rows[row_index]
        later_cells = {
            indexed_cell
            for later_row in self.rows[row_index + 1 :]
            if later_row != row
            for indexed_cell in enumerate(later_row)
        }
        names = {cell for index, cell in enumerate(row) if (index, cell) not in later_cells}
        return sum(
            _UNIT_WEIGHT if is_measurement_unit(name) else 1 for name in names if is_word(name)
        )

    def find_row_after_header(self, header_index: int) -> int | None:
        """Return the index of the first row after a detected header, its unit rows and comments.

        No other row is skipped, so a malformed first data row raises an error and is not lost.
        """
        has_unit_row = False
        has_single_text_row = not self.value_indices and len(self.rows) == header_index + 2
        for row_index, row in enumerate(self.rows[header_index + 1 :], header_index + 1):
            is_unlabelled = not any(get_cells(row, self._label_indices or [0]))
            has_only_units = has_single_text_row and all(
                map(is_measurement_unit, filter(None, row))
            )
            if has_only_units or _is_unit_row(
                get_cells(row, self.value_indices), is_expected=has_unit_row or is_unlabelled
            ):
                has_unit_row = True
            elif not is_comment(row, self.column_count):
                return row_index
        return None

    def find_data_start(self, start_index: int = 0) -> int | None:
        """Return the index of the first row from `start_index` on that follows the entire preamble.

        This is for a file with a specified header line or column names, whose preamble may have any
        rows of units, names and metadata.
        """
        # This is the start of the current run of rows that may be data.
        run_start = None
        for row_index, row in enumerate(self.rows[start_index:], start_index):
            cells = get_cells(row, self.value_indices)
            if len(row) < self.min_column_count or is_comment(row, self.column_count):
                is_data = bool(self.date_indices) and self.is_data_row(row_index)
                may_be_data = False
            else:
                matches_body = not self.date_indices and (
                    self._has_recurring_labels(row_index) or _is_mostly_values(cells)
                )
                is_data = self.is_data_row(row_index) or matches_body or not self.value_indices
                may_be_data = any(map(is_value, cells)) and not any(map(is_word, cells))
            if run_start is None:
                run_start = row_index
            if is_data:
                return run_start
            if not may_be_data:
                run_start = None
        return run_start

    def _find_preamble_end(self) -> int:
        """Return an exclusive upper bound on the index of the header."""
        nonempty_count = len(self.value_indices) + len(self._label_indices)
        wide_row_indices = (
            index for index, row in enumerate(self.rows) if 2 * sum(map(bool, row)) > nonempty_count
        )
        # Metadata such as "Capacity,2050" resembles data, unless a blank line and a row of new
        # names follow it.
        new_header_indices = [
            index
            for index in self._indices_after_blank
            if index < _MAX_PREAMBLE_ROWS and self._has_new_names(index, nonempty_count)
        ]
        start_index = max([next(wide_row_indices, 0), *new_header_indices]) + 1
        for row_index, row in enumerate(self.rows[start_index:], start_index):
            cells = get_cells(row, self.value_indices)
            if len(row) >= self.column_count and _is_mostly_values(cells):
                return row_index
        return start_index

    def _find_header_below_metadata(self) -> int | None:
        """Return the index of a header that follows a row of values, such as station metadata."""
        has_metadata, data_row_count = False, 0
        for row_index, row in enumerate(self.rows[:_MAX_PREAMBLE_ROWS]):
            cells = get_cells(row, self.value_indices)
            names = {cell for cell in cells if is_word(cell) and not is_measurement_unit(cell)}
            has_all_names = len(names) == len(self.value_indices) > 1
            if has_metadata and has_all_names and row not in self.rows[:row_index]:
                next_index = self.find_row_after_header(row_index)
                if (
                    next_index is not None
                    and self.is_data_row(next_index)
                    and not any(row[self.column_count :])
                ):
                    return row_index
            has_metadata |= any(map(is_value, row))
            data_row_count += bool(cells) and self.is_data_row(row_index)
            # A row with a date, or a second row of numbers, is data and not metadata.
            if data_row_count > 1 or (data_row_count and self.date_indices):
                break
        return None

    def _rank_header_candidate(self, row_index: int) -> _HeaderRank:
        score = self.score_names(row_index)
        is_valid = score > 0 and not any(self.rows[row_index][self.column_count :])
        if score and row_index in self._indices_after_blank:
            score += _BLANK_LINE_WEIGHT
        return _HeaderRank(is_valid, score, row_index)

    def _has_new_names(self, row_index: int, nonempty_count: int) -> bool:
        """Return whether the row has a word per non-empty column, none of which occurs above it."""
        words = set(filter(is_word, self.rows[row_index]))
        earlier_cells = {cell for row in self.rows[:row_index] for cell in row}
        return (
            len(words) >= max(nonempty_count, 2)
            and words.isdisjoint(earlier_cells)
            and bool(self.value_indices)
            and self.score_names(row_index) > nonempty_count / 2
        )

    def _has_recurring_labels(self, row_index: int) -> bool:
        labels = get_cells(self.rows[row_index], self._label_indices)
        later_labels = (get_cells(row, self._label_indices) for row in self.rows[row_index + 1 :])
        return any(labels) and labels in later_labels


def _is_unit_row(cells: list[str], *, is_expected: bool) -> bool:
    """Return whether `cells`, from the value columns of one row, are units of measurement.

    "-" and "1" denote a dimensionless quantity. If a unit row `is_expected`, any word is a unit.
    """
    tokens = [cell for cell in cells if cell == "-" or cell.lower() not in MISSING_TOKENS]
    if not tokens or any(is_value(token) and token != "1" for token in tokens):
        return False
    return (is_expected and set(tokens) != {"1"}) or any(map(is_measurement_unit, tokens))


def _is_mostly_dates(cells: Sequence[str]) -> bool:
    return 2 * sum(map(is_date, cells)) > sum(map(is_value, cells))


def _is_mostly_values(cells: Sequence[str]) -> bool:
    return sum(map(is_value, cells)) > sum(map(is_word, cells))
