"""The chronological train/test split, the linear baseline and `mtl.assess`."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cli_runner import run_cli
from support.datasets import FARM_FIT_FLAGS, FARM_ROLES, make_farm, replace_values
from support.metrics import compute_rmse

import mtl
from mtl.tabular.model import fit_training_set
from mtl.tabular.model_selection import splits
from mtl.tabular.model_selection.linear_baseline import compute_linear_rmse
from mtl.tabular.preprocessing import prepare_training_set


@pytest.fixture(params=["in_memory", "streamed"])
def split_farm(request, monkeypatch):
    """A function that splits a farm table. The test runs once for each split implementation."""
    if request.param == "streamed":
        monkeypatch.setattr(splits, "_MAX_COLLECTED_CELLS", 0)
        monkeypatch.setattr(splits, "_HISTOGRAM_BINS", 1)

    def split_frame(frame, **overrides):
        return splits.split_by_time(
            prepare_training_set(frame.lazy(), "power", **FARM_ROLES | overrides)
        )

    return split_frame


def test_split_holds_out_last_fifth_of_valid_rows_per_unit(split_farm):
    long_unit, short_unit = make_farm(1010, ["A"]), make_farm(20, ["B"], seed=1)
    frame = pl.concat([replace_values(long_unit, "power", range(1000, 1010), None), short_unit])
    split = split_farm(frame.sample(fraction=1, shuffle=True, seed=0))
    long_power, short_power = long_unit["power"], short_unit["power"]
    assert set(split.test.collect()["power"]) == {*long_power[800:1000], *short_power[16:]}
    assert set(split.train.table.collect()["power"]) == {*long_power[:800], *short_power[:16]}
    assert split.train.unit_row_counts == {"A": 800, "B": 16}


def test_split_uses_row_order_without_time_column(split_farm):
    frame = make_farm(50).reverse()
    split = split_farm(frame, by=None, time=None)
    assert split.test.collect()["power"].equals(frame["power"].tail(20))


@pytest.mark.filterwarnings("ignore:.*(disagree|twice)")
@given(st.lists(st.integers(0, 5) | st.integers(-(10**15), 10**15), min_size=1, max_size=30))
def test_split_separates_timestamps_and_keeps_training_set_non_empty(timestamps):
    # `speed` is a copy of the timestamp, so that the order of the rows can be checked.
    frame = make_farm(len(timestamps), ["A"]).with_columns(
        time=pl.Series(timestamps), speed=pl.Series(timestamps, dtype=pl.Float64)
    )
    split = splits.split_by_time(prepare_training_set(frame, "power", **FARM_ROLES))
    train_timestamps = split.train.table.collect()["speed"]
    test_timestamps = split.test.collect()["speed"]
    assert len(train_timestamps) == split.train.unit_row_counts["A"] > 0
    assert len(train_timestamps) + len(test_timestamps) == len(timestamps)
    if len(timestamps) >= 3 and len(set(timestamps)) > 1:
        assert train_timestamps.max() < test_timestamps.min()


def test_linear_baseline_matches_per_unit_least_squares(split_farm):
    # Neither a large offset nor a collinear feature may change the result.
    frame = make_farm().with_columns(pl.col("power", "speed") + 1e9, twin=pl.col("temperature"))
    split = split_farm(frame, features=["speed", "temperature", "twin"])
    baseline_rmses = compute_linear_rmse(fit_training_set(split.train, mtl.Auto(rules=2), 0), split)
    for unit_frame, rmse in zip(make_farm().partition_by("turbine"), baseline_rmses, strict=True):
        x = np.c_[unit_frame["speed"], unit_frame["temperature"], np.ones(200)]
        y = unit_frame["power"].to_numpy()
        coefficients = np.linalg.lstsq(x[:160], y[:160])[0]
        assert rmse == pytest.approx(compute_rmse(y[160:], x[160:] @ coefficients), rel=1e-5)


def test_assess_matches_fit_command_and_refits_on_all_rows(tmp_path, farm_model):
    frame = make_farm()
    frame.write_parquet(table_path := tmp_path / "farm.parquet")
    assessment = mtl.assess(frame, "power", interval=0.9, method=mtl.Auto(rules=4), **FARM_ROLES)
    output = run_cli("fit", table_path, *FARM_FIT_FLAGS, "--interval", 0.9, "--json").parse_json()
    assert assessment.scores.to_dicts() == output["tasks"]
    assert (assessment.held_out, assessment.model.training.rows) == (80, (160, 160))
    assert (assessment.scores["rmse"] < assessment.scores["linear_rmse"] / 2).all()
    np.testing.assert_equal(assessment.refit().arrays(), farm_model.arrays())


def test_assess_accepts_test_table_and_warns_about_unscored_rows():
    test = replace_values(make_farm(30, seed=1), "speed", [0], None)
    roles = FARM_ROLES | {"time": None}
    with pytest.warns(mtl.MtlWarning, match='"speed" is missing in 1 row'):
        assessment = mtl.assess(make_farm(), "power", test=test, method=mtl.Auto(rules=4), **roles)
    assert assessment.scores["rows"].to_list() == [29, 30]
    with pytest.warns(mtl.MtlWarning, match='"speed".* 1 row'):
        assert assessment.refit().training.rows == (230, 230)
