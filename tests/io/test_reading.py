"""Reading delimited text, archives, columnar files and workbooks."""

import bz2
import gzip
import lzma
import os
import subprocess
import sys
import zipfile
from compression import zstd
from contextlib import nullcontext
from datetime import datetime, time

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import mtl
from mtl.tabular.frames import check_numbers
from mtl.tabular.io import open_files

CSV_HEADER = "time,turbine,speed,power\n"
CSV_BODY = "".join(
    f"2024-01-{13 + index} 02:00,0{index % 2 + 1},{index}.5,{100 * index}\n" for index in range(8)
)
CSV_TEXT = CSV_HEADER + CSV_BODY
EXPECTED_FRAME = pl.DataFrame(
    {
        "time": [f"2024-01-{13 + index} 02:00" for index in range(8)],
        "turbine": ["01", "02"] * 4,
        "speed": [index + 0.5 for index in range(8)],
        "power": [100 * index for index in range(8)],
    }
)


def quote_cells(text, padding=""):
    return "".join('"' + line.replace(",", f'",{padding}"') + '"\n' for line in text.splitlines())


EQUIVALENT_CONTENTS = {
    "plain": CSV_TEXT,
    "crlf": CSV_TEXT.replace("\n", "\r\n"),
    "cr": CSV_TEXT.replace("\n", "\r"),
    "doubled cr": CSV_TEXT.replace("\n", "\r\r\n"),
    "no final newline": CSV_TEXT.strip(),
    "bom": "\ufeff" + CSV_TEXT,
    "utf-16 tabs": CSV_TEXT.replace(",", "\t").encode("utf-16"),
    "utf-16 without bom": CSV_TEXT.encode("utf-16-le"),
    "pipes": CSV_TEXT.replace(",", "|"),
    "decimal comma": CSV_TEXT.replace(",", ";").replace(".", ","),
    "quoted decimal comma": quote_cells(CSV_TEXT).replace(".", ","),
    "padded quotes": quote_cells(CSV_TEXT, " "),
    "metadata": "Site,North\nExported,2024-02-01\nTurbines,2\n\n" + CSV_TEXT,
    "padded metadata": "Site,North,,\nExported,2024-02-01,,\nTurbines,,2,\n" + CSV_TEXT,
    "separator line": "sep=;\n" + CSV_TEXT.replace(",", ";"),
    "commented header": "# Portal, v2\n#\n# " + CSV_TEXT,
    "group names": "key,key,weather,output\n" + CSV_TEXT,
    "units": CSV_HEADER + ",,m/s,kW\n" + CSV_BODY,
    "units of every column": CSV_HEADER + "UTC,id,m/s,kW\n" + CSV_BODY,
    "units as dashes": CSV_HEADER + ",,-,-\n" + CSV_BODY,
    "logger": "TOA5,Site,CR1000,1234,OS32,prog\n"
    + CSV_HEADER
    + "TS,,m/s,kW\n,,Avg,Smp\n"
    + CSV_BODY,
    "blank rows": CSV_TEXT.replace("100\n", "100\n\n  \n,,,\n") + ",,,\n\n",
    "comments": CSV_TEXT.replace("100\n", "100\n# restarted\n") + "# end\n",
    "repeated header": CSV_TEXT.replace("300\n", "300\n" + CSV_HEADER),
    "trailing separators": CSV_TEXT.replace("\n", ",\n"),
    "trailing separators on rows": CSV_HEADER + CSV_BODY.replace("\n", ",\n"),
    "trailing separator on header": CSV_HEADER.replace("\n", ",\n") + CSV_BODY,
    "gzip": gzip.compress(CSV_TEXT.encode()),
    "bz2": bz2.compress(CSV_TEXT.encode()),
    "xz": lzma.compress(CSV_TEXT.encode()),
    "zstd": zstd.compress(CSV_TEXT.encode("utf-16")),
}


@pytest.mark.parametrize("variant", EQUIVALENT_CONTENTS)
def test_equivalent_files_read_as_same_frame(write_table_file, variant):
    assert_frame_equal(
        mtl.read(write_table_file(EQUIVALENT_CONTENTS[variant])).collect(), EXPECTED_FRAME
    )


def test_windows_1252_file_with_title_is_read_with_warning(write_table_file):
    path = write_table_file(("Export,,,\nTempératures en °C,,,\n,,,\n" + CSV_TEXT).encode("cp1252"))
    with pytest.warns(mtl.MtlWarning, match="Windows-1252.*--encoding"):
        assert_frame_equal(mtl.read(path).collect(), EXPECTED_FRAME)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x\n1\n2\n", {"x": [1, 2]}),
        ("Site,North\nCapacity,2050\n\nx,y\n1,2\n", {"x": [1], "y": [2]}),
        ("t;y\n1/1/24 1:00 PM;1,5\n", {"t": ["1/1/24 1:00 PM"], "y": [1.5]}),
        ("x,y\n1,2\n", {"x": [1], "y": [2]}),
        ("V,A\n1,2\n3,4\n", {"V": [1, 3], "A": [2, 4]}),
        ("Title\nV,A\n1,2\n3,4\n", {"V": [1, 3], "A": [2, 4]}),
        ("a,b\nx,y\nz,w\n", {"a": ["x", "z"], "b": ["y", "w"]}),
        ("u,10,20\nA,1,2\nB,3,4\n", {"u": ["A", "B"], "10": [1, 3], "20": [2, 4]}),
        (",x\n0,5\n1,6\n", {"column_1": [0, 1], "x": [5, 6]}),
        ("u,x\n#1,5\n#2,6\n", {"u": ["#1", "#2"], "x": [5, 6]}),
        ("u,x\nA,NA\nB,6\nC,7\n", {"u": ["A", "B", "C"], "x": [None, 6, 7]}),
        ("u,x\nA,off\nB,6\nA,7\n", {"u": ["A", "B", "A"], "x": ["off", "6", "7"]}),
        ("u,x\nTotal,1\nBP,2\nTotal,3\n", {"u": ["Total", "BP", "Total"], "x": [1, 2, 3]}),
        ("  a   b\n  1  2.5\n 10  3.5\n", {"a": [1, 10], "b": [2.5, 3.5]}),
        ("a b\n1,5 2,5\n3,5 4,5\n", {"a": [1.5, 3.5], "b": [2.5, 4.5]}),
        ("a;b\n1 076;1\n522;2\n", {"a": [1076, 522], "b": [1, 2]}),
        ("a , b\n1 , 2.5 \n3 , 4.5 \n", {"a": [1, 3], "b": [2.5, 4.5]}),
        ('n,x\n"a\n\nb",\n5" pipe,2\n', {"n": ["a\n\nb", '5" pipe'], "x": [None, 2]}),
        ('*,^a$,"b,c"\n1,2,3\n', {"*": [1], "^a$": [2], "b,c": [3]}),
        (
            "u,x\n1.1,1\n1.1,2\n1.10,3\n1.10,4\n",
            {"u": ["1.1"] * 2 + ["1.10"] * 2, "x": [1, 2, 3, 4]},
        ),
        ("a;b\n1.234,5;1\n2,5;2\n", {"a": [1234.5, 2.5], "b": [1, 2]}),
        ('a,b\n"1,234.5",1\n2.5,2\n', {"a": [1234.5, 2.5], "b": [1, 2]}),
        ('a,b\n"1,2",1.5\n"3,4",2.5\n', {"a": ["1,2", "3,4"], "b": [1.5, 2.5]}),
    ],
)
def test_irregular_table_keeps_every_row_and_column_name(write_table_file, content, expected):
    assert mtl.read(write_table_file(content)).collect().to_dict(as_series=False) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CSV_HEADER, "has no rows"),
        (CSV_HEADER + ",,m/s,kW\n", "has no rows"),
        (CSV_BODY, "has no column names"),
        (CSV_TEXT + "2024-01-30 02:00,01,5.", "line 10 .* has 3 cells, expected 4"),
        (CSV_TEXT.replace("0.5,0", "0.5"), "line 2 .* has 3 cells"),
        (CSV_TEXT.replace("2.5", "2,5"), "line 4 .* has 5 cells"),
        (CSV_TEXT.replace("300", '"300'), "line 5 .* quote"),
        (gzip.compress(CSV_TEXT.encode())[:-20], "cannot read .*table.csv"),
        (b"PAR1 and no more", "cannot read .*table.csv"),
        (b"PK\x03\x04 and no more", "cannot read .*table.csv"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not a table"),
    ],
)
def test_malformed_file_raises_with_cause(write_table_file, content, message):
    with pytest.raises(mtl.MtlError, match=message):
        mtl.read(write_table_file(content))


@pytest.mark.parametrize(
    ("suffix", "last_cell", "expected"),
    [
        ("1", "2.5", 2.5),
        ("1", "01", "01"),
        ("1.5", "fault", "fault"),
        ("", "3", 3),
        ("1", "é", "é"),
    ],
)
def test_dtype_and_encoding_inference_include_last_row(
    write_table_file, suffix, last_cell, expected
):
    cells = [f"{index}{suffix}".lstrip("0") if suffix else "" for index in range(9000)]
    body = "".join(f"{index}.5,{cell}\n" for index, cell in enumerate(cells))
    path = write_table_file(f"a,b\n{body}0.5,{last_cell}\n".encode("cp1252"))
    encoding_warning = pytest.warns(mtl.MtlWarning, match="Windows-1252")
    with nullcontext() if last_cell.isascii() else encoding_warning:
        assert mtl.read(path).collect()["b"][-1] == expected


def test_totals_row_is_excluded_with_warning(write_table_file):
    path = write_table_file(CSV_TEXT + "Total,,32,2800\n")
    with pytest.warns(mtl.MtlWarning, match='"Total" on line 10'):
        assert_frame_equal(mtl.read(path).collect(), EXPECTED_FRAME)


def test_ambiguous_comma_requires_decimal_option(write_table_file):
    path = write_table_file("u;x\nA;1,234\nB;12,345\n")
    with pytest.raises(mtl.MtlError, match="--decimal"):
        check_numbers(open_files(path), ["x"])
    assert mtl.read(path, decimal=",").collect()["x"].to_list() == [1.234, 12.345]
    assert mtl.read(path, decimal=".").collect()["x"].to_list() == [1234, 12345]


def test_decimal_mark_is_inferred_from_other_column_with_warning(write_table_file):
    with pytest.warns(mtl.MtlWarning, match="decimal mark"):
        assert mtl.read(write_table_file("y;x\n0,5;1,234\n")).collect()["x"].to_list() == [1.234]


def test_error_names_file_and_line_of_invalid_cell(write_table_file):
    write_table_file(CSV_TEXT, "a.csv")
    invalid_text = "Title\n\n" + CSV_TEXT.replace("100\n", "100\n\n").replace("3.5", "fault")
    table = open_files(write_table_file(invalid_text, "b.csv").with_name("*.csv"))
    with pytest.raises(mtl.MtlError, match=r'"fault" at line 8 of .*b\.csv'):
        check_numbers(table, ["speed"])


def test_verbatim_frame_preserves_cell_text(write_table_file):
    path = write_table_file(
        "id;big;land;x;v\n007;9007199254740993123;NA;1,50;1.0\n8;2;DE;n/a;2.0\n"
    )
    table = open_files(path, text=["V"])
    verbatim_frame = table.to_verbatim().collect()
    assert verbatim_frame.row(0) == ("007", "9007199254740993123", "NA", "1.50", "1.0")
    assert verbatim_frame["x"][1] == "n/a"
    assert table.frame.collect().rows() == [
        ("007", 9007199254740993123, "NA", 1.5, "1.0"),
        ("8", 2, "DE", None, "2.0"),
    ]


def test_files_are_concatenated_by_column_name_with_file_column(write_table_file):
    first_path = write_table_file("u,x,y\n1,1,\n", "T1.csv")
    second_path = write_table_file(gzip.compress(b"X;u;y\n2,5;01;3\n"), "T2.csv.gz")
    directory = first_path.parent
    for source in (directory, directory / "T*", [first_path, second_path, second_path]):
        frame = mtl.read(source, file_column="file").collect()
        assert frame.rows() == [("1", 1.0, None, "T1"), ("01", 2.5, 3, "T2")]
    with pytest.raises(mtl.MtlError, match='already has a column "u"'):
        mtl.read(second_path, file_column="u")


def test_concatenation_does_not_treat_column_names_as_regexes(write_table_file):
    paths = [
        write_table_file("*,^a$\n1,2\n", "a.csv"),
        write_table_file("^a$,*\nzz,1.5\n4,3\n", "b.csv"),
    ]
    columns = mtl.read(paths).collect().to_dict(as_series=False)
    assert columns == {"*": [1, 1.5, 3], "^a$": ["2", "zz", "4"]}


def test_file_column_includes_directory_if_file_names_collide(write_table_file):
    paths = [
        write_table_file(CSV_TEXT, "north/data.csv"),
        write_table_file("time,power\n2024-02-01,1\n", "south/data.csv"),
    ]
    with pytest.warns(mtl.MtlWarning, match="lacks turbine, speed"):
        frame = mtl.read(paths, file_column="site").collect()
    assert frame["site"].to_list() == ["north/data"] * 8 + ["south/data"]


def test_compression_is_detected_from_content_not_extension(write_table_file):
    uncompressed_path = write_table_file(CSV_TEXT, "plain.csv.gz")
    gzip_path = write_table_file(gzip.compress(CSV_TEXT.encode()), "other.csv.xz")
    for path in (uncompressed_path, gzip_path):
        assert_frame_equal(mtl.read(path).collect(), EXPECTED_FRAME)


def test_existing_path_is_not_expanded_as_glob(write_table_file):
    write_table_file("x\n0\n", "data1.csv")
    assert_frame_equal(
        mtl.read(write_table_file(CSV_TEXT, "data[1].csv")).collect(), EXPECTED_FRAME
    )
    with pytest.raises(mtl.MtlError, match="matches no file"):
        mtl.read("absent*.csv")


@pytest.mark.skipif(
    sys.platform == "win32" or os.geteuid() == 0, reason="requires enforced POSIX permissions"
)
@pytest.mark.parametrize("relative_path", ["locked", "locked/table.csv", "locked/*.csv"])
def test_path_in_unreadable_directory_raises_with_cause(tmp_path, relative_path):
    directory = tmp_path / "locked"
    directory.mkdir()
    (directory / "table.csv").write_text(CSV_TEXT)
    directory.chmod(0)
    try:
        with pytest.raises(mtl.MtlError, match=r"cannot read .*locked.*: Permission denied"):
            mtl.read(tmp_path / relative_path)
    finally:
        directory.chmod(0o700)


@pytest.mark.skipif(sys.platform == "win32", reason="requires symbolic links")
def test_symbolic_link_loop_raises_with_cause(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(mtl.MtlError, match="levels of symbolic links"):
        mtl.read(tmp_path / "loop" / "table.csv")


def test_uncompressed_file_does_not_require_zstd_module(tmp_path):
    (tmp_path / "table.csv").write_text(CSV_TEXT)
    script = """
import sys
sys.modules["compression.zstd"] = None
import mtl
print(mtl.read("table.csv").collect().height)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "8\n"


def test_zip_metadata_and_readme_members_are_skipped(tmp_path):
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        for member_name in ("d/T1.csv", "d/T2.csv", "__MACOSX/d/._T1.csv", "README.txt"):
            archive.writestr(member_name, CSV_TEXT)
    table = open_files(tmp_path / "export.zip", file_column="file")
    assert table.frame.collect()["file"].to_list() == ["T1"] * 8 + ["T2"] * 8


@pytest.mark.parametrize("method_name", ["write_parquet", "write_ipc", "write_ipc_stream"])
def test_columnar_file_keeps_dtypes(tmp_path, method_name):
    expected = EXPECTED_FRAME.cast({"speed": pl.Float32})
    getattr(expected, method_name)(tmp_path / "t[0]")
    assert_frame_equal(mtl.read(tmp_path / "t[0]").collect(), expected)


@pytest.mark.parametrize("write_table_file", ["scanned"], indirect=True)
def test_large_file_is_scanned_without_copy(write_table_file):
    path = write_table_file("Title\n" + CSV_TEXT.replace(",300", ",") + "\n", "big.csv")
    assert "big.csv" in mtl.read(path).explain()


def test_workbook_keeps_precision_labels_times_and_row_numbers(tmp_path):
    path = tmp_path / "book.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        date_format = workbook.add_format({"num_format": 14})
        time_format = workbook.add_format({"num_format": 20})
        workbook.add_worksheet("Notes").write(0, 0, "About this file")
        for sheet_name in ("Data", "Other"):
            sheet = workbook.add_worksheet(sheet_name)
            sheet.write_row(2, 1, ["day", "clock", "unit", "x"])
            sheet.write_datetime(3, 1, datetime(2024, 1, 2), date_format)
            sheet.write_datetime(3, 2, time(2, 30), time_format)
            sheet.write_row(3, 3, ["01", 1.234567890123e-7])
    with pytest.raises(mtl.MtlError, match=r"sheets Data, Other\. .*--sheet"):
        mtl.read(path)
    table = open_files(path, sheet="Data")
    assert table.frame.collect().rows() == [
        ("2024-01-02 00:00:00", "02:30:00", "01", 1.234567890123e-7)
    ]
    assert table.describe_row(0).startswith("line 4 ")


@pytest.mark.parametrize("label", ["[red]北京\x1b[0m", "±§¶×÷¤", "ÄÖ\x07\x08é", "🌬️", "Ж"])
@pytest.mark.parametrize(("row_count", "newline"), [(2, "\n"), (9000, "\r")])
def test_utf8_with_unusual_characters_is_detected(write_table_file, label, row_count, newline):
    # The padding shifts the byte offsets of the multibyte characters.
    for padding in ("", "x", "xx"):
        path = write_table_file(f"unit,x{padding}{newline}" + f"{label * 2},1{newline}" * row_count)
        assert mtl.read(path).collect()["unit"].unique().to_list() == [label * 2]


def test_encoding_option_overrides_detection(write_table_file):
    path = write_table_file("Мощность,x\n1,2\n".encode("cp1251"))
    assert mtl.read(path, encoding="cp1251").collect().columns == ["Мощность", "x"]


# Random text may have a footer, or a column whose decimal mark is inferred from another column.
@pytest.mark.filterwarnings("ignore:.*totals:mtl.MtlWarning")
@pytest.mark.filterwarnings("ignore:.*--decimal:mtl.MtlWarning")
@settings(max_examples=150)
@given(st.text(alphabet='ab1.,;\t "#-\r\n\n', max_size=40))
def test_arbitrary_text_is_parsed_or_raises_mtl_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "arbitrary.csv"
    path.write_bytes(text.encode())
    try:
        table = open_files(path)
    except mtl.MtlError:
        return
    assert table.frame.collect().shape == table.to_verbatim().collect().shape


def test_workbook_numbers_of_any_magnitude_round_trip_exactly(tmp_path):
    values = [0.5, -9.554, 1e-7, -2.5e-300, 1e20, 1.5e300, -3.0, None, 123456.789]
    pl.DataFrame({"id": range(len(values)), "x": values}).write_excel(tmp_path / "book.xlsx")
    assert mtl.read(tmp_path / "book.xlsx").collect()["x"].to_list() == values
