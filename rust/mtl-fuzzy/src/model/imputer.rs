//! The regression model that imputes missing inputs.

use ndarray::{Array1, Array2};

use super::network::FuzzyNetwork;
use super::validation::{check_magnitudes, check_shape};
use crate::error::Result;

/// The number of Gauss-Seidel iterations for a row with several missing inputs, whose regressions
/// depend on each other.
const ITERATION_COUNT: usize = 8;

/// Imputes a missing input as its linear regression on the other inputs, plus a weighted mean of
/// each rule's mean residual. The weights are the rule activations without the missing input.
///
/// Per-rule means alone are insufficient, because that of a wide rule is close to the global mean.
#[derive(Clone, Debug, PartialEq)]
pub struct Imputer {
    /// The training means on which the regressions are centred, with shape (inputs,).
    pub input_means: Array1<f32>,
    /// The regression coefficients, with shape (inputs, inputs). Row `i` predicts input `i`, and
    /// the diagonal is 0.
    pub slopes: Array2<f32>,
    /// The mean regression residual within each rule, with shape (rules, inputs).
    pub rule_residual_means: Array2<f32>,
    /// The standard deviation of the regression residuals, with shape (inputs,).
    pub residual_std_devs: Array1<f32>,
    /// The minimum and the maximum of an imputed value, with shape (inputs, 2).
    pub input_ranges: Array2<f32>,
}

impl Imputer {
    /// Returns the linear prediction of one input from the other `inputs` of its row.
    pub(crate) fn predict_input(&self, input_index: usize, inputs: &[f32]) -> f32 {
        let terms = self
            .slopes
            .row(input_index)
            .into_iter()
            .zip(&self.input_means)
            .zip(inputs);
        self.input_means[input_index]
            + terms
                .map(|((slope, mean), x)| slope * (x - mean))
                .sum::<f32>()
    }

    /// Replaces the `inputs` at `missing_indices` with their linear predictions.
    pub(crate) fn impute_linear(&self, inputs: &mut [f32], missing_indices: &[usize]) {
        for &input_index in missing_indices {
            inputs[input_index] = self.input_means[input_index];
        }
        let iteration_count = if missing_indices.len() > 1 {
            ITERATION_COUNT
        } else {
            1
        };
        for _ in 0..iteration_count {
            for &input_index in missing_indices {
                inputs[input_index] = self.predict_input(input_index, inputs);
            }
        }
    }

    /// Returns the imputed `value` clamped to the range of its input.
    pub(crate) fn clamp_to_range(&self, input_index: usize, value: f32) -> f32 {
        value
            .max(self.input_ranges[[input_index, 0]])
            .min(self.input_ranges[[input_index, 1]])
    }

    /// Returns an error if an array does not match `network` or has an invalid value.
    pub(crate) fn validate(&self, network: &FuzzyNetwork) -> Result<()> {
        let input_count = network.input_count();
        check_shape("fills.centres", self.input_means.shape(), &[input_count])?;
        check_shape(
            "fills.slopes",
            self.slopes.shape(),
            &[input_count, input_count],
        )?;
        check_shape(
            "fills.means",
            self.rule_residual_means.shape(),
            network.centres.shape(),
        )?;
        check_shape(
            "fills.doubts",
            self.residual_std_devs.shape(),
            &[input_count],
        )?;
        check_shape("fills.ranges", self.input_ranges.shape(), &[input_count, 2])?;
        check_magnitudes("fills.centres", &self.input_means)?;
        check_magnitudes("fills.slopes", &self.slopes)?;
        check_magnitudes("fills.means", &self.rule_residual_means)?;
        check_magnitudes("fills.doubts", &self.residual_std_devs)?;
        check_magnitudes("fills.ranges", &self.input_ranges)
    }
}
