//! GradNorm (Chen et al., 2018): weights that give tasks with slower training larger gradients.
//!
//! The paper updates the weights directly, which can make them negative. This implementation moves
//! their logarithms toward the same targets, so the weights stay positive and do not depend on the
//! scale of the losses.

use crate::active_tasks::ActiveTasks;
use crate::error::is_finite_nonnegative;

/// α: the exponent of the relative inverse training rate. A larger value favours slower tasks more.
const ASYMMETRY: f64 = 1.5;
/// The maximum change of a log weight in one step.
const MAX_LOG_STEP: f64 = 0.025;
/// The lower bound of a weight, which limits its recovery time after its task has dominated.
const MIN_WEIGHT: f64 = 1e-6;

/// The state column that holds a task's learned weight.
const WEIGHT: usize = 0;
/// The state column that holds a task's first positive loss, or 0 until there is one.
const INITIAL_LOSS: usize = 1;

pub fn compute_weights(
    tasks: &ActiveTasks,
    losses: &[f64],
    task_states: &mut Vec<Vec<f64>>,
) -> Vec<f64> {
    task_states.resize_with(losses.len(), || vec![1.0, 0.0]);
    let mut weights = Vec::with_capacity(tasks.len());
    let mut loss_ratios = Vec::with_capacity(tasks.len());
    let (mut norm_sum, mut previous_weight_sum) = (0.0, 0.0);
    for (i, &task_index) in tasks.indices.iter().enumerate() {
        let task_state = &mut task_states[task_index];
        if task_state[INITIAL_LOSS] == 0.0 {
            task_state[INITIAL_LOSS] = losses[task_index];
        }
        let loss_ratio = losses[task_index] / task_state[INITIAL_LOSS];
        loss_ratios.push(match loss_ratio.is_nan() {
            true => 1.0,
            false => loss_ratio.clamp(1e-100, 1e100),
        });
        weights.push(task_state[WEIGHT] * tasks.task_weights[i]);
        norm_sum += task_state[WEIGHT] * tasks.norms[i];
        previous_weight_sum += task_state[WEIGHT];
    }

    let task_count = tasks.len() as f64;
    let mean_ratio = loss_ratios.iter().sum::<f64>() / task_count;
    let mut weight_sum = 0.0;
    for ((&task_index, norm), ratio) in tasks.indices.iter().zip(&tasks.norms).zip(loss_ratios) {
        let weight = &mut task_states[task_index][WEIGHT];
        let target_norm = norm_sum / task_count * (ratio / mean_ratio).powf(ASYMMETRY);
        let log_error = (target_norm / (*weight * norm)).ln().clamp(-1.0, 1.0);
        *weight = (*weight * (MAX_LOG_STEP * log_error).exp()).max(MIN_WEIGHT);
        weight_sum += *weight;
    }
    // Renormalise only the active tasks, so that all weights still sum to the number of tasks and
    // the weight of an inactive task is unchanged.
    for &task_index in &tasks.indices {
        task_states[task_index][WEIGHT] *= previous_weight_sum / weight_sum;
    }
    weights
}

pub fn is_valid_state(task_state: &[f64]) -> bool {
    task_state.len() == 2
        && task_state[WEIGHT] > 0.0
        && task_state.iter().copied().all(is_finite_nonnegative)
}
