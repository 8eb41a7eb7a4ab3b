//! Input sources, feature encoding, and encoded training rows grouped by task.

mod dataset;
mod design_matrix;
mod encoder;
mod encoder_fit;
mod problem;
mod sentinels;
mod source;
mod stats;
mod valid_range;

pub use dataset::RawDataset;
pub(crate) use dataset::{EncodedDataset, IncompleteRow};
pub(crate) use design_matrix::{
    DesignMatrix, TaskSamples, WeightedSample, count_samples, filter_samples, iter_target_tasks,
    spread_indices, subsample_tasks,
};
pub use encoder::{Encoder, FeatureEncoder, FeatureKind};
pub(crate) use encoder::{EncodingCursor, InputScaling};
pub use problem::{DeclaredValue, TargetBounds, TrainingProblem};
pub use sentinels::{IsolatedValue, find_isolated_values};
pub(crate) use source::read_all_columns;
pub use source::{
    BLOCK_SIZE, ColumnBlock, ColumnSource, InputRows, MISSING_UNIT, UNKNOWN_LEVEL, UNKNOWN_UNIT,
    UnitSource, slice_with_prefetch,
};
pub(crate) use stats::{
    MeanStd, compute_mean, compute_mean_std, compute_median, compute_min_max, compute_quantile,
};
pub use valid_range::CONVENTIONAL_SENTINELS;
pub(crate) use valid_range::{RangeEstimator, compute_inlier_range};
