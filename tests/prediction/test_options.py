"""The options `missing`, `unknown` and `baseline` control missing inputs and unknown labels."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal
from support.datasets import INTERLEAVED_FEATURES, replace_values, to_feature_array
from support.warning_capture import expect_row_warning

import mtl

# The first and last rows, and the two rows at the boundary of a 64-bit validity word.
EDGE_INDICES = [0, 63, 64, 299]


def find_null_indices(predictions):
    """Return the indices of the null rows. All columns must agree, and none may contain NaN."""
    indices_by_column = [column.is_null().arg_true().to_list() for column in predictions]
    assert all(indices == indices_by_column[0] for indices in indices_by_column)
    assert not any(column.is_nan().any() for column in predictions)
    return indices_by_column[0]


@pytest.mark.parametrize("column", ["speed", "direction"])
@pytest.mark.parametrize("value", [None, np.nan, np.inf, -np.inf, -999, 1e300])
def test_missing_input_gives_null_only_in_its_row(two_target_model, frame, column, value):
    incomplete = replace_values(frame, column, EDGE_INDICES, value)
    with expect_row_warning(4, 300, column):
        predictions = two_target_model.predict(incomplete, interval=0.9)
    assert find_null_indices(predictions) == EDGE_INDICES
    is_valid = predictions["power_pred"].is_not_null()
    expected = two_target_model.predict(frame, interval=0.9)
    assert_frame_equal(predictions.filter(is_valid), expected.filter(is_valid), check_exact=True)
    x = to_feature_array(incomplete)
    with expect_row_warning(4, 300, column):
        array = two_target_model.predict_array(x, incomplete["unit"], interval=0.9)
    assert_array_equal(array, predictions)


def test_declared_sentinel_inside_training_range_is_missing(frame):
    method = mtl.Auto(rules=2)
    with expect_row_warning(frame.filter(load=50).height, 300, "load"):
        model = mtl.fit(frame, "heat", features=["load"], null_values=[50], method=method)
    with expect_row_warning(1, 3, "load"):
        assert find_null_indices(model.predict(pl.DataFrame({"load": [49, 50, 51]}))) == [1]


def test_infer_predicts_from_available_features(model, frame):
    with expect_row_warning(300, 300, "load"):
        predictions = model.predict(frame.with_columns(load=None), missing="infer")
    # `power` does not depend on `load`, so the MAE is that of standard normal noise.
    mae = (predictions["power_pred"] - frame["power"]).abs().mean()
    assert mae == pytest.approx(np.sqrt(2 / np.pi), rel=0.25)
    all_missing = frame.with_columns(**dict.fromkeys(INTERLEAVED_FEATURES))
    with expect_row_warning(300, 300, *INTERLEAVED_FEATURES):
        assert model.predict(all_missing, missing="infer")["power_pred"].is_null().all()


def test_unknown_unit_raises_with_its_label(model, frame):
    unknown_frame = replace_values(frame, "unit", [70], "Z9")
    x = to_feature_array(frame)
    for run_prediction in (
        lambda: model.predict(unknown_frame),
        lambda: model.predict(unknown_frame.lazy()),
        lambda: unknown_frame.select(model.expr(unknown="error")),
        lambda: model.predict_array(x, "Z9"),
        lambda: model.predict_array(x, unknown_frame["unit"].to_list()),
        lambda: model.predict_array(x, unknown_frame["unit"].to_pandas()),
    ):
        with pytest.raises(mtl.MtlError, match=r'unknown unit "Z9".*unknown="null"'):
            run_prediction()


def test_unknown_unit_gives_null_or_fleet_prediction(model, frame):
    unknown_frame = replace_values(frame, "unit", EDGE_INDICES, "Z9")
    with expect_row_warning(4, 300, "unit"):
        assert find_null_indices(model.predict(unknown_frame, unknown="null")) == EDGE_INDICES
    with expect_row_warning(4, 300, "unit"):
        assert find_null_indices(unknown_frame.select(model.expr())) == EDGE_INDICES
    fleet_predictions = model.predict(frame.drop("unit"), baseline="fleet")
    assert not fleet_predictions.equals(model.predict(frame))
    expected = model.predict(frame).to_numpy().copy()
    expected[EDGE_INDICES] = fleet_predictions.to_numpy()[EDGE_INDICES]
    assert_array_equal(model.predict(unknown_frame, unknown="fleet"), expected)
    fleet_array = model.predict_array(to_feature_array(frame), baseline="fleet")
    assert_array_equal(fleet_array, fleet_predictions)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize("value", [None, "", "  "])
def test_missing_unit_gives_null_without_raising(model, frame, dtype, value):
    incomplete = replace_values(frame, "unit", EDGE_INDICES, value).cast({"unit": dtype})
    with expect_row_warning(4, 300, "unit"):
        assert find_null_indices(model.predict(incomplete)) == EDGE_INDICES


@pytest.mark.parametrize("unit", ["A", "north-sea-turbine-17"])
def test_validity_mask_overrides_label_in_buffer(model, frame, unit):
    single_unit = frame.with_columns(unit=pl.Series([unit] * frame.height))
    is_valid = ~pl.int_range(pl.len()).is_in(EDGE_INDICES)
    masked = single_unit.with_columns(pl.when(is_valid).then("unit"))
    with expect_row_warning(4, 300, "unit"):
        assert find_null_indices(model.predict(masked)) == EDGE_INDICES


def test_options_apply_to_unknown_and_missing_categories(frame):
    frame = frame.with_columns(
        mode=pl.when(pl.col("load") > 50).then(pl.lit("on")).otherwise(pl.lit("off"))
    )
    model = mtl.fit(frame, "heat", features=["speed", "mode"], method=mtl.Auto(rules=2))
    new_frame = pl.DataFrame({"speed": [5.0] * 4, "mode": ["off", "on", None, "idle"]})
    with pytest.raises(mtl.MtlError, match='category "idle" of column "mode"'):
        model.predict(new_frame)
    with expect_row_warning(2, 4, "mode"):
        predictions = model.predict(new_frame, unknown="null")
    assert find_null_indices(predictions) == [2, 3]
    # The mean of `load` differs by 50 between the modes, and its coefficient is 0.3.
    assert predictions[1, 0] - predictions[0, 0] == pytest.approx(15, abs=4)
    with expect_row_warning(1, 4, "mode"):
        assert find_null_indices(model.predict(new_frame, unknown="fleet", missing="infer")) == []

    levels = model.schema.features[1].levels
    x = [[5, levels.index("off")], [5, levels.index("on")]]
    assert_array_equal(model.predict_array(x), predictions[:2])
    for invalid_index in (2, 0.5, -1, 7):
        with pytest.raises(mtl.MtlError, match="row 1 has an unknown category"):
            model.predict_array([[5, 0], [5, invalid_index]])


def test_sentinel_in_categorical_column_is_missing_not_unknown(frame):
    frame = frame.rename({"unit": "mode"})
    model = mtl.fit(
        frame, "heat", features=["load", "mode"], null_values=[-999], method=mtl.Auto(rules=2)
    )
    assert find_null_indices(model.predict(frame)) == []
    with expect_row_warning(4, 300, "mode"):
        predictions = model.predict(replace_values(frame, "mode", EDGE_INDICES, "-999.0"))
    assert find_null_indices(predictions) == EDGE_INDICES


@pytest.mark.parametrize("options", [{"baseline": "fleet"}, {"unknown": "fleet"}])
def test_fleet_prediction_requires_auto_model(descent_model, frame, options):
    with pytest.raises(mtl.MtlError, match="auto"):
        descent_model.predict(frame, **options)


@pytest.mark.parametrize(
    ("parameter", "value"),
    [("unknown", "skip"), ("missing", 0), ("baseline", "A"), ("interval", 90), ("interval", "0.9")],
)
def test_invalid_option_raises_before_query_runs(model, parameter, value):
    with pytest.raises(mtl.MtlError, match=f"{parameter} must be"):
        model.expr(**{parameter: value})


def test_missing_column_raises_with_its_name(model, frame):
    incomplete = frame.drop("load")
    for table in (incomplete, incomplete.lazy(), incomplete.to_pandas()):
        with pytest.raises(mtl.MtlError, match='column "load" not found'):
            model.predict(table)
