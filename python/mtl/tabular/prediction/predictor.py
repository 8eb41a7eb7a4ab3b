"""Prediction for a frame, for a Polars expression and for an array."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import polars as pl

from mtl import _native
from mtl.errors import MtlError, emit_warning
from mtl.tabular.frames import (
    Table,
    as_table,
    check_numbers,
    format_label,
    select_column,
    to_labels,
    to_numbers,
)
from mtl.tabular.prediction.diagnostics import DiagnosticLog
from mtl.tabular.prediction.options import PredictOptions, get_unknown_label_hint, resolve_mode
from mtl.tabular.prediction.quantile_levels import format_quantile_suffix
from mtl.tabular.prediction.time_dependent import CallResult, TimeDependentCall
from mtl.tabular.prediction.unseen_sentinels import find_unseen_sentinels
from mtl.tabular.preprocessing import TIME_KEY_COLUMN, get_time_columns
from mtl.tabular.schema import (
    Diagnostics,
    FittedModel,
    Float64Array,
    FloatMatrix,
    NativeAdapter,
    PredictionMode,
    PredictionResult,
    RuleExplanation,
    Schema,
    as_matrix,
    build_array_batch,
    build_unknown_label_error,
    mask_sentinels,
)

# Polars processes batches of up to this size in parallel, so more threads would oversubscribe the
# cores. A larger batch is a whole column, during which Polars' other threads are idle.
_MAX_MORSEL_ROWS = 250_000
_STRUCT_COLUMN = "\0predictions"
# Replaces a sentinel that the core does not detect, so that it is counted as out of range.
_OUT_OF_RANGE_VALUE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Predictor:
    """A model together with the validated options of one call."""

    adapter: NativeAdapter
    core: _native.NativeModel
    mode: PredictionMode
    unknown_label_hint: str | None = None
    """The remedy in the error for an unknown label, or None if such a label is not an error."""
    log: DiagnosticLog | None = None
    """The log that accumulates diagnostics. Without one, each batch emits its own warnings."""
    time_dependent_model: FittedModel | None = None
    """The model, if the call requires the time columns."""

    @classmethod
    def from_options(
        cls, model: FittedModel, interval: Any, options: PredictOptions, *, forecast: bool = False
    ) -> Self:
        """Validate `interval` and `options`, and return the predictor for `model`."""
        mode = resolve_mode(model, interval, options, forecast=forecast)
        return cls(
            model.adapter,
            model.core,
            mode,
            get_unknown_label_hint(model, options),
            time_dependent_model=model if mode.correction or model.schema.time_config else None,
        )

    @property
    def schema(self) -> Schema:
        """The model's schema."""
        return self.adapter.schema

    @property
    def output_columns(self) -> list[str]:
        """The names of the predicted columns."""
        suffixes = ["pred"] if self.mode.interval is None else ["pred", "lower", "upper"]
        suffixes += map(format_quantile_suffix, self.mode.quantiles)
        return [f"{target}_{suffix}" for target in self.schema.targets for suffix in suffixes]

    @cached_property
    def input_columns(self) -> tuple[str, ...]:
        """The names of the required columns."""
        if self.time_dependent_model is None:
            return self._rowwise_columns
        return (*self._rowwise_columns, *self.schema.time, *self._target_columns)

    @cached_property
    def _rowwise_columns(self) -> tuple[str, ...]:
        roles = self.schema.roles
        return roles.features if self.mode.use_fleet and not roles.memory else roles.input_columns

    @property
    def _target_columns(self) -> tuple[str, ...]:
        return self.schema.targets if self.mode.correction == "neighbours" else ()

    def is_rowwise(self, table: Table | None = None) -> bool:
        """Return whether each batch of `table` can be predicted independently of the others."""
        if self.time_dependent_model is None:
            return True
        if table is None or self.schema.roles.memory or self.mode.correction == "neighbours":
            return False
        # The format of a string or numeric time column is inferred from all of its values.
        names = get_time_columns(table, self.schema.roles)
        return TIME_KEY_COLUMN in names or all(table.dtypes[name].is_temporal() for name in names)

    def iter_batches(self, table: Table, query: pl.LazyFrame) -> Iterator[pl.DataFrame]:
        """Run a `query` of `table`, in batches that are valid input for `predict_columns`."""
        return table.iter_batches(query) if self.is_rowwise(table) else iter([table.collect(query)])

    def with_log(self) -> Self:
        """Return a copy with an empty `log`. The caller must call `emit_warnings` on it."""
        return replace(self, log=DiagnosticLog(self.schema.roles))

    def emit_warnings(self) -> None:
        """Emit the warnings that `log` has accumulated."""
        for message in self.log.format_warnings() if self.log else ():
            emit_warning(message)

    def _record_diagnostics(
        self,
        row_count: int,
        diagnostics: Diagnostics | None,
        fallback_counts: Mapping[str, int] | None = None,
    ) -> None:
        if self.log is not None:
            self.log.add(row_count, diagnostics, fallback_counts)
        elif diagnostics or fallback_counts:
            predictor = self.with_log()
            predictor._record_diagnostics(row_count, diagnostics, fallback_counts)
            predictor.emit_warnings()

    def resolve_input_columns(self, table: Table) -> list[str]:
        """Return the columns of `table` that match `input_columns`, validating the numeric ones."""
        roles, features = self.schema.roles, self.schema.table_features
        names = roles.resolve_columns(table, self._rowwise_columns)
        numeric_names = [
            name for name, feature in zip(names, features, strict=False) if feature.levels is None
        ]
        if self.time_dependent_model is not None:
            for target in self._target_columns:
                if not table.has_columns(target):
                    raise MtlError(
                        f'neighbours requires the target column "{target}", which {table.name} '
                        "lacks. Add that column, with null where the value is unknown"
                    )
            target_names = roles.resolve_columns(table, self._target_columns)
            names = [*names, *get_time_columns(table, roles), *target_names]
            numeric_names += target_names
        check_numbers(table, numeric_names, self.schema.null_values)
        return names

    def _check_labels(self, columns: Sequence[pl.Series], diagnostics: Diagnostics) -> None:
        """Raise MtlError for the first unknown label, if the options make it an error."""
        if self.unknown_label_hint and (index := diagnostics.unknown_column) is not None:
            cell = columns[index].slice(diagnostics.unknown_row or 0, 1)
            label = cell.to_frame().select(to_labels(cell.name, cell.dtype)).item()
            levels = [*(feature.levels for feature in self.schema.table_features), None][index]
            description = f'{"category" if levels else "unit"} "{label}" of column "{cell.name}"'
            raise build_unknown_label_error(
                description, levels or self.schema.units, self.unknown_label_hint
            )

    def call_native[Output: (PredictionResult, RuleExplanation)](
        self,
        columns: Sequence[pl.Series],
        function: Callable[[_native.FeatureBatch], Output],
        row_indices: pl.Series | None = None,
    ) -> Output:
        """Call `function` with a batch of the `input_columns`, and record its diagnostics.

        With `row_indices`, the batch has only those rows. The others contribute to the EWMAs.
        """
        selected_columns = columns
        if row_indices is not None:
            selected_columns = [values.gather(row_indices) for values in columns]
        if (model := self.time_dependent_model) is not None:
            time_start = len(self._rowwise_columns)
            call = TimeDependentCall(model, self.mode, columns, time_start, row_indices)
            return self._call_with_checks(selected_columns, partial(call.call_native, function))

        def call_rowwise(inputs: Sequence[pl.Series]) -> CallResult[Output]:
            output = function(self.adapter.build_feature_batch(inputs))
            return CallResult(output, output.diagnostics)

        return self._call_with_checks(selected_columns, call_rowwise)

    def _call_with_checks[Output](
        self,
        columns: Sequence[pl.Series],
        function: Callable[[Sequence[pl.Series]], CallResult[Output]],
    ) -> Output:
        """Call `function`, and call it again with masked values if `columns` has new sentinels."""
        output, diagnostics, fallback_counts = function(columns)
        if diagnostics:
            self._check_labels(columns, diagnostics)

            def get_values(index: int) -> Float64Array:
                values = columns[index]
                null_values = self.schema.roles.get_null_values(self.input_columns[index])
                numbers = to_numbers(values.name, values.dtype, null_values)
                return values.to_frame().select(numbers).to_series().to_numpy()

            if masks := dict(find_unseen_sentinels(self.core, diagnostics, get_values)):
                masked_columns = list(columns)
                for index, mask in masks.items():
                    masked_values = np.where(mask, _OUT_OF_RANGE_VALUE, get_values(index))
                    masked_columns[index] = pl.Series(masked_values)
                output, diagnostics, fallback_counts = function(masked_columns)
        self._record_diagnostics(len(columns[0]), diagnostics, fallback_counts)
        return output

    def predict_columns(
        self, columns: Sequence[pl.Series], max_threads: int | None = None
    ) -> list[pl.Series]:
        """Return the `output_columns` for the `input_columns`."""
        if (model := self.time_dependent_model) is None:
            result = self.call_native(
                columns, lambda batch: self.core.predict(batch, self.mode, max_threads)
            )
        else:
            call = TimeDependentCall(model, self.mode, columns, len(self._rowwise_columns))
            result = self._call_with_checks(columns, call.predict)
        outputs = list(map(pl.Series, self.output_columns, result.values, strict=False))
        return [output.fill_nan(None) for output in outputs] if result.diagnostics else outputs

    def predict_frame(self, frame: Any) -> pl.DataFrame:
        """Return the `output_columns` for a table of any supported type."""
        table = as_table(frame, tuple(dict.fromkeys(self.input_columns)))
        names = self.resolve_input_columns(table)
        if not isinstance(frame, pl.LazyFrame | Table):
            if not isinstance(frame, pl.DataFrame):
                frame = table.frame.collect(engine="in-memory")
            return pl.DataFrame(self.predict_columns(list(map(frame.get_column, names))))
        predictor = self if self.log else self.with_log()
        query = table.frame.select(predictor.to_expression(names, table).alias(_STRUCT_COLUMN))
        predictions = table.collect(self._unnest_outputs(query))
        if predictor is not self:
            predictor.emit_warnings()
        return predictions

    def append_predictions(self, table: Table) -> pl.LazyFrame:
        """Return a query of the columns of `table`, followed by the `output_columns`."""
        for name in self.output_columns:
            if name in table.dtypes:
                raise MtlError(
                    f'{table.name} already has a column "{name}", which the predictions would '
                    "replace. Rename or remove it"
                )
        expression = self.to_expression(self.resolve_input_columns(table), table)
        return self._unnest_outputs(table.frame.with_columns(expression.alias(_STRUCT_COLUMN)))

    def _unnest_outputs(self, query: pl.LazyFrame) -> pl.LazyFrame:
        names = self.output_columns
        if len(names) > 1:
            return query.unnest(_STRUCT_COLUMN)
        return query.rename({_STRUCT_COLUMN: names[0]})

    def to_expression(self, names: Sequence[str], table: Table | None = None) -> pl.Expr:
        """Return the expression that predicts from the columns `names`, of `table` if known.

        Its dtype is Float64 for one output column, and otherwise a struct.
        """
        outputs, inputs = self.output_columns, list(map(select_column, names))
        dtype = pl.Float64() if len(outputs) == 1 else pl.Struct(dict.fromkeys(outputs, pl.Float64))
        expression = pl.map_batches(
            inputs, self._predict_batch, return_dtype=dtype, is_elementwise=self.is_rowwise(table)
        )
        return expression.alias(outputs[0] if len(self.schema.targets) == 1 else "prediction")

    def _predict_batch(self, columns: Sequence[pl.Series], **_: Any) -> pl.Series:
        lengths = {len(values) for values in columns}
        row_count = max(lengths - {1}, default=1)
        if len(lengths) > 1:
            # Polars passes a constant column, such as a group key, as a single value.
            columns = [
                values.new_from_index(0, row_count) if len(values) == 1 else values
                for values in columns
            ]
        max_threads = 1 if row_count <= _MAX_MORSEL_ROWS else pl.thread_pool_size()
        outputs = self.predict_columns(columns, max_threads)
        return outputs[0] if len(outputs) == 1 else pl.DataFrame(outputs).to_struct()

    def predict_array(self, x: Any, unit: Any) -> FloatMatrix:
        """Return predictions of shape (rows, outputs) for `x` of shape (rows, features)."""
        adapter = self.adapter
        if self.time_dependent_model is not None:
            subject = "neighbours" if self.mode.correction else "a model with memory or a calendar"
            raise MtlError(
                f"{subject} needs each row's time, which the array x lacks. Call predict on a table"
            )
        x = as_matrix(x, adapter.schema)
        if adapter.column_sentinels:
            x = mask_sentinels(x, adapter)
        result = self._predict_matrix(x, unit)
        if result.diagnostics or self.log:
            result = self._check_array_result(x, unit, result)
        return result.values.T

    def _predict_matrix(self, x: FloatMatrix, unit: Any) -> PredictionResult:
        if self.mode.use_fleet:
            return self.core.predict(_native.FeatureBatch(x, 0), self.mode)
        return self.core.predict(build_array_batch(x, unit, self.adapter), self.mode)

    def _check_array_result(
        self, x: FloatMatrix, unit: Any, result: PredictionResult
    ) -> PredictionResult:
        """Apply the checks of `_call_with_checks` to the first `result` for an array."""
        if diagnostics := result.diagnostics:
            hint = self.unknown_label_hint
            if hint and (row := diagnostics.unknown_row) is not None:
                if (column := diagnostics.unknown_column) != len(self.schema.features):
                    raise MtlError(
                        f"row {row} has an unknown category in column {column} of x, expected the "
                        f"index of a level. {hint}"
                    )
                label = format_label(unit if np.ndim(unit) == 0 else np.asarray(unit)[row])
                raise build_unknown_label_error(f'unit "{label}"', self.schema.units, hint)
            masks = dict(
                find_unseen_sentinels(
                    self.core, diagnostics, lambda index: x[:, index].astype(float)
                )
            )
            if masks:
                masked_x = x.copy()
                for index, mask in masks.items():
                    masked_x[mask, index] = _OUT_OF_RANGE_VALUE
                result = self._predict_matrix(masked_x, unit)
        self._record_diagnostics(len(x), result.diagnostics)
        return result
