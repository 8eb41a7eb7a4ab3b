"""Validation of the arguments of `fit`, and their conversion to column roles."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from numbers import Real
from typing import Any, NamedTuple, TypedDict, get_args

import polars as pl

from mtl.argument_validation import check_keywords, to_list
from mtl.errors import MtlError
from mtl.tabular.frames import NullValues, Table, check_time_zone, find_column, is_text
from mtl.tabular.io import FileLayout, FileTable, LayoutOptions
from mtl.tabular.preprocessing.feature_selection import DATE_REASON, select_default_features
from mtl.tabular.preprocessing.sentinel_options import (
    DeclaredValues,
    expand_real_values,
    parse_declared_values,
    remove_real_values,
)
from mtl.tabular.schema import UNBOUNDED, Bounds, ColumnRoles, Objective, ParseOptions, Schema

type ColumnNames = str | Sequence[str]

MAX_INPUTS = 1024
MAX_LEVELS = MAX_TASKS = 200_000

_DEFAULT_PERIOD_DEGREES = 360


class TableArguments(TypedDict, total=False):
    """The keyword arguments that control the parsing of timestamps and values; see `mtl.fit`."""

    time: ColumnNames | None
    day_first: bool | None
    time_format: str | None
    time_zone: str | None
    null_values: DeclaredValues
    real_values: DeclaredValues


class ColumnArguments(TableArguments, total=False):
    """The keyword arguments that control how the columns are modelled; see `mtl.fit`."""

    circular: Mapping[str, float] | ColumnNames | None
    categorical: ColumnNames | None
    bounds: Bounds | Mapping[str, Bounds] | None
    objective: Objective
    weight: str | None
    memory: bool
    calendar: bool | str


class ReadingArguments(TableArguments, LayoutOptions, total=False):
    """The keyword arguments of `Model.reading`."""


class RoleArguments(ColumnArguments, total=False):
    """The `ColumnArguments`, plus the unit column and the features."""

    by: str | None
    features: ColumnNames | None


class RoleAssignment(NamedTuple):
    """The validated roles of a table's columns."""

    roles: ColumnRoles
    excluded_columns: dict[str, str]
    """The reason for each column that the default feature selection excluded."""


class _TimeFeatureOptions(NamedTuple):
    memory: bool
    calendar: bool | str


def assign_roles(table: Table, target: ColumnNames, arguments: RoleArguments) -> RoleAssignment:
    """Validate `target` and `arguments` against `table`, and select any default features."""
    check_keywords(arguments, RoleArguments)
    dtypes = table.dtypes

    def resolve_names(names: Any) -> tuple[str, ...]:
        return tuple(dict.fromkeys(table.find_column(name) for name in to_list(names)))

    targets, time = resolve_names(target), resolve_names(arguments.get("time"))
    by = None if (unit_name := arguments.get("by")) is None else table.find_column(unit_name)
    null_values = parse_declared_values(arguments.get("null_values"), table.find_column)
    categorical = resolve_names(arguments.get("categorical"))
    periods = _parse_periods(table, arguments.get("circular"))
    if not targets:
        raise MtlError(f"target must name at least one column, got {target!r}")
    if by in targets:
        raise MtlError(f'column "{by}" cannot be both a target and the unit column (by=)')
    if (objective := arguments.get("objective", "mean")) not in get_args(Objective):
        raise MtlError(f'objective must be "mean" or "normal", got {objective!r}')
    weight = resolve_weight_column(table, arguments.get("weight"))

    typed_features = (*periods, *categorical)
    excluded_columns: dict[str, str] = {}
    if arguments.get("features") is None:
        reserved_names = (*targets, *time, *typed_features, *to_list(weight))
        selection = select_default_features(table, reserved_names, by, null_values, targets)
        features = tuple(
            name for name in dtypes if name in selection.features or name in typed_features
        )
        excluded_columns = selection.excluded_columns
    else:
        features = resolve_names(arguments.get("features"))
    if not (features or arguments.get("calendar")):
        reasons = "".join(f' "{name}" {reason}.' for name, reason in excluded_columns.items())
        raise MtlError(
            f"there is no feature to train on, expected at least one.{reasons} Pass features= "
            "(--features), or train on the timestamps alone with calendar=True (--calendar)"
        )
    _check_features(features, targets, by, typed_features)

    def is_categorical(name: str) -> bool:
        if name in categorical or name in periods or not is_text(dtypes[name]):
            return name in categorical
        return dtypes[name] != pl.String or _is_label_column(table, name, null_values)

    roles = ColumnRoles(
        targets=targets,
        features=features,
        periods=periods,
        categorical=frozenset(filter(is_categorical, features)),
        by=by,
        time=time,
        day_first=arguments.get("day_first"),
        null_values=null_values,
        bounds=_parse_target_bounds(arguments.get("bounds"), targets),
        objective=objective,
        weight=weight,
    )
    if isinstance(table, FileTable):
        roles = replace(roles, parse_options=ParseOptions(layout=table.layout))
    time_options = _parse_time_feature_options(arguments, time)
    roles = replace(roles, memory=time_options.memory, calendar=time_options.calendar)
    roles = _apply_table_arguments(roles, arguments, table.find_column)
    return RoleAssignment(roles, excluded_columns)


def resolve_weight_column(table: Table, weight: Any) -> str | None:
    """Return the column of `table` that the argument `weight` names, or None without one."""
    if weight is not None and not isinstance(weight, str):
        raise MtlError(f"weight must be the name of a column, got {type(weight).__name__}")
    return None if weight is None else table.find_column(weight)


def apply_reading_options(schema: Schema, arguments: ReadingArguments) -> Schema:
    """Return a model's `schema` with the settings that may differ between tables replaced."""
    check_keywords(arguments, ReadingArguments)
    roles, day_first = schema.roles, arguments.get("day_first")
    time = tuple(to_list(arguments.get("time"))) or schema.time
    null_value_columns = (entry[0] for entry in schema.null_values if isinstance(entry, tuple))
    model_columns = dict.fromkeys(
        [*roles.input_columns, *roles.targets, *time, *null_value_columns]
    )
    roles = _apply_table_arguments(
        roles, arguments, lambda name: find_column(name, model_columns, "the model")
    )
    parse_options = roles.parse_options
    if (layout := FileLayout.from_options(arguments)) != FileLayout():
        parse_options = replace(parse_options, layout=layout)
    return replace(
        schema,
        time=time,
        day_first=schema.day_first if day_first is None else day_first,
        null_values=roles.null_values,
        parse_options=parse_options,
    )


def _apply_table_arguments(
    roles: ColumnRoles, arguments: TableArguments, resolve_name: Callable[[str], str]
) -> ColumnRoles:
    """Return `roles` with the null values, real values, time format and zone of `arguments`."""
    column_names, previous_options = [*roles.features, *roles.targets], roles.parse_options
    new_null_values = parse_declared_values(arguments.get("null_values"), resolve_name)
    new_real_values = expand_real_values(
        parse_declared_values(arguments.get("real_values"), resolve_name), column_names
    )
    # A new null value overrides an earlier real value of the same column.
    earlier_real_values = (
        entry for entry in previous_options.real_values if entry not in new_null_values
    )
    real_values = tuple(dict.fromkeys([*earlier_real_values, *new_real_values]))
    time_format, time_zone = arguments.get("time_format"), arguments.get("time_zone")
    is_valid_format = isinstance(time_format, str) and (
        "%" in time_format or time_format == "excel"
    )
    if time_format is not None and not is_valid_format:
        raise MtlError(
            'time_format must be a pattern such as "%y/%m/%d %H:%M", or "excel", '
            f"got {time_format!r}"
        )
    parse_options = replace(
        previous_options,
        real_values=real_values,
        time_format=time_format or previous_options.time_format,
        time_zone=check_time_zone(time_zone) if time_zone else previous_options.time_zone,
    )
    null_values = [*roles.null_values, *new_null_values]
    return replace(
        roles,
        null_values=remove_real_values(null_values, real_values, column_names),
        parse_options=parse_options,
    )


def _is_label_column(table: Table, name: str, null_values: NullValues) -> bool:
    """Return whether String column `name` contains labels, as opposed to numbers."""
    other_names = [other_name for other_name in table.dtypes if other_name != name]
    selection = select_default_features(table, other_names, None, null_values)
    if selection.excluded_columns.get(name) == DATE_REASON:
        raise MtlError(
            f'column "{name}" {DATE_REASON}, so it cannot be a feature. Pass it as time= (--time), '
            "or as categorical= (--categorical) if its values recur"
        )
    return name in selection.label_columns


def _check_features(
    features: Sequence[str], targets: Sequence[str], by: str | None, typed_features: Sequence[str]
) -> None:
    """Check `features`. `typed_features` lists the circular and the categorical columns."""
    if len(features) > MAX_INPUTS:
        raise MtlError(
            f"features has {len(features):,} columns, which exceeds the limit of {MAX_INPUTS:,}. "
            "Use fewer"
        )
    for name in features:
        if name in targets:
            raise MtlError(
                f'column "{name}" is both a target and a feature, which leaks the target. Remove '
                "it from features"
            )
        if name == by:
            raise MtlError(
                f'column "{name}" is both the unit column (by=) and a feature. Remove it from '
                "features"
            )
    for name in typed_features:
        if name not in features:
            raise MtlError(
                f'column "{name}" is listed in circular or categorical, but not in features'
            )
        if typed_features.count(name) > 1:
            raise MtlError(f'column "{name}" cannot be both circular and categorical')


def _parse_time_feature_options(
    arguments: RoleArguments, time_columns: Sequence[str]
) -> _TimeFeatureOptions:
    memory, calendar = arguments.get("memory") or False, arguments.get("calendar") or False
    if memory not in (True, False):
        raise MtlError(
            f"memory must be True or False, got {memory!r}. The half-lives are selected "
            "automatically"
        )
    if not (isinstance(calendar, str) or calendar in (True, False)):
        raise MtlError(
            f'calendar must be True, False or a country code such as "US", got {calendar!r}'
        )
    if (memory or calendar) and not time_columns:
        option_name = "memory" if memory else "calendar"
        raise MtlError(
            f"{option_name} requires timestamps, got time=None. Name their column with time= "
            "(--time)"
        )
    calendar = calendar.strip().upper() if isinstance(calendar, str) else bool(calendar)
    return _TimeFeatureOptions(bool(memory), calendar)


def _parse_periods(table: Table, circular: Any) -> dict[str, float]:
    """Return the period of each column in the argument `circular`."""
    if not isinstance(circular, Mapping):
        circular = dict.fromkeys(to_list(circular), _DEFAULT_PERIOD_DEGREES)
    return {
        table.find_column(name): _check_period(name, period) for name, period in circular.items()
    }


def _check_period(name: str, period: Any) -> float:
    if not isinstance(period, Real) or not 1e-300 < float(period) < math.inf:
        raise MtlError(f'the period of "{name}" must be a positive number, got {period!r}')
    return float(period)


def _parse_target_bounds(bounds: Any, targets: Sequence[str]) -> tuple[Bounds, ...]:
    """Return the bounds of each target, from one pair for all or a mapping by target."""
    if not isinstance(bounds, Mapping):
        return (_parse_bounds(bounds),) * len(targets)
    bounds_by_target = {
        find_column(name, targets, "the targets"): pair for name, pair in bounds.items()
    }
    return tuple(_parse_bounds(bounds_by_target.get(target)) for target in targets)


def _parse_bounds(pair: Any) -> Bounds:
    if pair is None:
        return None, None
    limits = to_list(pair)
    if len(limits) == 2 and all(isinstance(limit, Real | None) for limit in limits):
        low = -UNBOUNDED if limits[0] is None else float(max(limits[0], -UNBOUNDED))
        high = UNBOUNDED if limits[1] is None else float(min(limits[1], UNBOUNDED))
        if low < high:
            return low, high
    raise MtlError(f"bounds must be (low, high) with low below high, got {pair!r}")
