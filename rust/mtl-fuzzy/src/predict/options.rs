//! The options of a prediction call.

/// The handling of unknown and missing inputs, and the requested outputs.
#[derive(Clone, Copy, Debug, Default)]
pub struct PredictOptions<'a> {
    /// Whether to ignore each row's unit and predict with the fleet model.
    pub use_fleet_model: bool,
    /// Whether to predict an unknown unit with the fleet model, and to encode an unknown category
    /// level as none of the known levels. If false, such rows are predicted as NaN.
    pub unknown_as_fleet: bool,
    /// For each feature, whether to impute its missing values. A row with any other missing value
    /// is predicted as NaN. An empty slice disables imputation.
    pub imputable_features: &'a [bool],
    /// The coverage of the prediction interval whose lower and upper bounds are also returned.
    pub interval: Option<f64>,
    /// The probability levels of the predictive quantiles that are also returned.
    pub quantiles: &'a [f64],
}
