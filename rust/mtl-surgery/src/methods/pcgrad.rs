//! PCGrad (Yu et al., "Gradient Surgery for Multi-Task Learning", 2020).

use rand::{Rng, seq::SliceRandom};

use crate::active_tasks::ActiveTasks;
use crate::vector::add_scaled;

pub fn compute_weights(tasks: &ActiveTasks, rng: &mut impl Rng) -> Vec<f64> {
    apply_pairwise_corrections(tasks, rng, |pair| (-pair.projection).max(0.0))
}

/// Unit gradient `i` with its corrections so far, and the gradient `j` that it is compared with.
pub struct GradientPair {
    pub i: usize,
    pub j: usize,
    /// The scalar projection of the corrected gradient on gradient `j`.
    pub projection: f64,
    /// The squared norm of the corrected gradient.
    pub squared_norm: f64,
}

/// Corrects each gradient against the others in random order, and returns the weights of the sum.
///
/// `compute_correction` returns the multiple of unit gradient `j` to add to gradient `i`.
pub fn apply_pairwise_corrections(
    tasks: &ActiveTasks,
    rng: &mut impl Rng,
    mut compute_correction: impl FnMut(GradientPair) -> f64,
) -> Vec<f64> {
    let mut coefficients = tasks.compute_weighted_sum();
    let mut permutation: Vec<usize> = (0..tasks.len()).collect();
    let mut projections = vec![0.0; tasks.len()];
    for i in 0..tasks.len() {
        projections.copy_from_slice(tasks.cosine_row(i));
        let mut squared_norm = 1.0;
        permutation.shuffle(rng);
        for &j in permutation.iter().filter(|&&j| j != i) {
            let projection = projections[j];
            let correction = compute_correction(GradientPair {
                i,
                j,
                projection,
                squared_norm,
            });
            if correction != 0.0 {
                coefficients[j] += correction * tasks.weighted_norm(i);
                add_scaled(&mut projections, correction, tasks.cosine_row(j));
                squared_norm += correction * (2.0 * projection + correction);
            }
        }
    }
    tasks.convert_to_weights(coefficients)
}
