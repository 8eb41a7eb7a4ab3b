//! CAGrad (Liu et al., "Conflict-Averse Gradient Descent for Multi-task Learning", 2021).
//!
//! Within a ball of radius r = c‖g₀‖ around the mean gradient g₀, the update maximises the smallest
//! inner product with any task gradient. The solution is g₀ + g_w/λ, where the convex combination
//! g_w minimises ‖g_w + λg₀‖ and λ satisfies ‖g_w‖ = λr. A safeguarded secant method finds λ, and
//! solves one MGDA problem per iteration.

use super::mgda::compute_min_norm_weights;
use crate::active_tasks::ActiveTasks;
use crate::vector::{add_scaled, dot};

/// c: the radius of the ball, as a fraction of the norm of the mean gradient.
const RELATIVE_RADIUS: f64 = 0.5;
/// A linear combination whose norm is below this fraction of its terms' norms is treated as zero.
const CANCELLATION_TOLERANCE: f64 = 1e-6;
/// The relative tolerance of the root search, on both the residual and the bracket width.
const ROOT_TOLERANCE: f64 = 1e-11;
const MAX_ITERATIONS: usize = 100;

pub fn compute_weights(tasks: &ActiveTasks) -> Vec<f64> {
    let mean = tasks.compute_weighted_sum();
    let mean_projections = tasks.compute_projections(&mean);
    let mean_squared_norm = dot(&mean, &mean_projections);
    if mean_squared_norm <= (CANCELLATION_TOLERANCE * mean.iter().sum::<f64>()).powi(2) {
        return tasks.task_weights.clone();
    }
    let problem = DualProblem {
        tasks,
        mean_projections,
        mean_squared_norm,
    };
    let Some(root) = problem.find_root() else {
        return vec![0.0; tasks.len()];
    };
    let mut weights = tasks.task_weights.clone();
    let inverse_lambda = root.lambda_squared.sqrt().recip();
    add_scaled(&mut weights, inverse_lambda, &root.convex_weights);
    weights
}

struct DualProblem<'a> {
    tasks: &'a ActiveTasks,
    /// The scalar projection of g₀ on each gradient.
    mean_projections: Vec<f64>,
    /// ‖g₀‖².
    mean_squared_norm: f64,
}

/// The solution of the MGDA subproblem at one value of λ.
struct Iterate {
    lambda_squared: f64,
    /// w.
    convex_weights: Vec<f64>,
    /// ‖g_w‖² − λ²r².
    residual: f64,
}

impl DualProblem<'_> {
    /// Returns the iterate with zero residual, or `None` if the gradients' convex hull contains the
    /// origin, in which case no direction decreases every loss.
    fn find_root(&self) -> Option<Iterate> {
        let squared_radius = RELATIVE_RADIUS * RELATIVE_RADIUS * self.mean_squared_norm;
        let min_norm = self.tasks.norms.iter().copied().fold(1.0, f64::min);
        let mut lower_bound = (CANCELLATION_TOLERANCE * min_norm).powi(2) / squared_radius;
        let mut previous = self.solve_subproblem(lower_bound);
        if previous.residual <= 0.0 {
            return None;
        }
        let mut upper_bound = 2.0 / squared_radius;
        let mut current = self.solve_subproblem(lower_bound + previous.residual / squared_radius);
        for _ in 0..MAX_ITERATIONS {
            let (lambda_squared, residual) = (current.lambda_squared, current.residual);
            if residual.abs() <= ROOT_TOLERANCE * squared_radius * lambda_squared {
                break;
            }
            // The residual is piecewise linear in λ², so a secant step within one piece is exact.
            let secant_root = lambda_squared
                - residual * (lambda_squared - previous.lambda_squared)
                    / (residual - previous.residual);
            if residual > 0.0 {
                lower_bound = lambda_squared;
            } else {
                upper_bound = lambda_squared;
            }
            let is_bracketed = lower_bound < secant_root && secant_root < upper_bound;
            previous = current;
            current = self.solve_subproblem(match is_bracketed {
                true => secant_root,
                false => lower_bound.sqrt() * upper_bound.sqrt(),
            });
            if upper_bound - lower_bound <= ROOT_TOLERANCE * upper_bound {
                break;
            }
        }
        Some(current)
    }

    fn solve_subproblem(&self, lambda_squared: f64) -> Iterate {
        let Self {
            tasks,
            mean_projections,
            mean_squared_norm,
        } = self;
        let (task_count, norms, lambda) = (tasks.len(), &tasks.norms, lambda_squared.sqrt());
        // Computes (g_i + λg₀) · (g_j + λg₀).
        let compute_product = |i: usize, j: usize| {
            norms[i] * norms[j] * tasks.cosine_row(i)[j]
                + lambda * (norms[i] * mean_projections[i] + norms[j] * mean_projections[j])
                + lambda_squared * mean_squared_norm
        };
        let shifted_norms: Vec<f64> = (0..task_count)
            .map(|i| {
                let min_squared_norm = (CANCELLATION_TOLERANCE * norms[i]).powi(2);
                compute_product(i, i).max(min_squared_norm).sqrt()
            })
            .collect();
        let mut shifted_cosines = Vec::with_capacity(task_count * task_count);
        for i in 0..task_count {
            let compute_cosine = |j| compute_product(i, j) / (shifted_norms[i] * shifted_norms[j]);
            shifted_cosines.extend((0..task_count).map(compute_cosine));
        }
        let convex_weights = compute_min_norm_weights(&shifted_cosines, &shifted_norms);
        let coefficients: Vec<f64> = convex_weights
            .iter()
            .zip(norms)
            .map(|(weight, norm)| weight * norm)
            .collect();
        let squared_norm = dot(&coefficients, &tasks.compute_projections(&coefficients));
        let residual =
            squared_norm - lambda_squared * RELATIVE_RADIUS * RELATIVE_RADIUS * mean_squared_norm;
        Iterate {
            lambda_squared,
            convex_weights,
            residual,
        }
    }
}
