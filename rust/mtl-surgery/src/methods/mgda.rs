//! MGDA (Désidéri, 2012; Sener and Koltun, 2018): the minimum-norm point in the convex hull of the
//! gradients.

use crate::active_tasks::ActiveTasks;
use crate::quadratic_program::solve_nonnegative_qp;
use crate::vector::{add_scaled, scale_in_place};

pub fn compute_weights(tasks: &ActiveTasks) -> Vec<f64> {
    // MGDA favours gradients with small norms, so each gradient is divided by its task weight.
    let weight_sum: f64 = tasks.task_weights.iter().sum();
    let mean_weight = weight_sum / tasks.len() as f64;
    let factors = tasks.task_weights.iter().map(|weight| mean_weight / weight);
    let scaled_norms: Vec<f64> = factors
        .clone()
        .zip(&tasks.norms)
        .map(|(factor, norm)| factor * norm)
        .collect();
    factors
        .zip(compute_min_norm_weights(&tasks.cosines, &scaled_norms))
        .map(|(factor, convex_weight)| weight_sum * factor * convex_weight)
        .collect()
}

/// Returns the weights of the minimum-norm convex combination of vectors with `cosines` and
/// `norms`.
///
/// The weights are proportional to the x ≥ 0 that minimises ‖Σ x_i g_i‖² + s² (Σ x_i − 1)², for any
/// s. With s equal to the smallest norm, and in the basis of the unit gradients, no entry of that
/// quadratic program exceeds 2.
pub fn compute_min_norm_weights(cosines: &[f64], norms: &[f64]) -> Vec<f64> {
    let min_norm = norms.iter().copied().fold(f64::INFINITY, f64::min);
    let norm_ratios: Vec<f64> = norms.iter().map(|norm| min_norm / norm).collect();
    let mut hessian = cosines.to_vec();
    for (row, &ratio) in hessian.chunks_exact_mut(norms.len()).zip(&norm_ratios) {
        add_scaled(row, ratio, &norm_ratios);
    }
    let mut weights = solve_nonnegative_qp(&hessian, &norm_ratios);
    for (weight, ratio) in weights.iter_mut().zip(norm_ratios) {
        *weight *= ratio;
    }
    let weight_sum: f64 = weights.iter().sum();
    scale_in_place(&mut weights, weight_sum.recip());
    weights
}
