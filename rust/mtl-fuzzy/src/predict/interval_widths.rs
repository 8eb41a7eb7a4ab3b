//! The half-widths of each row's prediction interval; see [`crate::ConformalIntervals`].

use std::f32::consts::LOG2_E;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::predictor::Predictor;
use super::workspace::BlockWorkspace;
use crate::kernel::{ROW_BLOCK_SIZE, RowBlock, exp2};
use crate::model::NORMAL_90_HALF_WIDTH;

/// Above this novelty, intervals widen in proportion to it. Training rows score about 1.
const NOVELTY_THRESHOLD: f32 = 2.0;

impl Predictor {
    /// Returns each row's lower and upper half-width at a score of 1, in the target's units.
    #[simd]
    pub(super) fn compute_half_widths<S: Simd>(
        &self,
        simd: S,
        workspace: &mut BlockWorkspace,
        target_index: usize,
    ) -> [[f64; ROW_BLOCK_SIZE]; 2] {
        let intervals = &self.model.intervals;
        let auxiliary = self.auxiliary();
        let mut multipliers = self.compute_novelty(simd, workspace);
        let noise_factors = workspace.gather_by_task(&auxiliary.noise_factors);
        for (multiplier, noise_factor) in multipliers.0.iter_mut().zip(noise_factors) {
            *multiplier = noise_factor * (*multiplier / NOVELTY_THRESHOLD).max(1.0);
        }
        // The margin covers extrapolation and imputation error. It is a standardised 90%
        // half-width, and is added in quadrature.
        let mut margins = self.compute_extrapolation_margins(simd, workspace, target_index);
        if workspace.has_imputed_inputs {
            let sensitivities = self.compute_imputation_sensitivity(simd, workspace);
            let pairs = margins.0.iter_mut().zip(sensitivities.0);
            pairs.for_each(|(margin, sensitivity)| {
                *margin = margin.hypot(NORMAL_90_HALF_WIDTH as f32 * sensitivity)
            });
        }
        // Unlike `any`, a fold without short-circuiting is vectorised.
        let has_margin = margins
            .0
            .iter()
            .fold(false, |has_margin, &margin| has_margin | (margin > 0.0));

        let target_std_devs = workspace.gather_by_task(&auxiliary.target_std_devs);
        let [min_log_width, max_log_width] =
            [0, 1].map(|bound_index| intervals.log_width_ranges[[target_index, bound_index]]);
        let mut tail_half_widths = [[0.0; ROW_BLOCK_SIZE]; 2];
        for (half_widths, tail) in tail_half_widths.iter_mut().zip(&auxiliary.tails) {
            // This block holds logarithms until it is exponentiated in place.
            let mut base_widths = self.aggregate_rules(simd, workspace, &tail.rule_coefficients);
            for (input, &slope) in workspace
                .inputs
                .iter()
                .zip(tail.shared_slopes.row(target_index))
            {
                let pairs = base_widths.0.iter_mut().zip(&input.0);
                pairs.for_each(|(log_width, x)| *log_width += slope * x);
            }
            for lanes in base_widths.0.chunks_exact_mut(S::f32s::LEN) {
                let log_widths = S::f32s::from_slice(simd, lanes)
                    .max(min_log_width)
                    .min(max_log_width);
                exp2(simd, (log_widths * LOG2_E).min(60.0)).store_slice(lanes);
            }
            let width_pairs = half_widths.iter_mut().zip(&base_widths.0);
            for ((half_width, base_width), multiplier) in width_pairs.zip(&multipliers.0) {
                *half_width = f64::from(base_width * multiplier);
            }
            if has_margin {
                let margin_scale = auxiliary.margin_scales[target_index];
                for (half_width, &margin) in half_widths.iter_mut().zip(&margins.0) {
                    *half_width =
                        (half_width.powi(2) + (margin_scale * f64::from(margin)).powi(2)).sqrt();
                }
            }
            let pairs = half_widths.iter_mut().zip(&target_std_devs);
            pairs.for_each(|(half_width, std_dev)| *half_width *= std_dev);
        }
        tail_half_widths
    }

    /// Returns the sum over inputs of the typical slope times the distance from the training range.
    #[inline(always)]
    fn compute_extrapolation_margins<S: Simd>(
        &self,
        simd: S,
        workspace: &BlockWorkspace,
        target_index: usize,
    ) -> RowBlock {
        let intervals = &self.model.intervals;
        let lane_count = S::f32s::LEN;
        let mut margins = RowBlock::ZERO;
        for (input_index, values) in workspace.inputs.iter().enumerate() {
            let min = intervals.input_ranges[[input_index, 0]];
            let max = intervals.input_ranges[[input_index, 1]];
            let slope = intervals.extrapolation_slopes[[target_index, input_index]];
            let margin_chunks = margins.0.chunks_exact_mut(lane_count);
            for (margin, x) in margin_chunks.zip(values.0.chunks_exact(lane_count)) {
                let x = S::f32s::from_slice(simd, x);
                let distance = (x - x.max(min).min(max)).abs();
                distance
                    .mul_add(slope, S::f32s::from_slice(simd, margin))
                    .store_slice(margin);
            }
        }
        margins
    }
}
