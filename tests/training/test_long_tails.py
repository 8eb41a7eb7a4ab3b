"""The log transform of features that span several orders of magnitude."""

import numpy as np
import polars as pl
import pytest
from support.metrics import compute_model_rmse, compute_rmse
from support.model_fixtures import get_income_model_with_data

import mtl


def get_input_transforms(model):
    return [condition["input"] for condition in model.rules()["premise"][0]]


def make_noisy_table(z, truth):
    """Return the feature `z` and the target `y`, which is `truth` plus 10% noise."""
    noise = np.random.default_rng(1).normal(0, 0.1 * truth.std(), len(z))
    return pl.DataFrame({"z": z, "truth": truth, "y": truth + noise})


def test_only_features_with_logarithmic_effect_are_transformed():
    model, frame = get_income_model_with_data()
    assert get_input_transforms(model) == ["symlog", "symlog", "value"]
    assert compute_model_rmse(model, frame, "truth") < 0.15


def test_linear_effect_of_long_tailed_feature_is_extrapolated_linearly():
    z = np.random.default_rng(0).lognormal(0, 1.5, 3000)
    model = mtl.fit(make_noisy_table(z, truth=2 * z), "y", features=["z"])
    assert get_input_transforms(model) == ["value"]
    prediction = model.predict(pl.DataFrame({"z": [1.5 * z.max()]})).item()
    assert prediction == pytest.approx(3 * z.max(), rel=0.05)


@pytest.mark.parametrize("max_rows", [1000, 10_000], ids=["streamed", "in_memory"])
def test_logarithmic_effect_of_counts_with_zeros_and_nulls(limit_training_sample, max_rows):
    limit_training_sample(max_rows)
    z = np.random.default_rng(0).lognormal(1, 2.5, 3000).astype(int)
    frame = make_noisy_table(z, truth=np.log1p(z)).with_columns(other=pl.int_range(3000) % 7)
    train = frame.with_columns(pl.when(pl.int_range(3000) % 10 > 0).then("z"))
    with pytest.warns(mtl.MtlWarning, match='"z" .* 300 rows'):
        model = mtl.fit(train, "y", features=["z", "other"])
    assert compute_model_rmse(model, frame, "truth") < 0.08


def test_log_transform_is_saved_and_applied_to_adapted_unit(tmp_path):
    model, frame = get_income_model_with_data()
    model.save(tmp_path / "model.mtl")
    assert mtl.load(tmp_path / "model.mtl").predict(frame).equals(model.predict(frame))
    new_unit = frame.with_columns(pl.col("truth", "spent") + 5, town=9)
    assert compute_model_rmse(model.adapt(new_unit.head(300)), new_unit, "truth") < 0.25


def test_feature_contribution_is_centred_on_training_distribution():
    model, frame = get_income_model_with_data()
    contributions = model.explain(frame, by="feature")
    true_effect = 3 * frame["income"].log()
    assert (contributions["income"] - (true_effect - true_effect.mean())).abs().mean() < 0.2


def test_summary_uses_log_transformed_features():
    model, frame = get_income_model_with_data()
    summary = model.summary()
    assert "symlog(income/" in str(summary)
    assert "ln(1 + |x|)" in str(summary)
    assert summary.fidelity > 0.99
    assert compute_rmse(frame["truth"], summary.predict(frame).to_series()) < 0.3
