"""The sample of rows that the report's charts are drawn from."""

from copy import replace
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

import polars as pl

from mtl import grey
from mtl.tabular.frames import Table, select_column
from mtl.tabular.metrics import TargetResiduals
from mtl.tabular.model import Model
from mtl.tabular.prediction import PredictOptions
from mtl.tabular.preprocessing import (
    TIME_KEY_COLUMN,
    build_training_set,
    drop_duplicate_rows,
    materialize_time_features,
)
from mtl.tabular.schema import ColumnRoles, mask_out_of_range
from mtl.tabular.training import Strata, compute_stratum_quota

# The NUL prefix prevents collisions with the user's column names.
_ROW_INDEX_COLUMN = "\0row"
_NEIGHBOUR_PREDICTION_COLUMN = "\0with neighbours"
_MAX_ROWS = 200_000
_MAX_CELLS = 4_000_000
# The square of a target of this magnitude is still finite.
_MAX_TARGET_MAGNITUDE = 1e150


class ReportPeriod(NamedTuple):
    """The first and last timestamps of a report's rows, in naive local time."""

    start: datetime
    end: datetime


class _TimeAxis(NamedTuple):
    label: str
    expression: pl.Expr | None
    """None if the rows have no order other than their position."""


@dataclass(frozen=True, kw_only=True)
class PlotSample:
    """A sample of a table, stratified by unit. Units with fewer rows than the quota keep all."""

    model: Model
    options: PredictOptions
    rows: pl.DataFrame
    """The columns of `ColumnRoles.clean_columns`, with null for out-of-range values."""
    keys: pl.DataFrame
    """The `unit` and `time` of each row."""
    time_label: str
    is_complete: bool
    """Whether the sample contains every row of the table."""

    @classmethod
    def from_table(
        cls, model: Model, table: Table, scores: pl.DataFrame, options: PredictOptions
    ) -> Self:
        """Sample `table` in one pass, using the row counts in `scores` from `Model.evaluate`."""
        precomputed_columns = {}
        if options.get("neighbours"):
            # The neighbours of a sampled row may not be sampled, so predict before sampling.
            predictor = model.get_predictor(**options).with_log()
            options = {**options, "neighbours": False}
            predictions = predictor.to_expression(predictor.resolve_input_columns(table))
            precomputed_columns = {_NEIGHBOUR_PREDICTION_COLUMN: predictions}
            table = table.with_frame(table.frame.with_columns(**precomputed_columns))
        model, table = materialize_time_features(model, table)
        targets = tuple(scores["target"].unique(maintain_order=True))
        roles = replace(model.schema.roles, targets=targets)
        columns, unit = roles.clean_columns(table), roles.unit_expression
        time_label, time = _find_time_axis(table, roles)
        table = drop_duplicate_rows(table, roles, columns, quiet=True)

        unit_scores = scores.drop_nulls("unit").group_by("unit")
        row_counts = dict(unit_scores.agg(pl.col("rows").max()).rows())
        max_row_count = min(_MAX_ROWS, _MAX_CELLS // len(columns))
        quota = compute_stratum_quota(list(row_counts.values()), max_row_count, min_quota=0)
        sampling_rate = Strata(unit, row_counts).compute_sampling_rate(quota).clip(upper_bound=1)
        masked_columns = mask_out_of_range(model.schema, model.core.get_encoding())
        for target in targets:
            values = select_column(target)
            masked_columns[target] = pl.when(values.abs() <= _MAX_TARGET_MAGNITUDE).then(values)

        time_columns = [] if time is None else [time.alias(TIME_KEY_COLUMN)]
        query = (
            table.frame.select(*columns, *precomputed_columns, *time_columns)
            .with_row_index(_ROW_INDEX_COLUMN)
            .filter(pl.col(_ROW_INDEX_COLUMN).hash() / 2.0**64 <= sampling_rate)
        )
        rows = table.collect(query.with_columns(masked_columns.values()))
        if time is None:
            # Estimate the position of each sampled row among all rows of its unit.
            position = pl.col(_ROW_INDEX_COLUMN).rank().over(unit) / sampling_rate
            rows = rows.with_columns(position.alias(TIME_KEY_COLUMN))
        return cls(
            model=model,
            options=options,
            rows=rows.drop(_ROW_INDEX_COLUMN, TIME_KEY_COLUMN),
            keys=rows.select(unit=unit, time=TIME_KEY_COLUMN),
            time_label=time_label,
            is_complete=sum(row_counts.values()) <= max_row_count,
        )

    def compute_time_range(self) -> ReportPeriod | None:
        """Return the period of the rows, or None if they have no timestamps."""
        times = self.keys["time"].drop_nulls().sort()
        if times.dtype == pl.Datetime and len(times):
            return ReportPeriod(times[0], times[-1])
        return None

    def compute_residuals(self, target: str, scores: pl.DataFrame) -> TargetResiduals:
        """Return the rows with both an actual and a predicted `target`, and its `scores`."""
        predictor = self.model.get_predictor(**self.options).with_log()
        predicted = predictor.predict_frame(self.rows)[f"{target}_pred"]
        precomputed = self.rows.get_column(_NEIGHBOUR_PREDICTION_COLUMN, default=None)
        if precomputed is not None:
            is_struct = precomputed.dtype == pl.Struct
            predicted = precomputed.struct.field(predicted.name) if is_struct else precomputed
        rows = self.keys.with_columns(actual=self.rows[target], predicted=predicted)
        return TargetResiduals(rows.drop_nulls(["actual", "predicted"]), scores)

    def compute_grades(self, target: str) -> pl.DataFrame | None:
        """Return the grey relational grades, or None without a feature or a complete row."""
        schema = self.model.schema
        # A target-encoded feature has too many levels for a chart.
        features = tuple(feature.name for feature in schema.features if not feature.effects)
        roles = replace(schema.roles, targets=(target,), features=features, time=())
        rows = self.rows.select(map(select_column, [*roles.input_columns, target])).drop_nulls()
        if not (features and rows.height):
            return None
        return grey.compute_grades(build_training_set(Table(rows.lazy()), roles))

    def list_fitted_units(self, target: str) -> list[str]:
        """Return the units that had training rows for `target`."""
        model = self.model
        row_counts = model.training.rows[model.targets.index(target) :: len(model.targets)]
        return [unit for unit, count in zip(model.units, row_counts, strict=True) if count]


def _find_time_axis(table: Table, roles: ColumnRoles) -> _TimeAxis:
    """Use the model's time columns, or else the table's only date or datetime column."""
    names = [name for name, dtype in table.dtypes.items() if dtype in (pl.Date, pl.Datetime)]
    if roles.time and table.has_columns(*roles.time):
        names = roles.resolve_columns(table, roles.time)
    elif len(names) != 1:
        return _TimeAxis("row of the unit", None)
    label, times = ", ".join(names), roles.parse_times(table, names)
    if times.datetime is None:
        return _TimeAxis(label, times.sort_key)
    return _TimeAxis(label, times.datetime.dt.replace_time_zone(None).dt.cast_time_unit("us"))
