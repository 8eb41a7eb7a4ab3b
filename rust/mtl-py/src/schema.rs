//! Conversion of a Python `Schema` and of the trainers' settings to the core's types.

use std::collections::BTreeMap;

use mtl_fuzzy::{Auto, Descent, FeatureKind, Objective, TargetBounds};
use mtl_surgery::RateSettings;
use pyo3::prelude::*;

use crate::to_mtl_error;

/// The structure of a Python `Schema`, without its column names and labels.
pub struct Schema {
    pub feature_kinds: Vec<FeatureKind>,
    pub unit_count: usize,
    /// One entry per target.
    pub target_bounds: Vec<TargetBounds>,
}

impl Schema {
    pub fn from_python(schema: &Bound<'_, PyAny>) -> PyResult<Self> {
        let features = schema.getattr("features")?.try_iter()?;
        let bounds: Vec<(_, _)> = schema.getattr("bounds")?.extract()?;
        Ok(Self {
            feature_kinds: features
                .map(|feature| extract_feature_kind(&feature?))
                .collect::<PyResult<_>>()?,
            unit_count: schema.getattr("units")?.len()?,
            target_bounds: bounds
                .into_iter()
                .map(|(lower, upper)| TargetBounds { lower, upper })
                .collect(),
        })
    }
}

/// Returns the kind of an element of `Schema.features`.
fn extract_feature_kind(feature: &Bound<'_, PyAny>) -> PyResult<FeatureKind> {
    let levels = feature.getattr("levels")?;
    let input_count = feature.getattr("effects")?.extract()?;
    let period: Option<_> = feature.getattr("period")?.extract()?;
    Ok(if input_count > 0 {
        FeatureKind::TargetEncoded {
            level_count: levels.len()?,
            input_count,
        }
    } else if !levels.is_none() {
        FeatureKind::Categorical(levels.len()?)
    } else {
        period.map_or(FeatureKind::Numeric, FeatureKind::Circular)
    })
}

/// Returns the trainer for a Python `Auto`, with the default objective and no population size.
pub fn extract_auto(settings: &Bound<'_, PyAny>) -> PyResult<Auto> {
    let overrides: BTreeMap<String, f32> = settings.getattr("hyperparameters")?.extract()?;
    let hyperparameters = overrides.iter().try_fold(
        Auto::default().hyperparameters,
        |hyperparameters, (name, &value)| hyperparameters.with_value(name, value),
    );
    Ok(Auto {
        rule_count: settings.getattr("rules")?.extract()?,
        has_linear_consequents: settings.getattr("linear")?.extract()?,
        has_task_offsets: settings.getattr("offsets")?.extract()?,
        hyperparameters: hyperparameters.map_err(to_mtl_error)?,
        ..Auto::default()
    })
}

pub fn parse_objective(name: &str) -> PyResult<Objective> {
    match name {
        "mean" => Ok(Objective::Mean),
        "normal" => Ok(Objective::Normal),
        _ => Err(to_mtl_error(format!(
            r#"objective must be "mean" or "normal", got {name:?}"#
        ))),
    }
}

/// Returns the trainer for a Python `Descent`.
pub fn extract_descent(
    settings: &Bound<'_, PyAny>,
    specific_rule_counts: Vec<usize>,
) -> PyResult<Descent> {
    let rate_settings = RateSettings {
        change: settings.getattr("rate_change")?.extract()?,
        smoothing: settings.getattr("rate_smoothing")?.extract()?,
        bounds: settings.getattr("rate_bounds")?.extract()?,
    };
    let surgery_name: String = settings.getattr("surgery")?.extract()?;
    Ok(Descent {
        specific_rule_counts,
        shared_rule_count: settings.getattr("shared_rules")?.extract()?,
        surgery: surgery_name.parse().map_err(to_mtl_error)?,
        epoch_count: settings.getattr("epochs")?.extract()?,
        batch_size: settings.getattr("batch_size")?.extract()?,
        learning_rate: settings.getattr("learning_rate")?.extract()?,
        rate_adaptation: settings
            .getattr("adaptive")?
            .is_truthy()?
            .then_some(rate_settings),
        use_grey_weights: settings.getattr("grey")?.extract()?,
        l2_penalty: settings.getattr("penalty")?.extract()?,
        min_width: settings.getattr("least_width")?.extract()?,
    })
}
