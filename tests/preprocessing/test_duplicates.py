"""Removal of duplicate rows, such as those of overlapping exports."""

from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support.datasets import FARM_ROLES, make_farm, replace_values
from support.model_fixtures import fit_farm
from support.warning_capture import capture_warnings

import mtl
from mtl.tabular.preprocessing import duplicates

FARM = make_farm()
OVERLAPPING_FARM = pl.concat([FARM[:150], FARM[100:]])


class Evaluation(NamedTuple):
    row_count: int
    warning_text: str


def evaluate_with_warnings(model, frame):
    """Return the number of scored rows and the concatenated warning messages."""
    with capture_warnings() as messages:
        row_count = model.evaluate(frame)["rows"].sum()
    return Evaluation(row_count, " ".join(messages))


@pytest.fixture(params=[50, 10_000])
def deduplication_batch_size(request, monkeypatch):
    monkeypatch.setattr(duplicates, "_BATCH_ROWS", request.param)
    monkeypatch.setattr(duplicates, "_MAX_PARTITION_ROWS", 2 * request.param)


def adapt_and_predict(model, frame):
    new_labels = pl.col("turbine") + "2"
    return model.adapt(frame.with_columns(new_labels)).predict(FARM.with_columns(new_labels))


ENTRY_POINTS = {
    "fit": lambda model, frame: fit_farm(frame).predict(FARM),
    "evaluate": lambda model, frame: model.evaluate(frame, "1d"),
    "adapt": adapt_and_predict,
    "assess": lambda model, frame: (
        mtl.assess(frame, "power", **FARM_ROLES, method=mtl.Auto(rules=2)).scores
    ),
    "relate": lambda model, frame: mtl.grey.relate(frame, "power", **FARM_ROLES),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_training_and_scoring_drop_duplicate_rows(farm_model, entry_point):
    compute_result = ENTRY_POINTS[entry_point]
    with pytest.warns(mtl.MtlWarning, match="50 duplicate rows"):
        result = compute_result(farm_model, OVERLAPPING_FARM)
    assert_frame_equal(result, compute_result(farm_model, FARM))


def test_predict_keeps_duplicate_rows(farm_model):
    assert farm_model.predict(OVERLAPPING_FARM).height == 450


@pytest.mark.usefixtures("deduplication_batch_size")
@pytest.mark.parametrize(
    "frame",
    [
        OVERLAPPING_FARM.sample(fraction=1, shuffle=True, seed=0),
        OVERLAPPING_FARM.with_row_index("record"),
        OVERLAPPING_FARM.rename({"time": "stamp"}),
        OVERLAPPING_FARM.with_columns(pl.col("time").dt.to_string("%d/%m/%Y %H:%M")),
        pl.concat([FARM] * 3),
        pl.concat([FARM[:150], FARM[149:]]),
    ],
    ids=["shuffled", "row_counter", "renamed_time", "text_time", "triplicated", "one_duplicate"],
)
def test_duplicates_are_detected_for_any_row_order_batch_size_and_time_format(farm_model, frame):
    assert evaluate_with_warnings(farm_model, frame.lazy()).row_count == 400


def test_conflicting_rows_are_kept_and_reported(farm_model):
    frame = replace_values(OVERLAPPING_FARM, "power", [151], 1.0)
    evaluation = evaluate_with_warnings(farm_model, frame)
    assert evaluation.row_count == 401
    assert "disagree in the table: A at 2024-01-05 05:00:00" in evaluation.warning_text


def make_dst_end_table(time_zone, transition_day, interval_minutes=60):
    """Return one unit's rows in naive local time, around the end of daylight saving time."""
    start, end = transition_day - timedelta(days=1), transition_day + timedelta(days=1)
    times = pl.datetime_range(start, end, f"{interval_minutes}m", time_zone=time_zone, eager=True)
    return make_farm(len(times), "A").with_columns(time=times.dt.replace_time_zone(None))


@pytest.mark.parametrize(
    "frame",
    [
        make_dst_end_table("Europe/Paris", datetime(2023, 10, 29), interval_minutes=10),
        make_dst_end_table("America/Chicago", datetime(2023, 11, 5)),
    ],
    ids=["Paris", "Chicago"],
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_repeated_dst_hour_is_neither_duplicate_nor_conflict(farm_model, frame, is_constant):
    if is_constant:
        frame = frame.with_columns(speed=1.0, temperature=1.0, power=0.0)
    assert evaluate_with_warnings(farm_model, frame) == Evaluation(frame.height, "")
    evaluation = evaluate_with_warnings(farm_model, pl.concat([frame, frame]))
    assert evaluation.row_count == frame.height
    assert "disagree" not in evaluation.warning_text


def test_explicit_time_zone_permits_only_its_own_dst_transition(farm_model):
    frame = make_dst_end_table("Europe/Paris", datetime(2023, 10, 29))
    paris_model = farm_model.reading(time_zone="Europe/Paris")
    assert evaluate_with_warnings(paris_model, frame) == Evaluation(frame.height, "")
    utc_model = farm_model.reading(time_zone="UTC")
    assert "disagree" in evaluate_with_warnings(utc_model, frame).warning_text


def test_equal_rows_without_unique_timestamps_are_kept(farm_model):
    assert evaluate_with_warnings(farm_model, OVERLAPPING_FARM.drop("time")) == Evaluation(450, "")
    rng = np.random.default_rng(0)
    daily_events = FARM.with_columns(
        pl.col("time").dt.date(),
        **{column: rng.integers(2, size=400) for column in ("speed", "temperature", "power")},
    )
    assert evaluate_with_warnings(farm_model, daily_events).row_count == 400


def test_equal_rows_of_different_units_are_kept_when_by_is_omitted():
    is_night = pl.col("time").dt.hour() < 3
    frame = FARM.with_columns(pl.when(is_night).then(0).otherwise(pl.col(pl.Float64)).name.keep())
    with pytest.warns(mtl.MtlWarning, match="--by"):
        assert fit_farm(frame, by=None).training.rows == (400,)
