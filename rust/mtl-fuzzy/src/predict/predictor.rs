//! A model with its parameters packed for the SIMD kernels.

use std::sync::OnceLock;

use ndarray::Axis;

use super::options::PredictOptions;
use super::tail_model::TailModel;
use crate::data::InputRows;
use crate::error::{Result, ensure};
use crate::kernel::PackedMatrices;
use crate::model::{Model, ResidualModel};

/// The packed parameters that only intervals, explanations and imputation need.
pub(super) struct AuxiliaryParameters {
    /// The width models of the lower and the upper tail.
    pub(super) tails: [TailModel; 2],
    /// A Gaussian fitted to each rule's training rows, from which novelty is computed.
    pub(super) training_gaussians: PackedMatrices,
    /// For each input, each rule's mean of the imputation residual.
    pub(super) rule_residual_means: Vec<PackedMatrices>,
    /// The ratio of each task's noise scale to the fleet's.
    pub(super) noise_factors: Vec<f32>,
    /// The [`std_dev`](crate::TargetScale::std_dev) of each task's target scale.
    pub(super) target_std_devs: Vec<f64>,
    /// For each target, the factor that converts a 90% half-width to that at a score of 1.
    pub(super) margin_scales: Vec<f64>,
    /// The negated lower limit and the upper limit of each task's intervals.
    pub(super) signed_limits: [Vec<f64>; 2],
}

impl AuxiliaryParameters {
    fn new(model: &Model) -> Self {
        let Model {
            network,
            rule_statistics,
            intervals,
            scales,
            imputer,
            ..
        } = model;
        let target_count = network.target_count();
        Self {
            noise_factors: intervals.noise_factors.to_vec(),
            target_std_devs: scales.iter().map(|scale| scale.std_dev).collect(),
            margin_scales: (0..target_count)
                .map(|target_index| {
                    1.0 / intervals
                        .compute_threshold(target_index, 0.9)
                        .clamp(1e-9, 1e9)
                })
                .collect(),
            signed_limits: [0, 1].map(|tail_index| {
                let task_limits = scales.iter().enumerate().map(|(task_index, scale)| {
                    let target_limit =
                        intervals.target_limits[[task_index % target_count, tail_index]];
                    [
                        -target_limit.min(scale.lower),
                        target_limit.max(scale.upper),
                    ][tail_index]
                });
                task_limits.collect()
            }),
            tails: [0, 1].map(|tail_index| {
                let coefficients = intervals.tail_coefficients.index_axis(Axis(0), tail_index);
                TailModel::new(network, coefficients)
            }),
            training_gaussians: network.pack_gaussians(
                rule_statistics.means.view(),
                rule_statistics.std_devs.view(),
            ),
            rule_residual_means: imputer
                .rule_residual_means
                .columns()
                .into_iter()
                .map(|means| network.pack_values(1, |_| 0, |_, rule_index, _| means[rule_index]))
                .collect(),
        }
    }
}

/// A [`Model`] that is packed for prediction. Any number of threads may use it concurrently.
pub struct Predictor {
    pub(super) model: Model,
    pub(super) antecedents: PackedMatrices,
    pub(super) consequents: PackedMatrices,
    auxiliary: OnceLock<AuxiliaryParameters>,
}

impl Predictor {
    /// Packs a `model` that has passed [`Model::validate`].
    pub fn new(model: Model) -> Self {
        Self {
            antecedents: model.network.pack_antecedents(),
            consequents: model.network.pack_consequents(),
            model,
            auxiliary: OnceLock::new(),
        }
    }

    /// Returns the underlying model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Replaces the residual model. No packed parameter depends on it, so none is recomputed.
    pub(crate) fn set_residual_model(&mut self, residual_model: ResidualModel) -> Result<()> {
        residual_model.validate(&self.model.network)?;
        self.model.residual_model = Some(residual_model);
        Ok(())
    }

    /// Returns the auxiliary parameters, which are packed on first use.
    pub(super) fn auxiliary(&self) -> &AuxiliaryParameters {
        self.auxiliary
            .get_or_init(|| AuxiliaryParameters::new(&self.model))
    }

    /// Returns the number of output columns.
    ///
    /// Each target has its prediction, then any interval bounds, and then any quantiles.
    pub fn output_count(&self, options: PredictOptions) -> usize {
        let bound_count = if options.interval.is_some() { 2 } else { 0 };
        self.model.network.target_count() * (1 + bound_count + options.quantiles.len())
    }

    /// Validates `rows` and `options` against the model, and returns the number of rows.
    pub(crate) fn validate_call(&self, rows: InputRows, options: PredictOptions) -> Result<usize> {
        let (row_count, column_count) = rows.features.shape();
        let feature_count = self.model.encoder.features.len();
        ensure!(
            column_count == feature_count,
            "features has {column_count} columns, expected {feature_count}",
        );
        let flag_count = options.imputable_features.len();
        ensure!(
            flag_count == 0 || flag_count == feature_count,
            "imputable_features has {flag_count} entries, expected 0 or {feature_count}",
        );
        if let Some(coverage) = options.interval {
            ensure!(
                coverage > 0.0 && coverage < 1.0,
                "interval must be between 0 and 1, such as 0.9, got {coverage}",
            );
        }
        for &level in options.quantiles {
            ensure!(
                level > 0.0 && level < 1.0,
                "quantiles must be between 0 and 1, such as 0.9, got {level}",
            );
        }
        Ok(row_count)
    }

    /// Validates that an output buffer of `output_len` values fits `row_count` rows exactly.
    pub(crate) fn validate_output_len(
        &self,
        output_len: usize,
        row_count: usize,
        options: PredictOptions,
    ) -> Result<()> {
        let column_count = self.output_count(options);
        ensure!(
            output_len == row_count * column_count,
            "output has {output_len} values, expected {row_count} rows × {column_count} columns",
        );
        Ok(())
    }
}
