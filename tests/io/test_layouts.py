"""Reading the file layouts that data loggers and web portals export."""

import os
import subprocess
import sys
import unicodedata
import zipfile
from contextlib import nullcontext
from datetime import UTC, datetime, time, timedelta

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal

import mtl
from mtl.tabular.frames import as_table, infer_times
from mtl.tabular.io import open_files

FRAME = pl.DataFrame(
    {
        "time": [f"2024-01-{13 + index} 02:00" for index in range(12)],
        "unit": ["A", "B"] * 6,
        "speed": [index + 0.5 for index in range(12)],
        "power": [100 * index for index in range(12)],
    }
)
CSV_TEXT = FRAME.write_csv()
CSV_BODY = FRAME.write_csv(include_header=False)


def write_workbook(path, rows, **options):
    """Write `rows` to one sheet. A timedelta is written as a cell with a time-of-day format."""
    with xlsxwriter.Workbook(path, options) as workbook:
        sheet = workbook.add_worksheet()
        time_format = workbook.add_format({"num_format": "hh:mm"})
        for row_index, row in enumerate(rows):
            for column_index, cell in enumerate(row):
                if isinstance(cell, timedelta):
                    sheet.write(row_index, column_index, cell / timedelta(days=1), time_format)
                else:
                    sheet.write(row_index, column_index, cell)
    return path


def to_long_format(frame):
    """Unpivot `frame`, and add a row ID, a unit of measure and a quality flag to each value."""
    long_frame = frame.unpivot(["speed", "power"], index=["time", "unit"], variable_name="tag")
    return long_frame.with_columns(
        uom=pl.col("tag").replace_strict({"speed": "m/s", "power": "kW"}),
        quality=pl.when(pl.int_range(pl.len()) % 5 == 0).then(0).otherwise(192),
    ).with_row_index("id")


@pytest.mark.parametrize(
    "columns", [FRAME.columns, ["unit", "time", "speed", "power"], ["speed", "unit", "power"]]
)
@pytest.mark.parametrize(
    "footer",
    [
        "Average,{padding}7.1\nMaximum,{padding}20\n",
        "\nGemiddelde,{padding}7.1\nMin.,{padding}0\nStd Dev,{padding}2\n",
        "\nspeed: hub wind (m/s)\npower: active, in kW\n\n© Example 2024\n",
        "\nLegend,{padding}\nMade on 2024-02-01,{padding}\n",
        "(12 rows)\n",
    ],
)
def test_footer_is_excluded_with_warning(write_table_file, columns, footer):
    expected = FRAME.select(columns)
    path = write_table_file(
        expected.write_csv() + footer.format(padding="," * (expected.width - 2))
    )
    with pytest.warns(mtl.MtlWarning, match="totals or notes"):
        assert_frame_equal(mtl.read(path).collect(), expected)


@pytest.mark.parametrize("label", ["Total 2024", "Summe Januar 2024"])
def test_totals_row_label_may_include_period(write_table_file, label):
    path = write_table_file(f"{CSV_TEXT}{label},,72,66\n")
    with pytest.warns(mtl.MtlWarning, match=label):
        assert_frame_equal(mtl.read(path).collect(), FRAME)


@pytest.mark.parametrize("totals_row", [",,72,6600", "\n,,,6600", ",,6.0,6600", ",,72.04,"])
@pytest.mark.parametrize("legend", ["", "\nMade by Example\n"])
def test_unlabelled_totals_row_is_detected_from_column_sums(write_table_file, totals_row, legend):
    path = write_table_file(f"{CSV_TEXT}{totals_row}\n{legend}")
    with pytest.warns(mtl.MtlWarning, match="totals"):
        assert_frame_equal(mtl.read(path).collect(), FRAME)


@pytest.mark.parametrize(
    "last_row", [",,12.5,1200", ",,0,0", ",A,72,6600", "2024-01-25 02:00,,72,6600"]
)
def test_last_row_is_data_if_it_has_key_or_differs_from_column_sums(write_table_file, last_row):
    assert mtl.read(write_table_file(f"{CSV_TEXT}{last_row}\n")).collect().height == 13


def test_last_row_of_geometric_series_is_not_totals_row(write_table_file):
    body = "".join(f"{2**exponent},,{2.5 * 2**exponent}\n" for exponent in range(16))
    assert mtl.read(write_table_file(f"size,note,cost\n{body}")).collect().height == 16


def test_trailing_nul_bytes_raise_with_line_number(write_table_file):
    # A power failure during a write leaves such bytes.
    with pytest.raises(mtl.MtlError, match="line 254 "):
        mtl.read(write_table_file(CSV_TEXT + 20 * CSV_BODY + "\0" * 30))


def test_spaces_in_timestamp_are_not_detected_as_separator(write_table_file):
    expected = FRAME.select(pl.col("time") + ":00 UTC", "speed", "power")
    assert_frame_equal(
        mtl.read(write_table_file(expected.write_csv(separator=";"))).collect(), expected
    )


def test_subtotal_row_is_excluded_with_warning(write_table_file):
    path = write_table_file(CSV_TEXT.replace(",500\n", ",500\nSubtotal,,18,1500\n"))
    with pytest.warns(mtl.MtlWarning, match='"Subtotal" on line 8'):
        assert_frame_equal(mtl.read(path).collect(), FRAME)


@pytest.mark.parametrize("padding", ["", ",,,"])
@pytest.mark.parametrize("metadata", ["Demo,Hill,50.1,8.2,120,m/s,kW", "7,1,50.1,8.2,120,3,4"])
def test_header_is_detected_below_wider_metadata_block(write_table_file, padding, metadata):
    expected = FRAME.with_columns(time=pl.int_range(12))
    text = expected.write_csv().replace("\n", padding + "\n")
    path = write_table_file(
        f"Source,Place,Lat,Lon,Height,Speed Units,Power Units\n{metadata}\n{text}"
    )
    assert_frame_equal(mtl.read(path).collect(), expected)


def test_repeated_preamble_of_concatenated_exports_is_excluded(write_table_file):
    preamble = "Site export\ntime,unit,speed,power\n,,m/s,kW\n"
    path = write_table_file(2 * (preamble + CSV_BODY))
    assert_frame_equal(mtl.read(path).collect(), pl.concat([FRAME] * 2))


@pytest.mark.parametrize(
    ("preamble", "options"),
    [
        ("", {"column_names": FRAME.columns}),
        ("Title\nt,u,v,p\nUTC,,m/s,kW\n", {"column_names": FRAME.columns}),
        ('5" pipe, "open\n,SN1,SN1,SN1\ntime,unit,speed,power\n,Id,Mean,Sum\n', {"header_line": 3}),
        ("# note\n" * 500 + "time,unit,speed,power\n", {"header_line": 501}),
        ("a,b,c,d\nw,x,y,z\n", {"header_line": 1, "column_names": FRAME.columns}),
    ],
    ids=["no header", "replaced header", "unbalanced quote", "long preamble", "both options"],
)
def test_header_line_and_column_names_override_header_detection(
    write_table_file, preamble, options
):
    assert_frame_equal(mtl.read(write_table_file(preamble + CSV_BODY), **options).collect(), FRAME)


def test_two_header_lines_are_joined_across_merged_cells(write_table_file):
    frame = mtl.read(
        write_table_file(",T1,,T2,\nn,v,p,v,p\n1,2,3,4,5\n"), header_line=[1, 2]
    ).collect()
    assert frame.columns == ["n", "T1 v", "T1 p", "T2 v", "T2 p"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--header-line .* --column-names"),
        ({"column_names": ["a", "b"]}, "column_names has 2 names, expected 4"),
        ({"header_line": 99}, "line 99 .* absent"),
        ({"header_line": 0}, "header_line must be .* from 1"),
    ],
)
def test_missing_header_or_invalid_header_option_raises(write_table_file, options, message):
    with pytest.raises(mtl.MtlError, match=message):
        mtl.read(write_table_file(CSV_BODY.replace("A", "first", 1)), **options)


def test_duplicate_column_name_raises_only_on_lookup(write_table_file):
    table = as_table(mtl.read(write_table_file("x,flag,y,flag\n1,ok,2,bad\n")))
    assert table.collect()[table.find_column("flag (2 of 2)")].item() == "bad"
    with pytest.raises(mtl.MtlError, match='"flag" appears 2 times'):
        table.find_column("flag")


@pytest.mark.parametrize("nan_text", ["NaN", "nan", "NAN", "-nan"])
def test_all_nan_column_is_read_as_null(write_table_file, nan_text):
    nan_path = write_table_file(f"x,y\n1,{nan_text}\n2,{nan_text}\n", "a.csv")
    numeric_path = write_table_file("x,y\n3,4.5\n", "b.csv")
    assert mtl.read(nan_path).collect()["y"].to_list() == [None, None]
    assert mtl.read([nan_path, numeric_path]).collect()["y"].to_list() == [None, None, 4.5]


@pytest.mark.parametrize(
    "text", ["u;x\nA;522\nB;1.076\n", "u\tx\nA\t2.522\nB\t1.076\n", "u,x\nA,522\nB,1.076\n"]
)
def test_point_that_may_be_thousands_separator_requires_decimal_option(write_table_file, text):
    path = write_table_file(text)
    with pytest.raises(mtl.MtlError, match="--decimal"):
        mtl.read(path)
    assert mtl.read(path, decimal=",").collect()["x"][1] == 1076
    assert mtl.read(path, decimal=".").collect()["x"][1] == 1.076


@pytest.mark.parametrize(
    "text", ["u,x\nA,0\nB,1.076\n", "u;x\n2.5;522\n3;1.076\n", "u;x\nA;0.522\nB;1.076\n"]
)
def test_unambiguous_decimal_point_is_inferred(write_table_file, text):
    assert mtl.read(write_table_file(text)).collect()["x"][1] == 1.076


def test_point_in_non_numeric_cell_does_not_make_decimal_mark_ambiguous(write_table_file):
    frame = mtl.read(write_table_file("u;x;y\nA; 522;1\nB;n.a.;2\nC;7;(2.5)\n")).collect()
    assert frame.drop("u").rows() == [(522, "1"), (None, "2"), (7, "(2.5)")]


@pytest.mark.parametrize("decimal", [None, ","])
def test_decimal_mark_does_not_apply_to_numeric_workbook_cells(tmp_path, decimal):
    rows = [("typed", "mixed", 1.5), (9.554, "2,5", "1.076"), (1.076, 9.554, 1e-7)]
    path = write_workbook(tmp_path / "a.xlsx", rows)
    inference_warning = pytest.warns(mtl.MtlWarning, match=r'"1\.5".*--decimal')
    with inference_warning if decimal is None else nullcontext():
        table = open_files(path, decimal=decimal)
    assert table.collect().to_dict(as_series=False) == {
        "typed": [9.554, 1.076],
        "mixed": [2.5, 9.554],
        "1.5": [1076, 1e-7],
    }
    assert table.to_verbatim().collect()["typed"].to_list() == ["9.554", "1.076"]


@pytest.mark.parametrize("date_1904", [False, True])
def test_workbook_time_of_day_is_read_in_both_date_systems(tmp_path, date_1904):
    rows = [("day", "clock"), *(("2024-01-31", timedelta(hours=hour)) for hour in (0, 14.5, 24))]
    table = open_files(write_workbook(tmp_path / "a.xlsx", rows, date_1904=date_1904))
    timestamps = table.select(infer_times(table, ["day", "clock"]).datetime).to_series()
    assert [(timestamp.day, timestamp.time()) for timestamp in timestamps] == [
        (31, time()),
        (31, time(14, 30)),
        (1, time()),
    ]


def test_workbook_error_cell_is_read_as_null(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for row_index, row in enumerate([("x", "y"), (1, 2), (3,)]):
            sheet.write_row(row_index, 0, row)
        sheet.write_formula(2, 1, "=A1", None, "#N/A")
    # XlsxWriter does not write #SPILL! as an error value, so substitute it in the archive.
    with (
        zipfile.ZipFile(tmp_path / "a.xlsx") as source,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as destination,
    ):
        for member_name in source.namelist():
            destination.writestr(member_name, source.read(member_name).replace(b"#N/A", b"#SPILL!"))
    assert mtl.read(tmp_path / "b.xlsx").collect().rows() == [(1, 2), (3, None)]


def test_sidecar_files_in_directory_are_excluded_with_warning(write_table_file):
    directory = write_table_file(CSV_TEXT, "data.csv").parent
    write_table_file("from;to;reason\n", "gaps.txt")
    write_table_file("unit;height;name\nA;120;Hill\n", "station.txt")
    write_table_file("These files are free to use.\nAsk us, if in doubt.\n", "terms.txt")
    with pytest.warns(mtl.MtlWarning, match=r"gaps.txt, .*station.txt, .*terms.txt"):
        assert_frame_equal(mtl.read(directory).collect(), FRAME)
    write_table_file(CSV_BODY, "more.csv")
    with pytest.raises(mtl.MtlError, match=r"more\.csv has no column names"):
        mtl.read(directory)


def test_hive_partition_columns_are_read_from_paths(tmp_path):
    expected = FRAME.with_columns(pl.col("unit").replace("A", "A/1"), year=pl.lit(2024, pl.Int64))
    directory = tmp_path / "dataset"
    expected.write_parquet(directory, partition_by=["unit", "year"])
    for path in directory.rglob("*.parquet"):
        pl.read_parquet(path.read_bytes()).drop("unit", "year", strict=False).write_parquet(path)
    for source in (directory, directory / "**" / "*.parquet"):
        frame = mtl.read(source).collect()
        assert_frame_equal(frame.select(expected.columns).sort("time"), expected)


def test_file_column_is_normalized_to_nfc(write_table_file):
    path = write_table_file("x\n1\n", unicodedata.normalize("NFD", "Åre.csv"))
    assert mtl.read(path, file_column="site").collect()["site"].item() == "\u00c5re"


@pytest.mark.parametrize("time_zone", ["+05:30", "-03:30", "Europe/Paris"])
def test_parquet_files_with_different_time_zones_are_converted_to_utc(tmp_path, time_zone, capfd):
    dtypes = {"a": pa.timestamp("ms", time_zone), "b": pa.timestamp("us", "Asia/Tokyo")}
    for stem, dtype in dtypes.items():
        pq.write_table(pa.table({"t": pa.array([0], dtype)}), tmp_path / f"{stem}.parquet")
    with pytest.warns(mtl.MtlWarning, match="different time zones"):
        assert mtl.read(tmp_path).collect()["t"].to_list() == [datetime(1970, 1, 1, tzinfo=UTC)] * 2
    assert capfd.readouterr().err == ""


def test_naive_and_aware_parquet_files_are_rejected_by_name(tmp_path):
    for stem, time_zone in {"naive": None, "aware": "Asia/Tokyo"}.items():
        timestamps = pa.array([0], pa.timestamp("us", time_zone))
        pq.write_table(pa.table({"t": timestamps}), tmp_path / f"{stem}.parquet")
    with pytest.raises(mtl.MtlError, match=r'"t".*Asia/Tokyo in .*aware\..* none in .*naive\.'):
        mtl.read(tmp_path)


def test_windows_1252_fallback_warns_for_other_code_page(write_table_file):
    path = write_table_file("site,x\nСеверная,1\n".encode("cp1251"))  # noqa: RUF001
    with pytest.warns(mtl.MtlWarning, match="Windows-1252, as in .*--encoding"):
        mtl.read(path)


@pytest.mark.parametrize("pivot", ["tag", ["tag", "value"]])
def test_pivot_excludes_row_ids_quality_flags_and_units_of_measure(write_table_file, pivot):
    expected = pl.concat([FRAME, FRAME.with_columns(pl.col("unit") + "2", pl.col("speed") + 1)])
    path = write_table_file(to_long_format(expected).write_csv())
    with pytest.warns(mtl.MtlWarning, match='"id", "uom", "quality"'):
        wide_frame = mtl.read(path, pivot=pivot).collect()
    assert_frame_equal(wide_frame, expected, check_dtypes=False)


def test_pivot_neither_averages_values_nor_merges_timestamps(write_table_file):
    path = write_table_file(
        "t,tag,v\n"
        "2024-01-01 00:00,a,1\n"
        "2024-01-01 00:00,b,2\n"
        "2024-01-01 00:00,a,3\n"
        "2024-01-01 00:01,b,4"
    )
    assert mtl.read(path, pivot="tag").collect().drop("t").rows() == [(1, 2), (3, None), (None, 4)]


def test_pivot_without_time_column_raises(write_table_file):
    path = write_table_file(to_long_format(FRAME).select("unit", "tag", "value").write_csv())
    with pytest.raises(mtl.MtlError, match="needs a time"):
        mtl.read(path, pivot="tag")


def test_pivot_drops_duplicate_values_with_warning(write_table_file):
    long_frame = to_long_format(FRAME).select("time", "unit", "tag", "value")
    path = write_table_file(pl.concat([long_frame, long_frame.tail(5)]).write_csv())
    with pytest.warns(mtl.MtlWarning, match="5 duplicate values"):
        wide_frame = mtl.read(path, pivot="tag").collect()
    assert_frame_equal(wide_frame, FRAME, check_dtypes=False)


def test_column_name_in_second_header_line_suggests_header_line_option(write_table_file):
    path = write_table_file("Logger,SN1,SN2\nx,Speed,Power\nx,Mean,Mean\n" + "2024-01-13,1,2\n" * 9)
    table = open_files(path)
    with pytest.raises(mtl.MtlError, match="--header-line") as error:
        table.find_column("Power")
    assert "--pivot" not in str(error.value)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_exit_of_forked_child_preserves_temporary_files_of_parent():
    script = """
import os, sys
from mtl.tabular.io import ScratchDirectory
directory = ScratchDirectory()
path = directory.create_file()
if os.fork() == 0:
    sys.exit()
os.wait()
print(path.exists())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
