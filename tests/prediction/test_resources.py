"""Prediction is thread-safe and fork-safe, releases the GIL and does not copy its input."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.datasets import make_interleaved_fleet, replace_values, to_feature_array
from support.warning_capture import expect_row_warning

import mtl

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SCRIPT_PREAMBLE = """
import os, sys, numpy as np, polars as pl, mtl
model = mtl.load(sys.argv[1])
x = np.random.default_rng(0).uniform(0, 15, (300_000, 3))
frame = pl.DataFrame(x, model.features).with_columns(unit=pl.Series(["A"] * len(x)))
"""


@pytest.fixture
def run_script(model, tmp_path):
    """A function that runs a script in a new process, and returns the tokens that it prints."""

    def run_in_subprocess(script, **environment):
        model.save(tmp_path / "model.mtl")
        command = [sys.executable, "-c", SCRIPT_PREAMBLE + script, tmp_path / "model.mtl"]
        environment["PYTHONPATH"] = str(Path(mtl.__file__).parents[1])
        process = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=100
        )
        assert process.returncode == 0, process.stderr
        return process.stdout.split()

    return run_in_subprocess


@pytest.fixture
def reset_thread_count():
    yield
    mtl.set_threads(None)


@pytest.mark.usefixtures("reset_thread_count")
def test_thread_count_changes_neither_values_nor_errors(two_target_model):
    frame = make_interleaved_fleet(100_000)
    frame = replace_values(frame, "unit", [40_000, 90_000], ["first", "second"])
    results = []
    for thread_count in (1, 2, 5):
        mtl.set_threads(thread_count)
        assert mtl.threads() == thread_count
        with expect_row_warning(2, 100_000, "unit"):
            results.append(two_target_model.predict(frame, interval=0.9, unknown="null"))
        assert results[-1].equals(results[0])
        assert results[-1]["heat_upper"].is_null().arg_true().to_list() == [40_000, 90_000]
        with pytest.raises(mtl.MtlError, match='unit "first"'):
            two_target_model.predict(frame)


@pytest.mark.parametrize("thread_count", [0, -1, 5000])
def test_out_of_range_thread_count_raises(thread_count):
    with pytest.raises(mtl.MtlError, match="thread count"):
        mtl.set_threads(thread_count)


@pytest.mark.usefixtures("reset_thread_count")
def test_threads_can_share_model_and_array(two_target_model):
    frame = make_interleaved_fleet(60_000)
    x = to_feature_array(frame)
    expected = two_target_model.predict(frame).to_numpy()

    def predict_from_offset(offset):
        mtl.set_threads(1 + offset % 4)
        if offset % 3 == 0:
            return two_target_model.predict_array(x[offset:], frame["unit"][offset:])
        batch = frame[offset:]
        return two_target_model.predict(batch if offset % 3 == 1 else batch.lazy()).to_numpy()

    with ThreadPoolExecutor(8) as pool:
        for offset, actual in enumerate(pool.map(predict_from_offset, range(24))):
            assert_array_equal(actual, expected[offset:])


def test_prediction_releases_gil(model):
    x = np.broadcast_to(np.float32([8, 90, 50]), (5_000_000, 3))
    worker = threading.Thread(target=model.predict_array, args=(x, "A"))
    original_interval = sys.getswitchinterval()
    # With this interval the worker holds the GIL until it exits, unless the prediction releases it.
    sys.setswitchinterval(100)
    try:
        model.predict_array(x[:1], "A")
        worker.start()
        ran_concurrently = worker.is_alive()
        worker.join()
    finally:
        sys.setswitchinterval(original_interval)
    assert ran_concurrently


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_prediction_works_after_fork(run_script):
    script = """
import signal
mtl.set_threads(3)
expected = frame.lazy().select(model.expr()).collect().to_numpy()
model.predict_array(x, "A")
if (child_pid := os.fork()) == 0:
    signal.alarm(60)
    units = ("A", np.full(len(x), "A"), ["A"] * len(x), frame["unit"])
    os._exit(not all(np.array_equal(model.predict_array(x, unit), expected) for unit in units))
print(os.waitpid(child_pid, 0)[1])
"""
    assert run_script(script) == ["0"]


@requires_linux
@pytest.mark.parametrize("polars_thread_count", ["1", "3"])
def test_streaming_query_starts_no_mtl_threads(run_script, polars_thread_count):
    script = """
from pathlib import Path
def count_mtl_threads():
    name_paths = Path("/proc/self/task").glob("*/comm")
    return sum(path.read_text().startswith("mtl-") for path in name_paths)
frame = frame.with_columns(pl.when(pl.col("load") > 1).then("load").cast(pl.String))
frame.lazy().select(model.expr()).collect(engine="streaming")
print(count_mtl_threads())
model.predict_array(x, "A")
print(count_mtl_threads() > 0, mtl.threads())
"""
    output = run_script(script, POLARS_MAX_THREADS=polars_thread_count, RAYON_NUM_THREADS="4")
    assert output == ["0", "True", "4"]


@requires_linux
def test_prediction_allocates_only_its_output(run_script):
    script = """
from pathlib import Path
def read_status_kilobytes(field):
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0])
def print_peak_bytes_per_row(predict, *inputs):
    predict(*(values[:400_000] for values in inputs))
    Path("/proc/self/clear_refs").write_text("5")
    initial_rss = read_status_kilobytes("VmRSS:")
    predict(*inputs)
    print((read_status_kilobytes("VmHWM:") - initial_rss) * 1024 / len(inputs[0]))
x = np.tile(x, (10, 1))
chunked = pl.concat([frame.cast({"load": pl.Int32, "speed": pl.Float32})] * 10, rechunk=False)
print_peak_bytes_per_row(model.predict_array, x[::-1], np.full(len(x), "A"))
print_peak_bytes_per_row(model.predict, chunked)
print_peak_bytes_per_row(lambda table: table.lazy().select(model.expr()).collect(), chunked)
"""
    bytes_per_row = run_script(script, POLARS_MAX_THREADS="2", RAYON_NUM_THREADS="2")
    assert len(bytes_per_row) == 3
    # The output needs 8 bytes per row, and a copy of any input column would add at least 4.
    assert max(map(float, bytes_per_row)) < 11
