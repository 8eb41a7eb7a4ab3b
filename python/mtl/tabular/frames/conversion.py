"""Conversion of Polars, pandas, Arrow and plain Python tables to a `Table`."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from mtl.errors import MtlError
from mtl.tabular.frames.columns import deduplicate_names
from mtl.tabular.frames.labels import format_label
from mtl.tabular.frames.polars_config import describe_error
from mtl.tabular.frames.table import Table
from mtl.tabular.frames.time_zones import (
    allow_unknown_time_zones,
    normalize_time_zones,
    resolve_time_zone,
)


def as_table(frame: Any, required_columns: Sequence[str] = ()) -> Table:
    """Convert a Polars, pandas or Arrow table, a dict of columns or a list of row dicts.

    If `required_columns` is not empty, the result may omit the other columns.
    """
    if isinstance(frame, Table):
        return frame
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return Table(frame.lazy())
    is_pandas = hasattr(frame, "iloc") and hasattr(frame, "columns")
    is_arrow = hasattr(frame, "__arrow_c_stream__") and not hasattr(frame, "dtype")
    is_records = isinstance(frame, list) and frame and isinstance(frame[0], dict)
    if not (is_pandas or is_arrow or is_records or isinstance(frame, dict)):
        raise MtlError(
            f"expected a Polars, pandas or Arrow table, got {type(frame).__name__}. "
            "For a file, pass mtl.read(path)"
        )
    try:
        with allow_unknown_time_zones():
            if is_pandas:
                polars_frame = _convert_pandas_frame(frame, required_columns)
            else:
                if isinstance(frame, dict):
                    frame = {name: _convert_list(values) for name, values in frame.items()}
                polars_frame = pl.DataFrame(frame, strict=False, infer_schema_length=None)
            if time_zone_casts := normalize_time_zones(polars_frame.schema):
                polars_frame = polars_frame.with_columns(time_zone_casts)
            return Table(polars_frame.lazy())
    except (TypeError, ValueError, ImportError, pl.exceptions.PolarsError) as error:
        raise MtlError(f"cannot convert the table to Polars: {describe_error(error)}") from error


def _convert_pandas_frame(frame: Any, required_columns: Sequence[str]) -> pl.DataFrame:
    name_counts = Counter(frame.columns.tolist())
    if required_columns and all(name_counts[name] == 1 for name in required_columns):
        return pl.DataFrame(
            {name: _convert_pandas_series(frame[name]) for name in required_columns}
        )
    index_names = [
        name for name in frame.index.names if name is not None and name not in frame.columns
    ]
    if index_names:
        frame = frame.reset_index(index_names)
    names = deduplicate_names(list(map(str, frame.columns)))
    return pl.DataFrame(
        {name: _convert_pandas_series(frame.iloc[:, index]) for index, name in enumerate(names)}
    )


def _convert_pandas_series(series: Any) -> pl.Series:
    """Convert `series` without pyarrow, which Polars requires for all but plain numeric dtypes."""
    dtype = series.dtype
    if dtype.name == "category":
        levels = pl.Series(
            [format_label(level) or None for level in dtype.categories.to_numpy()], dtype=pl.String
        )
        if dtype.categories.dtype.kind == "M":
            levels = _convert_pandas_series(dtype.categories.to_series())
        level_indices = pl.Series(series.cat.codes.to_numpy()).replace(-1, None)
        if levels.dtype == pl.String:
            levels = levels.cast(pl.Categorical)
        return levels.gather(level_indices)
    if tzinfo := getattr(dtype, "tz", None):
        timestamps = pl.Series(series.dt.tz_convert(None).to_numpy()).dt.replace_time_zone("UTC")
        return timestamps.dt.convert_time_zone(_get_time_zone_name(tzinfo))
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        array = series.to_numpy()
        if dtype.name.endswith("[s]"):
            # Polars has no time unit of seconds.
            array = array.astype(f"{dtype.char}8[ms]")
        return pl.Series(array, nan_to_null=True)
    if "pyarrow" in (getattr(dtype, "storage", None) or ""):
        return pl.Series(series)
    return pl.Series(_convert_list(series.to_numpy(dtype=object, na_value=None).tolist()))


def _get_time_zone_name(tzinfo: Any) -> str:
    """Return the IANA name of a zoneinfo, pytz, dateutil or fixed-offset time zone.

    The fallback for an unknown time zone is UTC, which preserves the absolute timestamps.
    """
    fixed_offset = tzinfo.utcoffset(None) is not None and datetime.now(tzinfo).strftime("%z")
    dateutil_name = getattr(tzinfo, "_filename", "").rpartition("zoneinfo/")[2]
    return resolve_time_zone(fixed_offset or dateutil_name or str(tzinfo)) or "UTC"


def _convert_list(values: Any) -> Any:
    """Convert a list to a Series, and return any other `values` unchanged.

    If the list mixes strings with other types, `format_label` converts the others losslessly.
    """
    if not isinstance(values, list):
        return values
    value_types = set(map(type, values)) - {type(None)}
    if len(value_types) > 1 and any(issubclass(value_type, str) for value_type in value_types):
        values = [
            value if isinstance(value, str) else format_label(value) or None for value in values
        ]
    return pl.Series(values, strict=False)
