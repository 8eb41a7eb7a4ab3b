//! Encoding and rule evaluation, one block of rows at a time.

use std::ops::Range;

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::diagnostics::{BlockFlags, PredictionDiagnostics};
use super::options::PredictOptions;
use super::predictor::Predictor;
use super::row_mask::{mask_first_rows, mask_matching_rows};
use crate::data::{ColumnBlock, ColumnSource, EncodingCursor, InputRows};
use crate::kernel::{
    BlockTasks, GAUSSIAN_EXPONENT_SCALE, PackedMatrices, ROW_BLOCK_SIZE, RowBlock, row_blocks,
};

/// The number of features that are read and encoded together. Their raw values fit in the L1
/// cache, unlike those of all features of a wide table.
const FEATURE_GROUP_SIZE: usize = 16;

/// One thread's buffers for the current block. Entries past `row_count` are padding.
pub(super) struct BlockWorkspace {
    /// The encoded values of each input.
    pub inputs: Vec<RowBlock>,
    /// The standard deviation of each imputed input. Only valid if `has_imputed_inputs`.
    pub input_std_devs: Vec<RowBlock>,
    /// NaN for each row with a null prediction, and 0 for the others. It is added to the output.
    null_addends: RowBlock,
    pub row_count: usize,
    /// The unit index of each row. An unknown unit has the fleet's index, `unit_count`.
    unit_indices: [u32; ROW_BLOCK_SIZE],
    /// The task index of each row, for the current target.
    pub task_indices: [u32; ROW_BLOCK_SIZE],
    /// Whether all rows belong to the same unit.
    pub is_uniform: bool,
    pub has_imputed_inputs: bool,
    /// One bit for each row with an imputed input.
    imputed_mask: u64,
    /// Whether any value is valid but outside its feature's typical range.
    has_atypical_values: bool,
    /// The unnormalised activation of each rule.
    pub activations: Vec<RowBlock>,
    /// The reciprocal of the sum of the activations.
    pub normaliser: RowBlock,
    /// The value of each rule in the most recent weighted mean.
    pub rule_values: Vec<RowBlock>,
}

impl BlockWorkspace {
    /// Returns the entry of `task_values` for each row's task.
    #[inline(always)]
    pub fn gather_by_task<T: Copy>(&self, task_values: &[T]) -> [T; ROW_BLOCK_SIZE] {
        match self.is_uniform {
            true => [task_values[self.task_indices[0] as usize]; ROW_BLOCK_SIZE],
            false => {
                std::array::from_fn(|row_index| task_values[self.task_indices[row_index] as usize])
            }
        }
    }
}

impl Predictor {
    /// Computes the activations of each block in `row_range`, and visits it once for each target.
    ///
    /// `visit_block(workspace, block_start, target)` returns the mask of its null predictions.
    #[inline(always)]
    pub(super) fn for_each_block<S: Simd>(
        &self,
        simd: S,
        rows: InputRows,
        row_range: Range<usize>,
        options: PredictOptions,
        mut visit_block: impl FnMut(&mut BlockWorkspace, usize, usize) -> u64,
    ) -> PredictionDiagnostics {
        let network = &self.model.network;
        let slot_count = self.antecedents.slot_count;
        let target_count = network.target_count() as u32;
        let has_task_antecedents = self.antecedents.matrix_count() > 1;
        // Allocating each `f64` column as two `RowBlock`s aligns it to a cache line.
        let group_size = self.model.encoder.features.len().min(FEATURE_GROUP_SIZE);
        let mut raw_buffer = vec![RowBlock::ZERO; 2 * group_size];
        let raw_columns: &mut [ColumnBlock] = bytemuck::cast_slice_mut(&mut raw_buffer);
        let mut workspace = BlockWorkspace {
            inputs: vec![RowBlock::ZERO; network.input_count()],
            input_std_devs: Vec::new(),
            null_addends: RowBlock::ZERO,
            row_count: 0,
            unit_indices: [network.unit_count() as u32; ROW_BLOCK_SIZE],
            task_indices: [0; ROW_BLOCK_SIZE],
            is_uniform: true,
            has_imputed_inputs: false,
            imputed_mask: 0,
            has_atypical_values: false,
            activations: RowBlock::allocate_per_rule(slot_count),
            normaliser: RowBlock::ZERO,
            rule_values: RowBlock::allocate_per_rule(slot_count),
        };
        let mut diagnostics = PredictionDiagnostics::default();
        for block_start in row_range.clone().step_by(ROW_BLOCK_SIZE) {
            workspace.row_count = ROW_BLOCK_SIZE.min(row_range.end - block_start);
            if !options.use_fleet_model {
                let unit_indices = &mut workspace.unit_indices[..workspace.row_count];
                rows.units.read_unit_indices(block_start, unit_indices);
            }
            self.load_block(
                simd,
                &mut workspace,
                rows.features,
                block_start,
                raw_columns,
                options,
            );
            let mut null_mask = 0;
            for target_index in 0..target_count {
                for (task_index, unit_index) in workspace
                    .task_indices
                    .iter_mut()
                    .zip(&workspace.unit_indices)
                {
                    *task_index = unit_index * target_count + target_index;
                }
                if target_index == 0 && workspace.has_imputed_inputs {
                    self.impute_block(simd, &mut workspace);
                }
                // Targets with the same antecedents reuse the activations of the first target.
                if target_index == 0 || has_task_antecedents {
                    self.compute_activations(simd, &mut workspace, false);
                }
                null_mask |= visit_block(&mut workspace, block_start, target_index as usize);
            }
            if null_mask | workspace.imputed_mask != 0 || workspace.has_atypical_values {
                let row_count = workspace.row_count;
                let flags = BlockFlags {
                    row_count,
                    null_mask,
                    imputed_mask: workspace.imputed_mask & mask_first_rows(row_count) & !null_mask,
                    has_atypical_values: workspace.has_atypical_values,
                };
                self.diagnose_block(
                    rows,
                    block_start,
                    flags,
                    options,
                    raw_columns,
                    &mut diagnostics,
                );
            }
        }
        diagnostics
    }

    /// Encodes the block at `block_start`, resolves its units, and flags its null rows.
    #[simd]
    fn load_block<S: Simd>(
        &self,
        simd: S,
        workspace: &mut BlockWorkspace,
        source: &dyn ColumnSource,
        block_start: usize,
        raw_columns: &mut [ColumnBlock],
        options: PredictOptions,
    ) {
        let encoder = &self.model.encoder;
        let row_count = workspace.row_count;
        // One bit for each row with an unknown category level or unit.
        let mut unknown_mask = 0;
        let mut cursor = EncodingCursor::new(&mut workspace.inputs);
        for (group_index, features) in encoder.features.chunks(FEATURE_GROUP_SIZE).enumerate() {
            let raw_columns = &mut raw_columns[..features.len()];
            let row_range = block_start..block_start + row_count;
            source.read_columns(row_range, group_index * FEATURE_GROUP_SIZE, raw_columns);
            encoder.encode_columns(simd, raw_columns, &mut cursor);
            for (feature, column) in features.iter().zip(&*raw_columns) {
                if feature.kind.level_count().is_some() {
                    unknown_mask |=
                        mask_matching_rows(column, |level| feature.kind.is_unknown_level(level));
                }
            }
        }
        workspace.null_addends = cursor.null_mask;
        workspace.has_atypical_values = cursor.has_atypical_values;
        workspace.imputed_mask = 0;
        if !options.imputable_features.is_empty()
            && workspace.null_addends.0[..row_count]
                .iter()
                .any(|addend| addend.is_nan())
        {
            // A row stays null if all its features are missing, or if a non-imputable one is.
            let mut any_missing_mask = 0;
            let mut all_missing_mask = u64::MAX;
            let mut non_imputable_mask = 0;
            let mut input_index = 0;
            for (feature, &is_imputable) in encoder.features.iter().zip(options.imputable_features)
            {
                let missing_mask =
                    mask_matching_rows(&workspace.inputs[input_index].0, f32::is_nan);
                any_missing_mask |= missing_mask;
                all_missing_mask &= missing_mask;
                non_imputable_mask |= if is_imputable { 0 } else { missing_mask };
                input_index += feature.kind.input_count();
            }
            workspace.imputed_mask = any_missing_mask & !all_missing_mask & !non_imputable_mask;
            workspace.null_addends.0 = std::array::from_fn(|row_index| {
                if (all_missing_mask | non_imputable_mask) >> row_index & 1 == 1 {
                    f32::NAN
                } else {
                    0.0
                }
            });
        }
        workspace.has_imputed_inputs = workspace.imputed_mask != 0;

        let first_unit_index = workspace.unit_indices[0];
        let fleet_unit_index = self.model.network.unit_count() as u32;
        workspace.unit_indices[row_count..].fill(first_unit_index);
        let (min_unit_index, max_unit_index) = workspace.unit_indices.iter().fold(
            (first_unit_index, first_unit_index),
            |(min, max), &unit_index| (min.min(unit_index), max.max(unit_index)),
        );
        workspace.is_uniform = min_unit_index >= max_unit_index.min(fleet_unit_index);

        if max_unit_index >= fleet_unit_index && !options.use_fleet_model {
            unknown_mask |= mask_matching_rows(&workspace.unit_indices, |unit_index| {
                unit_index >= fleet_unit_index
            });
            workspace.unit_indices = workspace
                .unit_indices
                .map(|unit_index| unit_index.min(fleet_unit_index));
        }
        if unknown_mask != 0 && !options.unknown_as_fleet {
            for (row_index, addend) in workspace.null_addends.0.iter_mut().enumerate() {
                *addend = if (unknown_mask >> row_index) & 1 == 1 {
                    f32::NAN
                } else {
                    *addend
                };
            }
        }
    }

    /// Computes the rule activations, ignoring NaN inputs if `skips_missing_inputs`.
    #[inline(always)]
    pub(super) fn compute_activations<S: Simd>(
        &self,
        simd: S,
        workspace: &mut BlockWorkspace,
        skips_missing_inputs: bool,
    ) {
        let tasks = BlockTasks {
            skips_missing_inputs,
            ..BlockTasks::new(
                &workspace.task_indices,
                workspace.row_count,
                workspace.is_uniform,
            )
        };
        row_blocks::compute_distances(
            simd,
            &self.antecedents,
            tasks,
            &workspace.inputs,
            &mut workspace.activations,
        );
        let activations = &mut workspace.activations[..self.antecedents.slot_count];
        workspace.normaliser = row_blocks::compute_activations(simd, activations);
    }

    /// Returns the activation-weighted mean of the rules' linear functions with `coefficients`.
    #[inline(always)]
    pub(super) fn aggregate_rules<S: Simd>(
        &self,
        simd: S,
        workspace: &mut BlockWorkspace,
        coefficients: &PackedMatrices,
    ) -> RowBlock {
        let tasks = BlockTasks::new(
            &workspace.task_indices,
            workspace.row_count,
            workspace.is_uniform,
        );
        row_blocks::evaluate_consequents(
            simd,
            coefficients,
            tasks,
            &workspace.inputs,
            &mut workspace.rule_values,
        );
        row_blocks::compute_weighted_mean(
            simd,
            &workspace.activations[..coefficients.slot_count],
            &workspace.normaliser,
            &workspace.rule_values,
        )
    }

    /// Returns the network's standardised output, with NaN for each null row.
    #[inline(always)]
    pub(super) fn compute_network_output<S: Simd>(
        &self,
        simd: S,
        workspace: &mut BlockWorkspace,
    ) -> RowBlock {
        let mut outputs = self.aggregate_rules(simd, workspace, &self.consequents);
        outputs
            .0
            .iter_mut()
            .zip(&workspace.null_addends.0)
            .for_each(|(output, addend)| *output += addend);
        outputs
    }

    /// Returns each row's distance from the training rows of its active rules.
    ///
    /// This is the root mean square, over the inputs, of the z-score among those training rows.
    #[inline(always)]
    pub(super) fn compute_novelty<S: Simd>(
        &self,
        simd: S,
        workspace: &mut BlockWorkspace,
    ) -> RowBlock {
        let gaussians = &self.auxiliary().training_gaussians;
        let tasks = BlockTasks::new(
            &workspace.task_indices,
            workspace.row_count,
            workspace.is_uniform,
        );
        row_blocks::compute_distances(
            simd,
            gaussians,
            tasks,
            &workspace.inputs,
            &mut workspace.rule_values,
        );
        // An unused slot has a huge distance, and its activation is tiny but not 0.
        if gaussians.matrix_count() > 1 {
            for distances in &mut workspace.rule_values[..gaussians.slot_count] {
                for distance in &mut distances.0 {
                    *distance = if *distance < 1e35 { *distance } else { 0.0 };
                }
            }
        }
        let mut mean_distances = row_blocks::compute_weighted_mean(
            simd,
            &workspace.activations[..gaussians.slot_count],
            &workspace.normaliser,
            &workspace.rule_values,
        );
        let input_count = workspace.inputs.len() as f32;
        let distance_scale =
            1.0 / (GAUSSIAN_EXPONENT_SCALE * GAUSSIAN_EXPONENT_SCALE * input_count);
        for distance in &mut mean_distances.0 {
            *distance = (*distance * distance_scale).sqrt();
        }
        mean_distances
    }
}
