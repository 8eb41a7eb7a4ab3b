"""The roles of a table's columns, and their resolution against a table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.tabular.frames import (
    NullValue,
    Table,
    TimeExpressions,
    find_column,
    get_column_null_values,
    infer_times,
    select_column,
    to_categories,
    to_labels,
    to_numbers,
)
from mtl.tabular.io import FileTable, ReadOptions, open_files
from mtl.tabular.schema.parse_options import ParseOptions
from mtl.tabular.schema.time_config import Clock

type Bounds = tuple[float | None, float | None]
# Not a `type` alias, because Typer and `get_args` must see the literal values.
Objective = Literal["mean", "normal"]

UNBOUNDED = 1e300
"""An infinite end of `Bounds`, since JSON has no infinity. An end of None is estimated."""
WEIGHT_COLUMN = "\0weight"
"""The weight column of prepared rows. The NUL prefix avoids collisions with user columns."""

DEFAULT_UNIT = "all"
"""The label of the only unit of a model without a `by` column."""


@dataclass(frozen=True)
class ColumnRoles:
    """The validated arguments of `fit` that describe the columns."""

    targets: tuple[str, ...]
    features: tuple[str, ...]
    periods: Mapping[str, float]
    categorical: frozenset[str]
    by: str | None
    time: tuple[str, ...]
    day_first: bool | None
    null_values: tuple[NullValue, ...]
    bounds: tuple[Bounds, ...]
    """One pair for each target."""
    parse_options: ParseOptions = field(default_factory=ParseOptions)
    objective: Objective = "mean"
    weight: str | None = None
    memory: bool = False
    calendar: bool | str = False
    clock: Clock | None = None
    """The clock of the training table, or None until its time columns are parsed."""

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The columns that a prediction requires: the features, and then any unit column."""
        return self.features if self.by is None else (*self.features, self.by)

    @property
    def numeric_columns(self) -> list[str]:
        """The non-categorical features, followed by the targets."""
        return [name for name in (*self.features, *self.targets) if name not in self.categorical]

    @property
    def unit_expression(self) -> pl.Expr:
        """The expression for the unit label of cleaned rows."""
        return pl.lit(DEFAULT_UNIT) if self.by is None else select_column(self.by)

    def get_unit_labels(self, rows: pl.DataFrame) -> pl.Series:
        """Return the unit label of each of the cleaned `rows`, even if `by` is None."""
        return rows.with_columns(unit=self.unit_expression).get_column("unit")

    def get_null_values(self, name: str) -> list[float | str]:
        """Return the null values that apply to column `name`."""
        return get_column_null_values(name, self.null_values)

    def open_files(self, paths: PathLike | Iterable[PathLike], options: ReadOptions) -> FileTable:
        """Open `paths` with the stored file layout, reading the label columns as text."""
        text_columns = [*self.categorical, *([] if self.by is None else [self.by])]
        options = {"text": text_columns, **options}
        return open_files(paths, self.features, self.parse_options.layout, **options)

    def has_value(self, name: str) -> pl.Expr:
        """Return an expression that is true where cleaned column `name` has a valid value."""
        if name in self.categorical or name == self.by:
            return select_column(name).is_not_null()
        return select_column(name).is_finite().fill_null(False)

    def resolve_columns(self, table: Table, names: Sequence[str]) -> list[str]:
        """Return the column of `table` that each of `names` matches. Each must match its own."""
        if table.origin and self.by is not None and self.by in names:
            try:
                table.find_column(self.by)
            except MtlError as error:
                hint = f"If each file is named for its unit, pass --file-column {self.by}"
                raise MtlError(f"{error}. {hint}") from None
        resolved_names = list(map(table.find_column, names))
        for name, resolved_name in zip(names, resolved_names, strict=True):
            if name != resolved_name and resolved_names.count(resolved_name) > 1:
                # The column belongs to another name, so raise the error for a missing column.
                other_columns = [column for column in table.dtypes if column != resolved_name]
                find_column(name, other_columns, table.name)
        return resolved_names

    def clean_columns(self, table: Table) -> list[pl.Expr]:
        """Return expressions that convert the features, unit and targets to Float64 or labels.

        Each is aliased to its name in these roles.
        """

        def clean_column(name: str, resolved_name: str) -> pl.Expr:
            dtype = table.dtypes[resolved_name]
            if name == self.by:
                return to_labels(resolved_name, dtype).alias(name)
            convert = to_categories if name in self.categorical else to_numbers
            return convert(resolved_name, dtype, self.get_null_values(name)).alias(name)

        names = [*self.input_columns, *self.targets]
        return list(map(clean_column, names, self.resolve_columns(table, names), strict=True))

    def parse_times(
        self, table: Table, names: Sequence[str], *, use_local_time: bool = False
    ) -> TimeExpressions:
        """Return the time expressions for the columns `names` of `table`; see `infer_times`."""
        return infer_times(
            table,
            self.resolve_columns(table, names),
            self.day_first,
            self.null_values,
            use_local_time=use_local_time,
            time_format=self.parse_options.time_format,
            time_zone=self.parse_options.time_zone,
        )
