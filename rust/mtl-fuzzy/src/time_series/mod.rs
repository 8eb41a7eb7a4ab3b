//! Time-dependent features and residual corrections for a model of independent rows.
//!
//! An EWMA is an exponentially weighted moving average. Its weights decay with elapsed time, not
//! with the number of rows.
//!
//! - [`ewma`] and [`ewma_prediction`] compute the features' EWMAs with [`ewma_state`].
//! - A [`panel`] holds the residuals. [`neighbours`] models them across units, and
//!   [`direct_forecast`] models them over time.
//! - [`residual_fit`] and [`update`] fit both models to a [`batch`] of rows, and
//!   [`residual_correction`] predicts with them.

mod adaptive_conformal;
mod batch;
mod conditional_gaussian;
mod correction;
mod direct_forecast;
mod ewma;
mod ewma_config;
mod ewma_prediction;
mod ewma_state;
mod neighbour_selection;
mod neighbours;
mod panel;
mod residual_correction;
mod residual_fit;
mod smoothing;
mod time_order;
mod update;

pub use batch::TimeSeriesDataset;
pub use ewma::EwmaResult;
pub use ewma_config::{EwmaConfig, compute_ewma_state_size};
pub use ewma_prediction::EwmaPrediction;
pub use panel::Timestamps;
pub use residual_correction::{CorrectionReport, CorrectionSource};
pub use time_order::{TimestampedRows, estimate_sampling_interval};
pub use update::UpdateResult;
