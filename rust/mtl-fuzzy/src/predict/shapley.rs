//! Interventional Shapley values: each prediction as a base value plus one term for each feature.
//!
//! The value of a coalition is the mean prediction with the coalition's features taken from the
//! row and the others from each background row. All rows use the same background rows and
//! permutations, so a row's Shapley values do not depend on the other rows of the call.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use ndarray::{Array2, ArrayView1, ArrayView2};
use rayon::prelude::*;

use super::diagnostics::PredictionDiagnostics;
use super::options::PredictOptions;
use super::predictor::Predictor;
use super::row_mask::{mask_first_rows, mask_matching_rows};
use super::workspace::BlockWorkspace;
use crate::data::InputRows;
use crate::error::{Result, ensure};
use crate::kernel::{ROW_BLOCK_SIZE, RowBlock, dispatch_simd};

/// The maximum number of features for which all coalitions may be enumerated.
const MAX_EXACT_FEATURES: usize = 16;

/// The background rows that supply the features outside a coalition.
#[derive(Clone, Copy)]
pub struct ShapleyBackground<'a> {
    /// Shape (rows, inputs): the encoded background rows.
    pub inputs: ArrayView2<'a, f32>,
    /// Shape (permutations, features): the feature orders to sample, paired cyclically with the
    /// background rows. With no permutations, all coalitions are enumerated for exact values.
    pub permutations: ArrayView2<'a, u32>,
}

impl ShapleyBackground<'_> {
    fn validate(&self, input_count: usize, feature_count: usize) -> Result<()> {
        let (row_count, column_count) = self.inputs.dim();
        ensure!(row_count > 0, "background has 0 rows, expected at least 1");
        ensure!(
            column_count == input_count,
            "background has {column_count} inputs, expected {input_count}",
        );
        let (permutation_count, permutation_len) = self.permutations.dim();
        ensure!(
            permutation_len == feature_count,
            "permutations has {permutation_len} columns, expected {feature_count}",
        );
        for &feature_index in self.permutations {
            ensure!(
                (feature_index as usize) < feature_count,
                "permutations must contain feature indices below {feature_count}, \
                 got {feature_index}",
            );
        }
        ensure!(
            permutation_count > 0 || feature_count <= MAX_EXACT_FEATURES,
            "permutations has 0 rows, expected at least 1: exact Shapley values support at most \
             {MAX_EXACT_FEATURES} features, got {feature_count}",
        );
        Ok(())
    }
}

/// The result of [`Predictor::compute_shapley_values`].
#[derive(Clone, Debug)]
pub struct ShapleyValues {
    /// Shape (rows × targets, 2 + features): the prediction, the base value, and then the Shapley
    /// value of each feature. The values of a row with a null prediction are NaN.
    pub values: Array2<f64>,
    /// The problems with the input.
    pub diagnostics: PredictionDiagnostics,
}

/// The arguments that all blocks of one call share.
#[derive(Clone, Copy)]
struct ShapleyContext<'a> {
    background: ShapleyBackground<'a>,
    /// The range of input indices of each feature.
    input_ranges: &'a [Range<usize>],
}

/// One value for each row of a block, in the target's units.
type BlockValues = [f64; ROW_BLOCK_SIZE];

/// The cooperative game of one block of rows, whose players are the features.
struct CoalitionGame<'a, S> {
    simd: S,
    predictor: &'a Predictor,
    /// Holds the inputs of the current coalition.
    workspace: &'a mut BlockWorkspace,
    original_inputs: Vec<RowBlock>,
    /// The range of input indices of each feature.
    input_ranges: &'a [Range<usize>],
    base_values: BlockValues,
    /// One block of values for each feature.
    shapley_values: Vec<BlockValues>,
}

impl<S: Simd> CoalitionGame<'_, S> {
    #[inline(always)]
    fn include_feature(&mut self, feature_index: usize) {
        let range = self.input_ranges[feature_index].clone();
        self.workspace.inputs[range.clone()].copy_from_slice(&self.original_inputs[range]);
    }

    #[inline(always)]
    fn exclude_feature(&mut self, feature_index: usize, background_row: ArrayView1<f32>) {
        for input_index in self.input_ranges[feature_index].clone() {
            self.workspace.inputs[input_index] =
                RowBlock([background_row[input_index]; ROW_BLOCK_SIZE]);
        }
    }

    #[inline(always)]
    fn evaluate_coalition(&mut self) -> BlockValues {
        self.predictor.predict_workspace(self.simd, self.workspace)
    }

    /// Adds `weight` times the exact Shapley values against `background_row`.
    #[inline(always)]
    fn add_exact_values(
        &mut self,
        background_row: ArrayView1<f32>,
        predictions: &BlockValues,
        weight: f64,
    ) {
        let feature_count = self.input_ranges.len();
        // `weight` times the probability that exactly a given set of `coalition_size` features
        // precedes another feature in a random permutation.
        let compute_coalition_weight = |coalition_size: usize| {
            let binomial_factors =
                (0..coalition_size).map(|i| (feature_count - 1 - i) as f64 / (i + 1) as f64);
            weight / (feature_count as f64 * binomial_factors.product::<f64>())
        };
        let grand_coalition = (1_usize << feature_count) - 1;
        for coalition in 0..=grand_coalition {
            let is_member = |feature_index: usize| coalition >> feature_index & 1 == 1;
            for feature_index in 0..feature_count {
                match is_member(feature_index) {
                    true => self.include_feature(feature_index),
                    false => self.exclude_feature(feature_index, background_row),
                }
            }
            let values = if coalition == grand_coalition {
                *predictions
            } else {
                self.evaluate_coalition()
            };
            let coalition_size = coalition.count_ones() as usize;
            if coalition_size == 0 {
                add_scaled(&mut self.base_values, weight, &values);
            }
            // Centring on the prediction avoids cancellation when the target is near 1e9.
            let centred_values = subtract_blocks(&values, predictions);
            for (feature_index, sums) in self.shapley_values.iter_mut().enumerate() {
                match is_member(feature_index) {
                    true => add_scaled(
                        sums,
                        compute_coalition_weight(coalition_size - 1),
                        &centred_values,
                    ),
                    false => add_scaled(
                        sums,
                        -compute_coalition_weight(coalition_size),
                        &centred_values,
                    ),
                }
            }
        }
    }

    /// Adds `weight` times the marginal contributions along `permutation` and along its reverse.
    ///
    /// The features are excluded one at a time, and then included in the same order. The two
    /// passes are antithetic, so the estimate is exact if all interactions are pairwise.
    #[inline(always)]
    fn add_permutation_sample(
        &mut self,
        background_row: ArrayView1<f32>,
        permutation: ArrayView1<u32>,
        predictions: &BlockValues,
        weight: f64,
    ) {
        let mut previous_values = *predictions;
        for pass_weight in [-0.5, 0.5] {
            for feature_index in permutation
                .iter()
                .map(|&feature_index| feature_index as usize)
            {
                match pass_weight > 0.0 {
                    true => self.include_feature(feature_index),
                    false => self.exclude_feature(feature_index, background_row),
                }
                let values = self.evaluate_coalition();
                let changes = subtract_blocks(&values, &previous_values);
                let sums = &mut self.shapley_values[feature_index];
                add_scaled(sums, pass_weight * weight, &changes);
                previous_values = values;
            }
            if pass_weight < 0.0 {
                add_scaled(&mut self.base_values, weight, &previous_values);
            }
        }
    }
}

#[inline(always)]
fn add_scaled(sums: &mut BlockValues, weight: f64, values: &BlockValues) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += weight * value;
    }
}

#[inline(always)]
fn subtract_blocks(left: &BlockValues, right: &BlockValues) -> BlockValues {
    std::array::from_fn(|row_index| left[row_index] - right[row_index])
}

impl Predictor {
    /// Returns each prediction's base value and the Shapley value of each feature.
    ///
    /// The base value is the mean prediction of the row's unit over `background`.
    pub fn compute_shapley_values(
        &self,
        rows: InputRows,
        options: PredictOptions,
        background: ShapleyBackground,
    ) -> Result<ShapleyValues> {
        let row_count = self.validate_call(rows, options)?;
        let network = &self.model.network;
        let mut input_ranges: Vec<Range<usize>> = Vec::new();
        for feature in &self.model.encoder.features {
            let start = input_ranges.last().map_or(0, |range| range.end);
            input_ranges.push(start..start + feature.kind.input_count());
        }
        let feature_count = input_ranges.len();
        background.validate(network.input_count(), feature_count)?;
        let context = ShapleyContext {
            background: ShapleyBackground {
                inputs: background.inputs.view(),
                permutations: background.permutations.view(),
            },
            input_ranges: &input_ranges,
        };
        let mut values = Array2::zeros((row_count * network.target_count(), 2 + feature_count));
        let values_per_block = ROW_BLOCK_SIZE * network.target_count() * values.ncols();
        let diagnostics = values
            .as_slice_mut()
            .unwrap_or_default()
            .par_chunks_mut(values_per_block)
            .enumerate()
            .map(|(block_index, output)| {
                let block_start = block_index * ROW_BLOCK_SIZE;
                let row_range = block_start..row_count.min(block_start + ROW_BLOCK_SIZE);
                dispatch_simd!(simd => {
                    self.compute_shapley_block(simd, rows, row_range, options, context, output)
                })
            })
            .reduce(PredictionDiagnostics::default, PredictionDiagnostics::merge);
        Ok(ShapleyValues {
            values,
            diagnostics,
        })
    }

    #[simd]
    fn compute_shapley_block<S: Simd>(
        &self,
        simd: S,
        rows: InputRows,
        row_range: Range<usize>,
        options: PredictOptions,
        context: ShapleyContext,
        output: &mut [f64],
    ) -> PredictionDiagnostics {
        let ShapleyBackground {
            inputs: background_inputs,
            permutations,
        } = context.background;
        let target_count = self.model.network.target_count();
        let feature_count = context.input_ranges.len();
        self.for_each_block(
            simd,
            rows,
            row_range,
            options,
            #[inline(always)]
            |workspace, _, target_index| {
                let mut game = CoalitionGame {
                    simd,
                    predictor: self,
                    original_inputs: workspace.inputs.clone(),
                    workspace,
                    input_ranges: context.input_ranges,
                    base_values: [0.0; ROW_BLOCK_SIZE],
                    shapley_values: vec![[0.0; ROW_BLOCK_SIZE]; feature_count],
                };
                // Both estimators end on the grand coalition, which restores the original inputs.
                let predictions = game.evaluate_coalition();
                if permutations.is_empty() {
                    let weight = 1.0 / background_inputs.nrows() as f64;
                    for background_row in background_inputs.rows() {
                        game.add_exact_values(background_row, &predictions, weight);
                    }
                }
                for (index, permutation) in permutations.rows().into_iter().enumerate() {
                    let background_row = background_inputs.row(index % background_inputs.nrows());
                    let weight = 1.0 / permutations.nrows() as f64;
                    game.add_permutation_sample(background_row, permutation, &predictions, weight);
                }
                let output_rows = output.chunks_exact_mut(2 + feature_count);
                for (row_index, cells) in output_rows
                    .skip(target_index)
                    .step_by(target_count)
                    .enumerate()
                {
                    let columns = [&predictions, &game.base_values]
                        .into_iter()
                        .chain(&game.shapley_values);
                    for (cell, column) in cells.iter_mut().zip(columns) {
                        *cell = column[row_index];
                    }
                }
                mask_matching_rows(&predictions, f64::is_nan)
                    & mask_first_rows(game.workspace.row_count)
            },
        )
    }

    /// Returns the predictions for the current inputs of `workspace`.
    #[simd]
    fn predict_workspace<S: Simd>(&self, simd: S, workspace: &mut BlockWorkspace) -> BlockValues {
        self.compute_activations(simd, workspace, false);
        self.compute_predictions(simd, workspace)
    }
}
