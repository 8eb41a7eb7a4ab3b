//! Uncertainty weighting (Kendall, Gal and Cipolla, "Multi-Task Learning Using Uncertainty to
//! Weigh Losses for Scene Geometry and Semantics", 2018): minimises Σ ½ (ℓ_t exp(−s_t) + s_t),
//! where the log variance s_t of each task is a learned parameter.

use super::LOSS_EPSILON;
use crate::active_tasks::ActiveTasks;
use crate::adam;

pub fn compute_weights(
    tasks: &ActiveTasks,
    losses: &[f64],
    task_states: &mut Vec<Vec<f64>>,
) -> Vec<f64> {
    task_states.resize_with(losses.len(), || vec![0.0; adam::COLUMN_COUNT]);
    let mut weights = Vec::with_capacity(tasks.len());
    for (&task_index, task_weight) in tasks.indices.iter().zip(&tasks.task_weights) {
        let task_state = &mut task_states[task_index];
        let precision = (-adam::get_parameter(task_state)).exp();
        let gradient = 0.5 * (1.0 - precision * (losses[task_index] + LOSS_EPSILON));
        adam::update_parameter(task_state, gradient);
        weights.push(0.5 * precision * task_weight);
    }
    weights
}

pub fn is_valid_state(task_state: &[f64]) -> bool {
    adam::is_valid_state(task_state, 0)
}
