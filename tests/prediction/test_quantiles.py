"""Every interface that accepts `interval` also accepts `quantiles`."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import norm
from sklearn.metrics import mean_pinball_loss
from support.cli_runner import run_cli
from support.datasets import FARM_FIT_FLAGS, make_farm

import mtl

QUANTILE_LEVELS = [0.025, 0.1, 0.5, 0.9]
QUANTILE_COLUMNS = ["y_q2.5", "y_q10", "y_q50", "y_q90"]


def make_skewed_frame(seed):
    """Return rows with exponential noise whose scale increases with `x`."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 4, 8000)
    return pl.DataFrame({"x": x, "y": 10 * x + (1 + x) * rng.exponential(size=len(x))})


@pytest.fixture(scope="module")
def skewed_model():
    return mtl.fit(make_skewed_frame(0), "y", method=mtl.Auto(rules=3))


def test_quantiles_are_calibrated_on_skewed_target(skewed_model):
    frame = make_skewed_frame(1)
    predictions = skewed_model.predict(frame, quantiles=QUANTILE_LEVELS)
    assert predictions.columns == ["y_pred", *QUANTILE_COLUMNS]
    fractions_below = [(frame["y"] < predictions[column]).mean() for column in QUANTILE_COLUMNS]
    assert fractions_below == pytest.approx(QUANTILE_LEVELS, abs=0.015)


def test_quantiles_never_cross(any_model, frame):
    predictions = any_model.predict(frame, quantiles=np.linspace(0.001, 0.999, 41))
    quantiles = predictions.select("^power_q.*$").to_numpy()
    assert quantiles.shape == (frame.height, 41)
    assert (np.diff(quantiles) >= 0).all()


def test_all_interfaces_return_identical_quantiles(skewed_model):
    frame = make_skewed_frame(1).head(200)
    options = {"interval": 0.8, "quantiles": QUANTILE_LEVELS}
    expected = skewed_model.predict(frame, **options)
    assert expected.columns == ["y_pred", "y_lower", "y_upper", *QUANTILE_COLUMNS]
    assert np.isfinite(expected.to_numpy()).all()
    assert frame.select(skewed_model.expr(**options)).unnest("y_pred").equals(expected)
    assert skewed_model.predict(frame.lazy(), **options).equals(expected)
    assert_array_equal(skewed_model.predict_array(frame[["x"]].to_numpy(), **options), expected)


def test_evaluate_matches_sklearn_pinball_loss(skewed_model):
    frame = make_skewed_frame(1)
    predictions = skewed_model.predict(frame, quantiles=QUANTILE_LEVELS)
    losses = [
        mean_pinball_loss(frame["y"], predictions[column], alpha=level)
        for column, level in zip(QUANTILE_COLUMNS, QUANTILE_LEVELS, strict=True)
    ]
    scores = skewed_model.evaluate(frame, interval=0.9, quantiles=QUANTILE_LEVELS)
    assert scores["pinball"].item() == pytest.approx(np.mean(losses))
    assert scores["coverage"].item() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("quantiles", [[10, 90], [0.0], [float("nan")], "0.5", [None]])
def test_quantile_outside_open_unit_interval_raises(skewed_model, quantiles):
    with pytest.raises(mtl.MtlError, match="between 0 and 1"):
        skewed_model.predict(make_skewed_frame(1), quantiles=quantiles)


def test_cli_accepts_quantiles(tmp_path):
    data_path, model_path = tmp_path / "farm.csv", tmp_path / "farm.mtl"
    make_farm().write_csv(data_path)
    flags = ("--quantiles", "0.1,0.9")
    report = run_cli("fit", data_path, *FARM_FIT_FLAGS, *flags, "--out", model_path, "--json")
    # The lower bound is the loss of the exact 0.1 and 0.9 quantiles of the farm's normal noise.
    optimal_loss = 10 * norm.pdf(norm.ppf(0.9))
    losses = [task["pinball"] for task in report.parse_json()["tasks"]]
    assert len(losses) == 2
    assert all(optimal_loss < loss < 4 for loss in losses)
    predictions = run_cli("predict", model_path, data_path, *flags).parse_csv()
    assert predictions.columns[-2:] == ["power_q10", "power_q90"]
    assert "pinball" in run_cli("evaluate", model_path, data_path, *flags).stdout
    result = run_cli("predict", model_path, data_path, "--quantiles", "low")
    assert "0.1,0.9" in result.get_error_message()
