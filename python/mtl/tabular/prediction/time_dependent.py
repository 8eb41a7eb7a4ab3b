"""Calls to the core that need timestamps: for time features, neighbours or forecasts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import polars as pl

from mtl import _native
from mtl.tabular.frames import to_numbers
from mtl.tabular.preprocessing import (
    TimeFeatureTransformer,
    Timestamps,
    compute_calendar_columns,
    parse_timestamps,
)
from mtl.tabular.schema import (
    Diagnostics,
    FittedModel,
    PredictionMode,
    PredictionResult,
    RuleExplanation,
)


class CallResult[Output](NamedTuple):
    """The `output` of a call to the core, with the arguments for `DiagnosticLog.add`."""

    output: Output
    diagnostics: Diagnostics | None
    fallback_counts: dict[str, int] | None = None


@dataclass(frozen=True)
class TimeDependentCall:
    """One call to the core for the rows of `columns`."""

    model: FittedModel
    mode: PredictionMode
    columns: Sequence[pl.Series]
    """The features and any unit, then the time columns, and then any targets."""
    time_start: int
    """The index of the first time column in `columns`."""
    row_indices: pl.Series | None = None
    """The rows to pass to the core, if the others only contribute to the EWMAs."""

    @cached_property
    def _timestamps(self) -> Timestamps:
        time_columns = self.columns[self.time_start : self._target_start]
        return parse_timestamps(time_columns, self.model.schema.roles)

    @property
    def _target_start(self) -> int:
        target_count = len(self.model.schema.targets) if self.mode.correction == "neighbours" else 0
        return len(self.columns) - target_count

    def call_native[Output: (PredictionResult, RuleExplanation)](
        self, function: Callable[[_native.FeatureBatch], Output], columns: Sequence[pl.Series]
    ) -> CallResult[Output]:
        """Call `function` with the features in `columns` and their time features."""
        model, inputs = self.model, columns[: self.time_start]
        if model.schema.time_config is None:
            return self._build_result(function(model.adapter.build_feature_batch(inputs)), 0)
        assert model.time_state is not None
        transformer = TimeFeatureTransformer(model.adapter, model.core.get_encoding())
        history = inputs if self.row_indices is None else self.columns[: self.time_start]
        time_features, _, short_history_count = transformer.transform(
            history, self._timestamps, model.time_state.ewma_states
        )
        if self.row_indices is not None:
            time_features = [values.gather(self.row_indices) for values in time_features]
            # The count covers all rows, and the core does not report which of them it includes.
            short_history_count = 0
        batch = model.adapter.build_feature_batch(self._insert_time_features(inputs, time_features))
        return self._build_result(function(batch), short_history_count)

    def predict(self, columns: Sequence[pl.Series]) -> CallResult[PredictionResult]:
        """Return the predictions that `mode` requests for the features in `columns`."""
        model, mode, schema = self.model, self.mode, self.model.schema
        if mode.correction:
            return self.call_native(self._predict_with_correction, columns)
        if schema.time_config and schema.time_config.ewma_features and model.time_state:
            calendar_columns = compute_calendar_columns(schema, self._timestamps)
            inputs = self._insert_time_features(columns[: self.time_start], calendar_columns)
            # This avoids materializing the EWMAs, but returns None unless rows are in time order.
            predictions = _native.predict_with_ewma(
                model.core,
                model.adapter.without_ewma.build_feature_batch(inputs),
                mode,
                self._timestamps.absolute,
                schema.time_config,
                len(schema.table_features),
                model.time_state.ewma_states,
            )
            if predictions:
                return self._build_result(predictions, predictions.short_history_count)
        return self.call_native(lambda batch: model.core.predict(batch, mode), columns)

    def _build_result[Output: (PredictionResult, RuleExplanation)](
        self, output: Output, short_history_count: int
    ) -> CallResult[Output]:
        counts = {
            "short_history": short_history_count,
            self.mode.correction or "": getattr(output, "uncorrected_count", 0),
        }
        fallback_counts = {reason: count for reason, count in counts.items() if count}
        return CallResult(output, self._map_to_table_columns(output.diagnostics), fallback_counts)

    def _insert_time_features(
        self, inputs: Sequence[pl.Series], time_features: Sequence[pl.Series]
    ) -> list[pl.Series]:
        feature_count = len(self.model.schema.table_features)
        return [*inputs[:feature_count], *time_features, *inputs[feature_count:]]

    def _predict_with_correction(self, batch: _native.FeatureBatch) -> PredictionResult:
        schema, targets = self.model.schema, None
        if self.mode.correction == "neighbours":
            target_columns = self.columns[self._target_start :]
            targets = [
                values.to_frame()
                .select(to_numbers(values.name, values.dtype, schema.roles.get_null_values(name)))
                .to_series()
                for name, values in zip(schema.targets, target_columns, strict=True)
            ]
        timestamps = self._timestamps.to_native(schema.clock)
        return _native.predict_with_correction(
            self.model.core, batch, self.mode, timestamps, targets
        )

    def _map_to_table_columns(self, diagnostics: Diagnostics | None) -> Diagnostics | None:
        """Reindex `diagnostics` by the table's features, then its unit, and then its time."""
        schema = self.model.schema
        if diagnostics is None or schema.time_config is None:
            return diagnostics
        table_feature_count, unit_column = len(schema.table_features), len(schema.features)

        def reindex_counts(counts: list[int]) -> list[int]:
            # An EWMA is missing only where its feature is, and the calendar where the time is.
            time_count = counts[unit_column - 1] if schema.roles.calendar else 0
            return [*counts[:table_feature_count], counts[unit_column], time_count]

        extrapolated_counts = diagnostics.extrapolated_by_column[:table_feature_count]
        if not (diagnostics.null_count or diagnostics.imputed_count or any(extrapolated_counts)):
            return None
        column = diagnostics.unknown_column
        return diagnostics._replace(
            null_causes={
                cause: reindex_counts(counts) for cause, counts in diagnostics.null_causes.items()
            },
            imputed_by_column=reindex_counts(diagnostics.imputed_by_column),
            extrapolated_by_column=extrapolated_counts,
            unknown_column=None if column is None else min(column, table_feature_count),
        )
