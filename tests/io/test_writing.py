"""Writing tables to files and to stdout."""

import subprocess
import sys

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mtl
from mtl.tabular.frames import to_numbers
from mtl.tabular.io import is_text_output, write_table

FRAME = pl.DataFrame({"id": ["007", 'a,"b"'], "big": [2**62 + 1, 2], "x": [0.1, None]})


@pytest.mark.parametrize("extension", ["parquet", "arrow", "CSV", "tsv", "csv.gz", "tsv.zst"])
def test_written_table_round_trips(tmp_path, extension):
    path = tmp_path / f"out.{extension}"
    write_table(FRAME.lazy(), path)
    assert_frame_equal(mtl.read(path).collect(), FRAME)
    assert is_text_output(path) == ("sv" in extension.lower())


def test_csv_is_written_to_stdout_without_path(capsys):
    write_table(FRAME.lazy().select("big"), None)
    write_table(FRAME.lazy().clear(), None)
    assert capsys.readouterr().out == "big\n4611686018427387905\n2\nid,big,x\n"


@pytest.mark.parametrize(
    ("file_name", "frame", "message"),
    [
        ("out.docx", FRAME.lazy(), r"extension is not supported, expected one of \.parquet"),
        ("out.csv", pl.LazyFrame({"x": [[1]]}), "cannot write"),
        ("out.csv", FRAME.lazy().select(to_numbers("id", pl.String())), "--null-values"),
    ],
)
def test_failed_write_preserves_existing_file(tmp_path, file_name, frame, message):
    (tmp_path / file_name).write_text("earlier")
    with pytest.raises(mtl.MtlError, match=message):
        write_table(frame, tmp_path / file_name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.skipif(sys.platform == "win32", reason="requires RLIMIT_FSIZE")
def test_full_disk_raises_and_leaves_no_file(tmp_path):
    script = """
import resource, polars as pl, mtl
from mtl.tabular.io import write_table
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
for row_count in (100, 300_000):
    for file_name in ("out.csv", "out.csv.gz", "out.parquet", "out.arrow"):
        try:
            write_table(pl.select(x=pl.int_range(row_count).sqrt()).lazy(), file_name)
        except mtl.MtlError as error:
            print(error)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stdout.count("File too large") == 8, result.stdout
    assert (result.stderr, list(tmp_path.iterdir())) == ("", [])
