//! The distribution of the training rows within each rule.

use ndarray::{Array1, Array2};

use super::network::FuzzyNetwork;
use super::validation::{check_magnitudes, check_row_count, check_shape, check_values};
use crate::error::{Result, ensure};

/// Statistics of the encoded training inputs. For each rule, rows are weighted by its activation.
///
/// Training optimises a rule's centre and widths for its boundaries with other rules, so they can
/// be far from the rows that activate it. These statistics describe those rows instead.
#[derive(Clone, Debug, PartialEq)]
pub struct RuleStatistics {
    /// The fraction of the rows of all tasks that each rule covers, with shape (rules,).
    pub coverage: Array1<f32>,
    /// The weighted means, with shape (rules, inputs).
    pub means: Array2<f32>,
    /// The weighted standard deviations, with shape (rules, inputs).
    pub std_devs: Array2<f32>,
    /// Evenly spaced quantiles of each input, from its minimum to its maximum, with shape
    /// (inputs, quantiles).
    pub input_quantiles: Array2<f32>,
}

impl RuleStatistics {
    /// Returns an error if an array does not match `network` or has an invalid value.
    pub(crate) fn validate(&self, network: &FuzzyNetwork) -> Result<()> {
        check_shape(
            "summaries.coverage",
            self.coverage.shape(),
            &[network.rule_count()],
        )?;
        check_shape(
            "summaries.means",
            self.means.shape(),
            network.centres.shape(),
        )?;
        check_shape(
            "summaries.spreads",
            self.std_devs.shape(),
            network.centres.shape(),
        )?;
        check_row_count(
            "summaries.quantiles",
            self.input_quantiles.nrows(),
            network.input_count(),
        )?;
        ensure!(
            self.input_quantiles.ncols() > 0,
            "array summaries.quantiles has 0 columns, expected at least 1"
        );
        // The upper bound allows for rounding error in the sum of the activations.
        check_values(
            "summaries.coverage",
            &self.coverage,
            "a fraction from 0 to 1",
            |fraction| (0.0..=1.01).contains(&fraction),
        )?;
        check_magnitudes("summaries.means", &self.means)?;
        check_values(
            "summaries.spreads",
            &self.std_devs,
            "at least 1e-3 and less than 1e9",
            |std_dev| (1e-3..1e9).contains(&std_dev),
        )
    }
}
