"""Detection of the totals, statistics and legends that follow or interrupt a table's data rows."""

import math
import re
from collections.abc import Callable, Iterable, Iterator

import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames import select_column
from mtl.tabular.io.cell_types import (
    CsvRecord,
    get_cells,
    get_trimmed_length,
    is_date,
    is_value,
    is_word,
)
from mtl.tabular.io.header import TableHeader

# A longer run of rows that resemble a footer is treated as malformed data.
_MAX_FOOTER_ROWS = 200
# A total may have been computed before its terms were rounded.
_SUM_RELATIVE_TOLERANCE = 1e-3
# Terms above this fraction of their sum may add up to the next value by coincidence, as in the
# series 1, 2, 4, 8.
_MAX_TERM_FRACTION = 0.3
_STATISTIC_LABEL_REGEX = re.compile(
    r"\W*((grand|sub|daily|monthly|annual|overall)[- ]?)?"
    r"(tota(ls?|le|al|ux)|sum(me|ma|a|mary)?|somme|gesamt(summe)?|average|avg|mean|median|count"
    r"|mittel(wert)?|durchschnitt|moyenne|promedio|(min|max)(imum)?"
    r"|st(an)?d(ard)?\W*(dev(iation)?)?)( values?)?\b\W*",
    re.IGNORECASE,
)


def is_footer_row(header: TableHeader, row: list[str], *, is_detached: bool) -> bool:
    """Return whether `row` is a footer row, provided that no data row follows it.

    A row `is_detached` if it follows a blank line or another footer row.
    """
    row = [cell.strip() for cell in row]
    values = get_cells(row, header.value_indices)
    if _is_ragged(header, row):
        # A truncated data row starts like the other data rows.
        return (
            is_word(row[0])
            and any(map(str.isalpha, row[0]))
            and (is_detached or not any(cell[:1].isdigit() for cell in values))
        )
    if _STATISTIC_LABEL_REGEX.fullmatch(_get_row_label(row)):
        return True
    starts_with_value = 0 in header.value_indices
    if not any(map(is_value, values)) and any(map(is_word, row)):
        return is_detached or bool(header.date_indices) or (starts_with_value and not all(values))
    if header.date_indices:
        date_index = header.date_indices[0]
        date_cell = row[date_index] if date_index < len(row) else ""
        is_label = _STATISTIC_LABEL_REGEX.match(date_cell) or (
            is_word(date_cell) and not any(map(str.isdigit, date_cell))
        )
        return bool(is_label or (is_detached and not date_cell))
    return starts_with_value and is_word(row[0]) and (is_detached or not all(values))


def is_totals_candidate(row: list[str], *, require_empty_cell: bool) -> bool:
    """Return whether `row` may be an unlabelled totals row, with no text or date cell.

    If `require_empty_cell`, the row must also have an empty cell in place of the label.
    """
    cells = [cell.strip() for cell in row]
    return not (
        any(map(is_word, cells)) or any(map(is_date, cells)) or (require_empty_cell and all(cells))
    )


def has_totals_row(frame: pl.LazyFrame) -> bool:
    """Return whether at least half of the nonzero numbers in the last row are column sums."""
    last_row = frame.tail(1).select(pl.selectors.numeric()).collect(engine="streaming")
    last_values = {
        column.name: value
        for column in last_row
        for value in column
        if 0 < abs(value or 0) < math.inf
    }
    if not last_values:
        return False
    query = frame.select(
        _is_column_sum(select_column(name), value) for name, value in last_values.items()
    )
    return bool(2 * sum(query.collect(engine="streaming").row(0)) >= len(last_values))


def _is_column_sum(column: pl.Expr, last_value: float) -> pl.Expr:
    """Return whether `last_value`, which `column` includes, is the sum of its other values."""
    values = column.cast(pl.Float64).fill_nan(None)
    is_sum = (values.sum() - 2.0 * last_value).abs() < _SUM_RELATIVE_TOLERANCE * abs(last_value)
    has_small_terms = (values.abs() > _MAX_TERM_FRACTION * abs(last_value)).sum() == 1
    return is_sum & has_small_terms


def iter_data_records(
    records: Iterable[CsvRecord],
    header: TableHeader,
    file_name: str,
    on_excluded: Callable[[CsvRecord], object],
) -> Iterator[CsvRecord]:
    """Yield the data rows among `records`, and pass footer and subtotal rows to `on_excluded`.

    Raises:
        MtlError: If a data row has too few or too many cells.
    """
    column_count = len(header.names)
    starts_with_date = header.date_indices[:1] == (0,)
    # Footer candidates are buffered until a data row or the end of the file follows.
    buffered_records: list[CsvRecord] = []
    data_labels: set[str] = set()
    last_data_record = None

    def validate_records(candidates: list[CsvRecord]) -> Iterator[CsvRecord]:
        for candidate in candidates:
            line_number, row = candidate
            if _is_ragged(header, row):
                raise MtlError(
                    f"line {line_number} of {file_name} has {len(row)} cells, expected "
                    f"{get_trimmed_length(header.names)} as in the header. The row is truncated or "
                    "has an extra separator: correct or remove it"
                )
            row = [*row, *[""] * column_count][:column_count]
            if any(_STATISTIC_LABEL_REGEX.match(row[index]) for index in header.date_indices):
                on_excluded(candidate)
            else:
                data_labels.add(_get_row_label(row))
                yield CsvRecord(line_number, row)

    for record in records:
        row = record.cells
        is_dated_row = starts_with_date and len(row) == column_count and row[0][:1].isdigit()
        is_detached = bool(buffered_records) or (
            last_data_record is not None and record.line_number > last_data_record.line_number + 1
        )
        if (
            is_dated_row
            or not is_footer_row(header, row, is_detached=is_detached)
            or _has_data_label(row, last_data_record, data_labels)
        ):
            if buffered_records:
                yield from validate_records(buffered_records)
                buffered_records = []
            yield from [record] if len(row) == column_count else validate_records([record])
            last_data_record = record
        elif len(buffered_records) < _MAX_FOOTER_ROWS:
            buffered_records.append(record)
        else:
            yield from validate_records([*buffered_records, record])
            buffered_records, last_data_record = [], record
    if last_data_record is None:
        yield from validate_records(buffered_records)
    else:
        for record in buffered_records:
            on_excluded(record)


def _has_data_label(
    row: list[str], last_data_record: CsvRecord | None, data_labels: set[str]
) -> bool:
    """Return whether `row` has the label of an earlier data row, as a unit named "Total" does."""
    label = _get_row_label(row)
    return label in data_labels or (
        last_data_record is not None and label == _get_row_label(last_data_record.cells)
    )


def _get_row_label(row: list[str]) -> str:
    """Return the first non-empty cell of `row`."""
    return next(filter(None, map(str.strip, row)), "")


def _is_ragged(header: TableHeader, row: list[str]) -> bool:
    """Return whether `row` lacks a named column or has a non-empty cell after the last column."""
    column_count = len(header.names)
    return len(row) != column_count and (
        len(row) < get_trimmed_length(header.names) or any(map(str.strip, row[column_count:]))
    )
