//! The parts of a model that are estimated in the same way for every trainer.

mod bias_correction;
mod extrapolation;
mod fit_result;
mod imputer;
mod intervals;
mod outliers;
mod quantile_regression;
mod rule_statistics;
mod target_bounds;
mod target_scaling;

pub(crate) use bias_correction::correct_bias;
pub use fit_result::FitResult;
pub(crate) use fit_result::TrainerOutput;
pub(crate) use intervals::compute_score_table;
pub(crate) use outliers::{FittedValue, estimate_noise_profiles, estimate_outlier_bounds};
pub(crate) use target_bounds::{infer_new_task_limits, infer_target_limits, is_binary_target};
pub(crate) use target_scaling::{
    FleetComparison, ScalePrior, estimate_fleet_scales, estimate_initial_scales,
    standardise_targets,
};
