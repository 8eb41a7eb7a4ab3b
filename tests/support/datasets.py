"""Seeded synthetic tables. Test thresholds depend on their exact values."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

FARM_ROLES = {"by": "turbine", "time": "time", "features": ["speed", "temperature"]}
FARM_FIT_FLAGS = ("--target", "power", "--by", "turbine", "--time", "time", "--rules", "4")

# One label is short, one is too long to be inlined in an Arrow string view, one is not ASCII, and
# one is numeric with a leading zero.
INTERLEAVED_UNITS = ("A", "north-sea-turbine-17", "Øst ☀", "07")
INTERLEAVED_FEATURES = ["speed", "direction", "load"]
INTERLEAVED_ROLES = {
    "by": "unit",
    "features": INTERLEAVED_FEATURES,
    "circular": {"direction": 360},
    "null_values": [-999],
}


def make_farm(rows_per_unit=200, units=("A", "B"), seed=0):
    """Return hourly turbine rows. The noise in `power` has a standard deviation of 10."""
    rng = np.random.default_rng(seed)
    row_count = rows_per_unit * len(units)
    speed = rng.uniform(0, 15, row_count)
    temperature = rng.normal(12, 6, row_count)
    power = 2000 / (1 + np.exp(8 - speed)) - 3 * temperature + rng.normal(0, 10, row_count)
    timestamps = [datetime(2024, 1, 1) + timedelta(hours=hour) for hour in range(rows_per_unit)]
    return pl.DataFrame(
        {
            "turbine": [unit for unit in units for _ in timestamps],
            "time": timestamps * len(units),
            "speed": speed,
            "temperature": temperature,
            "power": power,
        }
    )


def make_interleaved_fleet(row_count, seed=0, units=INTERLEAVED_UNITS):
    """Return rows with the targets `power` and `heat`, whose units are in random order."""
    rng = np.random.default_rng(seed)
    unit_indices = rng.integers(len(units), size=row_count)
    # Multiples of 0.25 are exact in every float type and in Decimal.
    speed = rng.integers(60, size=row_count) / 4
    direction = rng.integers(360, size=row_count) * 1.0
    load = rng.integers(100, size=row_count) * 1.0
    power = (100 + 10 * unit_indices) / (1 + np.exp(7 - speed)) + 5 * np.sin(np.radians(direction))
    return pl.DataFrame(
        {
            "unit": pl.Series(units)[unit_indices],
            "speed": speed,
            "direction": direction,
            "load": load,
            "power": power + rng.normal(size=row_count),
            "heat": 0.3 * load + speed + rng.normal(size=row_count),
        }
    )


def to_feature_array(frame, dtype=np.float64):
    """Return the features of a `make_interleaved_fleet` table as a C-contiguous array."""
    return frame.select(INTERLEAVED_FEATURES).to_numpy(order="c").astype(dtype)


def make_mixed_fleet(row_count=900, seed=0):
    """Return rows with numeric, circular, large-offset, categorical and constant features.

    The scale of the target `flow` differs by a factor of 100 between units. The target `heat` is
    missing for unit C.
    """
    rng = np.random.default_rng(seed)
    load = rng.uniform(0, 10, row_count)
    angle = rng.uniform(0, 360, row_count)
    clock = 1e9 + rng.normal(0, 50, row_count)
    mode = rng.choice(["eco", "boost", "idle"], row_count)
    unit = np.resize(["A", "B", "C"], row_count)
    unit_scale = np.resize([1, 10, 100], row_count)
    flow = (20 + load**2 + 15 * np.cos(np.radians(angle - 230))) * unit_scale
    heat = 5 * np.abs(load - 5) + 20 * (mode == "boost") + (clock - 1e9) / 25
    return pl.DataFrame(
        {
            "unit": unit,
            "load": load,
            "angle": angle,
            "clock": clock,
            "mode": mode,
            "fixed": np.full(row_count, 7.0),
            "flow": flow * rng.normal(1, 0.02, row_count),
            "heat": np.where(unit == "C", np.nan, heat + rng.normal(0, 0.5, row_count)),
        }
    )


def make_shop_sales():
    """Return rows with numeric units, a 50-level category, a Boolean and a spike on day 17."""
    rng = np.random.default_rng(0)
    row_count = 3000
    shelf = rng.integers(50, size=row_count)
    day = rng.integers(100, size=row_count)
    promotion = rng.random(row_count) < 0.3
    price = rng.uniform(0, 60, row_count).astype(np.float32)
    sales = 60 + 5 * np.sin(shelf) + 9 * promotion - price / 2 + 40 * (day == 17)
    return pl.DataFrame(
        {
            "shop": np.resize([1.0, 2.0, 2.5], row_count),
            "shelf": shelf,
            "day": day,
            "promotion": promotion,
            "price": price,
            "sales": sales + rng.normal(size=row_count),
        }
    )


def make_incomes():
    """Return heavy-tailed features. `truth` is the target `spent` without its noise.

    The target is logarithmic in `income` and `profit`, and linear in `visits`.
    """
    rng = np.random.default_rng(0)
    row_count = 3000
    income, visits = rng.lognormal(8, 2.5, (2, row_count))
    profit = rng.standard_cauchy(row_count)
    truth = 3 * np.log(income) + 2 * np.arcsinh(profit) + visits / visits.std()
    return pl.DataFrame(
        {
            "town": np.arange(row_count) % 3,
            "income": income,
            "profit": profit,
            "visits": visits,
            "truth": truth,
            "spent": truth + rng.normal(0, 0.3, row_count),
        }
    )


def replace_values(frame, column, row_indices, value):
    """Return a copy of `frame` in which `column` equals `value` at `row_indices`."""
    return frame.with_columns(frame[column].clone().scatter(list(row_indices), value))


def shuffle_rows(frame):
    """Return `frame` in a random row order, and the indices that restore the original order."""
    permutation = np.random.default_rng(1).permutation(frame.height)
    return frame[permutation], permutation.argsort()
