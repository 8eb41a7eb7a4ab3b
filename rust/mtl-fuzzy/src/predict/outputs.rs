//! Conversion of the network's output to predictions and intervals in the targets' units.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::diagnostics::PredictionDiagnostics;
use super::options::PredictOptions;
use super::predictor::Predictor;
use super::row_mask::{mask_first_rows, mask_matching_rows};
use super::workspace::BlockWorkspace;
use crate::data::InputRows;
use crate::kernel::{ROW_BLOCK_SIZE, RowBlock};

/// A floating-point type in which predictions can be written.
pub trait OutputFloat: Copy + Send + Sync {
    /// Returns `value` rounded to the nearest value of this type.
    fn from_f64(value: f64) -> Self;
}

impl OutputFloat for f32 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value as f32
    }
}

impl OutputFloat for f64 {
    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        value
    }
}

impl Predictor {
    /// Fills `columns` with the outputs of the rows that begin at `start_row_index`.
    #[simd]
    pub(super) fn predict_chunk<S: Simd, T: OutputFloat>(
        &self,
        simd: S,
        rows: InputRows,
        start_row_index: usize,
        options: PredictOptions,
        columns: &mut [&mut [T]],
    ) -> PredictionDiagnostics {
        let target_count = self.model.network.target_count();
        let row_count = columns[0].len();
        let columns_per_target = columns.len() / target_count;
        let intervals = &self.model.intervals;
        let scores_by_target: Vec<_> = (0..target_count)
            .filter(|_| columns_per_target > 1)
            .map(|target_index| {
                intervals.compute_score_quantiles(target_index, options.interval, options.quantiles)
            })
            .collect();
        self.for_each_block(
            simd,
            rows,
            start_row_index..start_row_index + row_count,
            options,
            #[inline(always)]
            |workspace, block_start, target_index| {
                let columns = &mut columns[target_index * columns_per_target..];
                let block_offset = block_start - start_row_index;
                let row_range = block_offset..block_offset + workspace.row_count;
                let predictions = self.compute_predictions(simd, workspace);
                let nan_count = write_block(simd, &predictions, &mut columns[0][row_range.clone()]);
                if let Some(scores) = scores_by_target.get(target_index) {
                    let half_widths = self.compute_half_widths(simd, workspace, target_index);
                    for (column, &score) in columns[1..].iter_mut().zip(scores) {
                        let tail_index = usize::from(score > 0.0);
                        // Each quantile overwrites the limit that it is clipped to.
                        let mut quantiles =
                            workspace.gather_by_task(&self.auxiliary().signed_limits[tail_index]);
                        let pairs = quantiles.iter_mut().zip(&predictions);
                        for ((quantile, &prediction), &half_width) in
                            pairs.zip(&half_widths[tail_index])
                        {
                            *quantile = offset_by_score(prediction, score, half_width, *quantile);
                        }
                        write_block(simd, &quantiles, &mut column[row_range.clone()]);
                    }
                }
                match nan_count {
                    0 => 0,
                    _ => {
                        mask_matching_rows(&predictions, f64::is_nan)
                            & mask_first_rows(workspace.row_count)
                    }
                }
            },
        )
    }

    /// Returns the block's predictions in the target's units. The activations must be up to date.
    #[inline(always)]
    pub(super) fn compute_predictions<S: Simd>(
        &self,
        simd: S,
        workspace: &mut BlockWorkspace,
    ) -> [f64; ROW_BLOCK_SIZE] {
        let outputs = self.compute_network_output(simd, workspace);
        let mut predictions = [0.0; ROW_BLOCK_SIZE];
        self.unstandardise_block(simd, workspace, &outputs, &mut predictions);
        predictions
    }

    #[simd]
    fn unstandardise_block<S: Simd>(
        &self,
        _simd: S,
        workspace: &BlockWorkspace,
        outputs: &RowBlock,
        predictions: &mut [f64; ROW_BLOCK_SIZE],
    ) {
        let scales = &self.model.scales;
        if workspace.is_uniform {
            let scale = scales[workspace.task_indices[0] as usize];
            for (prediction, &output) in predictions.iter_mut().zip(&outputs.0) {
                *prediction = scale.clip_to_bounds(scale.unstandardise(output));
            }
        } else {
            // Gathering the scales first lets the arithmetic below be vectorised.
            let row_scales = workspace.gather_by_task(scales);
            let pairs = predictions.iter_mut().zip(&outputs.0);
            for ((prediction, &output), scale) in pairs.zip(&row_scales) {
                *prediction = scale.clip_to_bounds(scale.unstandardise(output));
            }
        }
    }
}

/// Returns `prediction + score · half_width`, clipped to the limit of the tail that `score` is in.
///
/// `signed_limit` is the upper limit or the negated lower limit, so both tails share one formula.
#[inline(always)]
pub(super) fn offset_by_score(
    prediction: f64,
    score: f64,
    half_width: f64,
    signed_limit: f64,
) -> f64 {
    let sign = if score > 0.0 { 1.0 } else { -1.0 };
    let signed_prediction = sign * prediction;
    let signed_quantile = signed_prediction + (score.abs() * half_width).max(0.0);
    sign * if signed_quantile > signed_limit {
        signed_limit.max(signed_prediction)
    } else {
        signed_quantile
    }
}

/// Writes the first `output.len()` of `values`, and returns the number of NaNs among them.
#[simd]
fn write_block<S: Simd, T: OutputFloat>(
    _simd: S,
    values: &[f64; ROW_BLOCK_SIZE],
    output: &mut [T],
) -> usize {
    #[inline(always)]
    fn convert_values<T: OutputFloat>(values: &[f64; ROW_BLOCK_SIZE], output: &mut [T]) -> usize {
        let mut nan_count = 0;
        for (cell, &value) in output.iter_mut().zip(values) {
            *cell = T::from_f64(value);
            nan_count += usize::from(value.is_nan());
        }
        nan_count
    }
    // A full block has a compile-time length, so its loop is unrolled and vectorised.
    match output.first_chunk_mut::<ROW_BLOCK_SIZE>() {
        Some(full_block) => convert_values(values, full_block),
        None => convert_values(values, output),
    }
}
