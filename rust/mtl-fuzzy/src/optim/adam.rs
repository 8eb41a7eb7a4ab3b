//! Adam with a Gaussian prior. Its second moments also estimate a diagonal posterior precision.

use std::sync::LazyLock;

use rand::RngExt;
use rand_distr::StandardNormal;

use super::rng::{Rng, create_rng};
use crate::kernel::{RULE_GROUP_SIZE, RuleGroup};

/// The decay rate of the first moment estimate.
const BETA1: f32 = 0.9;
/// The decay rate of the second moment estimate.
const BETA2: f32 = 0.99;

/// The maximum number of consecutive values that are read from [`NORMAL_TABLE`].
const NOISE_WINDOW_SIZE: usize = 1 << 12;

/// Precomputed standard normal samples, which are read from a random offset. Sampling new values
/// at every step would cost more than computing the gradient.
static NORMAL_TABLE: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut rng = create_rng(0, 0);
    (0..2 * NOISE_WINDOW_SIZE)
        .map(|_| rng.sample(StandardNormal))
        .collect()
});

#[inline(always)]
pub(crate) fn flatten_groups(groups: &[RuleGroup]) -> &[f32] {
    bytemuck::cast_slice(groups)
}

#[inline(always)]
pub(crate) fn flatten_groups_mut(groups: &mut [RuleGroup]) -> &mut [f32] {
    bytemuck::cast_slice_mut(groups)
}

/// Returns the learning rate multiplier at `progress`, which runs from 0 to 1. The schedule is a
/// linear warm-up over the first 5%, followed by a linear decay to 0.
pub(crate) fn compute_rate_multiplier(progress: f32) -> f32 {
    (progress / 0.05).min((1.0 - progress) / 0.95)
}

/// A block of parameters with their prior means and optimiser state.
#[derive(Clone)]
pub(crate) struct Adam {
    pub values: Vec<RuleGroup>,
    pub prior_means: Vec<RuleGroup>,
    first_moments: Vec<RuleGroup>,
    second_moments: Vec<RuleGroup>,
    /// [`BETA1`] to the power of the step count, for the bias correction of `first_moments`.
    beta1_power: f32,
    /// [`BETA2`] to the power of the step count, for the bias correction of `second_moments`.
    beta2_power: f32,
}

impl Adam {
    /// Returns an optimiser whose parameters are initialised to `prior_means`.
    pub fn new(prior_means: Vec<RuleGroup>) -> Self {
        let zeros = vec![RuleGroup::default(); prior_means.len()];
        Self {
            values: prior_means.clone(),
            prior_means,
            first_moments: zeros.clone(),
            second_moments: zeros,
            beta1_power: 1.0,
            beta2_power: 1.0,
        }
    }

    /// Applies one Adam update with the regularised gradient
    /// `gradient + prior_weight · prior_precision · (value - prior_mean)`.
    #[inline(always)]
    pub fn apply_gradient(
        &mut self,
        gradients: &[RuleGroup],
        prior_precisions: &[RuleGroup],
        prior_weight: f32,
        learning_rate: f32,
    ) {
        // The added constant prevents the powers from becoming subnormal.
        self.beta1_power = self.beta1_power * BETA1 + 1e-20;
        self.beta2_power = self.beta2_power * BETA2 + 1e-20;
        let step_size = learning_rate * (1.0 - self.beta2_power).sqrt() / (1.0 - self.beta1_power);
        let state = self
            .values
            .iter_mut()
            .zip(&mut self.first_moments)
            .zip(&mut self.second_moments);
        for (((value, first_moment), second_moment), ((gradient, precision), prior_mean)) in state
            .zip(
                gradients
                    .iter()
                    .zip(prior_precisions)
                    .zip(&self.prior_means),
            )
        {
            let (mut theta, mut m, mut v) = (value.0, first_moment.0, second_moment.0);
            for lane_index in 0..RULE_GROUP_SIZE {
                let g = gradient.0[lane_index]
                    + prior_weight
                        * precision.0[lane_index]
                        * (theta[lane_index] - prior_mean.0[lane_index]);
                // For a zero gradient, the two 1e-18 terms prevent subnormal moments and 0/0.
                let g = g + 1e-18;
                m[lane_index] += (1.0 - BETA1) * (g - m[lane_index]);
                v[lane_index] += (1.0 - BETA2) * (g * g + 1e-18 - v[lane_index]);
                theta[lane_index] -= step_size * m[lane_index] / v[lane_index].sqrt();
            }
            (value.0, first_moment.0, second_moment.0) = (theta, m, v);
        }
    }

    /// Returns the likelihood term of each parameter's posterior precision, which is
    /// `precision_scale` times the bias-corrected mean squared gradient.
    pub fn iter_data_precisions(&self, precision_scale: f32) -> impl Iterator<Item = f32> {
        let corrected_scale = precision_scale / (1.0 - self.beta2_power).max(1e-6);
        flatten_groups(&self.second_moments)
            .iter()
            .map(move |second_moment| corrected_scale * second_moment)
    }

    /// Writes the parameters plus Gaussian noise to `samples`.
    ///
    /// The noise has `noise_scale` times the posterior standard deviation. `precision_scale` has
    /// the same meaning as in [`Self::iter_data_precisions`].
    #[inline(always)]
    pub fn sample_posterior(
        &self,
        prior_precisions: &[RuleGroup],
        precision_scale: f32,
        noise_scale: f32,
        rng: &mut Rng,
        samples: &mut [RuleGroup],
    ) {
        // During the first steps, the second moments are too inaccurate to estimate a precision.
        if noise_scale == 0.0 || self.beta2_power > 0.9 {
            return samples.copy_from_slice(&self.values);
        }
        let corrected_scale = precision_scale / (1.0 - self.beta2_power);
        let mut parameters = self
            .values
            .iter()
            .zip(&self.second_moments)
            .zip(prior_precisions);
        for window in samples.chunks_mut(NOISE_WINDOW_SIZE / RULE_GROUP_SIZE) {
            let noise_groups = NORMAL_TABLE[rng.random_range(0..NOISE_WINDOW_SIZE)..]
                .as_chunks::<RULE_GROUP_SIZE>()
                .0;
            for ((sample, noise), ((value, second_moment), prior_precision)) in
                window.iter_mut().zip(noise_groups).zip(&mut parameters)
            {
                let mut noisy_values = value.0;
                for lane_index in 0..RULE_GROUP_SIZE {
                    let posterior_precision = corrected_scale * second_moment.0[lane_index]
                        + prior_precision.0[lane_index];
                    noisy_values[lane_index] +=
                        noise_scale * noise[lane_index] / posterior_precision.sqrt();
                }
                sample.0 = noisy_values;
            }
        }
    }
}
