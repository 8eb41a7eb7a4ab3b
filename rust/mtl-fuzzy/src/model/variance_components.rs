//! The variances of the task offsets and of the noise, as in a linear mixed model.

use ndarray::Array2;

use super::network::FuzzyNetwork;
use super::validation::{check_row_count, check_shape, check_values};
use crate::error::{Result, ensure};

/// The noise of one target, estimated from held-out residuals.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NoiseEstimate {
    /// The variance of the held-out residuals.
    pub variance: f32,
    /// The number of rows per independent observation.
    pub rows_per_observation: f32,
}

/// The prior variances of the offsets and the noise of each target, in standardised units.
#[derive(Clone, Debug, PartialEq)]
pub struct VarianceComponents {
    /// The prior variances, with shape (targets, 2 · terms + 1). A row holds the variance of the
    /// per-rule offset to each term, then that of the offset to each term that is common to all
    /// rules, and finally that of the gain on the fleet's prediction.
    pub offset_variances: Array2<f32>,
    /// The noise estimate of each target.
    pub noise: Vec<NoiseEstimate>,
}

impl VarianceComponents {
    /// Returns the variance of the held-out residuals of each target.
    pub(crate) fn residual_variances(&self) -> Vec<f32> {
        self.noise
            .iter()
            .map(|estimate| estimate.variance)
            .collect()
    }

    /// Returns the number of rows per independent observation of one target.
    pub(crate) fn rows_per_observation(&self, target_index: usize) -> f32 {
        self.noise[target_index].rows_per_observation
    }

    /// Returns an error if an array does not match `network` or has an invalid value.
    pub(crate) fn validate(&self, network: &FuzzyNetwork) -> Result<()> {
        let target_count = network.target_count();
        check_shape(
            "penalties.variances",
            self.offset_variances.shape(),
            &[target_count, 2 * network.term_count() + 1],
        )?;
        check_row_count("penalties.noise", self.noise.len(), target_count)?;
        ensure!(
            network.rule_count() == network.shared_rule_count(),
            "array network.starts defines {} task-specific rules, expected 0 in a model that has \
             the arrays penalties.*",
            network.rule_count() - network.shared_rule_count(),
        );
        let is_positive = |value: f32| value > 0.0;
        check_values(
            "penalties.variances",
            &self.offset_variances,
            "a positive number",
            is_positive,
        )?;
        let noise_values = self
            .noise
            .iter()
            .flat_map(|estimate| [&estimate.variance, &estimate.rows_per_observation]);
        check_values(
            "penalties.noise",
            noise_values,
            "a positive number",
            is_positive,
        )
    }
}
