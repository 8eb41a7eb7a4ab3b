"""Write random tables in random combinations of the supported layouts, and read them back."""

import csv
import gzip
import io
import random
import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import polars as pl
import pytest
import xlsxwriter
from support.warning_capture import capture_warnings

import mtl
from mtl.tabular.frames import check_numbers, infer_times, to_numbers
from mtl.tabular.io import open_files

SEEDS = range(150)
# A "|" separates the columns of a timestamp that spans several.
TIME_FORMATS = [
    *("%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%Y%m%d%H"),
    *("%d %m %Y %H:%M", "%y/%m/%d %H:%M", "%d/%m/%y %H:%M", "%m-%d-%y %H:%M", "%d-%b-%Y %H:%M"),
    *("%Y%m%d%H%M", "epoch", "%Y-%m-%d|%H%M", "%Y%m%d|%H:%M", "%Y|%m|%d|%H"),
    *("%y%m%d%H%M", "%y-%b-%d %H:%M", "%d%b%y %H:%M", "%Y-%m-%d %H:%M:%S UTC"),
]
# A timestamp in this format has ten digits, so it is also a valid Unix time.
PACKED_TIME_FORMAT = "%y%m%d%H%M"
TIME_COLUMNS_BY_COUNT = {1: ["time"], 2: ["date", "hour"], 4: ["Year", "Month", "Day", "Hour"]}
PREAMBLES = [
    [],
    [["Site export"], []],
    [["# made by a logger"], ["# v2"]],
    [["Site", "North"], ["Capacity", "2050"], []],
    [
        ["Source", "Place", "Zone", "Lat", "Lon", "Height", "Rate", "Release", "Kind", "Owner"],
        ["Demo", "Hill", "1", "50", "8", "120", "60", "r7", "wind", "none"],
    ],
]


class Row(NamedTuple):
    timestamp: datetime
    unit: str
    x: float | None
    y: float


@dataclass(frozen=True)
class Layout:
    """The cells of a file, and the formats in which they were written."""

    lines: list[list[str | float]]
    decimal_mark: str
    is_workbook: bool
    time_format: str
    time_columns: list[str]
    number_texts: list[str]
    footer_labels: list[str]


def generate_rows(rng):
    start = datetime(rng.randint(2005, 2028), rng.randint(1, 12), rng.randint(1, 28))
    sampling_interval = timedelta(hours=rng.choice([1, 7, 24, 168]))
    units = rng.choice(["A", "AB", "ABC"])
    precisions = [(rng.choice([1, 30, 3000]), rng.randint(0, 3)) for _ in range(2)]
    rows = [
        Row(
            start + index * sampling_interval,
            unit,
            *(round(rng.uniform(-0.1, 1) * scale, decimals) for scale, decimals in precisions),
        )
        for index in range(rng.choice([30, 70, 200]))
        for unit in units
    ]
    return [row._replace(x=None) if rng.random() < 0.05 else row for row in rows]


def generate_layout(rng, rows):
    """Format `rows` as cells, with a random preamble, column order and footer."""
    decimal_mark, is_workbook = rng.choice(".,"), rng.random() < 0.2
    time_format = rng.choice(TIME_FORMATS)
    thousands_separator = rng.choice(["", "", " ", "." if decimal_mark == "," else ","])
    null_text = rng.choice(["", "NA", "NaN", "#N/A"])
    time_columns = TIME_COLUMNS_BY_COUNT[time_format.count("|") + 1]

    def format_number(value):
        if value is None:
            return null_text
        # A workbook stores 10% of its numbers as text.
        if is_workbook and rng.random() < 0.9:
            return value
        text = f"{value:,}".removesuffix(".0")
        return text.translate({ord(","): thousands_separator, ord("."): decimal_mark})

    def format_timestamp(timestamp):
        if time_format == "epoch":
            return [str((timestamp - datetime(1970, 1, 1)) // timedelta(seconds=1))]
        return timestamp.strftime(time_format).split("|")

    header = [*time_columns, "unit", "x", "y"]
    units_line = [*[""] * len(time_columns), "", "m/s", "kW"]
    body = [
        [*format_timestamp(row.timestamp), row.unit, format_number(row.x), format_number(row.y)]
        for row in rows
    ]
    number_texts = [cell for line in body for cell in line[-2:] if isinstance(cell, str)]
    if rng.random() < 0.3:
        header, units_line = [*header, "flag", "spare", "flag"], [*units_line, "", "", ""]
        body = [[*line, "ok", "NaN", "ok"] for line in body]
    column_order = list(range(len(header)))
    if rng.random() < 0.4:
        rng.shuffle(column_order)
    header, units_line, *body = (
        [line[index] for index in column_order] for line in (header, units_line, *body)
    )
    if rng.random() < 0.2:
        body.insert(rng.randrange(1, len(body)), rng.choice([[], header]))
    statistics = [
        [label, *("7" if name in ("x", "y") else "" for name in header[1:])]
        for label in ("Average", "Max")
    ]
    legend = [[], ["x: wind at the hub"], ["Made by Example"]]
    footer = rng.choice([[], [], statistics, legend, [[], *statistics, *legend]])
    return Layout(
        lines=[*rng.choice(PREAMBLES), header, *rng.choice([[], [units_line]]), *body, *footer],
        decimal_mark=decimal_mark,
        is_workbook=is_workbook,
        time_format=time_format,
        time_columns=time_columns,
        number_texts=number_texts,
        footer_labels=[line[0] for line in footer if line],
    )


def write_workbook(lines, path):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        for row_index, line in enumerate(lines):
            sheet.write_row(row_index, 0, line)


def write_csv(rng, lines, path):
    """Write `lines` with a random CSV dialect, encoding and compression."""
    if rng.random() < 0.3:
        width = max(map(len, lines))
        lines = [[*line, *[""] * width][:width] for line in lines]
    buffer = io.StringIO()
    csv.writer(
        buffer,
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        lineterminator=rng.choice(["\n", "\r\n"]),
        delimiter=rng.choice(",;\t|"),
    ).writerows(lines)
    content = buffer.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    path.write_bytes(gzip.compress(content) if rng.random() < 0.1 else content)


def has_ambiguous_decimal_mark(layout):
    """Return whether every point or comma in the numbers could also be a thousands separator."""
    texts = [text for text in layout.number_texts if re.search("[.,]", text)]
    return bool(texts) and all(re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", text) for text in texts)


def is_valid_with_fields_swapped(rows, time_format, first_field, second_field):
    """Return whether every timestamp also parses with two fields of `time_format` swapped."""
    swaps = {first_field: second_field, second_field: first_field}
    swapped_format = re.sub("%.", lambda field: swaps.get(field[0], field[0]), time_format)
    try:
        for row in rows:
            datetime.strptime(row.timestamp.strftime(time_format), swapped_format)
    except ValueError:
        return False
    return True


def find_ambiguities(rows, layout):
    """Return the reader options that the file cannot determine, keyed by command-line flag."""
    time_format, options_by_flag = layout.time_format, {}
    if has_ambiguous_decimal_mark(layout):
        options_by_flag["--decimal"] = {"decimal": layout.decimal_mark}
    if re.match("%[dm].%[dm]", time_format) and is_valid_with_fields_swapped(
        rows, time_format, "%d", "%m"
    ):
        options_by_flag["--day-first"] = {"day_first": time_format.startswith("%d")}
    if time_format == PACKED_TIME_FORMAT or (
        time_format.startswith("%y") and is_valid_with_fields_swapped(rows, time_format, "%y", "%d")
    ):
        options_by_flag["--time-format"] = {"time_format": time_format}
    return options_by_flag


def read_rows(path, layout, decimal=None, day_first=None, time_format=None):
    table = open_files(path, decimal=decimal)
    time_columns = [table.find_column(name) for name in layout.time_columns]
    unit_column, *value_columns = map(table.find_column, ("unit", "x", "y"))
    check_numbers(table, value_columns)
    timestamps = infer_times(
        table, time_columns, day_first=day_first, time_format=time_format
    ).datetime
    if timestamps is None:
        # The reader does not reject packed digits. It treats them as a counter.
        raise mtl.MtlError("the time column is read as a counter without --time-format")
    values = (to_numbers(name, table.dtypes[name]).fill_nan(None) for name in value_columns)
    return table.select(
        [timestamps.dt.replace_time_zone(None), pl.col(unit_column), *values]
    ).rows()


def read_rows_resolving_ambiguities(path, layout, options_by_flag):
    """Read `path`, adding each option that an error names. Any other error propagates."""
    unused_options, options = dict(options_by_flag), {}
    while True:
        try:
            return read_rows(path, layout, **options)
        except mtl.MtlError as error:
            flag = next((flag for flag in unused_options if flag in str(error)), None)
            if flag is None:
                raise
            options |= unused_options.pop(flag)


@pytest.mark.parametrize("seed", SEEDS)
def test_table_round_trips_and_only_ambiguous_file_needs_option(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "table.dat"
    rows = generate_rows(rng)
    layout = generate_layout(rng, rows)
    if layout.is_workbook:
        write_workbook(layout.lines, path)
    else:
        write_csv(rng, layout.lines, path)

    with capture_warnings() as messages:
        assert read_rows_resolving_ambiguities(path, layout, find_ambiguities(rows, layout)) == rows

    # Apart from an inferred decimal mark, the reader warns about a footer and about nothing else.
    footer_messages = {message for message in messages if "--decimal" not in message}
    assert len(footer_messages) == (1 if layout.footer_labels else 0), messages
    assert all(layout.footer_labels[0] in message for message in footer_messages), messages


def test_most_generated_files_are_unambiguous():
    ambiguous_count = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        rows = generate_rows(rng)
        ambiguous_count += bool(find_ambiguities(rows, generate_layout(rng, rows)))
    assert ambiguous_count < len(SEEDS) / 4
