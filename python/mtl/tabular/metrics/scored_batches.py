"""Iteration over a table's targets together with their predictions."""

from collections.abc import Iterator
from copy import replace
from itertools import chain
from typing import NamedTuple

import polars as pl

from mtl.errors import emit_warning
from mtl.tabular.frames import Table, check_numbers, select_column, to_labels, to_numbers
from mtl.tabular.prediction import DiagnosticLog, Predictor
from mtl.tabular.preprocessing import check_sentinels, drop_duplicate_rows, find_target_sentinels
from mtl.tabular.schema import DEFAULT_UNIT, ColumnRoles, ExcludedRows


class ScoredBatch(NamedTuple):
    """One batch: its group `keys`, its input columns, and each target's values and outputs."""

    keys: pl.DataFrame
    inputs: list[pl.Series]
    actual: dict[str, pl.Series]
    outputs: dict[str, list[pl.Series]]

    def drop_null_keys(self) -> ScoredBatch:
        """Return the rows in which no key is null."""
        if not any(self.keys.null_count().row(0)):
            return self
        mask = self.keys.select(pl.all_horizontal(pl.all().is_not_null())).to_series()
        return ScoredBatch(
            self.keys.filter(mask),
            [values.filter(mask) for values in self.inputs],
            {target: values.filter(mask) for target, values in self.actual.items()},
            {
                target: [values.filter(mask) for values in outputs]
                for target, outputs in self.outputs.items()
            },
        )


class ScoredBatches:
    """The deduplicated rows of a table. `log` and `unscored` cover the batches yielded so far.

    The keys are the `unit` and the `time_keys`, which are null for a row without a time.
    """

    def __init__(self, predictor: Predictor, table: Table, **time_keys: pl.Expr) -> None:
        self._roles = roles = predictor.schema.roles
        self.log = DiagnosticLog(roles)
        self._predictor = replace(predictor, log=self.log)
        self._input_names = predictor.resolve_input_columns(table)
        target_columns = _resolve_targets(table, roles)
        self.targets = list(target_columns)
        target_values = [
            to_numbers(column, table.dtypes[column], roles.get_null_values(target)).alias(target)
            for target, column in target_columns.items()
        ]
        target_table = table.with_frame(table.frame.select(target_values))
        check_sentinels(target_table, self.targets, roles.parse_options)
        self._keys = {"unit": pl.lit(DEFAULT_UNIT), **time_keys}
        if roles.by is not None and table.has_columns(roles.by):
            unit_column = table.find_column(roles.by)
            self._keys["unit"] = to_labels(unit_column, table.dtypes[unit_column])
        self._expressions = [*map(select_column, self._input_names), *target_values]
        self._table = drop_duplicate_rows(table, roles, self._expressions)
        self._missing_counts = dict.fromkeys(self.targets, 0)
        self._sentinel_counts = dict.fromkeys(self.targets, 0)
        self._missing_time_count = 0

    def __iter__(self) -> Iterator[ScoredBatch]:
        """Yield the batches. The first is empty, so that an empty table also yields one."""
        predictor, roles, table = self._predictor, self._roles, self._table
        # Alias the columns by index, because their names could collide with those of the keys.
        aliased = (value.alias(str(index)) for index, value in enumerate(self._expressions))
        query = table.frame.select(*aliased, **self._keys)
        outputs_per_target = len(predictor.output_columns) // len(roles.targets)
        for frame in chain([query.clear().collect()], predictor.iter_batches(table, query)):
            columns = frame.get_columns()
            inputs = list(map(pl.Series.alias, columns, self._input_names, strict=False))
            outputs = predictor.predict_columns(inputs)
            batch = ScoredBatch(frame[[*self._keys]], inputs, {}, {})
            for target, actual in zip(self.targets, columns[len(inputs) :], strict=False):
                start = roles.targets.index(target) * outputs_per_target
                batch.outputs[target] = outputs[start : start + outputs_per_target]
                self._missing_counts[target] += frame.height - int(actual.is_finite().sum())
                real_values = roles.parse_options.get_real_values(target)
                for sentinel in find_target_sentinels(actual, [outputs[start]], real_values):
                    actual = actual.replace(sentinel.value, None)
                    self._sentinel_counts[target] += sentinel.row_count
                batch.actual[target] = actual
            self._missing_time_count += max(batch.keys.null_count().row(0)[1:], default=0)
            yield batch

    @property
    def unscored(self) -> tuple[ExcludedRows, ...]:
        """The rows that lack a prediction, a target value or a time, by column and cause."""
        time_name = " and ".join(self._roles.time) or "time"
        exclusions = (
            *(ExcludedRows(name, "missing", count) for name, count in self._missing_counts.items()),
            ExcludedRows(time_name, "missing", self._missing_time_count),
            *(ExcludedRows(name, "absurd", count) for name, count in self._sentinel_counts.items()),
        )
        return (*self.log.null_causes, *(exclusion for exclusion in exclusions if exclusion.rows))


def _resolve_targets(table: Table, roles: ColumnRoles) -> dict[str, str]:
    """Map each target that `table` has to its column there. Raise MtlError if it has none."""
    targets = list(filter(table.has_columns, roles.targets)) or list(roles.targets)
    columns = roles.resolve_columns(table, [*targets, *roles.features])[: len(targets)]
    if missing_targets := [target for target in roles.targets if target not in targets]:
        emit_warning(
            f"{table.name} lacks {', '.join(missing_targets)}, so only the other targets are scored"
        )
    check_numbers(table, columns, roles.null_values)
    return dict(zip(targets, columns, strict=True))
