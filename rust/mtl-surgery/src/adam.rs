//! Adam on one scalar parameter, whose optimiser state is the first columns of a task's state.

/// The number of state columns: the parameter, its two moment estimates, and the step count.
pub(crate) const COLUMN_COUNT: usize = 4;

/// The learning rate that the authors of FAMO use. The other constants are Adam's defaults.
const LEARNING_RATE: f64 = 0.025;
const BETA_1: f64 = 0.9;
const BETA_2: f64 = 0.999;
const EPSILON: f64 = 1e-8;

/// Gradients are clipped to this magnitude, so that their squares are finite for any loss.
const MAX_GRADIENT: f64 = 1e150;

pub(crate) fn get_parameter(task_state: &[f64]) -> f64 {
    task_state[0]
}

pub(crate) fn update_parameter(task_state: &mut [f64], gradient: f64) {
    let [parameter, first_moment, second_moment, step_count, ..] = task_state else {
        unreachable!(
            "task_state must have at least {COLUMN_COUNT} columns, got {}",
            task_state.len()
        )
    };
    let gradient = gradient.clamp(-MAX_GRADIENT, MAX_GRADIENT);
    *step_count += 1.0;
    *first_moment += (1.0 - BETA_1) * (gradient - *first_moment);
    *second_moment += (1.0 - BETA_2) * (gradient * gradient - *second_moment);
    let correct_bias = |moment: f64, beta: f64| moment / (1.0 - beta.powf(*step_count));
    *parameter -= LEARNING_RATE * correct_bias(*first_moment, BETA_1)
        / (correct_bias(*second_moment, BETA_2).sqrt() + EPSILON);
}

/// Returns whether `task_state` is an Adam state followed by `extra_column_count` non-negative
/// values.
pub(crate) fn is_valid_state(task_state: &[f64], extra_column_count: usize) -> bool {
    task_state.len() == COLUMN_COUNT + extra_column_count
        && task_state.iter().all(|value| value.is_finite())
        && task_state[2..].iter().all(|&value| value >= 0.0)
}
