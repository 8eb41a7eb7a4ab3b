"""Streamed fits, on tables that exceed a training sample whose size is reduced for the tests."""

import signal
import time
from itertools import combinations, count
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from support.datasets import FARM_ROLES, make_farm, replace_values
from support.model_fixtures import fit_farm
from support.warning_filters import OUTLIER_PATTERN

import mtl
from mtl.tabular.model import fit_training_set
from mtl.tabular.preprocessing import TIME_KEY_COLUMN, prepare_training_set
from mtl.tabular.training import memory_limits, sampling

SAMPLE_ROWS = 4000
BATCH_ROWS = 7000
TRAIN = make_farm(10_000, "ABCD")
TEST = make_farm(2500, "ABCD", seed=1)


@pytest.fixture(autouse=True)
def small_training_sample(limit_training_sample):
    limit_training_sample(SAMPLE_ROWS, batch_rows=BATCH_ROWS)


def draw_farm_sample(frame, target="power", **overrides):
    training_set = prepare_training_set(frame, target, **(FARM_ROLES | overrides))
    return sampling.draw_sample(training_set, 0, lambda fraction: None)


def compute_mean_unit_rmse(model, frame=TEST):
    return model.evaluate(frame)["rmse"].mean()


def add_unit_slopes(frame):
    """Return `frame` with a unit-specific slope of `power` on `temperature`."""
    slope = pl.col("turbine").rank("dense") % 7 - 3.0
    return frame.with_columns(pl.col("power") + slope * pl.col("temperature"))


def test_quota_keeps_small_strata_complete_and_splits_remainder_equally():
    assert sampling.compute_stratum_quota([10, 5000, 90, 700], 1100) == 500
    assert sampling.compute_stratum_quota([10, 90], 1100) == 90


def test_sample_is_stratified_by_unit_and_uniform_and_sorted_in_time():
    sample = draw_farm_sample(pl.concat([TRAIN, make_farm(30, "E"), make_farm(1500, "F")]))
    row_counts = dict(sample["turbine"].value_counts().rows())
    assert row_counts.pop("E") == 30
    assert list(row_counts.values()) == pytest.approx([794] * 5, rel=0.15)
    time_keys = sample.filter(turbine="A")[TIME_KEY_COLUMN].to_numpy()
    assert (np.diff(time_keys) > 0).all()
    assert np.histogram(time_keys, 8)[0] == pytest.approx([100] * 8, rel=0.4)


def test_sample_includes_rare_categories_and_sparse_targets():
    row_index = pl.int_range(pl.len())
    frame = TRAIN.with_columns(
        mode=pl.when(row_index % 4000 == 7).then(pl.lit("icing")).otherwise(pl.lit("normal")),
        oil=pl.when(row_index % 1000 == 3).then(pl.col("speed")),
    )
    sample = draw_farm_sample(frame, ["power", "oil"], features=["speed", "mode"])
    assert sample.filter(mode="icing").height == 10
    assert sample["oil"].count() == 40
    assert sample.height < 4200


def test_sample_includes_feature_extremes_and_rare_flag():
    frame = replace_values(TRAIN.with_columns(icing=0.0), "icing", [17, 29_000], 1.0)
    sample = draw_farm_sample(frame, features=["temperature", "icing"])
    assert sample["icing"].sum() == 2
    assert sample["temperature"].top_k(20).sort().equals(TRAIN["temperature"].top_k(20).sort())
    assert not sample.is_duplicated().any()


def test_out_of_range_values_of_one_unit_do_not_dominate_its_sample(limit_training_sample):
    limit_training_sample(10_000)
    frame = make_farm(300, [f"T{index}" for index in range(300)])
    with pytest.warns(mtl.MtlWarning, match='"temperature" is out of range in 50 rows'):
        fit_farm(replace_values(frame, "temperature", range(50), -2732.0))


def test_value_limit_reduces_sample_rows_of_wide_table(limit_training_sample):
    limit_training_sample(max_values=100_000)
    frame = TRAIN.with_columns(batch=(pl.int_range(pl.len()) % 20).cast(pl.String) + "x")
    extra_features = {f"x{index}": pl.col("speed") + index for index in range(60)}
    frame = frame.with_columns(**extra_features)
    sample = draw_farm_sample(frame, features=["batch", *extra_features])
    assert 800 < sample.height < 1.1 * 100_000 / 80


@pytest.mark.parametrize("time_column", ["time", None])
def test_sample_is_independent_of_batch_size(limit_training_sample, time_column):
    expected = draw_farm_sample(TRAIN, time=time_column)
    limit_training_sample(batch_rows=1234)
    assert draw_farm_sample(TRAIN, time=time_column).equals(expected)


def test_identical_rows_are_sampled_proportionally():
    zero_rows = TRAIN.with_columns(speed=0.0, temperature=0.0, power=0.0)
    sample = draw_farm_sample(pl.concat([TRAIN, zero_rows]), time=None)
    assert (sample["speed"] == 0).mean() == pytest.approx(0.5, abs=0.05)
    replicated = pl.concat([make_farm(250).drop("time")] * 200)
    assert draw_farm_sample(replicated, time=None)["speed"].n_unique() > 245


def test_model_is_independent_of_input_type_thread_count_and_row_order(tmp_path):
    TRAIN.write_parquet(tmp_path / "farm.parquet", row_group_size=3001)
    model = fit_farm(TRAIN)
    try:
        mtl.set_threads(3)
        scanned_model = fit_farm(pl.scan_parquet(tmp_path / "farm.parquet"))
    finally:
        mtl.set_threads(None)
    np.testing.assert_equal(scanned_model.arrays(), model.arrays())
    shuffled_model = fit_farm(TRAIN.sample(fraction=1, shuffle=True, seed=0))
    np.testing.assert_allclose(shuffled_model.predict(TEST), model.predict(TEST), atol=0.02)


def test_lazy_frame_is_collected_only_in_batches(monkeypatch):
    collected_row_counts = []
    original_collect = pl.LazyFrame.collect

    def collect_and_record(*arguments, **options):
        frame = original_collect(*arguments, **options)
        collected_row_counts.append(frame.height)
        return frame

    monkeypatch.setattr(pl.LazyFrame, "collect", collect_and_record)
    assert sum(fit_farm(TRAIN.lazy()).training.rows) == TRAIN.height
    assert max(collected_row_counts) <= BATCH_ROWS


@pytest.mark.parametrize("by", ["turbine", None])
def test_streamed_rmse_is_within_one_percent_of_in_memory_rmse(limit_training_sample, by):
    train, test = (add_unit_slopes(TRAIN), add_unit_slopes(TEST)) if by else (TRAIN, TEST)
    options = {"by": by, "time": None, "method": mtl.Auto(rules=8)}
    streamed_rmse = compute_mean_unit_rmse(fit_farm(train.lazy(), **options), test)
    limit_training_sample(TRAIN.height)
    in_memory_rmse = compute_mean_unit_rmse(fit_farm(train, **options), test)
    assert streamed_rmse < 1.01 * in_memory_rmse


def test_streamed_fit_outperforms_sample_fit_and_has_calibrated_intervals():
    units = [f"T{index}" for index in range(150)]
    train = add_unit_slopes(make_farm(600, units))
    test = add_unit_slopes(make_farm(100, units, seed=1))
    model = fit_farm(train, method=mtl.Auto(rules=8))
    sample_model = fit_farm(train.sample(SAMPLE_ROWS, seed=0), method=mtl.Auto(rules=8))
    sample_rmse = compute_mean_unit_rmse(sample_model, test)
    assert compute_mean_unit_rmse(model, test) < min(11, 0.98 * sample_rmse)

    assert 0.88 < model.evaluate(test, interval=0.9)["coverage"].mean() < 0.94
    predictions = model.predict(test, interval=0.9)
    mean_width = (predictions["power_upper"] - predictions["power_lower"]).mean()
    assert mean_width == pytest.approx(2 * 1.645 * 10, rel=0.15)


def test_fit_accepts_chunked_single_unit_with_regex_like_column_names():
    frame = pl.concat(TRAIN.iter_slices(3000)).rename({"speed": "^s.*$", "power": "*"})
    with pytest.warns(mtl.MtlWarning, match='"turbine" .* "time"'):
        model = mtl.fit(frame, "*", method=mtl.Auto(rules=4))
    assert model.training.rows == (TRAIN.height,)


def test_offsets_false_gives_zero_random_effects():
    model = fit_farm(add_unit_slopes(TRAIN), method=mtl.Auto(rules=4, offsets=False))
    assert not model.arrays()["network.offsets"].any()


def test_spikes_are_excluded_from_sufficient_statistics():
    row_index = pl.int_range(pl.len())
    power_with_spikes = pl.when(row_index % 200 == 0).then(50_000.0 + row_index).otherwise("power")
    with pytest.warns(mtl.MtlWarning, match=OUTLIER_PATTERN):
        model = fit_farm(TRAIN.with_columns(power=power_with_spikes), objective="normal")
    assert 200 <= model.training.choice.outliers < 300
    assert compute_mean_unit_rmse(model) < 1.1 * compute_mean_unit_rmse(fit_farm(TRAIN))


def test_missing_and_out_of_range_values_are_counted_over_full_table():
    frame = replace_values(TRAIN, "speed", range(0, 40_000, 400), None)
    frame = replace_values(frame, "temperature", range(1, 40_000, 1000), -273.2e3)
    with (
        pytest.warns(mtl.MtlWarning, match='"speed" .* 100 rows'),
        pytest.warns(mtl.MtlWarning, match='"temperature" is out of range in 40 rows'),
    ):
        training = fit_farm(frame).training
    exclusions = training.incomplete + training.dropped
    row_counts = [(exclusion.cause, exclusion.rows) for exclusion in exclusions]
    assert row_counts == [("missing", 100), ("absurd", 40)]
    assert training.rows == (10_000,) * 4


@pytest.mark.parametrize("row_count", [2, 500])
def test_sentinel_is_detected_and_counted_over_full_table(row_count):
    with pytest.raises(mtl.MtlError, match=f"the value -999 in {row_count} rows"):
        fit_farm(replace_values(TRAIN, "temperature", range(row_count), -999.0))


def test_streamed_fit_drops_duplicate_rows():
    with pytest.warns(mtl.MtlWarning, match="3,000 duplicate rows"):
        model = fit_farm(pl.concat([TRAIN, TRAIN[500:3500]]))
    assert sum(model.training.rows) == TRAIN.height


def test_model_too_large_for_sufficient_statistics_warns_of_sample_fit(limit_training_sample):
    limit_training_sample(200)
    extra_features = {f"x{index}": (pl.col("speed") * index).sin() for index in range(40)}
    frame = make_farm(300).with_columns(**extra_features)
    with pytest.warns(mtl.MtlWarning, match=r"trained on a sample of \d+ of the 600 rows"):
        model = fit_farm(frame, features=["speed", *extra_features], method=mtl.Auto(rules=100))
    assert model.training.rows == (300, 300)


def test_progress_increases_monotonically_during_every_pass():
    fractions = []
    fit_farm(TRAIN, progress=fractions.append)
    assert fractions == sorted(fractions)
    assert fractions[0] > 0 and fractions[-1] == 1
    assert len(set(fractions)) > 2 * TRAIN.height / BATCH_ROWS


def test_sigint_stops_scan():
    batch_sizes = []
    call_indices = count()

    def record_batch_size(values):
        batch_sizes.append(len(values))
        return values

    def send_sigint_on_second_call(fraction):
        if next(call_indices) == 1:
            signal.raise_signal(signal.SIGINT)

    speed = pl.col("speed").map_batches(record_batch_size, pl.Float64, is_elementwise=True)
    scan = pl.concat([TRAIN.drop("time")] * 100).lazy().with_columns(speed)
    training_set = prepare_training_set(scan, "power", **FARM_ROLES | {"time": None})
    batch_sizes.clear()
    with pytest.raises(KeyboardInterrupt):
        fit_training_set(training_set, mtl.Auto(), 0, send_sigint_on_second_call)
    # A scan that continued on a background thread would read more batches during this delay.
    time.sleep(0.3)
    assert sum(batch_sizes) < 50 * TRAIN.height


def test_descent_and_adapt_raise_when_rows_exceed_available_memory(monkeypatch):
    model = fit_farm(make_farm())
    monkeypatch.setattr(memory_limits, "get_available_bytes", lambda: 1 << 20)
    with pytest.raises(mtl.MtlError, match=r'Descent requires its 40,000 rows in memory.*"auto"'):
        fit_farm(TRAIN.lazy(), method="jgda")
    with pytest.raises(mtl.MtlError, match=r"adapt requires its .* rows in memory"):
        model.adapt(make_farm(10_000, "CD"))


class CgroupLayout(NamedTuple):
    membership: str
    directory: str
    limit_file: str
    usage_file: str
    cache_key: str


CGROUP_V2 = CgroupLayout("0::/jobs/7", "jobs", "memory.max", "memory.current", "inactive_file")
CGROUP_V1 = CgroupLayout(
    "5:cpu:/\n4:memory:/docker/7",
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)


@pytest.mark.parametrize("layout", [CGROUP_V2, CGROUP_V1], ids=["v2", "v1"])
def test_available_memory_is_cgroup_limit_minus_usage_plus_page_cache(tmp_path, layout):
    directory = f"sys/fs/cgroup/{layout.directory}"
    file_contents = {
        "proc/self/cgroup": layout.membership,
        f"{directory}/{layout.limit_file}": "9000\n",
        f"{directory}/{layout.usage_file}": "5000\n",
        f"{directory}/memory.stat": f"anon 3000\n{layout.cache_key} 2000\n",
    }
    for relative_path, content in file_contents.items():
        path = tmp_path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    assert memory_limits.get_available_bytes(tmp_path) == 6000


def test_fits_on_either_side_of_streaming_threshold_agree_within_seed_variation():
    def predict_with_each_seed(row_count):
        train = make_farm(1001, "ABCD")[:row_count]
        return [fit_farm(train, seed=seed).predict(TEST).to_numpy() for seed in range(6)]

    in_memory = predict_with_each_seed(SAMPLE_ROWS)
    streamed = predict_with_each_seed(SAMPLE_ROWS + 1)
    same_mode_pairs = [*combinations(in_memory, 2), *combinations(streamed, 2)]
    within_mode_std = np.mean([np.std(left - right) for left, right in same_mode_pairs])
    between_mode_std = np.mean([np.std(left - right) for left in in_memory for right in streamed])
    assert between_mode_std < 1.15 * within_mode_std


@pytest.mark.parametrize("row_count", [4400, 60_000])
@pytest.mark.parametrize("target_name", ["rain", "costs", "counts"])
def test_streamed_predictions_sum_to_total_of_skewed_target(target_name, row_count):
    rng = np.random.default_rng(0)
    x = rng.random(row_count)
    y = {
        "rain": (rng.random(row_count) < 0.3 * x) * rng.gamma(0.6, 9, row_count),
        "costs": np.exp(x + 1.4 * rng.normal(size=row_count)),
        "counts": rng.poisson(0.15 * x),
    }[target_name]
    frame = pl.DataFrame({"unit": np.arange(row_count) % 5, "x": x, "y": y})
    predicted_total = mtl.fit(frame.lazy(), "y", by="unit").predict(frame)["y_pred"].sum()
    assert predicted_total == pytest.approx(y.sum(), rel=0.02)
