//! A multi-task Takagi-Sugeno fuzzy network: one rule base for a fleet of related units.
//!
//! A *task* is one pair of a unit and a target. The trainers [`Auto`] and [`Descent`] each fit a
//! [`Model`] to a [`TrainingProblem`], and a [`Predictor`] packs that model for the SIMD kernels.
//! Parallel work runs on the caller's rayon pool, and results do not depend on its thread count.
//!
//! The modules form layers, and each imports only from earlier ones: `kernel`, `data`, `model`,
//! `predict`, `optim`, `calibration`, `linear`, and finally `time_series` and `train`.

mod calibration;
mod data;
mod error;
mod kernel;
mod linear;
mod model;
mod optim;
mod predict;
mod progress;
mod time_series;
mod train;

pub use calibration::FitResult;
pub use data::{
    BLOCK_SIZE, CONVENTIONAL_SENTINELS, ColumnBlock, ColumnSource, DeclaredValue, Encoder,
    FeatureEncoder, FeatureKind, InputRows, IsolatedValue, MISSING_UNIT, RawDataset, TargetBounds,
    TrainingProblem, UNKNOWN_LEVEL, UNKNOWN_UNIT, UnitSource, find_isolated_values,
    slice_with_prefetch,
};
pub use error::{
    Error, MAX_INPUTS, MAX_LEVELS, MAX_PARAMETERS, MAX_RULES, MAX_TASKS, MAX_TRAINED_PARAMETERS,
    Result,
};
pub use kernel::detect_instruction_set;
pub use linear::{ExclusionCounts, PartialStatistics, SufficientStatistics};
pub use model::{
    ConformalIntervals, CorrectedIntervals, ForecastModel, FuzzyNetwork, Imputer, Model,
    NeighbourModel, NoiseEstimate, NoiseProfile, Objective, OutlierBounds, OutlierFilter,
    ResidualModel, RuleStatistics, TargetScale, TaskBaseline, Tensor, Tensors, TimeGrid,
    VarianceComponents,
};
pub use optim::Hyperparameters;
pub use predict::{
    CellIndex, CellIssue, Explanation, OutputFloat, Parallelism, PredictOptions,
    PredictionBreakdown, PredictionDiagnostics, Predictor, RuleContribution, ShapleyBackground,
    ShapleyValues,
};
pub use progress::ProgressMonitor;
pub use time_series::{
    CorrectionReport, CorrectionSource, EwmaConfig, EwmaPrediction, EwmaResult, TimeSeriesDataset,
    TimestampedRows, Timestamps, UpdateResult, compute_ewma_state_size, estimate_sampling_interval,
};
pub use train::{Auto, Descent, EpochRecord, ModelSelection};
