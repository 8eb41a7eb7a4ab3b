//! Assembly of a complete model from the output of a trainer.

use super::intervals::CalibrationData;
use super::rule_statistics::compute_rule_statistics;
use crate::data::{EncodedDataset, Encoder, TargetBounds, WeightedSample};
use crate::error::{Error, Result};
use crate::model::{
    ConformalIntervals, FuzzyNetwork, Imputer, Model, OutlierFilter, TargetScale,
    VarianceComponents,
};
use crate::progress::FitContext;

/// A fitted model with the statistics of its fit.
#[derive(Debug)]
pub struct FitResult<Report> {
    /// The fitted model.
    pub model: Model,
    /// The number of training rows of each task.
    pub task_row_counts: Vec<usize>,
    /// The number of out-of-range values of each feature.
    pub out_of_range_counts: Vec<usize>,
    /// The trainer-specific report.
    pub report: Report,
}

/// The result of training, from which the remaining parts of a model are estimated.
pub(crate) struct TrainerOutput<'a> {
    pub network: FuzzyNetwork,
    pub scales: Vec<TargetScale>,
    pub imputer: Imputer,
    pub variance_components: Option<VarianceComponents>,
    pub outlier_filter: Option<OutlierFilter>,
    /// The number of rows of each task, including merged duplicates and excluded outliers.
    pub task_row_counts: Vec<usize>,
    /// The training samples of each task.
    pub tasks: &'a [Vec<WeightedSample>],
    /// The residuals `y - ŷ`, each from a network that was not trained on that row.
    pub held_out_residuals: &'a [Vec<WeightedSample>],
}

impl TrainerOutput<'_> {
    /// Returns the validated model, with its rule statistics, imputer and intervals estimated.
    pub fn calibrate_model<Report>(
        self,
        encoder: Encoder,
        dataset: &EncodedDataset,
        bounds: &[TargetBounds],
        FitContext { seed, monitor }: FitContext,
        report: Report,
    ) -> Result<FitResult<Report>> {
        let Self {
            network,
            scales,
            imputer,
            variance_components,
            outlier_filter,
            task_row_counts,
            tasks,
            held_out_residuals,
        } = self;

        network.validate().map_err(|cause| {
            Error::Invalid(format!(
                "training diverged: {cause}. Try a lower learning rate"
            ))
        })?;
        let matrix = &dataset.matrix;
        monitor.check_cancelled()?;
        let rule_statistics = compute_rule_statistics(&network, matrix, tasks);
        let imputer = imputer.with_rule_residual_means(&network, matrix, tasks, monitor)?;
        let calibration_data = CalibrationData {
            network: &network,
            matrix,
            tasks,
            held_out_residuals,
            raw_targets: &dataset.tasks,
            scales: &scales,
            has_inferred_limits: outlier_filter.is_some(),
            bounds,
        };
        let intervals = ConformalIntervals::calibrate_tails(calibration_data, seed, monitor)?;
        let model = Model {
            encoder,
            network,
            scales,
            rule_statistics,
            imputer,
            intervals,
            variance_components,
            outlier_filter,
            residual_model: None,
        };
        model.validate()?;
        Ok(FitResult {
            model,
            task_row_counts,
            out_of_range_counts: dataset.out_of_range_counts.clone(),
            report,
        })
    }
}
