//! The fitted model, and the validation of its components against each other.

use super::imputer::Imputer;
use super::intervals::ConformalIntervals;
use super::network::FuzzyNetwork;
use super::outliers::OutlierFilter;
use super::residuals::ResidualModel;
use super::rule_statistics::RuleStatistics;
use super::scale::TargetScale;
use super::validation::check_row_count;
use super::variance_components::VarianceComponents;
use crate::data::Encoder;
use crate::error::{Error, Result, ensure};

/// A fitted model, with all parameters that prediction, explanation and adaptation require.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    /// The transform from raw columns to network inputs.
    pub encoder: Encoder,
    /// The rule base, which maps inputs to standardised predictions.
    pub network: FuzzyNetwork,
    /// The output transform of each task, followed by that of each target's fleet model.
    pub scales: Vec<TargetScale>,
    /// The distribution of the training rows within each rule.
    pub rule_statistics: RuleStatistics,
    /// The regressions that impute missing inputs.
    pub imputer: Imputer,
    /// The calibration of the prediction intervals.
    pub intervals: ConformalIntervals,
    /// The variances of the offsets and the noise. Only [`Auto`](crate::Auto) estimates them.
    pub variance_components: Option<VarianceComponents>,
    /// The thresholds for excluding target values. Only [`Auto`](crate::Auto) estimates them.
    pub outlier_filter: Option<OutlierFilter>,
    /// The correlation of residuals across units and over time, if the rows had timestamps.
    pub residual_model: Option<ResidualModel>,
}

impl Model {
    /// Returns the variance components, or an error if [`Auto`](crate::Auto) did not fit the model.
    pub(crate) fn require_variance_components(&self) -> Result<&VarianceComponents> {
        self.variance_components
            .as_ref()
            .ok_or_else(|| build_missing_component_error("variance components", "penalties"))
    }

    /// Returns the outlier filter, or an error if [`Auto`](crate::Auto) did not fit the model.
    pub(crate) fn require_outlier_filter(&self) -> Result<&OutlierFilter> {
        self.outlier_filter
            .as_ref()
            .ok_or_else(|| build_missing_component_error("outlier filter", "outliers"))
    }

    /// Checks the shapes and values of all components, so that no later call can panic on them.
    ///
    /// # Errors
    ///
    /// Returns an error that names the first invalid array, or the size limit that is exceeded.
    pub fn validate(&self) -> Result<()> {
        let network = &self.network;
        self.encoder.validate()?;
        network.validate()?;
        ensure!(
            self.encoder.input_count() == network.input_count(),
            "array encoder.features defines {} inputs, expected {} (the number of columns of \
             network.centres)",
            self.encoder.input_count(),
            network.input_count(),
        );
        self.validate_scales()?;
        self.rule_statistics.validate(network)?;
        self.imputer.validate(network)?;
        self.intervals.validate(network)?;
        if let Some(residual_model) = &self.residual_model {
            residual_model.validate(network)?;
        }
        if self.variance_components.is_none() && self.outlier_filter.is_none() {
            return Ok(());
        }
        self.require_variance_components()?.validate(network)?;
        self.require_outlier_filter()?
            .validate(network.task_count(), network.target_count())
    }

    fn validate_scales(&self) -> Result<()> {
        let expected_row_count = self.network.task_count() + self.network.target_count();
        check_row_count("network.scales", self.scales.len(), expected_row_count)?;
        for (row_index, scale) in self.scales.iter().enumerate() {
            let TargetScale {
                centre,
                std_dev,
                lower,
                upper,
            } = scale;
            ensure!(
                lower <= upper,
                "array network.scales has the bounds [{lower:?}, {upper:?}] in row {row_index}, \
                 expected lower <= upper",
            );
            ensure!(
                centre.abs() + std_dev.abs() < 1e160,
                "array network.scales has the centre {centre:?} and the standard deviation \
                 {std_dev:?} in row {row_index}, expected a total magnitude below 1e160",
            );
        }
        Ok(())
    }
}

fn build_missing_component_error(component: &str, array_prefix: &str) -> Error {
    Error::Invalid(format!(
        "the model has no {component} (arrays {array_prefix}.*), expected a model fitted by Auto"
    ))
}
