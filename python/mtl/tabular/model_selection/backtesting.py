"""`mtl.backtest`: rolling-origin evaluation of forecasts, with an update after each period."""

import math
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import batched, pairwise
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames import ProgressCallback, Table, as_table
from mtl.tabular.metrics import MetricAccumulator
from mtl.tabular.model import Model, fit_training_set
from mtl.tabular.model_selection.forecast_origins import compute_horizons, compute_origins
from mtl.tabular.model_selection.seasonal_naive import forecast_seasonal_naive
from mtl.tabular.prediction import (
    DiagnosticLog,
    PredictOptions,
    Predictor,
    check_interval,
    check_quantiles,
)
from mtl.tabular.preprocessing import (
    TIME_KEY_COLUMN,
    ColumnNames,
    RoleArguments,
    TrainingSet,
    build_training_set,
    check_sentinels,
    drop_duplicate_rows,
    is_usable,
    materialize_time_features,
    prepare_columns,
    prepare_training_set,
    to_time_series,
)
from mtl.tabular.schema import Auto, ColumnRoles, Float64Array, TrainerConfig, resolve_method
from mtl.tabular.training import (
    UpdateLog,
    apply_updates,
    check_available_memory,
    mask_target_sentinels,
)

_MAX_HORIZON_GROUPS = 24
# The approximate fraction of the work that the initial fit takes, for progress reports.
_FIT_FRACTION = 0.4


@dataclass(frozen=True)
class Backtest:
    """The `rows` that `mtl.backtest` returns, and the data that is needed to score them."""

    rows: pl.DataFrame
    actual: pl.DataFrame
    """The target columns of `rows`, as Float64."""
    output_columns: list[str]
    quantiles: tuple[float, ...]

    def compute_scores(self) -> pl.DataFrame:
        """Return the errors of the model and of the naive forecast, by target and `horizon`.

        Both are scored on the same rows. Many horizons are binned, and each bin is labelled with
        its last horizon. A null horizon pools all of them.
        """
        horizons, targets = self.rows["horizon"], self.actual.columns
        bin_width = math.ceil(horizons.to_numpy().max() / _MAX_HORIZON_GROUPS)
        binned_horizons = (horizons + bin_width - 1) // bin_width * bin_width
        outputs_per_target, frames = len(self.output_columns) // len(targets), []
        output_names = batched(self.output_columns, outputs_per_target, strict=True)
        for target, names in zip(targets, output_names, strict=True):
            outputs, naive = self.rows.select(names).get_columns(), self.rows[f"{target}_naive"]
            actual = self.actual[target].set(naive.is_null() | outputs[0].is_null(), None)
            for group_key in (binned_horizons, horizons.clear(len(horizons))):
                keys = group_key.to_frame("horizon")
                model_metrics, naive_metrics = (
                    MetricAccumulator(self.quantiles),
                    MetricAccumulator(),
                )
                model_metrics.add(keys, actual, outputs)
                naive_metrics.add(keys, actual, [naive])
                scores = model_metrics.to_frame().with_columns(
                    naive_rmse=naive_metrics.to_frame()["rmse"], target=pl.lit(target)
                )
                frames.append(scores.sort("horizon"))
        leading = ["target", "horizon", "rows", "rmse", "naive_rmse"]
        return pl.concat(frames).select(*leading, pl.exclude(*leading, "r2", "actual", "predicted"))


class _SortedRows(NamedTuple):
    """The deduplicated rows that have a timestamp, sorted by time and unit."""

    original: pl.DataFrame
    """With the table's columns."""
    prepared: pl.DataFrame
    row_indices: pl.Series
    """The index of each row before sorting."""


def backtest(
    frame: Any,
    target: ColumnNames,
    *,
    start: date | str | float,
    every: str | timedelta | float = "1d",
    interval: float | None = None,
    quantiles: float | Sequence[float] | None = None,
    missing: Literal["null", "infer"] | Sequence[str] = "null",
    method: str | TrainerConfig = "auto",
    seed: int = 0,
    progress: ProgressCallback | None = None,
    **roles: Unpack[RoleArguments],
) -> pl.DataFrame:
    """Simulate a model in production, which alternates between forecasts and updates.

    A model is fitted to the rows before `start`. It then forecasts each period, and is updated with
    that period's rows.

    Args:
        frame: The table; see `mtl.fit`.
        target: The column to predict, or a list of them.
        start: The first forecast origin: a date or datetime, or a number if the time is a counter.
        every: The period length, such as `"6h"` or `"1w"`, or a number if the time is a counter.
        interval: The coverage of prediction intervals, such as 0.9.
        quantiles: The probabilities of predictive quantiles.
        missing: The treatment of missing feature values; see `Model`.
        method: `"auto"`, or an instance of `Auto`.
        seed: The random seed.
        progress: A function that is called periodically with the completed fraction.
        **roles: The arguments of `mtl.fit` that describe the columns. `time` is required.

    Returns:
        The rows from `start` on, followed by the columns of `Model.forecast`, each row's forecast
        `origin`, its `horizon` in sampling intervals, and the seasonal naive forecast
        `<target>_naive`.

    Raises:
        MtlError: If `time` is missing, `start` is outside the table's period, `every` is invalid,
            `method` is not `Auto`, or the table already has one of the added columns.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> rows = mtl.backtest(wind.train, **wind.fit, start="2014-12-30", every="1d")
        >>> rows.columns[-4:]
        ['power_pred', 'origin', 'horizon', 'power_naive']
    """
    table, config = as_table(frame), resolve_method(method)
    training_set = prepare_training_set(table, target, **roles)
    training_set.emit_warnings()
    options: PredictOptions = {"quantiles": quantiles, "missing": missing}
    result = run_backtest(
        table, training_set, start, every, config, seed, interval, options, progress
    )
    return result.rows


def run_backtest(
    table: Table,
    training_set: TrainingSet,
    start: date | str | float,
    every: str | timedelta | float,
    method: TrainerConfig,
    seed: int,
    interval: float | None,
    options: PredictOptions,
    progress: ProgressCallback | None,
) -> Backtest:
    """Implement `backtest` for a `table` that has been validated as `training_set`."""
    roles, report_progress = training_set.roles, progress or (lambda _: None)
    quantiles = check_quantiles(options.get("quantiles"))
    check_interval(interval)
    if roles.clock is None:
        raise MtlError(
            f"a backtest requires datetimes or a single counter as its time, got time="
            f"{list(roles.time) or None}. Name the column with time= (--time)"
        )
    if not isinstance(method, Auto):
        raise MtlError(
            f'a backtest updates its model, so method must be "auto" (mtl.Auto), got {method.title}'
        )
    check_available_memory(
        training_set.schema, training_set.total_row_count, "a backtest", "Pass fewer rows"
    )
    original_rows, rows, row_indices = _sort_rows(table, roles)
    timestamps = rows[TIME_KEY_COLUMN].to_numpy()
    origins = compute_origins(timestamps, roles.clock, start, every)
    # The later rows are scored against, so they get the same sentinel checks as training rows.
    check_sentinels(Table(rows.lazy()), roles.numeric_columns, roles.parse_options, roles.targets)
    training_set, rows = mask_target_sentinels(training_set, rows)
    test_start = int(timestamps.searchsorted(origins[0]))
    initial_table = replace(
        table.with_frame(original_rows[:test_start].lazy()), is_deduplicated=True
    )
    initial_set = build_training_set(initial_table, training_set.roles)
    model = fit_training_set(
        initial_set, method, seed, lambda fraction: report_progress(_FIT_FRACTION * fraction)
    )
    options = {"unknown": "fleet", **options}
    output_columns = Predictor.from_options(model, interval, options, forecast=True).output_columns
    naive_columns = (f"{target}_naive" for target in roles.targets)
    for name in [*output_columns, "origin", "horizon", *naive_columns]:
        if name in table.dtypes:
            raise MtlError(
                f'{table.name} already has a column "{name}", which the backtest would replace. '
                "Rename or remove it"
            )

    test_rows = rows[test_start:]
    forecasts = _forecast_periods(model, test_rows, origins, interval, options, report_progress)
    sampling_interval = model.core.get_sampling_interval() or 1.0
    row_origins = np.concatenate([[-np.inf], origins])[origins.searchsorted(timestamps, "right")]
    naive_forecasts = forecast_seasonal_naive(rows, row_origins, model.schema, sampling_interval)
    test_units, test_origins = roles.get_unit_labels(test_rows), row_origins[test_start:]
    forecasts = forecasts.with_columns(
        to_time_series(test_origins, roles.clock).alias("origin"),
        compute_horizons(test_units, timestamps[test_start:], test_origins, sampling_interval),
        *(values[test_start:] for values in naive_forecasts),
    )
    table_order = row_indices[test_start:].arg_sort()
    actual = pl.DataFrame([test_rows.get_column(target) for target in roles.targets])
    result_rows = original_rows[test_start:].hstack(forecasts)
    return Backtest(result_rows[table_order], actual[table_order], output_columns, quantiles)


def _sort_rows(table: Table, roles: ColumnRoles) -> _SortedRows:
    columns, time_index = prepare_columns(table, roles)
    times = time_index.times if time_index else None
    original = drop_duplicate_rows(table, roles, columns, times, quiet=True).collect()
    prepared = original.lazy().select(columns).collect()
    keys = [pl.col(TIME_KEY_COLUMN), *([] if roles.by is None else [roles.unit_expression])]
    order = prepared.select(pl.arg_sort_by(keys, nulls_last=True, maintain_order=True)).to_series()
    order = order.head(prepared[TIME_KEY_COLUMN].count())
    return _SortedRows(original[order], prepared[order], order)


def _forecast_periods(
    model: Model,
    rows: pl.DataFrame,
    origins: Float64Array,
    interval: float | None,
    options: PredictOptions,
    report_progress: ProgressCallback,
) -> pl.DataFrame:
    """Forecast prepared `rows` in time order, updating `model` after each period."""
    predictor = Predictor.from_options(model, interval, options, forecast=True)
    update_log = UpdateLog(model)
    roles = replace(model.schema.roles, weight=model.training.weight)
    usable_mask = rows.select(is_usable(roles, roles.targets)).to_series()
    # Updates do not change the time features, so they are computed once for all periods.
    model, table = materialize_time_features(model, Table(rows.lazy()))
    rows, predictor = table.collect(), replace(predictor, log=DiagnosticLog(model.schema.roles))
    input_names, frames = [*model.schema.roles.input_columns, TIME_KEY_COLUMN], []
    period_starts = np.unique(rows[TIME_KEY_COLUMN].to_numpy().searchsorted(origins)).tolist()
    for start, end in pairwise([*period_starts, rows.height]):
        period_rows = rows[start:end]
        predictor = replace(
            predictor, adapter=model.adapter, core=model.core, time_dependent_model=model
        )
        outputs = predictor.predict_columns(list(map(period_rows.get_column, input_names)))
        frames.append(pl.DataFrame(outputs))
        if end < rows.height:
            model = apply_updates(model, period_rows.filter(usable_mask[start:end]), update_log)
        report_progress(_FIT_FRACTION + (1 - _FIT_FRACTION) * end / rows.height)
    predictor.emit_warnings()
    update_log.emit_warnings(model)
    return pl.concat(frames)
