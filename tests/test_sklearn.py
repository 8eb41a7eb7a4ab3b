"""`FuzzyRegressor` is a conforming scikit-learn estimator that matches `mtl.fit`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.datasets import make_farm, make_mixed_fleet
from support.model_fixtures import fit_farm
from support.warning_capture import expect_row_warning, ignore_column_warning

import mtl
from mtl.sklearn import FuzzyRegressor

FARM = make_farm(150, "ABC")
X, Y = FARM.select("speed", "turbine", "temperature"), FARM["power"]
# The R² of the true regression function, whose noise has a standard deviation of 10.
OPTIMAL_R2 = 1 - 10**2 / Y.var()
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "the check shuffles the rows, and the estimator treats row order as time order"
    )
}


# One check passes zero sample weights, and the fit reports those rows as dropped.
@ignore_column_warning("sample_weight")
@parametrize_with_checks(
    [FuzzyRegressor(rules=2)], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("table", "by"),
    [(X, "turbine"), (X.to_pandas(), "turbine"), (X.to_pandas(), 1), (X.to_numpy(), -2)],
    ids=["polars", "pandas", "column index", "object array"],
)
def test_predictions_match_mtl_fit(table, by):
    predictions = FuzzyRegressor(rules=4, by=by).fit(table, Y).predict(table)
    assert_array_equal(predictions, fit_farm(FARM).predict(FARM)["power_pred"])


def test_estimator_works_in_pipeline_and_grid_search():
    scaler = make_column_transformer((StandardScaler(), [0, 2]), remainder="passthrough")
    pipeline = make_pipeline(scaler, FuzzyRegressor(by=-1))
    folds = KFold(2, shuffle=True, random_state=0)
    search = GridSearchCV(pipeline, {"fuzzyregressor__rules": [1, 4]}, cv=folds)
    search.fit(X.to_pandas(), Y)
    assert search.best_params_ == {"fuzzyregressor__rules": 4}
    assert search.best_score_ == pytest.approx(OPTIMAL_R2, abs=1e-3)


def test_group_cross_validation_requires_fleet_fallback():
    options = {"cv": GroupKFold(3), "groups": X["turbine"], "error_score": "raise"}
    estimator = FuzzyRegressor(rules=4, by="turbine")
    with pytest.raises(mtl.MtlError, match="unknown unit"):
        cross_val_score(estimator, X, Y, **options)
    scores = cross_val_score(estimator.set_params(unknown="fleet"), X, Y, **options)
    assert scores == pytest.approx([OPTIMAL_R2] * 3, abs=1e-3)


def test_multi_output_fit_keeps_column_names_and_types():
    frame = make_mixed_fleet().drop_nans().to_pandas()
    x, y = frame[["unit", "load", "angle", "clock", "mode"]], frame[["flow", "heat"]]
    estimator = FuzzyRegressor(rules=6, by="unit", circular={2: 360}, categorical=["mode"])
    assert estimator.fit(x, y).predict(x).shape == y.shape
    assert estimator.score(x, y) > 0.99
    assert "angle (period 360), clock, mode (3 levels)" in repr(estimator.model_)
    assert estimator.model_.targets == ("flow", "heat")


def test_feature_name_may_collide_with_target_name():
    x = X.drop("turbine").rename({"speed": "y", "temperature": "power"})
    assert FuzzyRegressor(rules=4).fit(x, Y).score(x, Y) == pytest.approx(OPTIMAL_R2, abs=1e-3)


def test_out_of_range_value_raises_and_missing_value_can_be_inferred():
    estimator = FuzzyRegressor(rules=4).fit(X.drop("turbine").to_numpy(), Y)
    with pytest.raises(mtl.MtlError, match=r"row 1 .* out of range"):
        estimator.predict([[8, 12], [8, 1e9]])
    estimator.set_params(missing="infer")
    with expect_row_warning(1, 2, "x1"):
        at_mean_temperature, inferred = estimator.predict([[8, 12], [8, np.nan]])
    assert inferred == pytest.approx(at_mean_temperature, abs=30)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"by": "turbin"}, 'Did you mean "turbine"'),
        ({"by": 3}, "index 3 is out of range"),
        ({"by": 1, "method": "jgda", "rules": 3}, 'rules=3 requires method "auto"'),
        ({"by": 1, "unknown": "null"}, 'unknown must be "error" or "fleet"'),
    ],
)
def test_invalid_parameters_raise(parameters, message):
    with pytest.raises(mtl.MtlError, match=message):
        FuzzyRegressor(**parameters).fit(X, Y)


def test_nan_in_object_array_is_missing_unit():
    frame = make_farm().to_pandas()
    x = frame[["speed", "turbine"]].to_numpy(dtype=object)
    x[:30, 1] = np.nan
    with expect_row_warning(30, 400, "x1"):
        estimator = FuzzyRegressor(rules=2, by=-1).fit(x, frame["power"])
    assert estimator.model_.units == ("A", "B")


def test_pandas_category_dtype_is_categorical_feature():
    frame = make_farm().to_pandas()
    frame["mode"] = (frame.index % 2).astype("category")
    model = FuzzyRegressor(rules=2).fit(frame[["speed", "mode"]], frame["power"]).model_
    assert model.schema.features[1].levels == ("0", "1")
