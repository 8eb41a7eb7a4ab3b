//! The trainable parameters of the default trainer, and their conversion to a [`FuzzyNetwork`].
//!
//! ```text
//! ŷ = (1 + γ_t) · (g·[1, x] + Σ_r f_r · A_r·[1, x - c_r])
//!     + G_t·[1, x] + Σ_r f_r · B_tr·[1, x - c_r]
//! ```
//!
//! Each consequent is a function of `x - c_r`, so that the prior on its slopes does not affect its
//! value at the rule centre.

use fearless_simd::prelude::*;
use ndarray::{Array1, Array2, Array3, Axis};

use super::override_rules::OverrideRule;
use crate::data::iter_target_tasks;
use crate::kernel::{
    GAUSSIAN_EXPONENT_SCALE, GradientSums, PackedMatrices, RULE_GROUP_SIZE, RuleGroup,
    dispatch_simd, exp2,
};
use crate::model::FuzzyNetwork;
use crate::optim::{Adam, flatten_groups, flatten_groups_mut};

/// The bound on `|ln σ|`, where the rule width `σ` is in standard deviations of the input.
const MAX_ABS_SHARPNESS: f32 = 4.0;

/// The dimensions that determine the memory layout of the parameters.
///
/// A parameter block is a matrix with one column per rule, stored as `[rule group][matrix row]`,
/// followed by the global values, which apply to all rules:
///
/// | Block | Matrix rows | Global values |
/// |---|---|---|
/// | antecedents | centres, then sharpnesses (`-ln σ`) | one sharpness per input |
/// | consequents of a target | `A`: intercept, slopes | `g` |
/// | offsets of a task | `B`: intercept, slopes | `G`, then the gain `γ` |
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParameterLayout {
    pub input_count: usize,
    /// The number of rules, including override rules.
    pub rule_count: usize,
    /// 1 for constant consequents, or `input_count + 1` for linear consequents.
    pub term_count: usize,
}

/// The three blocks that define the predictions of one task, or their gradients.
#[derive(Clone, Copy)]
pub(crate) struct TaskBlocks<Block> {
    pub antecedents: Block,
    pub consequents: Block,
    pub offsets: Block,
}

impl ParameterLayout {
    #[inline(always)]
    fn group_count(self) -> usize {
        self.rule_count.div_ceil(RULE_GROUP_SIZE)
    }

    /// Returns a block of `get_matrix_value(rule_index, row_index)` followed by `global_values`.
    /// Padding lanes repeat the last rule or the last global value.
    fn build_block(
        self,
        row_count: usize,
        get_matrix_value: impl Fn(usize, usize) -> f32,
        global_values: &[f32],
    ) -> Vec<RuleGroup> {
        let mut block: Vec<_> = (0..self.group_count() * row_count)
            .map(|index| {
                let (group_index, row_index) = (index / row_count, index % row_count);
                RuleGroup(std::array::from_fn(|lane_index| {
                    let rule_index = group_index * RULE_GROUP_SIZE + lane_index;
                    get_matrix_value(rule_index.min(self.rule_count - 1), row_index)
                }))
            })
            .collect();
        let last_index = global_values.len() - 1;
        let global_group_count = global_values.len().div_ceil(RULE_GROUP_SIZE);
        block.extend((0..global_group_count).map(|group_index| {
            RuleGroup(std::array::from_fn(|lane_index| {
                global_values[(group_index * RULE_GROUP_SIZE + lane_index).min(last_index)]
            }))
        }));
        block
    }

    /// Returns an antecedent block with the centres `get_centre(rule_index, input_index)`.
    pub fn build_antecedent_block(
        self,
        get_centre: impl Fn(usize, usize) -> f32,
        rule_sharpness: f32,
        global_sharpness: f32,
    ) -> Vec<RuleGroup> {
        let get_matrix_value = |rule_index, row_index| {
            if row_index < self.input_count {
                get_centre(rule_index, row_index)
            } else {
                rule_sharpness
            }
        };
        let global_values = vec![global_sharpness; self.input_count];
        self.build_block(2 * self.input_count, get_matrix_value, &global_values)
    }

    /// Returns a consequent or offset block in which all rules have the same coefficients. Both
    /// closures take a term index.
    pub fn build_consequent_block(
        self,
        get_rule_coefficient: impl Fn(usize) -> f32,
        get_global_coefficient: impl Fn(usize) -> f32,
        gain: f32,
    ) -> Vec<RuleGroup> {
        let global_values: Vec<_> = (0..self.term_count)
            .map(get_global_coefficient)
            .chain([gain])
            .collect();
        self.build_block(
            self.term_count,
            |_, term_index| get_rule_coefficient(term_index),
            &global_values,
        )
    }

    /// Returns a consequent or offset block of zeros.
    pub fn build_zero_block(self) -> Vec<RuleGroup> {
        self.build_consequent_block(|_| 0.0, |_| 0.0, 0.0)
    }

    /// Returns the number of [`RuleGroup`]s in the matrix of a consequent or offset block.
    #[inline(always)]
    pub fn consequent_matrix_len(self) -> usize {
        self.group_count() * self.term_count
    }

    /// Returns the index of the gain in a flattened offset block.
    pub fn gain_index(self) -> usize {
        self.consequent_matrix_len() * RULE_GROUP_SIZE + self.term_count
    }

    /// Splits a consequent or offset block into its matrix and its global values.
    #[inline(always)]
    fn split_consequent_block(self, block: &[RuleGroup]) -> (&[RuleGroup], &[f32]) {
        let (matrix, global_groups) = block.split_at(self.consequent_matrix_len());
        (matrix, &flatten_groups(global_groups)[..=self.term_count])
    }

    #[inline(always)]
    fn get_group_centres(self, antecedents: &[RuleGroup], group_index: usize) -> &[RuleGroup] {
        &antecedents[group_index * 2 * self.input_count..][..self.input_count]
    }

    /// Returns kernel antecedents with the padding slots masked, for [`Self::pack_antecedents`].
    pub fn allocate_packed_antecedents(self) -> PackedMatrices {
        let mut packed_antecedents =
            PackedMatrices::new(self.rule_count, 2 * self.input_count + 1, vec![0]);
        packed_antecedents.set_antecedents(0, self.rule_count, |_, _| (0.0, 1.0));
        packed_antecedents
    }

    /// Writes an antecedent block in the kernel layout. `packed_antecedents` must come from
    /// [`Self::allocate_packed_antecedents`].
    #[inline(always)]
    pub fn pack_antecedents<S: Simd>(
        self,
        simd: S,
        antecedents: &[RuleGroup],
        packed_antecedents: &mut PackedMatrices,
    ) {
        let row_count = 2 * self.input_count;
        let (matrix, global_sharpnesses) = antecedents.split_at(self.group_count() * row_count);
        let packed_groups = packed_antecedents
            .matrix_mut(0)
            .chunks_exact_mut(row_count + 1);
        for (packed_rows, matrix_rows) in packed_groups.zip(matrix.chunks_exact(row_count)) {
            let (centres, rule_sharpnesses) = matrix_rows.split_at(self.input_count);
            let input_parameters = centres
                .iter()
                .zip(rule_sharpnesses)
                .zip(flatten_groups(global_sharpnesses));
            for ([packed_scale, packed_shift], ((centre, rule_sharpness), &global_sharpness)) in
                packed_rows[1..]
                    .as_chunks_mut()
                    .0
                    .iter_mut()
                    .zip(input_parameters)
            {
                for vector_index in 0..RULE_GROUP_SIZE / S::f32s::LEN {
                    let sharpness = (rule_sharpness.load(simd, vector_index) + global_sharpness)
                        .max(-MAX_ABS_SHARPNESS)
                        .min(MAX_ABS_SHARPNESS);
                    let scale =
                        exp2(simd, sharpness * std::f32::consts::LOG2_E) * GAUSSIAN_EXPONENT_SCALE;
                    packed_scale.store::<S>(vector_index, scale);
                    packed_shift.store::<S>(vector_index, -scale * centre.load(simd, vector_index));
                }
            }
        }
    }

    /// Writes the consequents of one task in the kernel layout, as functions of `x` rather than of
    /// `x - c_r`.
    #[inline(always)]
    pub fn pack_consequents<S: Simd>(
        self,
        simd: S,
        blocks: TaskBlocks<&[RuleGroup]>,
        packed_consequents: &mut [RuleGroup],
    ) {
        let term_count = self.term_count;
        let (rule_coefficients, global_coefficients) =
            self.split_consequent_block(blocks.consequents);
        let (rule_offsets, global_offsets) = self.split_consequent_block(blocks.offsets);
        let gain_factor = 1.0 + global_offsets[term_count];
        for (group_index, packed_rows) in
            packed_consequents.chunks_exact_mut(term_count).enumerate()
        {
            let centres = self.get_group_centres(blocks.antecedents, group_index);
            let group_coefficients = &rule_coefficients[group_index * term_count..][..term_count];
            let group_offsets = &rule_offsets[group_index * term_count..][..term_count];
            for vector_index in 0..RULE_GROUP_SIZE / S::f32s::LEN {
                // The intercept is term 0, so in reverse order its shift is complete when used.
                let mut intercept_shift = S::f32s::splat(simd, 0.0);
                for term_index in (0..term_count).rev() {
                    let local_coefficient = group_coefficients[term_index]
                        .load(simd, vector_index)
                        .mul_add(
                            gain_factor,
                            group_offsets[term_index].load(simd, vector_index),
                        );
                    let coefficient = local_coefficient
                        + (gain_factor * global_coefficients[term_index]
                            + global_offsets[term_index]);
                    if term_index > 0 {
                        intercept_shift -=
                            local_coefficient * centres[term_index - 1].load(simd, vector_index);
                    }
                    let packed_value = if term_index > 0 {
                        coefficient
                    } else {
                        coefficient + intercept_shift
                    };
                    packed_rows[term_index].store::<S>(vector_index, packed_value);
                }
            }
        }
    }

    /// Backpropagates `gradient_sums` through [`Self::pack_consequents`].
    ///
    /// Overwrites `gradients.offsets`, and accumulates into `gradients.consequents` and into the
    /// centres of `gradients.antecedents`.
    #[inline(always)]
    pub fn backpropagate_consequents<S: Simd>(
        self,
        simd: S,
        blocks: TaskBlocks<&[RuleGroup]>,
        gradient_sums: &GradientSums,
        gradients: TaskBlocks<&mut [RuleGroup]>,
    ) {
        let term_count = self.term_count;
        let (rule_coefficients, global_coefficients) =
            self.split_consequent_block(blocks.consequents);
        let (rule_offsets, global_offsets) = self.split_consequent_block(blocks.offsets);
        let gain_factor = 1.0 + global_offsets[term_count];
        let (rule_gradients, global_gradients) =
            gradients.consequents.split_at_mut(rule_coefficients.len());
        let (rule_offset_gradients, global_offset_gradients) =
            gradients.offsets.split_at_mut(rule_offsets.len());
        let global_gradients = flatten_groups_mut(global_gradients);
        let global_offset_gradients = flatten_groups_mut(global_offset_gradients);
        let mut gain_gradient = S::f32s::splat(simd, 0.0);
        for term_index in 0..term_count {
            let mut term_gradient = S::f32s::splat(simd, 0.0);
            for group_index in 0..self.group_count() {
                let block_index = group_index * term_count + term_index;
                let group_start = group_index * gradient_sums.term_count;
                for vector_index in 0..RULE_GROUP_SIZE / S::f32s::LEN {
                    let intercept_gradient =
                        gradient_sums.consequent_gradients[group_start].load(simd, vector_index);
                    let mut local_gradient = gradient_sums.consequent_gradients
                        [group_start + term_index]
                        .load(simd, vector_index);
                    let coefficient = rule_coefficients[block_index].load(simd, vector_index);
                    term_gradient += local_gradient;
                    if term_index > 0 {
                        let centre_index = group_index * 2 * self.input_count + term_index - 1;
                        let centre = blocks.antecedents[centre_index].load(simd, vector_index);
                        local_gradient -= intercept_gradient * centre;
                        let offset = rule_offsets[block_index].load(simd, vector_index);
                        let slope = coefficient.mul_add(gain_factor, offset);
                        let centre_gradient = gradients.antecedents[centre_index]
                            .load(simd, vector_index)
                            - slope * intercept_gradient;
                        gradients.antecedents[centre_index]
                            .store::<S>(vector_index, centre_gradient);
                    }
                    gain_gradient = local_gradient.mul_add(coefficient, gain_gradient);
                    rule_offset_gradients[block_index].store::<S>(vector_index, local_gradient);
                    let rule_gradient = local_gradient.mul_add(
                        gain_factor,
                        rule_gradients[block_index].load(simd, vector_index),
                    );
                    rule_gradients[block_index].store::<S>(vector_index, rule_gradient);
                }
            }
            gain_gradient = term_gradient.mul_add(global_coefficients[term_index], gain_gradient);
            global_offset_gradients[term_index] = term_gradient.reduce_sum();
            global_gradients[term_index] += gain_factor * global_offset_gradients[term_index];
        }
        global_offset_gradients[term_count] = gain_gradient.reduce_sum();
    }

    /// Backpropagates `kernel_gradient` through [`Self::pack_antecedents`] into `block_gradient`.
    ///
    /// Overwrites the gradients of the per-rule sharpnesses, and accumulates into the others.
    #[inline(always)]
    pub fn backpropagate_antecedents(
        self,
        kernel_gradient: &[RuleGroup],
        block_gradient: &mut [RuleGroup],
    ) {
        let row_count = 2 * self.input_count;
        let (matrix_gradient, global_gradients) =
            block_gradient.split_at_mut(self.group_count() * row_count);
        let global_gradients = flatten_groups_mut(global_gradients);
        for (block_rows, kernel_rows) in matrix_gradient
            .chunks_exact_mut(row_count)
            .zip(kernel_gradient.chunks_exact(row_count))
        {
            for input_index in 0..self.input_count {
                let centre_gradient = kernel_rows[input_index].0;
                let log_width_gradient = kernel_rows[self.input_count + input_index].0;
                block_rows[input_index]
                    .0
                    .iter_mut()
                    .zip(centre_gradient)
                    .for_each(|(sum, derivative)| *sum += derivative);
                block_rows[self.input_count + input_index].0 =
                    log_width_gradient.map(|derivative| -derivative);
                global_gradients[input_index] -= log_width_gradient.iter().sum::<f32>();
            }
        }
    }
}

/// The parameter blocks of a network, each with its optimiser state.
#[derive(Clone)]
pub(crate) struct TrainableParameters {
    pub layout: ParameterLayout,
    pub antecedents: Adam,
    /// One block per target.
    pub consequents: Vec<Adam>,
    /// One block per task. A task with few rows stores only the global values of its block.
    pub offsets: Vec<Adam>,
    /// The rules with the highest indices, whose antecedents are not trained.
    pub override_rules: Vec<OverrideRule>,
}

impl TrainableParameters {
    /// Writes `antecedents` and the override rules in the kernel layout. `antecedents` is
    /// `self.antecedents.values` or a posterior sample of them.
    #[inline(always)]
    pub fn pack_antecedents<S: Simd>(
        &self,
        simd: S,
        antecedents: &[RuleGroup],
        packed_antecedents: &mut PackedMatrices,
    ) {
        self.layout
            .pack_antecedents(simd, antecedents, packed_antecedents);
        for (slot_index, rule) in (self.trainable_rule_count()..).zip(&self.override_rules) {
            rule.pack_antecedent(packed_antecedents, slot_index);
        }
    }

    /// Returns the number of rules whose antecedents are trained, which excludes override rules.
    #[inline(always)]
    pub fn trainable_rule_count(&self) -> usize {
        self.layout.rule_count - self.override_rules.len()
    }

    /// Moves the mean offset of each target, weighted by `task_row_counts`, into its consequents.
    ///
    /// The predictions do not change. The zero-mean prior on the offsets then shrinks a task with
    /// few rows towards the mean of the tasks.
    pub fn centre_offsets(&mut self, task_row_counts: &[usize]) {
        let target_count = self.consequents.len();
        let gain_index = self.layout.gain_index();
        for (target_index, consequent_block) in self.consequents.iter_mut().enumerate() {
            let block_len = flatten_groups(&consequent_block.values).len();
            let row_counts = iter_target_tasks(task_row_counts, target_index, target_count);
            let total_row_count = row_counts.clone().sum::<usize>().max(1) as f32;
            let mut mean_offsets = vec![0.0; block_len];
            let offset_blocks = iter_target_tasks(&self.offsets, target_index, target_count);
            for (offset_block, &row_count) in offset_blocks.zip(row_counts) {
                // A truncated block aligns with the end of a full block.
                let offsets = flatten_groups(&offset_block.values).iter().rev();
                for (mean_offset, offset) in mean_offsets.iter_mut().rev().zip(offsets) {
                    *mean_offset += row_count as f32 / total_row_count * offset;
                }
            }
            // Tasks with opposite signs can have a mean gain factor near 0, which cannot be divided
            // by. Centring without that division would leave a mean offset that could grow with
            // each call until `f32` cancellation destroys the predictions.
            let mean_gain_factor = 1.0 + mean_offsets[gain_index];
            if mean_gain_factor.abs() < 0.5 {
                continue;
            }
            let mean_offsets = &mean_offsets[..gain_index];
            let coefficients = flatten_groups_mut(&mut consequent_block.values);
            for (coefficient, mean_offset) in coefficients.iter_mut().zip(mean_offsets) {
                *coefficient = mean_gain_factor * *coefficient + mean_offset;
            }
            for offset_block in self
                .offsets
                .iter_mut()
                .skip(target_index)
                .step_by(target_count)
            {
                let offsets = flatten_groups_mut(&mut offset_block.values);
                let start_index = block_len - offsets.len();
                let gain_factor = (1.0 + offsets[gain_index - start_index]) / mean_gain_factor;
                offsets[gain_index - start_index] = gain_factor - 1.0;
                for (offset, mean_offset) in offsets.iter_mut().zip(&mean_offsets[start_index..]) {
                    *offset -= gain_factor * mean_offset;
                }
            }
        }
    }

    /// Returns the equivalent network, which has one linear consequent per task and rule.
    pub fn to_network(&self) -> FuzzyNetwork {
        dispatch_simd!(simd => self.build_network(simd))
    }

    #[inline(always)]
    fn build_network<S: Simd>(&self, simd: S) -> FuzzyNetwork {
        let layout = self.layout;
        let ParameterLayout {
            input_count,
            rule_count,
            term_count,
        } = layout;
        let (target_count, task_count) = (self.consequents.len(), self.offsets.len());
        let antecedents = &self.antecedents.values;
        let mut packed_antecedents = layout.allocate_packed_antecedents();
        layout.pack_antecedents(simd, antecedents, &mut packed_antecedents);

        let mut padded_offsets = layout.build_zero_block();
        let mut packed_consequents = PackedMatrices::new(rule_count, term_count, vec![0]);
        let mut compute_coefficients = |target_index: usize, offsets: &[RuleGroup]| {
            pad_offsets(offsets, &mut padded_offsets);
            let blocks = TaskBlocks::<&[RuleGroup]> {
                antecedents,
                consequents: &self.consequents[target_index].values,
                offsets: &padded_offsets,
            };
            layout.pack_consequents(simd, blocks, packed_consequents.matrix_mut(0));
            Array2::from_shape_fn((rule_count, term_count), |(rule_index, term_index)| {
                packed_consequents.get(0, rule_index, term_index)
            })
        };
        let mut network = FuzzyNetwork {
            centres: Array2::from_shape_fn(
                (rule_count, input_count),
                |(rule_index, input_index)| {
                    let centres =
                        layout.get_group_centres(antecedents, rule_index / RULE_GROUP_SIZE);
                    centres[input_index].0[rule_index % RULE_GROUP_SIZE]
                },
            ),
            widths: Array2::from_shape_fn(
                (rule_count, input_count),
                |(rule_index, input_index)| {
                    GAUSSIAN_EXPONENT_SCALE
                        / packed_antecedents.get(0, rule_index, 1 + 2 * input_index)
                },
            ),
            log_weights: Array1::zeros(rule_count),
            consequents: Array3::zeros((target_count, rule_count, term_count)),
            offsets: Array3::zeros((task_count, rule_count, term_count)),
            rule_starts: vec![rule_count; task_count + 1],
        };
        for (target_index, mut coefficients) in network.consequents.outer_iter_mut().enumerate() {
            coefficients.assign(&compute_coefficients(target_index, &[]));
        }
        for (task_index, mut offsets) in network.offsets.outer_iter_mut().enumerate() {
            let target_index = task_index % target_count;
            offsets.assign(&compute_coefficients(
                target_index,
                &self.offsets[task_index].values,
            ));
            offsets -= &network.consequents.index_axis(Axis(0), target_index);
        }
        for (rule_index, rule) in (self.trainable_rule_count()..).zip(&self.override_rules) {
            network.log_weights[rule_index] = rule.log_weight;
            for input_index in 0..input_count {
                let membership = rule.compute_membership(input_index);
                network.centres[[rule_index, input_index]] = membership.centre;
                network.widths[[rule_index, input_index]] = membership.width;
            }
        }
        network
    }
}

/// Copies a possibly truncated offset block to the end of `full_block`, and zeroes the remainder.
#[inline(always)]
pub(super) fn pad_offsets(offsets: &[RuleGroup], full_block: &mut [RuleGroup]) {
    let (padding, suffix) = full_block.split_at_mut(full_block.len() - offsets.len());
    padding.fill(RuleGroup::default());
    suffix.copy_from_slice(offsets);
}
