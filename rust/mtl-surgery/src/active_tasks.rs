//! The gradients of the tasks that participate in a step, represented by cosines and norms.

use crate::GramMatrix;
use crate::vector::dot;

// These three limits cover the full range of f32 gradients, and keep the intermediate products of
// every method within the range of f64.

/// A task weight below this value is treated as zero.
const MIN_TASK_WEIGHT: f64 = 1e-50;
/// A task weight above this value is an error.
pub(crate) const MAX_TASK_WEIGHT: f64 = 1e50;
/// A gradient whose squared norm is at most this fraction of the largest is treated as zero.
const MIN_RELATIVE_SQUARED_NORM: f64 = 1e-180;

/// The tasks with a non-zero gradient and a non-zero task weight.
///
/// Methods use cosines and norms instead of raw inner products, so that a gradient with 1e-20 times
/// the norm of another is not lost to rounding error. They represent a vector by its
/// *coefficients* in the basis of the unit gradients.
#[derive(Debug, Clone, Default)]
pub(crate) struct ActiveTasks {
    /// The index of each active task among all tasks.
    pub indices: Vec<usize>,
    /// The gradient norms, divided by `max_norm`.
    pub norms: Vec<f64>,
    /// The largest gradient norm.
    pub max_norm: f64,
    /// The caller's task weights, or the method's default.
    pub task_weights: Vec<f64>,
    /// The matrix of pairwise cosines, in row-major order.
    pub cosines: Vec<f64>,
}

impl ActiveTasks {
    /// Selects the active tasks of `gram`.
    ///
    /// The buffers are reused, because even a small fit calls this about 100,000 times.
    pub fn load_gram(
        &mut self,
        gram: &GramMatrix,
        custom_weights: Option<&[f64]>,
        has_sum_scale: bool,
    ) {
        let Self {
            indices,
            norms,
            max_norm,
            task_weights,
            cosines,
        } = self;
        let max_squared_norm = (0..gram.task_count()).fold(0.0, |max, i| gram.get(i, i).max(max));
        let has_gradient = |i: usize| gram.get(i, i) > max_squared_norm * MIN_RELATIVE_SQUARED_NORM;
        let has_weight =
            |i: usize| custom_weights.is_none_or(|weights| weights[i] >= MIN_TASK_WEIGHT);
        indices.clear();
        indices.extend((0..gram.task_count()).filter(|&i| has_gradient(i) && has_weight(i)));

        let default_weight = match has_sum_scale {
            true => 1.0,
            false => 1.0 / indices.len() as f64,
        };
        let get_weight = |&i: &usize| custom_weights.map_or(default_weight, |weights| weights[i]);
        task_weights.clear();
        task_weights.extend(indices.iter().map(get_weight));

        norms.clear();
        norms.extend(indices.iter().map(|&i| gram.get(i, i).sqrt()));
        cosines.clear();
        for (&i, norm_i) in indices.iter().zip(&*norms) {
            let row = indices
                .iter()
                .zip(&*norms)
                .map(|(&j, norm_j)| match i == j {
                    true => 1.0,
                    false => (gram.get(i, j) / (norm_i * norm_j)).clamp(-1.0, 1.0),
                });
            cosines.extend(row);
        }
        *max_norm = norms.iter().copied().fold(0.0, f64::max);
        norms.iter_mut().for_each(|norm| *norm /= *max_norm);
    }

    pub fn len(&self) -> usize {
        self.norms.len()
    }

    /// Returns the cosines between active task `i` and every active task.
    pub fn cosine_row(&self, i: usize) -> &[f64] {
        &self.cosines[i * self.len()..][..self.len()]
    }

    /// Returns the relative gradient norm of active task `i`, multiplied by its task weight.
    pub fn weighted_norm(&self, i: usize) -> f64 {
        self.task_weights[i] * self.norms[i]
    }

    /// Returns the coefficients of the weighted sum of the gradients.
    pub fn compute_weighted_sum(&self) -> Vec<f64> {
        (0..self.len()).map(|i| self.weighted_norm(i)).collect()
    }

    /// Returns the scalar projection of Σ `coefficients[i]` · (unit gradient i) on each gradient.
    pub fn compute_projections(&self, coefficients: &[f64]) -> Vec<f64> {
        (0..self.len())
            .map(|i| dot(self.cosine_row(i), coefficients))
            .collect()
    }

    /// Converts coefficients of the unit gradients to weights of the unnormalised gradients.
    pub fn convert_to_weights(&self, mut coefficients: Vec<f64>) -> Vec<f64> {
        coefficients
            .iter_mut()
            .zip(&self.norms)
            .for_each(|(coefficient, norm)| *coefficient /= norm);
        coefficients
    }
}
