"""The margin of error of a unit's difference from the median of the other units."""

import numpy as np
import polars as pl
import pytest

from mtl.tabular.metrics import TargetResiduals


# `median_variance` is the variance of the median of `unit_count - 1` standard normal values.
@pytest.mark.parametrize(("unit_count", "median_variance"), [(2, 1), (3, 0.5), (8, 0.21)])
def test_margin_is_two_standard_errors_under_white_noise(unit_count, median_variance):
    rows_per_unit = 2000
    frame = pl.DataFrame(
        {
            "unit": np.arange(unit_count).repeat(rows_per_unit).astype(str),
            "time": np.tile(np.arange(rows_per_unit), unit_count),
            "actual": np.random.default_rng(0).normal(size=unit_count * rows_per_unit),
            "predicted": 0.0,
        }
    )
    scores = frame.group_by("unit").agg(bias=-pl.mean("actual"), target=pl.lit("y"))
    margin = TargetResiduals(frame, scores).ranking["margin"].mean()
    standard_error = np.sqrt((1 + median_variance) / rows_per_unit)
    assert margin == pytest.approx(2 * standard_error, rel=0.2)
