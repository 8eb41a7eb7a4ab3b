"""`mtl.ray` on a real local cluster with two workers."""

import os
import signal
import threading
import time

import numpy as np
import polars as pl
import psutil
import pyarrow as pa
import pytest
from support.datasets import FARM_ROLES, make_farm, replace_values, shuffle_rows
from support.metrics import compute_model_rmse
from support.model_fixtures import get_series_model_with_data
from support.time_series_datasets import SERIES_FIT_OPTIONS, select_days

import mtl
from mtl.tabular.training import streaming

ray = pytest.importorskip("ray")

FIT_OPTIONS = FARM_ROLES | {"method": mtl.Auto(rules=4)}
TRAIN = replace_values(make_farm(8000, "ABCDE"), "temperature", range(5, 40_000, 4000), None)
TEST = make_farm(200, "ABCDE", seed=1)


@pytest.fixture(scope="module", autouse=True)
def cluster():
    mtl.ray.init(address="local", num_cpus=2, object_store_memory=200 << 20)
    yield
    ray.shutdown()


@pytest.fixture(autouse=True)
def small_training_sample(limit_training_sample):
    limit_training_sample(3000, batch_rows=2000)


@pytest.fixture
def streamed_model(small_training_sample):
    """The reference model: a streamed fit of `TRAIN` in this process."""
    with expect_missing_temperature():
        return mtl.fit(TRAIN.lazy(), "power", **FIT_OPTIONS)


def expect_missing_temperature(row_count=10):
    """Return a context that expects the warning about the null values in `TRAIN`."""
    return pytest.warns(mtl.MtlWarning, match=rf'"temperature".* {row_count} rows')


def make_dataset(*shards):
    return ray.data.from_arrow([shard.to_arrow() for shard in shards])


def split_into_shards(frame, rows_per_shard=5000):
    return make_dataset(*frame.iter_slices(rows_per_shard))


def assert_models_match(actual, expected):
    assert actual.schema == expected.schema
    assert actual.training == expected.training
    # Only the rounding of the sums differs. For scale, the noise has a standard deviation of 10.
    np.testing.assert_allclose(
        actual.predict(TEST, interval=0.9), expected.predict(TEST, interval=0.9), atol=0.02
    )


def test_distributed_fit_matches_streamed_fit(streamed_model, tmp_path):
    shuffled_frame = TRAIN.sample(fraction=1, shuffle=True, seed=0)
    for shard_index, shard in enumerate(shuffled_frame.iter_slices(7000)):
        shard.write_parquet(tmp_path / f"{shard_index}.parquet")
    dataset, progress_fractions = ray.data.read_parquet(str(tmp_path)), []
    with expect_missing_temperature():
        model = mtl.ray.fit(dataset, "power", progress=progress_fractions.append, **FIT_OPTIONS)
    assert_models_match(model, streamed_model)
    assert progress_fractions == sorted(progress_fractions)
    assert progress_fractions[-1] == 1
    assert not dataset.context.execution_options.preserve_order


def test_distributed_fit_applies_objective_and_weights():
    frame = replace_values(TRAIN, "power", range(0, 40_000, 20), 0.0)
    frame = frame.with_columns(w=pl.col("speed") + 1)
    options = FIT_OPTIONS | {"objective": "normal", "weight": "w"}
    with expect_missing_temperature(), pytest.warns(mtl.MtlWarning, match="outliers"):
        model = mtl.ray.fit(split_into_shards(frame, 20_000), "power", **options)
    with expect_missing_temperature(), pytest.warns(mtl.MtlWarning, match="outliers"):
        local_model = mtl.fit(frame.lazy(), "power", **options)
    assert_models_match(model, local_model)
    assert model.evaluate(TEST)["bias"].abs().max() < 10


def test_worker_killed_during_accumulation_does_not_change_model(
    streamed_model, tmp_path, monkeypatch
):
    token_path, pid_path, killed_pids = tmp_path / "token", tmp_path / "pid", []

    class BlockingAccumulator(streaming._StatisticsAccumulator):
        """Blocks the one worker that removes `token_path`, after it has written its PID."""

        def add(self, batch, start_index):
            super().add(batch, start_index)
            try:
                token_path.unlink()
            except FileNotFoundError:
                return
            pid_path.with_suffix(".tmp").write_text(str(os.getpid()))
            pid_path.with_suffix(".tmp").rename(pid_path)
            time.sleep(60)

    def kill_blocked_worker():
        while not pid_path.exists():
            time.sleep(0.02)
        killed_pids.append(int(pid_path.read_text()))
        os.kill(killed_pids[0], signal.SIGKILL)

    token_path.touch()
    monkeypatch.setattr(streaming, "_StatisticsAccumulator", BlockingAccumulator)
    # With this low limit on the driver, the workers also merge partial results.
    monkeypatch.setattr(mtl.ray.shards, "_MAX_DRIVER_STATES", 2)
    threading.Thread(target=kill_blocked_worker, daemon=True).start()
    with expect_missing_temperature():
        model = mtl.ray.fit(split_into_shards(TRAIN), "power", **FIT_OPTIONS)
    assert_models_match(model, streamed_model)
    assert killed_pids
    assert not psutil.pid_exists(killed_pids[0])


def test_text_columns_and_mixed_shard_dtypes_match_local_fit():
    def add_text_columns(frame):
        mode = pl.when(pl.col("speed") > 14).then(pl.lit("storm")).otherwise(pl.lit("calm"))
        return frame.with_columns(pl.col("temperature").cast(pl.String), mode=mode).drop("time")

    integer_shard = add_text_columns(TRAIN.head(2000).with_columns(pl.col("speed").cast(pl.Int64)))
    float_shard = add_text_columns(TRAIN.tail(8000))
    options = FIT_OPTIONS | {"time": None, "features": ["speed", "temperature", "mode"]}
    frame = pl.concat([integer_shard, float_shard], how="vertical_relaxed")
    with expect_missing_temperature(3):
        local_model = mtl.fit(frame, "power", **options)
    with expect_missing_temperature(3):
        model = mtl.ray.fit(make_dataset(integer_shard, float_shard), "power", **options)
    assert model.schema == local_model.schema
    assert model.training == local_model.training
    with expect_missing_temperature(2):
        np.testing.assert_allclose(
            model.predict(float_shard), local_model.predict(float_shard), atol=0.02
        )


def test_duplicate_rows_across_shards_are_dropped(streamed_model):
    dataset = split_into_shards(pl.concat([TRAIN, TRAIN[100:1000]]))
    with (
        expect_missing_temperature(),
        pytest.warns(mtl.MtlWarning, match="900 duplicate rows"),
    ):
        model = mtl.ray.fit(dataset, "power", **FIT_OPTIONS)
    assert_models_match(model, streamed_model)


def test_invalid_input_raises_with_cause():
    frame = replace_values(TRAIN.cast({"speed": pl.String}), "speed", [12_345], "stuck")
    with pytest.raises(mtl.MtlError, match=r'"speed" has the text "stuck" at row 12345'):
        mtl.ray.fit(split_into_shards(frame), "power", **FIT_OPTIONS)
    with pytest.raises(mtl.MtlError, match='"watts" not found in the dataset'):
        mtl.ray.fit(split_into_shards(TEST), "watts")
    with pytest.raises(mtl.MtlError, match="must be a Ray Dataset, got DataFrame"):
        mtl.ray.fit(TEST, "power")


def test_predictions_are_aligned_with_input_rows(streamed_model):
    frame = replace_values(TEST, "speed", [3], None).with_row_index()
    dataset = mtl.ray.predict(streamed_model, split_into_shards(frame.reverse(), 300), interval=0.9)
    output = pl.concat(map(pl.DataFrame, dataset.iter_batches(batch_format="pyarrow")))
    with pytest.warns(mtl.MtlWarning, match='"speed".* 1 row'):
        expected = frame.hstack(streamed_model.predict(frame, interval=0.9))
    assert output.sort("index").equals(expected)


def test_unknown_unit_raises_when_predictions_are_materialized(streamed_model):
    with pytest.raises(mtl.MtlError, match='unknown unit "Z"'):
        mtl.ray.predict(streamed_model, split_into_shards(make_farm(5, "AZ"))).materialize()


def test_custom_resources_keep_tpu_detection_disabled(monkeypatch):
    received_resources = []
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(
        ray, "init", lambda **options: received_resources.append(options["resources"])
    )
    mtl.ray.init(address="local", resources={"disk": 1})
    assert received_resources == [{"TPU": 0, "disk": 1}]


def test_arrow_timestamp_with_fixed_utc_offset_converts_to_polars():
    table = pa.table({"t": pa.array([0], pa.timestamp("us", "+05:30"))})
    assert mtl.ray.shards.to_polars(table).item().isoformat() == "1970-01-01T05:30:00+05:30"


def test_cluster_uses_only_loopback_and_starts_no_dashboard():
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    for process in psutil.Process().children(recursive=True):
        assert not any(argument.endswith("dashboard.py") for argument in process.cmdline())
        for connection in process.net_connections():
            for address in filter(None, (connection.laddr, connection.raddr)):
                assert address.ip.removeprefix("::ffff:") in ("127.0.0.1", "::1"), process.cmdline()


def test_ewma_features_and_neighbours_span_shards():
    # Bypass the cache: with the small training sample, the model differs from the shared one.
    local_model, frame = get_series_model_with_data.__wrapped__()
    train, test = select_days(frame, 0, 70), select_days(frame, 70, 100)
    shuffled_train, _ = shuffle_rows(train)
    shuffled_test, _ = shuffle_rows(test)
    options = {"memory": True, "calendar": True, **SERIES_FIT_OPTIONS}
    model = mtl.ray.fit(split_into_shards(shuffled_train, 2000), "load", **options)
    np.testing.assert_array_equal(
        model.arrays()["past.traces"], local_model.arrays()["past.traces"]
    )
    assert compute_model_rmse(model, test) < 1.07 * compute_model_rmse(local_model, test)
    for neighbours in (False, True):
        dataset = mtl.ray.predict(
            model, split_into_shards(shuffled_test, 1000), neighbours=neighbours
        )
        output = pl.DataFrame(dataset.take_all()).sort("unit", "time")
        assert output.columns == [*test.columns, "load_pred"]
        expected = model.predict(test, neighbours=neighbours)
        np.testing.assert_allclose(output["load_pred"], expected["load_pred"], atol=1e-4)
