"""Features derived from timestamps: EWMAs of the table features, and calendar features."""

from mtl.tabular.preprocessing.time_features.calendar import DAY_OF_YEAR, HOUR_OF_DAY
from mtl.tabular.preprocessing.time_features.timestamps import (
    Timestamps,
    compute_time_ranges,
    estimate_sampling_interval,
    get_time_columns,
    get_timestamps,
    get_training_period,
    parse_timestamp,
    parse_timestamps,
    to_local_time,
    to_time_series,
)
from mtl.tabular.preprocessing.time_features.transformer import (
    TimeFeatureTransformer,
    TransformedRows,
    add_time_features,
    compute_calendar_columns,
    has_valid_time_config,
    materialize_time_features,
    to_rowwise_model,
)
