//! The parameters of a fitted model, with their serialisation and validation but no fitting code.

mod fitted_model;
mod imputer;
mod intervals;
mod network;
mod outliers;
mod residuals;
mod rule_statistics;
mod scale;
mod tensors;
mod validation;
mod variance_components;

pub use fitted_model::Model;
pub use imputer::Imputer;
pub use intervals::ConformalIntervals;
pub(crate) use intervals::{NORMAL_90_HALF_WIDTH, SCORE_QUANTILE_COUNT, compute_signed_quantile};
pub use network::FuzzyNetwork;
pub(crate) use outliers::NOISE_BIN_COUNT;
pub use outliers::{NoiseProfile, Objective, OutlierBounds, OutlierFilter};
pub use residuals::{
    CorrectedIntervals, ForecastModel, NeighbourModel, ResidualModel, TaskBaseline, TimeGrid,
};
pub(crate) use residuals::{
    FORECAST_HORIZONS, MAX_NEIGHBOURS, NEAREST_NEIGHBOUR_COUNT, RECENT_EWMA_COUNT, REGRESSOR_COUNT,
    SeasonalCycle, compute_variable_index,
};
pub use rule_statistics::RuleStatistics;
pub use scale::TargetScale;
pub use tensors::{Tensor, Tensors};
pub use variance_components::{NoiseEstimate, VarianceComponents};
