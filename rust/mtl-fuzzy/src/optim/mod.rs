//! Components that the trainers share: batch sampling, Adam, the loss and a Cholesky solver.

mod adam;
mod batches;
mod cholesky;
mod hyperparameters;
mod loss;
mod rng;

pub(crate) use adam::{Adam, compute_rate_multiplier, flatten_groups, flatten_groups_mut};
pub(crate) use batches::{BatchSampler, TaskSampler};
pub(crate) use cholesky::Cholesky;
pub use hyperparameters::Hyperparameters;
pub(crate) use loss::{HuberLoss, estimate_design_effect, estimate_short_series_design_effect};
pub(crate) use rng::{Rng, create_rng};
