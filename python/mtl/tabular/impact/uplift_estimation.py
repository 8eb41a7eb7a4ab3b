"""`mtl.uplift`: the effect of a change to one unit, with the other units as controls."""

from datetime import date
from typing import Any, Unpack

import polars as pl

from mtl.errors import MtlError
from mtl.tabular.events import NOISE_INTERVAL, collect_residuals, estimate_difference_in_differences
from mtl.tabular.frames import ProgressCallback, Table, as_table, format_label
from mtl.tabular.model import fit_training_set
from mtl.tabular.preprocessing import (
    TIME_KEY_COLUMN,
    ColumnNames,
    RoleArguments,
    TrainingSet,
    build_time_index,
    build_training_set,
    parse_timestamp,
    prepare_training_set,
)
from mtl.tabular.schema import TrainerConfig, build_unknown_label_error, resolve_method


def uplift(
    frame: Any,
    target: ColumnNames,
    *,
    unit: object,
    at: date | str,
    method: str | TrainerConfig = "auto",
    seed: int = 0,
    progress: ProgressCallback | None = None,
    **roles: Unpack[RoleArguments],
) -> pl.DataFrame:
    """Estimate the relative change in a unit's output, by difference in differences.

    A model of the rows before `at` adjusts for the features, and the other units adjust for
    everything else that the fleet shares. The interval comes from placebo dates on which nothing
    changed. Stops are excluded.

    Args:
        frame: The table, with rows before and after the change; see `mtl.fit`.
        target: The column to predict.
        unit: The label of the changed unit.
        at: The date or datetime of the change.
        method: The trainer; see `mtl.fit`.
        seed: The random seed.
        progress: A function that is called periodically with the completed fraction.
        **roles: The arguments of `mtl.fit` that describe the columns. `by` and `time` are
            required, and `objective` defaults to `"normal"`.

    Returns:
        One row with the `change`, and the `lower` and `upper` bound of its 95% confidence interval.
        All are fractions, so 0.02 is a gain of 2%.

    Raises:
        MtlError: If there are no datetimes, several targets or only one unit, `unit` is unknown, or
            it has too few rows before or after `at`.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> mtl.uplift(wind.train, **wind.fit, unit="R80711", at="2014-09-01").columns
        ['change', 'lower', 'upper']
    """
    table, config = as_table(frame), resolve_method(method)
    roles.setdefault("objective", "normal")
    full_set = prepare_training_set(table, target, **roles)
    full_set.emit_warnings()
    return estimate_uplift(table, full_set, unit, at, config, seed, progress)


def estimate_uplift(
    table: Table,
    full_set: TrainingSet,
    unit: object,
    change_time: date | str,
    method: TrainerConfig,
    seed: int,
    progress: ProgressCallback | None,
) -> pl.DataFrame:
    """Implement `uplift` for a `table` that has been validated as `full_set`."""
    roles, label, units = full_set.roles, format_label(unit), list(full_set.unit_row_counts)
    if roles.clock is None or not roles.clock.is_datetime:
        raise MtlError(
            f"uplift requires dates as its time, got time={list(roles.time) or None}. Name the "
            "date column with time= (--time)"
        )
    if len(roles.targets) > 1:
        raise MtlError(f"uplift requires one target, got {list(roles.targets)}")
    if len(units) < 2:
        raise MtlError(
            f"uplift requires at least two units, but {table.name} has only one. Name the unit "
            "column with by= (--by), and include units that were not changed"
        )
    if label not in units:
        raise build_unknown_label_error(f'unit "{label}"', units, "Pass one of them as unit")
    change_timestamp = parse_timestamp("at", change_time, roles.clock)
    time_key = build_time_index(table, roles).columns[-1]
    unit_rows = full_set.table.frame.filter(roles.unit_expression == label)
    time_range = unit_rows.select(first=pl.min(TIME_KEY_COLUMN), last=pl.max(TIME_KEY_COLUMN))
    first_timestamp, last_timestamp = full_set.table.collect(time_range).row(0)
    if not first_timestamp < change_timestamp < last_timestamp:
        direction = "before" if change_timestamp <= first_timestamp else "after"
        raise MtlError(
            f'unit "{label}" has no rows {direction} {change_time}, expected rows on both sides of '
            "at. Check at (--at), or pass more rows"
        )
    baseline_table = table.with_frame(table.frame.filter(time_key < change_timestamp))
    model = fit_training_set(build_training_set(baseline_table, roles), method, seed, progress)
    predictor = model.get_predictor(NOISE_INTERVAL, unknown="null")
    with collect_residuals(predictor, table, "uplift estimates") as (residuals,):
        unit_index = model.units.index(label)
        estimate = estimate_difference_in_differences(residuals, unit_index, change_timestamp)
    return pl.DataFrame([estimate._asdict()])
