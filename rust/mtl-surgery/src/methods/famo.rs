//! FAMO (Liu et al., "Fast Adaptive Multitask Optimization", 2023): weights proportional to
//! softmax(ξ)_t / ℓ_t, where the logits ξ are trained so that all losses decrease by the same
//! factor.

use super::LOSS_EPSILON;
use crate::active_tasks::ActiveTasks;
use crate::adam;
use crate::vector::{dot, scale_in_place};

/// γ: the weight decay of the logits.
const WEIGHT_DECAY: f64 = 1e-3;
/// The state column that holds a task's loss before the last step. It is reset to 0 when the logits
/// are updated.
const PREVIOUS_LOSS: usize = adam::COLUMN_COUNT;

pub fn compute_weights(
    tasks: &ActiveTasks,
    losses: &[f64],
    task_states: &mut Vec<Vec<f64>>,
) -> Vec<f64> {
    task_states.resize_with(losses.len(), || vec![0.0; PREVIOUS_LOSS + 1]);
    update_logits(&tasks.indices, losses, task_states);
    let mut weights = compute_softmax(&tasks.indices, task_states);
    for (weight, &task_index) in weights.iter_mut().zip(&tasks.indices) {
        let loss = losses[task_index] + LOSS_EPSILON;
        task_states[task_index][PREVIOUS_LOSS] = loss;
        *weight /= loss;
    }
    let weight_sum: f64 = weights.iter().sum();
    let task_count = tasks.len() as f64;
    weights
        .iter()
        .zip(&tasks.task_weights)
        .map(|(weight, task_weight)| weight / weight_sum * task_count * task_weight)
        .collect()
}

/// Updates the logits of the tasks in `task_indices` that were active in the last step, from their
/// `losses` after that step.
pub fn update_logits(task_indices: &[usize], losses: &[f64], task_states: &mut [Vec<f64>]) {
    let was_active = |&index: &usize| task_states[index][PREVIOUS_LOSS] > 0.0;
    let task_indices: Vec<usize> = task_indices.iter().copied().filter(was_active).collect();
    let log_decreases: Vec<f64> = task_indices
        .iter()
        .map(|&index| task_states[index][PREVIOUS_LOSS].ln() - (losses[index] + LOSS_EPSILON).ln())
        .collect();
    let probabilities = compute_softmax(&task_indices, task_states);
    let mean_decrease = dot(&probabilities, &log_decreases);
    for (i, &task_index) in task_indices.iter().enumerate() {
        let task_state = &mut task_states[task_index];
        let gradient = probabilities[i] * (log_decreases[i] - mean_decrease)
            + WEIGHT_DECAY * adam::get_parameter(task_state);
        adam::update_parameter(task_state, gradient);
    }
    for task_state in task_states {
        task_state[PREVIOUS_LOSS] = 0.0;
    }
}

fn compute_softmax(task_indices: &[usize], task_states: &[Vec<f64>]) -> Vec<f64> {
    let logits = task_indices
        .iter()
        .map(|&index| adam::get_parameter(&task_states[index]));
    let max_logit = logits.clone().fold(f64::NEG_INFINITY, f64::max);
    let mut probabilities: Vec<f64> = logits.map(|logit| (logit - max_logit).exp()).collect();
    let normaliser: f64 = probabilities.iter().sum();
    scale_in_place(&mut probabilities, normaliser.recip());
    probabilities
}

pub fn is_valid_state(task_state: &[f64]) -> bool {
    adam::is_valid_state(task_state, 1)
}
