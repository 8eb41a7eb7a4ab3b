"""Models of the shared datasets. A model is immutable, so each `get_*` function fits only once."""

import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import polars as pl

import mtl
from support.datasets import FARM_ROLES, make_incomes, make_mixed_fleet, make_shop_sales
from support.event_datasets import PLANT_FIT_OPTIONS, make_plant
from support.time_series_datasets import SERIES_FIT_OPTIONS, make_hourly_fleet, select_days
from support.warning_capture import expect_column_warning, expect_row_warning

SAVED_MODEL_DIRECTORY = Path(__file__).parents[1] / "serialization" / "saved"

MIXED_METHODS = {
    "auto": mtl.Auto(rules=6),
    "constant": mtl.Auto(rules=6, linear=False),
    "descent": mtl.Descent(specific_rules=[2, 3, 4], shared_rules=1, epochs=10),
    "single": mtl.Descent(specific_rules=3, shared_rules=0, surgery="sum", epochs=10),
}


class ModelWithData(NamedTuple):
    model: mtl.Model
    frame: pl.DataFrame


def fit_farm(frame, target="power", **overrides):
    """Fit four rules to a `make_farm` table. `overrides` replace arguments of `mtl.fit`."""
    return mtl.fit(frame, target, **(FARM_ROLES | {"method": mtl.Auto(rules=4)} | overrides))


@cache
def get_mixed_model(method_name):
    """Return a two-target model of `make_mixed_fleet()`, for a key of `MIXED_METHODS`."""
    return mtl.fit(
        make_mixed_fleet(),
        ["flow", "heat"],
        by="unit",
        features=["load", "angle", "clock", "mode", "fixed"],
        circular={"angle": 360},
        method=MIXED_METHODS[method_name],
    )


def expect_untrained_task_warning(method_name, frame):
    """Return a context that expects the warning of `get_mixed_model(method_name)` on `frame`.

    Unit C has no training rows of `heat`. `Descent` predicts null for it, and `Auto` does not.
    """
    is_descent = isinstance(MIXED_METHODS[method_name], mtl.Descent)
    null_count = frame.filter(unit="C").height if is_descent else 0
    return expect_row_warning(null_count, frame.height, "unit")


@cache
def get_shop_model_with_data():
    """Return a model of `make_shop_sales()` with declared sentinels and target bounds."""
    frame = make_shop_sales()
    with expect_column_warning("shelf", "day"):
        model = mtl.fit(
            frame,
            "sales",
            by="shop",
            features=["shelf", "day", "promotion", "price"],
            categorical=["shelf"],
            null_values=[-0.1, {"day": 55, "shelf": 7}],
            bounds=(35, 105),
        )
    return ModelWithData(model, frame)


@cache
def get_income_model_with_data():
    """Return a model of `make_incomes()`, which log-transforms two of its features."""
    frame = make_incomes()
    model = mtl.fit(frame, "spent", by="town", features=["income", "profit", "visits"])
    return ModelWithData(model, frame)


@cache
def get_plant_model(kind="wind", units="ABCD"):
    """Return a normal-behaviour model of a fault-free `make_plant` table with seed 99."""
    frame = make_plant(kind, units, seed=99)
    with warnings.catch_warnings():
        # The outlier filter excludes one row of the four-unit "temperature" plant.
        warnings.filterwarnings("ignore", r"(?s)(?=.*outlier).*\b1 row\b", mtl.MtlWarning)
        return mtl.fit(frame, "y", objective="normal", **PLANT_FIT_OPTIONS)


@cache
def get_series_model_with_data():
    """Return a model with EWMA and calendar features, and 100 days of data with every component.

    The model is fitted to the first 70 days.
    """
    frame = make_hourly_fleet(lagged_std=4, daily_std=4, shared_std=2, persistent_std=1)
    train = select_days(frame, 0, 70)
    model = mtl.fit(train, "load", memory=True, calendar=True, **SERIES_FIT_OPTIONS)
    return ModelWithData(model, frame)
