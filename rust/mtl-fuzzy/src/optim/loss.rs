//! The training loss, and the design effect that corrects row counts for autocorrelation.

use super::hyperparameters::Hyperparameters;
use crate::data::{WeightedSample, compute_mean};
use crate::model::{NoiseProfile, Objective};

/// The Huber loss. Under [`Objective::Mean`], its threshold is so large that it equals the squared
/// error.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HuberLoss {
    /// The absolute error above which the loss is linear, as a multiple of the RMSE.
    pub huber_delta: f32,
}

impl HuberLoss {
    pub fn new(objective: Objective, hyperparameters: &Hyperparameters) -> Self {
        let huber_delta = match objective {
            Objective::Mean => 1e9,
            Objective::Normal => hyperparameters.huber_delta,
        };
        Self { huber_delta }
    }

    /// Returns the derivative of the loss at `error`, with the threshold scaled by `rmse`.
    #[inline(always)]
    pub fn compute_gradient(self, error: f32, rmse: f32) -> f32 {
        let delta = self.huber_delta * rmse;
        error.max(-delta).min(delta)
    }

    /// Returns the weight for iteratively reweighted least squares: the one with which the squared
    /// error has the same derivative at `error` as this loss.
    #[inline(always)]
    pub fn compute_weight(self, error: f32, rmse: f32) -> f32 {
        (self.huber_delta * rmse / error.abs()).min(1.0)
    }

    /// Returns `residual` with its weight multiplied by [`Self::compute_weight`].
    pub fn reweight_residual(self, mut residual: WeightedSample, rmse: f32) -> WeightedSample {
        residual.weight *= self.compute_weight(residual.y, rmse);
        residual
    }
}

/// Returns the design effect of each task's time-ordered residuals, pooled over tasks: the variance
/// of their mean, divided by that of the mean of equally many independent residuals.
///
/// The result is the larger of two estimates. The batch means estimate needs a long series. For a
/// short series, the AR(1) formula `(1 + ρ) / (1 - ρ)` needs only the lag-1 autocorrelation `ρ`.
pub(crate) fn estimate_design_effect(task_residuals: &[Vec<WeightedSample>]) -> f32 {
    let (mut squared_block_sums, mut lagged_product_sum, mut sum_of_squares) = (0.0, 0.0, 1e-30);
    for residuals in task_residuals {
        let mean = compute_mean(residuals.iter().map(|residual| residual.y.into()));
        let subtract_mean = |residual: &WeightedSample| f64::from(residual.y) - mean;
        for block in residuals.chunks((residuals.len() / 10).clamp(1, 200)) {
            squared_block_sums += block.iter().map(subtract_mean).sum::<f64>().powi(2);
        }
        sum_of_squares += residuals
            .iter()
            .map(|residual| subtract_mean(residual).powi(2))
            .sum::<f64>();
        lagged_product_sum += residuals
            .array_windows()
            .map(|[previous, current]| subtract_mean(previous) * subtract_mean(current))
            .sum::<f64>();
    }
    let autocorrelation = (lagged_product_sum / sum_of_squares).min(0.98);
    (squared_block_sums / sum_of_squares)
        .max((1.0 + autocorrelation) / (1.0 - autocorrelation))
        .max(1.0) as f32
}

/// Returns the expected design effect of a short series, from the fleet model's `predictions`.
///
/// The residuals of a short series can all share one bias, so they do not reveal their own
/// autocorrelation. The autocorrelation of the predictions is used as a proxy: as it approaches 1,
/// the design effect of a long series is assumed to approach `fleet_design_effect`.
pub(crate) fn estimate_short_series_design_effect(
    predictions: &[WeightedSample],
    noise: &NoiseProfile,
    fleet_design_effect: f32,
) -> f32 {
    let squared_differences = predictions.array_windows().map(|[previous, current]| {
        let difference = current.y - previous.y;
        f64::from(difference * difference)
    });
    // The prediction range spans about four standard deviations, and the difference of two
    // independent predictions has twice their variance.
    let [min_prediction, max_prediction] = noise.prediction_range;
    let independent_variance = 2.0 * ((max_prediction - min_prediction) / 4.0).powi(2);
    let autocorrelation =
        (1.0 - compute_mean(squared_differences) as f32 / independent_variance).max(0.0);
    let asymptotic_effect = 1.0 + autocorrelation * autocorrelation * (fleet_design_effect - 1.0);
    let row_count = predictions.len() as f32;
    (asymptotic_effect * row_count / (asymptotic_effect + row_count - 1.0)).max(1.0)
}

impl Hyperparameters {
    /// Returns the inverse of [`Self::compute_rows_per_observation`], with a minimum of 1.
    pub(crate) fn compute_design_effect(&self, rows_per_observation: f32) -> f32 {
        (rows_per_observation / self.base_rows_per_observation)
            .powf(1.0 / self.design_effect_exponent)
            .max(1.0)
    }

    /// Returns the number of rows per independent observation at the given `design_effect`.
    pub(crate) fn compute_rows_per_observation(&self, design_effect: f32) -> f32 {
        self.base_rows_per_observation * design_effect.powf(self.design_effect_exponent)
    }
}
