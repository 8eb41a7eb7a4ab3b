//! Nash-MTL (Navon et al., "Multi-Task Learning as a Bargaining Game", 2022): the direction that
//! maximises the product of the tasks' utilities. Its weights α > 0 solve GᵀG α = 1 / α.

use faer::linalg::solvers::Solve;
use faer::{Mat, MatMut, Side};

use crate::active_tasks::ActiveTasks;
use crate::vector::{add_scaled, scale_in_place};

/// Added to the diagonal of the cosine matrix. If no direction decreases every loss, the equation
/// has no solution without it. With it, there is a solution in which the opposing gradients cancel.
const RIDGE: f64 = 1e-8;
/// The iteration stops when no relative change exceeds this value. The remaining error is then
/// about its square.
const CONVERGENCE_TOLERANCE: f64 = 1e-7;
/// The maximum fraction by which one step may reduce a coefficient or a utility.
const FRACTION_TO_BOUNDARY: f64 = 0.99;
const MAX_ITERATIONS: usize = 100;

/// Returns the weights. A task weight is the task's bargaining power, and replaces the 1 in 1 / α.
pub fn compute_weights(tasks: &ActiveTasks) -> Vec<f64> {
    let max_weight = tasks.task_weights.iter().copied().fold(0.0, f64::max);
    let powers: Vec<f64> = tasks
        .task_weights
        .iter()
        .map(|weight| weight / max_weight)
        .collect();
    let mut coefficients = solve_bargaining_equation(tasks, &powers);
    scale_in_place(&mut coefficients, max_weight.sqrt() / tasks.max_norm);
    tasks.convert_to_weights(coefficients)
}

/// Solves x_t · utility_t = power_t, where utility = cosines · x, by primal-dual Newton steps.
fn solve_bargaining_equation(tasks: &ActiveTasks, powers: &[f64]) -> Vec<f64> {
    let task_count = tasks.len();
    let (mut x, mut utilities) = (vec![1.0; task_count], vec![1.0; task_count]);
    for _ in 0..MAX_ITERATIONS {
        let newton_matrix = Mat::from_fn(task_count, task_count, |i, j| match i == j {
            true => 1.0 + RIDGE + utilities[i] / x[i],
            false => tasks.cosine_row(i)[j],
        });
        // The factorisation can fail only if the inner products were rounded to f32.
        let Ok(cholesky) = newton_matrix.llt(Side::Lower) else {
            break;
        };
        let mut x_step = tasks.compute_projections(&x);
        for (i, entry) in x_step.iter_mut().enumerate() {
            *entry = powers[i] / x[i] - RIDGE * x[i] - *entry;
        }
        cholesky.solve_in_place(MatMut::from_column_major_slice_mut(
            &mut x_step,
            task_count,
            1,
        ));
        let utility_step: Vec<f64> = (0..task_count)
            .map(|i| (powers[i] - utilities[i] * x_step[i]) / x[i] - utilities[i])
            .collect();
        let relative_changes =
            (0..task_count).flat_map(|i| [x_step[i] / x[i], utility_step[i] / utilities[i]]);
        let max_decrease = relative_changes
            .clone()
            .fold(FRACTION_TO_BOUNDARY, |max, change| max.max(-change));
        let step_size = FRACTION_TO_BOUNDARY / max_decrease;
        let max_change = relative_changes.map(f64::abs).fold(0.0, f64::max);
        add_scaled(&mut x, step_size, &x_step);
        add_scaled(&mut utilities, step_size, &utility_step);
        if max_change < CONVERGENCE_TOLERANCE {
            break;
        }
    }
    x
}
