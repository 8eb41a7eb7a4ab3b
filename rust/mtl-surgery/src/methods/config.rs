//! ConFIG (Liu, Chu and Thuerey, "Towards Conflict-free Training of Physics Informed Neural
//! Networks", 2025): the direction with equal cosines to all gradients, scaled to the sum of the
//! gradients' projections on it.

use crate::Error;
use crate::active_tasks::ActiveTasks;
use crate::eigendecomposition::solve_least_squares;
use crate::vector::{dot, scale_in_place};

pub fn compute_weights(tasks: &ActiveTasks) -> Result<Vec<f64>, Error> {
    let mut direction = compute_equiangular_direction(tasks)?;
    let projections = tasks.compute_projections(&direction);
    let squared_norm = dot(&direction, &projections);
    if squared_norm > 0.0 {
        let factor = dot(&tasks.compute_weighted_sum(), &projections) / squared_norm;
        scale_in_place(&mut direction, factor);
    }
    Ok(tasks.convert_to_weights(direction))
}

/// Returns the coefficients of the vector whose projection on each gradient is the task weight.
///
/// If the gradients are linearly dependent, the result is the least-squares solution.
pub fn compute_equiangular_direction(tasks: &ActiveTasks) -> Result<Vec<f64>, Error> {
    solve_least_squares(&tasks.cosines, &tasks.task_weights)
}
