//! Decomposition of each prediction into the contributions of its rules.

use std::cmp::Reverse;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use ndarray::Array2;
use rayon::prelude::*;

use super::diagnostics::PredictionDiagnostics;
use super::options::PredictOptions;
use super::predictor::Predictor;
use crate::data::InputRows;
use crate::error::Result;
use crate::kernel::dispatch_simd;

/// One prediction, which equals `Σ top contributions + other_contributions + clipping_adjustment`.
#[derive(Clone, Copy, Debug)]
pub struct PredictionBreakdown {
    /// The prediction, in the target's units.
    pub prediction: f64,
    /// The total contribution of the rules that are not listed, in the target's units.
    pub other_contributions: f64,
    /// The change caused by clipping to the target's limits, in the target's units.
    pub clipping_adjustment: f64,
    /// The standardised distance from the training rows, which themselves score about 1.
    pub novelty: f64,
}

/// The contribution of one rule to one prediction.
#[derive(Clone, Copy, Debug)]
pub struct RuleContribution {
    /// The index of the rule in the network.
    pub rule_index: usize,
    /// The normalised firing strength of the rule.
    pub activation: f64,
    /// The product of `activation` and the rule's consequent, in the target's units.
    pub value: f64,
}

/// The result of [`Predictor::explain_rows`].
#[derive(Clone, Debug)]
pub struct Explanation {
    /// One breakdown for each row and target in row-major order, or `None` for a null prediction.
    pub breakdowns: Vec<Option<PredictionBreakdown>>,
    /// Shape (breakdowns, top rules): the contributions in descending order of activation.
    pub top_contributions: Array2<Option<RuleContribution>>,
    /// The problems with the input.
    pub diagnostics: PredictionDiagnostics,
}

/// A rule's sort key: descending activation, with ties broken by slot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct RankedRule {
    /// Non-negative floats have the same order as their bits.
    activation_bits: Reverse<u32>,
    slot_index: usize,
    rule_index: usize,
}

impl Predictor {
    /// Returns the contributions of up to `max_rule_count` most active rules to each prediction.
    pub fn explain_rows(
        &self,
        rows: InputRows,
        options: PredictOptions,
        max_rule_count: usize,
    ) -> Result<Explanation> {
        let row_count = self.validate_call(rows, options)?;
        let network = &self.model().network;
        let top_count = max_rule_count.clamp(1, network.slot_count());
        let target_count = network.target_count();
        let mut breakdowns = vec![None; row_count * target_count];
        let mut top_contributions = Array2::default((row_count * target_count, top_count));
        let flat_contributions = top_contributions.as_slice_mut().unwrap_or_default();
        let chunk_size = self.min_chunk_size();
        let diagnostics = breakdowns
            .par_chunks_mut(chunk_size * target_count)
            .zip(flat_contributions.par_chunks_mut(chunk_size * target_count * top_count))
            .enumerate()
            .map(|(chunk_index, (breakdowns, contributions))| {
                let start_row_index = chunk_index * chunk_size;
                dispatch_simd!(simd => {
                    self.explain_chunk(
                        simd, rows, start_row_index, options, breakdowns, contributions
                    )
                })
            })
            .reduce(PredictionDiagnostics::default, PredictionDiagnostics::merge);
        Ok(Explanation {
            breakdowns,
            top_contributions,
            diagnostics,
        })
    }

    #[simd]
    fn explain_chunk<S: Simd>(
        &self,
        simd: S,
        rows: InputRows,
        start_row_index: usize,
        options: PredictOptions,
        breakdowns: &mut [Option<PredictionBreakdown>],
        contributions: &mut [Option<RuleContribution>],
    ) -> PredictionDiagnostics {
        let network = &self.model().network;
        let top_count = contributions.len() / breakdowns.len();
        let row_range =
            start_row_index..start_row_index + breakdowns.len() / network.target_count();
        let mut ranked_rules = Vec::new();
        self.for_each_block(
            simd,
            rows,
            row_range,
            options,
            #[inline(always)]
            |workspace, block_start, target_index| {
                let novelty = self.compute_novelty(simd, workspace);
                let output = self.compute_network_output(simd, workspace);
                let mut null_mask = 0;
                for row_index in 0..workspace.row_count {
                    let task_index = workspace.task_indices[row_index] as usize;
                    let scale = self.model().scales[task_index];
                    let unclipped_prediction = scale.unstandardise(output.0[row_index]);
                    if unclipped_prediction.is_nan() {
                        null_mask |= 1 << row_index;
                        continue;
                    }
                    let task_rules = network.iter_task_rules(task_index).enumerate();
                    ranked_rules.clear();
                    ranked_rules.extend(task_rules.map(|(slot_index, rule_index)| RankedRule {
                        activation_bits: Reverse(
                            workspace.activations[slot_index].0[row_index].to_bits(),
                        ),
                        slot_index,
                        rule_index,
                    }));
                    if top_count < ranked_rules.len() {
                        ranked_rules.select_nth_unstable(top_count);
                        ranked_rules.truncate(top_count);
                    }
                    ranked_rules.sort_unstable();

                    let index = (block_start - start_row_index + row_index)
                        * network.target_count()
                        + target_index;
                    let mut other_contributions = unclipped_prediction;
                    let row_contributions = contributions[index * top_count..].iter_mut();
                    for (contribution, rule) in row_contributions.zip(&ranked_rules) {
                        let activation = f64::from(
                            workspace.activations[rule.slot_index].0[row_index]
                                * workspace.normaliser.0[row_index],
                        );
                        let consequent = workspace.rule_values[rule.slot_index].0[row_index];
                        let value = activation * scale.unstandardise(consequent);
                        other_contributions -= value;
                        *contribution = Some(RuleContribution {
                            rule_index: rule.rule_index,
                            activation,
                            value,
                        });
                    }
                    let prediction = scale.clip_to_bounds(unclipped_prediction);
                    breakdowns[index] = Some(PredictionBreakdown {
                        prediction,
                        other_contributions,
                        clipping_adjustment: prediction - unclipped_prediction,
                        novelty: novelty.0[row_index].into(),
                    });
                }
                null_mask
            },
        )
    }
}
