//! Predictions with their interval half-widths, which are the input of residual correction.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use rayon::prelude::*;

use super::diagnostics::PredictionDiagnostics;
use super::options::PredictOptions;
use super::outputs::offset_by_score;
use super::predictor::Predictor;
use super::row_mask::{mask_first_rows, mask_matching_rows};
use crate::data::InputRows;
use crate::error::Result;
use crate::kernel::dispatch_simd;

/// The location and scale of the predictive distribution of one row and target.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LocationScale {
    /// The task index, which is that of a fleet task if the fleet model was used.
    pub task_index: u32,
    /// The prediction, or NaN if it is null.
    pub prediction: f64,
    /// The lower and upper half-width at a score of 1.
    pub half_widths: [f64; 2],
}

impl LocationScale {
    /// Returns the mean of the lower and upper half-width.
    pub fn mean_half_width(&self) -> f64 {
        0.5 * (self.half_widths[0] + self.half_widths[1])
    }
}

/// The result of [`Predictor::predict_location_scale`].
pub(crate) struct LocationScaleBatch {
    /// One estimate for each row and target, in row-major order.
    pub estimates: Vec<LocationScale>,
    pub diagnostics: PredictionDiagnostics,
}

impl Predictor {
    /// Returns the prediction and half-widths of each row and target.
    pub(crate) fn predict_location_scale(
        &self,
        rows: InputRows,
        options: PredictOptions,
    ) -> Result<LocationScaleBatch> {
        let row_count = self.validate_call(rows, options)?;
        let target_count = self.model.network.target_count();
        let mut estimates = vec![LocationScale::default(); row_count * target_count];
        let chunk_size = self.min_chunk_size();
        let diagnostics = estimates
            .par_chunks_mut(chunk_size * target_count)
            .enumerate()
            .map(|(chunk_index, estimates)| {
                let start_row_index = chunk_index * chunk_size;
                dispatch_simd!(simd => {
                    self.predict_location_scale_chunk(
                        simd, rows, start_row_index, options, estimates
                    )
                })
            })
            .reduce(PredictionDiagnostics::default, PredictionDiagnostics::merge);
        Ok(LocationScaleBatch {
            estimates,
            diagnostics,
        })
    }

    #[simd]
    fn predict_location_scale_chunk<S: Simd>(
        &self,
        simd: S,
        rows: InputRows,
        start_row_index: usize,
        options: PredictOptions,
        estimates: &mut [LocationScale],
    ) -> PredictionDiagnostics {
        let target_count = self.model.network.target_count();
        self.for_each_block(
            simd,
            rows,
            start_row_index..start_row_index + estimates.len() / target_count,
            options,
            #[inline(always)]
            |workspace, block_start, target_index| {
                let predictions = self.compute_predictions(simd, workspace);
                let [lower_widths, upper_widths] =
                    self.compute_half_widths(simd, workspace, target_index);
                let first_index = (block_start - start_row_index) * target_count + target_index;
                let target_estimates = estimates[first_index..].iter_mut().step_by(target_count);
                for (row_index, estimate) in (0..workspace.row_count).zip(target_estimates) {
                    *estimate = LocationScale {
                        task_index: workspace.task_indices[row_index],
                        prediction: predictions[row_index],
                        half_widths: [lower_widths[row_index], upper_widths[row_index]],
                    };
                }
                mask_matching_rows(&predictions, f64::is_nan) & mask_first_rows(workspace.row_count)
            },
        )
    }

    /// Returns the target value at the signed `score`, clipped to the task's interval limits.
    pub(crate) fn compute_value_at_score(&self, estimate: &LocationScale, score: f64) -> f64 {
        let tail_index = usize::from(score > 0.0);
        let limit = self.auxiliary().signed_limits[tail_index][estimate.task_index as usize];
        offset_by_score(
            estimate.prediction,
            score,
            estimate.half_widths[tail_index],
            limit,
        )
    }
}
