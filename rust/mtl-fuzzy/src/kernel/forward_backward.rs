//! The training kernels: the forward pass and the exact backward pass over a batch of one task.
//!
//! In the formulas, `L` is the loss and `ŷ` the prediction. A rule has the logit `z`, the centre
//! `c`, the width `σ` and the consequent coefficients `w`.

use std::f32::consts::LN_2;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::math::exp2;
use super::packed_parameters::{PackedMatrices, RULE_GROUP_SIZE, RuleGroup};

/// The unroll factor: the number of rows that the forward pass processes together, and the number
/// of terms that the backward pass processes together.
pub(crate) const TERM_CHUNK_SIZE: usize = 4;

/// Consecutive terms of a row. A row is `[1, inputs..]`, padded with zeros to fill its last chunk.
pub(crate) type TermChunk = [f32; TERM_CHUNK_SIZE];

/// Returns the number of [`TermChunk`]s in a row with `input_count` inputs.
pub(crate) fn count_term_chunks(input_count: usize) -> usize {
    (input_count + 1).div_ceil(TERM_CHUNK_SIZE)
}

/// A batch of rows, and the intermediate values that the forward pass saves for the backward pass.
pub(crate) struct ForwardBackward {
    chunks_per_row: usize,
    group_count: usize,
    row_count: usize,
    /// The rows of the batch, laid out as `[row][chunk]`.
    chunks: Vec<TermChunk>,
    /// The normalised activations, laid out as `[row][group]`.
    activations: Vec<RuleGroup>,
    /// The values of the consequents, laid out as `[row][group]`.
    rule_outputs: Vec<RuleGroup>,
    predictions: Vec<f32>,
}

/// The sufficient statistics of the gradients: sums over rows for each rule and each term `x`.
///
/// Each vector is laid out as `[group][term]`, and `δ` denotes `∂L/∂z`.
pub(crate) struct GradientSums {
    /// The number of terms per group, including padding.
    pub term_count: usize,
    /// `Σ δ·x`, accumulated over batches.
    pub first_moments: Vec<RuleGroup>,
    /// `Σ δ·x²`, accumulated over batches.
    pub second_moments: Vec<RuleGroup>,
    /// `∂L/∂w` of the last batch only, because tasks share antecedents but not consequents.
    pub consequent_gradients: Vec<RuleGroup>,
}

impl GradientSums {
    pub fn new(input_count: usize, slot_count: usize) -> Self {
        let term_count = count_term_chunks(input_count) * TERM_CHUNK_SIZE;
        let zeros = vec![RuleGroup::default(); slot_count.div_ceil(RULE_GROUP_SIZE) * term_count];
        Self {
            term_count,
            first_moments: zeros.clone(),
            second_moments: zeros.clone(),
            consequent_gradients: zeros,
        }
    }

    /// Resets the accumulated moments to zero.
    pub fn clear(&mut self) {
        self.first_moments.fill(RuleGroup::default());
        self.second_moments.fill(RuleGroup::default());
    }

    /// Resets the moments of one rule, which makes the gradient of its antecedent zero.
    #[inline(always)]
    pub fn clear_antecedent_gradient(&mut self, slot_index: usize) {
        for moments in [&mut self.first_moments, &mut self.second_moments] {
            for moment in
                &mut moments[slot_index / RULE_GROUP_SIZE * self.term_count..][..self.term_count]
            {
                moment.0[slot_index % RULE_GROUP_SIZE] = 0.0;
            }
        }
    }

    /// Writes the gradient with respect to the antecedents of one task.
    ///
    /// For each group, `gradients` receives `∂L/∂c` for every input, and then `∂L/∂ln σ` for every
    /// input.
    #[simd]
    pub fn compute_antecedent_gradients<S: Simd>(
        &self,
        simd: S,
        antecedents: &PackedMatrices,
        task_index: usize,
        gradients: &mut [RuleGroup],
    ) {
        let input_count = antecedents.term_count / 2;
        let groups = antecedents
            .matrix(task_index)
            .chunks_exact(antecedents.term_count)
            .zip(gradients.chunks_exact_mut(2 * input_count));
        let moments = self
            .first_moments
            .chunks_exact(self.term_count)
            .zip(self.second_moments.chunks_exact(self.term_count));
        for ((terms, group_gradients), (first_moments, second_moments)) in groups.zip(moments) {
            for (input_index, [a, b]) in terms[1..].as_chunks().0.iter().enumerate() {
                for vector_index in 0..RULE_GROUP_SIZE / S::f32s::LEN {
                    // With `u = a·x + b`, this input contributes `-ln 2 · u²` to the logit `z`.
                    let (a, b) = (a.load(simd, vector_index), b.load(simd, vector_index));
                    let sum_delta_x = first_moments[1 + input_index].load(simd, vector_index);
                    let sum_delta_u =
                        a.mul_add(sum_delta_x, b * first_moments[0].load(simd, vector_index));
                    let sum_delta_ux = a.mul_add(
                        second_moments[1 + input_index].load(simd, vector_index),
                        b * sum_delta_x,
                    );
                    group_gradients[input_index]
                        .store::<S>(vector_index, a * sum_delta_u * (2.0 * LN_2));
                    group_gradients[input_count + input_index].store::<S>(
                        vector_index,
                        a.mul_add(sum_delta_ux, b * sum_delta_u) * (2.0 * LN_2),
                    );
                }
            }
        }
    }

    /// Returns `∂L/∂w` for one term of one rule's consequent.
    #[inline(always)]
    pub fn consequent_gradient(&self, slot_index: usize, term_index: usize) -> f32 {
        self.consequent_gradients[slot_index / RULE_GROUP_SIZE * self.term_count + term_index].0
            [slot_index % RULE_GROUP_SIZE]
    }
}

impl ForwardBackward {
    /// Returns buffers for batches of up to `max_row_count` rows.
    pub fn new(input_count: usize, slot_count: usize, max_row_count: usize) -> Self {
        let chunks_per_row = count_term_chunks(input_count);
        let group_count = slot_count.div_ceil(RULE_GROUP_SIZE);
        let capacity = max_row_count.next_multiple_of(TERM_CHUNK_SIZE);
        Self {
            chunks_per_row,
            group_count,
            row_count: 0,
            chunks: vec![[0.0; TERM_CHUNK_SIZE]; capacity * chunks_per_row],
            activations: vec![RuleGroup::default(); capacity * group_count],
            rule_outputs: vec![RuleGroup::default(); capacity * group_count],
            predictions: vec![0.0; capacity],
        }
    }

    /// Replaces the batch with the rows of `matrix` at `row_indices`.
    #[inline(always)]
    pub fn gather_rows(
        &mut self,
        matrix: &[TermChunk],
        row_indices: impl ExactSizeIterator<Item = u32>,
    ) {
        self.row_count = row_indices.len();
        for (batch_row, row_index) in self
            .chunks
            .chunks_exact_mut(self.chunks_per_row)
            .zip(row_indices)
        {
            let source_row =
                &matrix[row_index as usize * self.chunks_per_row..][..self.chunks_per_row];
            // `black_box` prevents the compiler from replacing this loop with a call to `memcpy`,
            // whose overhead exceeds the cost of the few moves that a row needs.
            for (destination, &chunk) in batch_row.iter_mut().zip(source_row) {
                *destination = chunk;
                std::hint::black_box(());
            }
        }
    }

    /// Returns one row of the batch as `[1, inputs.., padding..]`.
    #[inline(always)]
    pub fn row(&self, row_index: usize) -> &[f32] {
        self.chunks[row_index * self.chunks_per_row..][..self.chunks_per_row].as_flattened()
    }

    /// Returns the normalised activations that [`Self::forward`] computed for one row.
    #[inline(always)]
    pub fn activations(&self, row_index: usize) -> &[f32] {
        bytemuck::cast_slice(&self.activations[row_index * self.group_count..][..self.group_count])
    }

    /// Returns the predictions that [`Self::forward`] computed, one per row.
    #[inline(always)]
    pub fn predictions(&self) -> &[f32] {
        &self.predictions[..self.row_count]
    }

    /// Computes the activations and predictions of the batch with the rules of one task.
    #[simd]
    pub fn forward<S: Simd>(
        &mut self,
        simd: S,
        antecedents: &PackedMatrices,
        consequents: &PackedMatrices,
        task_index: usize,
    ) {
        let (group_count, row_stride) = (self.group_count, self.chunks_per_row * TERM_CHUNK_SIZE);
        let vector_count = antecedents.slot_count.div_ceil(S::f32s::LEN);
        let to_group_index = |vector_index: usize| vector_index * S::f32s::LEN / RULE_GROUP_SIZE;
        let input_count = antecedents.term_count / 2;
        for vector_index in 0..vector_count {
            let group_index = to_group_index(vector_index);
            let antecedent = &antecedents.matrix(task_index)
                [group_index * antecedents.term_count..][..antecedents.term_count];
            let consequent = &consequents.matrix(task_index)
                [group_index * consequents.term_count..][..consequents.term_count];
            let (gaussians, slopes) = (
                &antecedent[1..].as_chunks::<2>().0[..input_count],
                &consequent[1..],
            );
            for first_row_index in (0..self.row_count).step_by(TERM_CHUNK_SIZE) {
                let rows = &self.chunks.as_flattened()[first_row_index * row_stride..];
                let x: [&[f32]; TERM_CHUNK_SIZE] =
                    std::array::from_fn(|i| &rows[i * row_stride + 1..][..input_count]);
                let mut distances = [antecedent[0].load(simd, vector_index); TERM_CHUNK_SIZE];
                let mut outputs = [consequent[0].load(simd, vector_index); TERM_CHUNK_SIZE];
                for (input_index, [a, b]) in gaussians.iter().enumerate() {
                    let (a, b) = (a.load(simd, vector_index), b.load(simd, vector_index));
                    // A constant consequent has no slopes.
                    let slope = slopes
                        .get(input_index)
                        .unwrap_or(&RuleGroup([0.0; RULE_GROUP_SIZE]))
                        .load(simd, vector_index);
                    for i in 0..TERM_CHUNK_SIZE {
                        let scaled_difference = a.mul_add(x[i][input_index], b);
                        distances[i] = scaled_difference.mul_add(scaled_difference, distances[i]);
                        outputs[i] = slope.mul_add(x[i][input_index], outputs[i]);
                    }
                }
                for i in 0..TERM_CHUNK_SIZE {
                    let index = (first_row_index + i) * group_count + group_index;
                    self.activations[index].store::<S>(vector_index, distances[i]);
                    self.rule_outputs[index].store::<S>(vector_index, outputs[i]);
                }
            }
        }
        // The softmax is split into three loops, because the processor overlaps short dependency
        // chains across rows much better than one long chain. Until the last loop,
        // `self.predictions` holds each row's minimum distance.
        let activations = &mut self.activations[..self.row_count * group_count];
        for (distances, min_distance) in activations
            .chunks_exact(group_count)
            .zip(&mut self.predictions)
        {
            let mut lane_minima = distances[0].load(simd, 0);
            for vector_index in 1..vector_count {
                lane_minima = lane_minima
                    .min(distances[to_group_index(vector_index)].load(simd, vector_index));
            }
            *min_distance = lane_minima.reduce_min();
        }
        for (row_activations, &min_distance) in activations
            .chunks_exact_mut(group_count)
            .zip(&self.predictions)
        {
            for vector_index in 0..vector_count {
                let group = &mut row_activations[to_group_index(vector_index)];
                let activation = exp2(
                    simd,
                    S::f32s::splat(simd, min_distance) - group.load(simd, vector_index),
                );
                group.store::<S>(vector_index, activation);
            }
        }
        let rows = activations
            .chunks_exact_mut(group_count)
            .zip(self.rule_outputs.chunks_exact(group_count));
        for ((row_activations, outputs), prediction) in rows.zip(&mut self.predictions) {
            let [mut activation_sum, mut weighted_sum] = [S::f32s::splat(simd, 0.0); 2];
            for vector_index in 0..vector_count {
                let activation =
                    row_activations[to_group_index(vector_index)].load(simd, vector_index);
                activation_sum += activation;
                weighted_sum = activation.mul_add(
                    outputs[to_group_index(vector_index)].load(simd, vector_index),
                    weighted_sum,
                );
            }
            let normaliser = 1.0 / activation_sum.reduce_sum();
            *prediction = weighted_sum.reduce_sum() * normaliser;
            for vector_index in 0..vector_count {
                let group = &mut row_activations[to_group_index(vector_index)];
                group.store::<S>(vector_index, group.load(simd, vector_index) * normaliser);
            }
        }
    }

    /// Adds the gradient of the batch to `sums`, given each row's `∂L/∂ŷ` in `loss_gradients`.
    ///
    /// This overwrites the activations and rule outputs of [`Self::forward`].
    #[simd]
    pub fn backward<S: Simd>(
        &mut self,
        simd: S,
        slot_count: usize,
        loss_gradients: &[f32],
        sums: &mut GradientSums,
    ) {
        let (group_count, chunks_per_row, row_count) =
            (self.group_count, self.chunks_per_row, self.row_count);
        let zero = S::f32s::splat(simd, 0.0);
        for vector_index in 0..slot_count.div_ceil(S::f32s::LEN) {
            let group_index = vector_index * S::f32s::LEN / RULE_GROUP_SIZE;
            for (row_index, (&loss_gradient, &prediction)) in loss_gradients[..row_count]
                .iter()
                .zip(&self.predictions)
                .enumerate()
            {
                let index = row_index * group_count + group_index;
                let output_gradient =
                    self.activations[index].load(simd, vector_index) * loss_gradient;
                let logit_gradient = output_gradient
                    * (self.rule_outputs[index].load(simd, vector_index) - prediction);
                self.activations[index].store::<S>(vector_index, output_gradient);
                self.rule_outputs[index].store::<S>(vector_index, logit_gradient);
            }
            for chunk_index in 0..chunks_per_row {
                let [
                    mut first_moments,
                    mut second_moments,
                    mut consequent_gradients,
                ] = [[zero; TERM_CHUNK_SIZE]; 3];
                for row_index in 0..row_count {
                    let output_gradient = self.activations[row_index * group_count + group_index]
                        .load(simd, vector_index);
                    let logit_gradient = self.rule_outputs[row_index * group_count + group_index]
                        .load(simd, vector_index);
                    for (i, &x) in self.chunks[row_index * chunks_per_row + chunk_index]
                        .iter()
                        .enumerate()
                    {
                        let delta_x = logit_gradient * x;
                        first_moments[i] += delta_x;
                        second_moments[i] = delta_x.mul_add(x, second_moments[i]);
                        consequent_gradients[i] =
                            output_gradient.mul_add(x, consequent_gradients[i]);
                    }
                }
                for i in 0..TERM_CHUNK_SIZE {
                    let index = group_index * sums.term_count + chunk_index * TERM_CHUNK_SIZE + i;
                    for (totals, batch_moments) in [
                        (&mut sums.first_moments, first_moments),
                        (&mut sums.second_moments, second_moments),
                    ] {
                        let total = totals[index].load(simd, vector_index) + batch_moments[i];
                        totals[index].store::<S>(vector_index, total);
                    }
                    sums.consequent_gradients[index]
                        .store::<S>(vector_index, consequent_gradients[i]);
                }
            }
        }
    }
}
