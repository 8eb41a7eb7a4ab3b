"""The `Table` query wrapper, and the conversion of columns to labels, numbers and timestamps."""

from mtl.tabular.frames.columns import (
    deduplicate_names,
    find_column,
    find_value_columns,
    is_text,
    match_columns,
    select_column,
)
from mtl.tabular.frames.conversion import as_table
from mtl.tabular.frames.labels import (
    format_label,
    normalize_stored_label,
    sort_naturally,
    to_categories,
    to_labels,
)
from mtl.tabular.frames.numbers import (
    NullValue,
    NullValues,
    check_numbers,
    get_column_null_values,
    get_float_representations,
    get_numeric_sentinels,
    to_numbers,
)
from mtl.tabular.frames.polars_config import (
    describe_error,
    translate_polars_errors,
    translate_read_errors,
)
from mtl.tabular.frames.table import (
    ROW_INDEX_COLUMN,
    Accumulator,
    ProgressCallback,
    Table,
    partition_by_hash,
)
from mtl.tabular.frames.text_patterns import (
    DATE_PATTERN,
    MISSING_TOKENS,
    NUMBER_PATTERN,
    is_missing,
    to_float,
)
from mtl.tabular.frames.time_columns import TimeExpressions, find_calendar_columns, infer_times
from mtl.tabular.frames.time_zones import (
    allow_unknown_time_zones,
    check_time_zone,
    is_ambiguous_time,
    is_dst_transition,
    localize_time,
    normalize_time_zones,
)
