//! DB-MTL (Lin et al., "Dual-Balancing for Multi-Task Learning", 2023): the sum of the gradients of
//! the log losses, each rescaled to the largest norm.
//!
//! The paper also applies an exponential moving average to those gradients. That cannot be computed
//! from the Gram matrix, so it is the responsibility of a caller that stores the gradients.

use super::LOSS_EPSILON;
use crate::active_tasks::ActiveTasks;

pub fn compute_weights(tasks: &ActiveTasks, losses: &[f64]) -> Vec<f64> {
    let max_norm = tasks
        .indices
        .iter()
        .zip(&tasks.norms)
        .map(|(&task_index, norm)| norm / (losses[task_index] + LOSS_EPSILON))
        .fold(0.0, f64::max);
    let coefficients = tasks.task_weights.iter().map(|weight| weight * max_norm);
    tasks.convert_to_weights(coefficients.collect())
}
