//! The stored parameters of the outlier filter for target values.

use super::validation::{check_row_count, check_values};
use crate::error::Result;

/// The number of equal-width bins into which a [`NoiseProfile`] divides the prediction range.
pub(crate) const NOISE_BIN_COUNT: usize = 16;

/// The quantity that a model estimates.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Objective {
    /// The conditional mean of the target, so that predictions sum to the target's total.
    #[default]
    Mean,
    /// The target under normal operation. Spikes and downtime are excluded from training.
    Normal,
}

/// The residual distribution of one target as a function of the prediction, in standardised units.
#[derive(Clone, Debug, PartialEq)]
pub struct NoiseProfile {
    /// The `[min, max]` that the bins cover. A prediction outside it belongs to the nearest bin.
    pub prediction_range: [f32; 2],
    /// The median absolute residual of all rows.
    pub median_abs_residual: f32,
    /// The kurtosis of the residuals, which is 3 for a Gaussian and greater for heavier tails.
    pub kurtosis: f32,
    /// The median absolute residual in each bin.
    pub bin_medians: [f32; NOISE_BIN_COUNT],
    /// The mean squared residual in each bin.
    pub bin_variances: [f32; NOISE_BIN_COUNT],
}

impl NoiseProfile {
    /// Returns the index of the bin that contains `prediction`.
    pub(crate) fn find_bin(&self, prediction: f32) -> usize {
        let [min, max] = self.prediction_range;
        (((prediction - min) / (max - min) * NOISE_BIN_COUNT as f32) as usize)
            .min(NOISE_BIN_COUNT - 1)
    }
}

/// The outlier thresholds of one task, in the original units of its target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OutlierBounds {
    /// The minimum valid value. A smaller value is out of range.
    pub lower: f64,
    /// The maximum valid value. A larger value is out of range.
    pub upper: f64,
    /// The maximum value of the target during downtime.
    pub downtime_threshold: f64,
}

/// The parameters that determine which target values are excluded as outliers.
#[derive(Clone, Debug, PartialEq)]
pub struct OutlierFilter {
    /// The objective. Out-of-range values are always excluded, and [`Objective::Normal`] also
    /// excludes spikes and downtime.
    pub objective: Objective,
    /// The noise profile of each target.
    pub noise_profiles: Vec<NoiseProfile>,
    /// The outlier bounds of each task.
    pub bounds: Vec<OutlierBounds>,
}

impl OutlierFilter {
    /// Returns an error if an array has the wrong number of rows or an invalid value.
    pub(crate) fn validate(&self, task_count: usize, target_count: usize) -> Result<()> {
        check_row_count("outliers.guards", self.bounds.len(), task_count)?;
        check_row_count("outliers.noise", self.noise_profiles.len(), target_count)?;
        for profile in &self.noise_profiles {
            check_values(
                "outliers.noise",
                [&profile.kurtosis],
                "a kurtosis of at least 1",
                |kurtosis| kurtosis >= 1.0,
            )?;
            check_values(
                "outliers.noise",
                &profile.bin_variances,
                "a non-negative variance",
                |variance| variance >= 0.0,
            )?;
        }
        Ok(())
    }
}
