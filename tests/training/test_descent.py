"""The gradient-descent trainer of the JGDA paper, and its baselines."""

import runpy
import signal
import threading
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support.datasets import replace_values

import mtl
from mtl.tabular.schema import ALL_METHODS, resolve_method

DESCENT_METHODS = [name for name in ALL_METHODS if name != "auto"]
REFERENCE_PATH = Path(__file__).parents[2] / "benches" / "descent.py"


def make_tanh_fleet(unit_count=3, rows_per_unit=300, feature_count=2, seed=0):
    """Return a shared nonlinear function plus unit intercepts and noise with a std of 0.1."""
    rng = np.random.default_rng(seed)
    unit = np.repeat(np.arange(unit_count), rows_per_unit)
    x = rng.uniform(-2, 2, (len(unit), feature_count))
    y = 2 * np.tanh(x[:, 0]) + x[:, 1] + 0.5 * np.sin(unit) + rng.normal(0, 0.1, len(unit))
    feature_names = [f"x{index}" for index in range(feature_count)]
    return pl.DataFrame(x, feature_names).with_columns(unit=unit, y=y)


def fit_descent(frame, method="jgda", target="y", **fit_options):
    return mtl.fit(frame, target, by="unit", method=method, **fit_options)


def compute_min_r2(model, frame):
    return model.evaluate(frame)["r2"].min()


def has_equal_arrays(left_model, right_model):
    left_arrays, right_arrays = left_model.arrays(), right_model.arrays()
    return all(np.array_equal(left_arrays[name], right_arrays[name]) for name in left_arrays)


def test_training_matches_torch_autograd_reference():
    torch = pytest.importorskip("torch")
    reference = runpy.run_path(str(REFERENCE_PATH))
    extract_rules, scale_min_max = reference["extract_rules"], reference["scale_min_max"]
    frame = make_tanh_fleet(unit_count=2, rows_per_unit=40)
    frame = frame.with_columns(y=pl.when(unit=0).then("y").otherwise(pl.col("x0") ** 2))
    # Full batches make the result independent of the order in which the rows are shuffled.
    settings = mtl.Descent(
        specific_rules=3,
        shared_rules=2,
        epochs=30,
        batch_size=40,
        learning_rate=0.8,
        penalty=0.01,
        rate_change=0.1,
        rate_bounds=(0.5, 4),
        least_width=0.2,
    )
    model = fit_descent(frame, settings)
    assert 0 < np.mean([epoch.conflicts for epoch in model.training.history]) < 1

    initial_model = fit_descent(frame, reference["get_initialisation_settings"](settings))
    shared_rules, specific_rules = extract_rules(initial_model)
    x = scale_min_max(torch.tensor(frame.select("x0", "x1").to_numpy())[None])
    y = scale_min_max(torch.tensor(frame["y"].to_numpy()).view(2, 40))
    expected_rules = reference["train_jgda"](
        shared_rules, specific_rules, x.reshape(2, 40, 2).float(), y.float(), settings
    )
    for actual, expected in zip(extract_rules(model), expected_rules, strict=True):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-4)


@pytest.mark.parametrize("method_name", DESCENT_METHODS)
def test_method_fits_three_units(method_name):
    model = fit_descent(make_tanh_fleet(), method_name)
    assert compute_min_r2(model, make_tanh_fleet(seed=1)) > 0.95


@pytest.mark.parametrize("method_name", DESCENT_METHODS)
def test_method_fits_forty_units(method_name):
    train, test = (make_tanh_fleet(unit_count=40, rows_per_unit=80, seed=seed) for seed in (0, 1))
    model = fit_descent(train, resolve_method(method_name, epochs=60))
    assert compute_min_r2(model, test) > 0.7


@pytest.mark.parametrize("method_name", DESCENT_METHODS)
def test_degenerate_tasks_do_not_degrade_other_tasks(method_name):
    """Unit 1 is constant, unit 2 has one row, unit 3 has three, and unit 4 has no value of `z`."""
    unit, row_index = pl.col("unit"), pl.int_range(pl.len()).over("unit")
    train = (
        make_tanh_fleet(unit_count=5)
        .filter((unit != 2) | (row_index < 1), (unit != 3) | (row_index < 3))
        .with_columns(y=pl.when(unit == 1).then(7.0).otherwise("y"))
        .with_columns(z=pl.when(unit != 4).then(1e9 - pl.col("y")))
    )
    test = make_tanh_fleet(unit_count=5, seed=1)
    model = fit_descent(train, method_name, ["y", "z"])
    with pytest.warns(mtl.MtlWarning, match="300 of 1,500 rows"):
        predictions = test.hstack(model.predict(test))

    regular_unit = test.filter(unit == 0).with_columns(z=1e9 - pl.col("y"))
    assert compute_min_r2(model, regular_unit) > 0.9
    assert predictions.filter(unit == 1)["y_pred"].unique().to_list() == [7.0]
    assert predictions["y_pred"].is_finite().all()
    assert (predictions["z_pred"].is_null() == (predictions["unit"] == 4)).all()


@pytest.mark.parametrize("method_name", ["jgda", "gradnorm", "single"])
def test_constant_target_is_predicted_exactly(method_name):
    frame = make_tanh_fleet(rows_per_unit=20).with_columns(y=3.5)
    assert fit_descent(frame, method_name).predict(frame)["y_pred"].unique().to_list() == [3.5]


@pytest.mark.parametrize("method_name", ["jgda", "single"])
def test_training_converges_with_eighty_features(method_name):
    train = make_tanh_fleet(unit_count=2, rows_per_unit=600, feature_count=80)
    test = make_tanh_fleet(unit_count=2, feature_count=80, seed=1)
    assert compute_min_r2(fit_descent(train, method_name), test) > 0.8


def test_out_of_range_target_values_are_excluded():
    train = replace_values(make_tanh_fleet(), "y", [5, 350, 700], [1e7, -1e12, 9e4])
    assert compute_min_r2(fit_descent(train), make_tanh_fleet(seed=1)) > 0.95


@pytest.mark.parametrize("surgery", ["jgda", "imtl-g", "gradnorm"])
def test_extreme_hyperparameters_give_finite_predictions(surgery):
    settings = mtl.Descent(surgery=surgery, learning_rate=1000, least_width=0.001, penalty=1000)
    frame = make_tanh_fleet()
    assert fit_descent(frame, settings).predict(frame)["y_pred"].is_finite().all()


def test_single_task_method_converts_shared_rules_to_specific_rules():
    settings = resolve_method("single", specific_rules={"0": 6, "1": 5}, shared_rules=1)
    assert (settings.specific_rules, settings.shared_rules) == ({"0": 7, "1": 6}, 0)
    model = fit_descent(make_tanh_fleet(unit_count=2), settings)
    assert len(model.arrays()["network.centres"]) == 13


def test_learning_rate_increases_when_error_decreases_and_vice_versa():
    settings = mtl.Descent(rate_change=0.1, rate_bounds=(1e-6, 1000))
    history = fit_descent(make_tanh_fleet(), settings).training.history
    errors = np.array([epoch.rmse for epoch in history])
    rates = np.array([epoch.task_rates for epoch in history])
    has_improved = errors[1:-1] < errors[:-2]
    assert has_improved.any() and not has_improved.all()
    np.testing.assert_allclose(rates[2:] / rates[1:-1], np.where(has_improved, 1.1, 0.9))


def test_fixed_rate_method_keeps_learning_rates_constant():
    model = fit_descent(make_tanh_fleet(), "jgda-fixed")
    history = model.training.history
    rates = {rate for epoch in history for rate in (epoch.global_rate, *epoch.task_rates)}
    assert rates == {model.method.learning_rate}


@pytest.mark.parametrize("method_name", ["jgda", "pcgrad", "gradvac", "gradnorm", "aligned"])
def test_model_depends_on_seed_but_not_on_thread_count(method_name):
    frame, settings = make_tanh_fleet(), resolve_method(method_name, epochs=10)
    try:
        mtl.set_threads(1)
        serial_model = fit_descent(frame, settings, seed=0)
        mtl.set_threads(2)
        parallel_model = fit_descent(frame, settings, seed=0)
        reseeded_model = fit_descent(frame, settings, seed=1)
    finally:
        mtl.set_threads(None)
    assert has_equal_arrays(serial_model, parallel_model)
    assert not has_equal_arrays(serial_model, reseeded_model)


def test_settings_round_trip_through_model_file(tmp_path):
    settings = mtl.Descent([1, 2, 3], 1, "mgda", 2, rate_bounds=[0.5, 2], least_width=0.1)
    fit_descent(make_tanh_fleet(), settings).save(tmp_path / "model.mtl")
    assert mtl.load(tmp_path / "model.mtl").method == settings


@pytest.mark.parametrize(
    "arguments",
    [
        {"specific_rules": -1},
        {"specific_rules": 2.5},
        {"specific_rules": "7"},
        {"specific_rules": 0, "shared_rules": 0},
        {"specific_rules": 511},
        {"shared_rules": True},
        {"surgery": "adam"},
        {"epochs": 0},
        {"batch_size": 0},
        {"learning_rate": 0},
        {"learning_rate": float("nan")},
        {"learning_rate": 10**400},
        {"penalty": -1},
        {"adaptive": "no"},
        {"least_width": 0},
        {"rate_change": 1},
        {"rate_smoothing": None},
        {"rate_bounds": 3},
        {"rate_bounds": (2, 3)},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_invalid_setting_raises_error_that_names_parameter(arguments):
    with pytest.raises(mtl.MtlError, match=next(iter(arguments))):
        mtl.Descent(**arguments)


@pytest.mark.parametrize(
    ("specific_rules", "message"), [([1, 2], "2 counts, expected 3"), ({0: 1, 1: 1}, 'unit "2"')]
)
def test_specific_rules_must_cover_every_unit(specific_rules, message):
    with pytest.raises(mtl.MtlError, match=message):
        fit_descent(make_tanh_fleet(), mtl.Descent(specific_rules))


@pytest.mark.parametrize(("method_name", "unit_count"), [("jgda", 2001), ("upgrad", 201)])
def test_task_limit_error_suggests_auto(method_name, unit_count):
    with pytest.raises(mtl.MtlError, match="Auto"):
        fit_descent(make_tanh_fleet(unit_count, rows_per_unit=1), method_name)


def test_progress_increases_monotonically_to_one():
    fractions = []
    fit_descent(make_tanh_fleet(), mtl.Descent(epochs=3000), progress=fractions.append)
    assert fractions == sorted(fractions)
    assert fractions[0] < 1 and fractions[-1] == 1


def test_sigint_interrupts_training_and_next_fit_succeeds():
    timer = threading.Timer(0, signal.raise_signal, [signal.SIGINT])

    def send_sigint_once(fraction):
        if fraction > 0 and timer.ident is None:
            timer.start()

    frame = make_tanh_fleet(rows_per_unit=20_000)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    start_time = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            fit_descent(frame, mtl.Descent(epochs=10**6), progress=send_sigint_once)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    # An uninterrupted fit takes hours, so this limit checks termination, not latency.
    assert time.monotonic() - start_time < 30
    assert compute_min_r2(fit_descent(make_tanh_fleet()), make_tanh_fleet(seed=1)) > 0.95
