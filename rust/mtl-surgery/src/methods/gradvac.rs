//! Gradient Vaccine (Wang et al., 2021): PCGrad with each pair's moving-average cosine as the
//! target instead of 0.

use rand::Rng;

use super::pcgrad::apply_pairwise_corrections;
use crate::active_tasks::ActiveTasks;

/// β: the weight of the newest cosine in a pair's exponential moving average.
const SMOOTHING_FACTOR: f64 = 0.01;
/// The bound on a target's magnitude, because a cosine of 1 requires an infinite correction.
const MAX_TARGET_COSINE: f64 = 0.99;
/// A corrected unit gradient with a squared norm below this value is treated as zero.
const MIN_SQUARED_NORM: f64 = 1e-13;

/// Returns the weights, and updates `average_cosines`, which holds the moving average for each
/// ordered pair of all `task_count` tasks, including the inactive ones.
pub fn compute_weights(
    tasks: &ActiveTasks,
    rng: &mut impl Rng,
    task_count: usize,
    average_cosines: &mut Vec<Vec<f64>>,
) -> Vec<f64> {
    average_cosines.resize_with(task_count, || vec![0.0; task_count]);
    let to_sine = |cosine: f64| (1.0 - cosine * cosine).sqrt();
    apply_pairwise_corrections(tasks, rng, |pair| {
        if pair.squared_norm < MIN_SQUARED_NORM {
            return 0.0;
        }
        let norm = pair.squared_norm.sqrt();
        let cosine = (pair.projection / norm).clamp(-1.0, 1.0);
        let average = &mut average_cosines[tasks.indices[pair.i]][tasks.indices[pair.j]];
        let target = average.clamp(-MAX_TARGET_COSINE, MAX_TARGET_COSINE);
        *average += SMOOTHING_FACTOR * (cosine - *average);
        match cosine < target {
            true => norm * (target * to_sine(cosine) / to_sine(target) - cosine),
            false => 0.0,
        }
    })
}

pub fn is_valid_state(task_state: &[f64], task_count: usize) -> bool {
    task_state.len() == task_count && task_state.iter().all(|cosine| cosine.abs() <= 1.0)
}
