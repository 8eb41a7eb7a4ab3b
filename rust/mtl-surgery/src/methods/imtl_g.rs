//! IMTL-G (Liu et al., "Towards Impartial Multi-task Learning", 2021): the linear combination with
//! equal projections on all gradients and weights that sum to one.

use super::config::compute_equiangular_direction;
use crate::Error;
use crate::active_tasks::ActiveTasks;
use crate::vector::scale_in_place;

/// Weights whose sum is below this fraction of their L1 norm cannot be normalised to sum to one.
const CANCELLATION_TOLERANCE: f64 = 1e-12;

pub fn compute_weights(tasks: &ActiveTasks) -> Result<Vec<f64>, Error> {
    let mut weights = tasks.convert_to_weights(compute_equiangular_direction(tasks)?);
    let weight_sum: f64 = weights.iter().sum();
    let l1_norm: f64 = weights.iter().map(|weight| weight.abs()).sum();
    let factor = match weight_sum.abs() > CANCELLATION_TOLERANCE * l1_norm {
        true => tasks.task_weights.iter().sum::<f64>() / weight_sum,
        false => 0.0,
    };
    scale_in_place(&mut weights, factor);
    Ok(weights)
}
