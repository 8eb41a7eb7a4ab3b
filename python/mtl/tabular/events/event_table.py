"""The table that `Model.events` returns, and its aggregation."""

from datetime import date, timedelta

import numpy as np
import polars as pl

from mtl.errors import MtlError, emit_warning
from mtl.formatting import format_count
from mtl.tabular.events.anomalous_intervals import EVENT_KINDS
from mtl.tabular.events.detection import Z_SCORE_95, detect_events
from mtl.tabular.events.residual_store import NOISE_INTERVAL, ResidualStore, collect_residuals
from mtl.tabular.frames import Table, sort_naturally
from mtl.tabular.metrics import parse_rate_period
from mtl.tabular.prediction import PredictOptions, Predictor
from mtl.tabular.preprocessing import parse_timestamp
from mtl.tabular.schema import Clock, FittedModel, Float64Array

# The columns of the batches of `detect_events`.
_INTEGER_COLUMNS = ("unit", "kind", "start", "end", "rows")
_FLOAT_COLUMNS = ("expected", "actual", "standard_error", "unestimated_rows")


def list_events(
    model: FittedModel,
    table: Table,
    per: str | timedelta | None,
    since: str | date | None,
    options: PredictOptions,
) -> pl.DataFrame:
    """Return one row per event in `table`. `Model.events` documents the arguments and columns."""
    if (objective := model.training.objective) != "normal":
        raise MtlError(
            f'events need a model of normal operation, but this model has objective="{objective}", '
            'so its predictions include losses. Fit it with objective="normal" '
            "(--objective normal) and the default method"
        )
    rate_period = None if per is None else parse_rate_period(per)
    if since is not None:
        # Validate `since` before the table is read. Its time zone is only available afterwards.
        parse_timestamp("since", since, Clock(is_datetime=True))

    predictor = Predictor.from_options(model, NOISE_INTERVAL, options)
    with collect_residuals(predictor, table, "events") as stores:
        coverage = stores[0].coverage
        events = pl.concat([_detect_target_events(model, store, rate_period) for store in stores])

    if since is not None:
        since_timestamp = parse_timestamp("since", since, coverage.clock)
        events = events.filter(pl.col("end") > since_timestamp)
        if since_timestamp > coverage.max_timestamp:
            emit_warning(
                f"{table.name} has no row since {since}, so no later event can be detected"
            )
    if unestimated_row_count := round(events["unestimated_rows"].sum()):
        emit_warning(
            f"the expected value of {format_count(unestimated_row_count, 'row')} without data "
            "cannot be estimated, because no other unit has data at those timestamps. They are "
            "excluded from the shortfall"
        )

    unit_labels = coverage.unit_index.labels
    return events.select(
        pl.lit(pl.Series(unit_labels)).gather("unit").alias("unit"),
        "target",
        pl.lit(pl.Series([None, *EVENT_KINDS])).gather("kind").alias("kind"),
        pl.col("start", "end").cast(pl.Datetime("us", coverage.clock.time_zone)),
        "rows",
        "expected",
        "actual",
        shortfall=pl.col("expected") - pl.col("actual"),
        margin=Z_SCORE_95 * pl.col("standard_error"),
    ).sort(
        "start",
        pl.col("unit").cast(pl.Enum(sort_naturally(unit_labels))),
        pl.col("target").cast(pl.Enum(model.schema.targets)),
        "kind",
    )


def aggregate_events(events: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """Return the event count and the total shortfall of each group of `keys`.

    The total is null if no event of the group has a shortfall.
    """
    shortfall = pl.col("shortfall")
    sorted_events = events.sort(pl.col("kind").cast(pl.Enum(EVENT_KINDS)), maintain_order=True)
    return sorted_events.group_by(keys, maintain_order=True).agg(
        events=pl.len(), shortfall=pl.when(shortfall.count() > 0).then(shortfall.sum())
    )


def _detect_target_events(
    model: FittedModel, store: ResidualStore, rate_period: float | None
) -> pl.DataFrame:
    """Return the events of one target, with units, kinds and timestamps as integers."""
    batches = list(detect_events(store, _get_training_row_counts(model, store), rate_period))
    # A batch may hold a scalar for a constant column, or omit a column of zeros. The leading empty
    # list keeps the concatenation valid when there is no batch.
    columns = {
        name: np.concatenate(
            [[], *(np.broadcast_to(batch.get(name, 0), len(batch["unit"])) for batch in batches)]
        )
        for name in (*_INTEGER_COLUMNS, *_FLOAT_COLUMNS)
    }
    return (
        pl.DataFrame(columns, nan_to_null=True)
        .select(pl.col(*_INTEGER_COLUMNS).round().cast(pl.Int64), *_FLOAT_COLUMNS)
        .with_columns(target=pl.lit(store.target))
    )


def _get_training_row_counts(model: FittedModel, store: ResidualStore) -> Float64Array:
    """Return each unit's training row count. An unknown unit gets the mean over all tasks."""
    targets = model.schema.targets
    task_row_counts = np.reshape(model.training.rows, (-1, len(targets)))
    row_counts = np.full(len(store.coverage.unit_index.labels), task_row_counts.mean())
    row_counts[: len(task_row_counts)] = task_row_counts[:, targets.index(store.target)]
    return row_counts
