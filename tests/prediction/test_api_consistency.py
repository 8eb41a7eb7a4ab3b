"""All prediction interfaces return identical bits, which match a float64 reference."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from polars.testing import assert_frame_equal
from support.datasets import INTERLEAVED_ROLES, make_interleaved_fleet, to_feature_array
from support.metrics import compute_coverage
from support.warning_capture import ignore_column_warning

import mtl


def compute_reference_predictions(model, frame):
    """Return a (rows, targets) array of predictions, computed in NumPy from `model.arrays()`."""
    arrays = {name: array.astype(np.float64) for name, array in model.arrays().items()}
    encoded_columns = []
    for feature, (*_, centre, scale) in zip(
        model.schema.features, arrays["encoder.features"], strict=True
    ):
        values = frame[feature.name].to_numpy()
        angle = 2 * np.pi * values / (feature.period or 1)
        components = [np.sin(angle), np.cos(angle)] if feature.period else [values]
        encoded_columns += [(component - centre) * scale for component in components]
    x = np.column_stack(encoded_columns)
    rule_starts = arrays["network.starts"].astype(int)
    shared_rule_count = rule_starts[0]
    predictions = np.empty((frame.height, len(model.targets)))
    for row_index, target_index in np.ndindex(predictions.shape):
        unit_index = model.units.index(frame["unit"][row_index])
        task_index = unit_index * len(model.targets) + target_index
        rule_indices = [*range(shared_rule_count), *range(*rule_starts[task_index:][:2])]
        centres = arrays["network.centres"][rule_indices]
        z_scores = (x[row_index] - centres) / arrays["network.widths"][rule_indices]
        logits = -0.5 * (z_scores**2).sum(axis=1)
        activations = np.exp(logits - logits.max())
        coefficients = arrays["network.consequents"][target_index, rule_indices]
        coefficients[:shared_rule_count] += arrays["network.offsets"][task_index]
        rule_outputs = coefficients @ np.r_[1, x[row_index]][: coefficients.shape[1]]
        location, scale, lower_bound, upper_bound = arrays["network.scales"][task_index]
        prediction = location + scale * np.average(rule_outputs, weights=activations)
        predictions[row_index, target_index] = np.clip(prediction, lower_bound, upper_bound)
    return predictions


def test_predictions_match_float64_reference(any_model, frame):
    expected = compute_reference_predictions(any_model, frame)
    assert_allclose(any_model.predict(frame), expected, atol=1e-3)


@pytest.mark.parametrize(("feature_count", "rule_count"), [(1, 1), (7, 16), (9, 17), (35, 33)])
def test_any_model_size_matches_float64_reference(feature_count, rule_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, feature_count))
    frame = pl.DataFrame(x).with_columns(y=x.sum(axis=1) ** 2, unit=rng.choice(["a", "b"], 150))
    model = mtl.fit(frame, "y", by="unit", method=mtl.Auto(rules=rule_count))
    expected = compute_reference_predictions(model, frame)
    assert_allclose(model.predict_array(x, frame["unit"]), expected, atol=5e-3)
    for order in "CF":
        assert_array_equal(model.predict_array(x.copy(order), frame["unit"]), model.predict(frame))


@pytest.mark.parametrize("interval", [None, 0.9])
def test_all_interfaces_return_identical_predictions(any_model, frame, interval, tmp_path):
    expected = any_model.predict(frame, interval=interval)
    suffixes = ["pred", "lower", "upper"] if interval else ["pred"]
    column_names = [f"{target}_{suffix}" for target in any_model.targets for suffix in suffixes]
    assert expected.schema == dict.fromkeys(column_names, pl.Float64)

    any_model.save(tmp_path / "model.mtl")
    expression = any_model.expr(interval=interval)
    if len(column_names) > 1:
        expression = expression.struct.unnest()
    for actual in (
        frame.select(expression),
        frame.lazy().select(expression).collect(engine="in-memory"),
        frame.lazy().select(expression).collect(engine="streaming"),
        *(
            any_model.predict(table, interval=interval)
            for table in (frame.lazy(), frame.to_pandas(), frame.to_arrow(), frame[:, ::-1])
        ),
        mtl.load(tmp_path / "model.mtl").predict(frame, interval=interval),
        pickle.loads(pickle.dumps(any_model)).predict(frame, interval=interval),
    ):
        assert_frame_equal(actual, expected, check_exact=True)
    array = any_model.predict_array(to_feature_array(frame), frame["unit"], interval=interval)
    assert_array_equal(array, expected)


@ignore_column_warning("load")
@pytest.mark.parametrize("options", [{}, {"interval": 0.8}, {"missing": "infer", "interval": 0.8}])
def test_prediction_is_independent_of_other_rows(any_model, options):
    frame = make_interleaved_fleet(400, seed=1).with_row_index()
    frame = frame.with_columns(pl.when(pl.col("index") % 150 > 0).then("load"))
    expected = any_model.predict(frame, **options).to_numpy()
    sorted_frame = frame.sort("unit")
    assert_array_equal(any_model.predict(sorted_frame, **options), expected[sorted_frame["index"]])
    for row_count in (*range(36), 63, 64, 65, 129):
        batch = sorted_frame.slice(row_count, row_count)
        assert_array_equal(any_model.predict(batch, **options), expected[batch["index"].to_numpy()])
        assert_array_equal(any_model.predict(frame[:row_count], **options), expected[:row_count])


def test_offset_of_1e9_loses_no_precision(model, frame):
    shifted = frame.with_columns(pl.col("speed", "power") + 1e9)
    shifted_model = mtl.fit(shifted, "power", method=mtl.Auto(rules=6), **INTERLEAVED_ROLES)
    predictions = shifted_model.predict(shifted)
    shifted_mae = (predictions["power_pred"] - shifted["power"]).abs().mean()
    baseline_mae = (model.predict(frame)["power_pred"] - frame["power"]).abs().mean()
    assert shifted_mae == pytest.approx(baseline_mae, rel=0.02)
    expected = compute_reference_predictions(shifted_model, shifted)
    assert_allclose(predictions, expected, rtol=0, atol=1e-3)


def test_intervals_contain_prediction_and_widen_with_level(any_model, frame):
    narrow, wide = (any_model.predict(frame, interval=level) for level in (0.5, 0.95))
    ascending = [wide["power_lower"], narrow["power_lower"], narrow["power_pred"]]
    ascending += [narrow["power_upper"], wide["power_upper"]]
    assert (np.diff(ascending, axis=0) >= 0).all()
    assert compute_coverage(frame, wide, "power") > 0.93
    # Coverage of the training rows can reach 1, so the upper bound is checked on new rows.
    test_frame = make_interleaved_fleet(3000, seed=1)
    for level, tolerance in [(0.5, 0.1), (0.95, 0.04)]:
        predictions = any_model.predict(test_frame, interval=level)
        coverage = compute_coverage(test_frame, predictions, "power")
        assert coverage == pytest.approx(level, abs=tolerance)
