//! Predictions that are corrected by the residuals of other rows.

use super::batch::validate_target_shape;
use super::correction::apply_corrections;
use super::panel::{ResidualPanel, Timestamps};
use crate::data::{ColumnSource, InputRows, iter_target_tasks, read_all_columns};
use crate::error::{Error, Result};
use crate::optim::Hyperparameters;
use crate::predict::{
    LocationScale, LocationScaleBatch, PredictOptions, PredictionDiagnostics, Predictor,
};

/// The residuals from which a correction is computed.
#[derive(Clone, Copy)]
pub enum CorrectionSource<'a> {
    /// The residuals of other units at the same timestamp, from one column per target.
    Neighbours(&'a dyn ColumnSource),
    /// The residuals of the most recent rows that the model was fitted to or updated with.
    History,
}

/// The result of [`Predictor::predict_corrected`], apart from the predictions.
#[derive(Clone, Debug)]
pub struct CorrectionReport {
    /// The problems with the input.
    pub diagnostics: PredictionDiagnostics,
    /// The maximum over the targets of the number of non-null predictions without a correction.
    pub uncorrected_row_count: usize,
}

impl Predictor {
    /// Writes the outputs of [`predict`](Self::predict), corrected by the residuals of `source`.
    ///
    /// A row's outputs never depend on its own target values.
    pub fn predict_corrected(
        &self,
        rows: InputRows,
        timestamps: Timestamps,
        source: CorrectionSource,
        options: PredictOptions,
        hyperparameters: &Hyperparameters,
        output: &mut [f64],
    ) -> Result<CorrectionReport> {
        let model = self.model();
        let (row_count, _) = rows.features.shape();
        let residual_model = model.residual_model.as_ref().ok_or_else(|| {
            let message = "the model has no residual model, expected one for corrected \
                           predictions. Fit it with a time column";
            Error::Invalid(message.to_owned())
        })?;
        let target_count = model.network.target_count();
        let target_columns = match source {
            CorrectionSource::Neighbours(targets) => {
                validate_target_shape(targets, row_count, target_count)?;
                read_all_columns(targets)
            }
            CorrectionSource::History => Vec::new(),
        };
        timestamps.validate(row_count)?;
        self.validate_output_len(output.len(), row_count, options)?;
        let LocationScaleBatch {
            estimates,
            diagnostics,
        } = self.predict_location_scale(rows, options)?;
        let PredictOptions {
            interval,
            quantiles,
            ..
        } = options;
        let mut max_uncorrected_count = 0;
        let values_per_target = (output.len() / target_count).max(1);
        for (target_index, target_output) in output.chunks_mut(values_per_target).enumerate() {
            let mut write_row = |row_index: usize, estimate: &LocationScale, scores: &[f64]| {
                target_output[row_index] = estimate.prediction;
                for (index, &score) in scores.iter().enumerate() {
                    target_output[(index + 1) * row_count + row_index] =
                        self.compute_value_at_score(estimate, score);
                }
            };
            // Every row is first written uncorrected, and then overwritten if it has a correction.
            let uncorrected_scores =
                model
                    .intervals
                    .compute_score_quantiles(target_index, interval, quantiles);
            let mut uncorrected_count = 0;
            for (row_index, estimate) in
                iter_target_tasks(&estimates, target_index, target_count).enumerate()
            {
                write_row(row_index, estimate, &uncorrected_scores);
                uncorrected_count += usize::from(!estimate.prediction.is_nan());
            }
            let panel = ResidualPanel::new(
                model,
                residual_model,
                target_index,
                &estimates,
                target_columns.get(target_index).map(Vec::as_slice),
                timestamps,
                hyperparameters,
            );
            let (unit_corrections, intervals) = match source {
                CorrectionSource::Neighbours(_) => (
                    residual_model.neighbours.compute_corrections(&panel, 1),
                    &residual_model.neighbours.intervals,
                ),
                CorrectionSource::History => (
                    residual_model.compute_forecasts(&panel),
                    &residual_model.forecast.intervals,
                ),
            };
            let scores = intervals
                .compute_score_quantiles(target_index, interval, quantiles)
                .unwrap_or(uncorrected_scores);
            for (series, corrections) in panel.series.iter().zip(unit_corrections) {
                for corrected_row in apply_corrections(model, intervals, series, corrections) {
                    let row_index = corrected_row.observation.row_index as usize;
                    write_row(row_index, &corrected_row.estimate, &scores);
                    uncorrected_count -= 1;
                }
            }
            max_uncorrected_count = max_uncorrected_count.max(uncorrected_count);
        }
        Ok(CorrectionReport {
            diagnostics,
            uncorrected_row_count: max_uncorrected_count,
        })
    }
}
