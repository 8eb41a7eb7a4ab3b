//! Least-squares estimation of a model's consequents, with its antecedents held fixed.

mod adapt;
mod conjugate_gradient;
mod normal_equations;
mod online_update;
mod prior;
mod solve;
mod sufficient_statistics;

pub(crate) use online_update::ForgettingSchedule;
pub(crate) use sufficient_statistics::can_store_statistics;
pub use sufficient_statistics::{ExclusionCounts, PartialStatistics, SufficientStatistics};
