"""Detection of a sentinel as a repeated, isolated value, regardless of its digits."""

import numpy as np
import polars as pl
import pytest

import mtl

ROW_COUNT = 3000
RNG = np.random.default_rng(3)
X = RNG.uniform(40, 60, ROW_COUNT)
Z = RNG.normal(size=ROW_COUNT)
NOISE = RNG.normal(size=ROW_COUNT)
UNIFORM_DRAWS = RNG.random(ROW_COUNT)
TABLE = pl.DataFrame({"x": X, "z": Z, "y": 2 * X + Z + NOISE})


def get_row_mask(fraction):
    """Return a random mask of about `fraction` of the rows, which is the same on every call."""
    return fraction > UNIFORM_DRAWS


def replace_fraction(column, value, fraction, frame=TABLE):
    """Return `frame` with `column` set to `value` in the rows of `get_row_mask(fraction)`."""
    is_replaced = pl.Series(get_row_mask(fraction))
    return frame.with_columns(pl.when(is_replaced).then(value).otherwise(column).alias(column))


def expect_column_warning(column, row_count):
    return pytest.warns(mtl.MtlWarning, match=f'"{column}" .* {row_count:,} rows?')


def fit_four_rules(frame, **fit_options):
    return mtl.fit(frame, "y", method=mtl.Auto(rules=4), **fit_options)


def predict_points(model, *x_values):
    """Return the predictions at `x_values`, with `z` equal to 0."""
    return model.predict_array([[x, 0] for x in x_values])[:, 0]


@pytest.fixture(params=["in_memory", "streamed"])
def fit_mode(request, limit_training_sample):
    if request.param == "streamed":
        limit_training_sample(1000)


@pytest.mark.usefixtures("fit_mode")
@pytest.mark.parametrize("fraction", [0.004, 0.1, 0.6])
@pytest.mark.parametrize("sentinel", [-1.0, 0.0, 127.0, 3e9])
def test_feature_sentinel_is_missing_in_fit_and_prediction(sentinel, fraction):
    sentinel_count = get_row_mask(fraction).sum()
    with pytest.warns(mtl.MtlWarning, match=f'"x" is out of range in {sentinel_count:,} rows'):
        model = fit_four_rules(replace_fraction("x", sentinel, fraction))
    with expect_column_warning("x", 1):
        predictions = predict_points(model, 43, 57, sentinel)
    np.testing.assert_allclose(predictions, [86, 114, np.nan], atol=1)


@pytest.mark.parametrize("fraction", [0.01, 0.3])
@pytest.mark.parametrize("value", [0.0, 400.0])
def test_isolated_feature_value_that_affects_target_is_not_sentinel(value, fraction):
    frame = replace_fraction("y", 7 + pl.col("z"), fraction, replace_fraction("x", value, fraction))
    predictions = predict_points(mtl.fit(frame, "y"), 45, 55, value)
    np.testing.assert_allclose(predictions, [90, 110, 7], atol=2)


@pytest.mark.parametrize("sentinel", [-9.0, 98.0])
def test_sentinel_in_ordinal_feature_or_target_is_missing(sentinel):
    sentinel_count = get_row_mask(0.05).sum()
    rating = TABLE["x"] // 4 - 9
    ordinal_feature = TABLE.with_columns(x=rating).with_columns(y=2 * pl.col("x") + NOISE)
    with expect_column_warning("x", sentinel_count):
        model = fit_four_rules(replace_fraction("x", sentinel, 0.05, ordinal_feature))
    with expect_column_warning("x", 1):
        predictions = predict_points(model, 1, sentinel)
    np.testing.assert_allclose(predictions, [2, np.nan], atol=0.3)

    ordinal_target = TABLE.with_columns(y=rating)
    with expect_column_warning("y", sentinel_count):
        model = fit_four_rules(replace_fraction("y", sentinel, 0.05, ordinal_target))
    assert predict_points(model, 50) == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize("levels", [[1, 2, 3, 4, 10], [0, 1, 2, 3, 20, 500], [1, 2, 500]])
def test_widely_spaced_discrete_levels_are_not_sentinels(levels):
    frame = TABLE.with_columns(gear=np.resize(levels, ROW_COUNT))
    assert fit_four_rules(frame).predict(frame).null_count().item() == 0


def test_rare_second_setpoint_of_nearly_constant_feature_is_not_sentinel():
    frame = replace_fraction("y", 7 + pl.col("z"), 0.04, replace_fraction("x", 85.0, 0.04))
    frame = frame.with_columns(
        x=pl.when(x=85.0).then("x").otherwise(pl.col("x") / 200),
        y=pl.when(x=85.0).then("y").otherwise(100 + pl.col("z") + NOISE),
    )
    np.testing.assert_allclose(predict_points(fit_four_rules(frame), 0.25, 85), [100, 7], atol=2)


def test_isolated_value_that_is_constant_within_one_unit_is_not_sentinel():
    unit = np.arange(ROW_COUNT) % 20
    frame = TABLE.with_columns(unit=unit, height=np.where(unit == 7, 900.0, 10 + unit))
    assert fit_four_rules(frame, by="unit").predict(frame).null_count().item() == 0


@pytest.mark.parametrize("value", [127.0, 999.0])
def test_real_values_disables_sentinel_detection_in_fit_and_prediction(value):
    model = fit_four_rules(replace_fraction("x", value, 0.01), real_values={"x": value})
    assert np.isfinite(predict_points(model, value))

    model, test = fit_four_rules(TABLE), replace_fraction("x", value, 0.05)
    sentinel_count = get_row_mask(0.05).sum()
    with expect_column_warning("x", sentinel_count):
        assert model.predict(test).null_count().item() == sentinel_count
    assert model.reading(real_values={"x": value}).predict(test).null_count().item() == 0


@pytest.mark.usefixtures("fit_mode")
@pytest.mark.parametrize("sentinel", [-200.0, 512.0])
def test_target_sentinel_is_missing_in_fit_and_evaluation(sentinel):
    frame, sentinel_count = replace_fraction("y", sentinel, 0.05), get_row_mask(0.05).sum()
    message = f"value {sentinel:g} in {sentinel_count} rows.*--real-values"
    with pytest.warns(mtl.MtlWarning, match=message):
        sentinel_model = fit_four_rules(frame)
    for model in (sentinel_model, fit_four_rules(TABLE)):
        with expect_column_warning("y", sentinel_count):
            scores = model.evaluate(frame)
        assert scores["rows"].item() == ROW_COUNT - sentinel_count
        assert scores["rmse"].item() < 1.05

    predictions = fit_four_rules(frame, real_values={"y": sentinel}).predict(frame)
    assert predictions["y_pred"].sum() == pytest.approx(frame["y"].sum(), rel=0.02)


@pytest.mark.usefixtures("fit_mode")
@pytest.mark.parametrize("sentinel", [-200.0, 512.0])
def test_sentinel_in_both_target_and_feature_raises_until_declared(sentinel):
    frame = replace_fraction("y", sentinel, 0.05, replace_fraction("x", sentinel, 0.05))
    with pytest.raises(mtl.MtlError, match=f"--null-values={sentinel:g} "):
        fit_four_rules(frame)
    with expect_column_warning("y", get_row_mask(0.05).sum()):
        model = fit_four_rules(frame, null_values=[sentinel])
    np.testing.assert_allclose(predict_points(model, 45, 55), [90, 110], atol=1)
    assert fit_four_rules(frame, real_values=[sentinel]).training.rows == (ROW_COUNT,)


def test_values_of_binary_feature_and_target_are_not_sentinels():
    frame = TABLE.select("z", x=(pl.col("x") > 50).cast(int), y=(pl.col("y") > 100).cast(int))
    assert fit_four_rules(frame).evaluate(frame)["rows"].item() == ROW_COUNT


@pytest.mark.parametrize(
    "frame",
    [
        replace_fraction("y", 0.0, 0.05),
        TABLE.with_columns(y=pl.when(pl.col("z") > 2).then(500.0).otherwise("y")),
    ],
    ids=["zero", "predictable"],
)
def test_zero_or_predictable_target_mode_is_not_sentinel(frame):
    model = fit_four_rules(frame)
    assert model.training.choice.outliers == 0
    assert model.evaluate(frame)["rows"].item() == ROW_COUNT


def test_sentinel_unseen_in_training_gives_null_in_every_prediction_interface():
    model, test = fit_four_rules(TABLE), replace_fraction("x", 101.0, 0.02)
    with expect_column_warning("x", 1):
        assert np.isfinite(predict_points(model, 101.0)), "a single occurrence is extrapolated"

    is_sentinel = get_row_mask(0.02)
    sentinel_count = is_sentinel.sum()
    with pytest.warns(mtl.MtlWarning, match=f'"x" is out of range in {sentinel_count} rows'):
        predictions = model.predict(test)["y_pred"]
    assert (predictions.is_null().to_numpy() == is_sentinel).all()
    with expect_column_warning("x", sentinel_count):
        assert predictions.equals(test.select(model.expr())["y_pred"])
    with expect_column_warning("x", sentinel_count):
        assert predictions.equals(model.explain(test)["prediction"])
    with expect_column_warning("x", sentinel_count):
        array_predictions = model.predict_array(test["x", "z"].to_numpy())[:, 0]
    np.testing.assert_array_equal(predictions, array_predictions)
    with expect_column_warning("x", sentinel_count):
        assert model.evaluate(test)["rmse"].item() < 1.05


def test_single_conventional_sentinel_gives_null_unless_near_training_range():
    model = fit_four_rules(TABLE)
    with expect_column_warning("x", 1):
        assert np.isnan(predict_points(model, 99.0))
    shifted_model = fit_four_rules(TABLE.with_columns(pl.col("x") + 35))
    assert np.isfinite(predict_points(shifted_model, 99.0))


def test_isolated_value_in_prediction_grid_is_extrapolated_with_warning():
    model = fit_four_rules(TABLE)
    grid = pl.DataFrame({"x": np.repeat([*range(40, 61), 95], 20), "z": 0})
    with pytest.warns(mtl.MtlWarning, match='(?s)extrapolated.*"x" is far outside .* in 20 rows'):
        assert model.predict(grid).null_count().item() == 0
