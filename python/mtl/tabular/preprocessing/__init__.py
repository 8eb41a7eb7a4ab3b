"""Validation of a table and the arguments of `fit`, and preparation of the training rows."""

from mtl.tabular.preprocessing.arguments import (
    MAX_INPUTS,
    ColumnArguments,
    ColumnNames,
    ReadingArguments,
    RoleArguments,
    apply_reading_options,
    resolve_weight_column,
)
from mtl.tabular.preprocessing.duplicates import drop_duplicate_rows
from mtl.tabular.preprocessing.feature_selection import DATE_REASON, find_time_candidates
from mtl.tabular.preprocessing.label_collisions import warn_label_collisions
from mtl.tabular.preprocessing.sentinel_checks import check_sentinels
from mtl.tabular.preprocessing.target_sentinels import find_target_sentinels
from mtl.tabular.preprocessing.time_features import (
    DAY_OF_YEAR,
    HOUR_OF_DAY,
    TimeFeatureTransformer,
    Timestamps,
    TransformedRows,
    add_time_features,
    compute_calendar_columns,
    compute_time_ranges,
    estimate_sampling_interval,
    get_time_columns,
    get_timestamps,
    get_training_period,
    has_valid_time_config,
    materialize_time_features,
    parse_timestamp,
    parse_timestamps,
    to_local_time,
    to_rowwise_model,
    to_time_series,
)
from mtl.tabular.preprocessing.time_index import TIME_KEY_COLUMN, build_time_index
from mtl.tabular.preprocessing.training_set import (
    TrainingSet,
    build_training_set,
    is_usable,
    list_units,
    prepare_columns,
    prepare_training_set,
    report_out_of_range,
)
