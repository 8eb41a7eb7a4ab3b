//! Encoding of raw training rows into a design matrix and per-task samples.

use std::hash::BuildHasher;

use rayon::prelude::*;

use super::design_matrix::{DesignMatrix, TaskSamples, WeightedSample, count_samples};
use super::encoder::Encoder;
use super::source::{BLOCK_SIZE, ColumnSource, InputRows, read_all_columns};
use super::stats::compute_mean;
use crate::error::{MAX_TASKS, Result, check_limit, ensure};
use crate::kernel::{RowBlock, TERM_CHUNK_SIZE, count_term_chunks, dispatch_simd};

/// A raw training value of at least this magnitude is treated as missing, so that sums of squares
/// do not overflow.
pub(super) const MAX_RAW_MAGNITUDE: f64 = 1e150;

/// Raw training rows, in time order within each unit.
#[derive(Clone, Copy)]
pub struct RawDataset<'a> {
    /// The raw features and the unit of each row.
    pub rows: InputRows<'a>,
    /// One column per target. A NaN excludes the row from that target's task.
    pub targets: &'a dyn ColumnSource,
    /// An optional column of sample weights. A row whose weight is not positive is excluded.
    pub weights: Option<&'a dyn ColumnSource>,
    /// The number of units. A row whose unit index is not below this count is excluded.
    pub unit_count: usize,
}

impl RawDataset<'_> {
    /// Returns an error if the columns have inconsistent shapes or exceed a size limit.
    fn validate(&self, feature_count: usize) -> Result<()> {
        let (row_count, column_count) = self.rows.features.shape();
        let (target_row_count, target_count) = self.targets.shape();
        ensure!(
            column_count == feature_count,
            "features has {column_count} columns, expected {feature_count}"
        );
        ensure!(
            target_row_count == row_count,
            "targets has {target_row_count} rows, expected {row_count}"
        );
        ensure!(
            target_count > 0,
            "targets has 0 columns, expected at least 1"
        );
        if let Some(weights) = self.weights {
            let shape = weights.shape();
            ensure!(
                shape == (row_count, 1),
                "weights has shape {shape:?}, expected ({row_count}, 1)"
            );
        }
        check_limit("rows in memory", row_count, u32::MAX as usize)?;
        check_limit(
            "tasks (units × targets)",
            self.unit_count * target_count,
            MAX_TASKS,
        )
    }
}

/// A row of the design matrix in which some inputs are missing.
pub(crate) struct IncompleteRow {
    /// The index of the row in the matrix.
    pub row_index: u32,
    /// The indices of the missing inputs.
    pub missing_input_indices: Vec<usize>,
}

/// Encoded training rows, which are the input of the trainers.
pub(crate) struct EncodedDataset {
    /// The encoded inputs. A missing input is NaN until it is imputed.
    pub matrix: DesignMatrix,
    /// The samples of each task, with raw target values. Rows without any input are excluded.
    pub tasks: TaskSamples<f64>,
    /// The rows in which some but not all inputs are missing, sorted by row index.
    pub incomplete_rows: Vec<IncompleteRow>,
    /// The number of out-of-range values of each feature.
    pub out_of_range_counts: Vec<usize>,
}

impl EncodedDataset {
    /// Encodes the features of `dataset`, and assigns each usable row to the tasks of its unit.
    pub fn new(encoder: &Encoder, dataset: RawDataset) -> Result<Self> {
        dataset.validate(encoder.features.len())?;
        let (row_count, _) = dataset.rows.features.shape();
        let (_, target_count) = dataset.targets.shape();
        let input_count = encoder.input_count();
        let mut matrix = DesignMatrix {
            input_count,
            target_count,
            chunks: vec![[0.0; TERM_CHUNK_SIZE]; row_count * count_term_chunks(input_count)],
        };
        let mut unit_indices = vec![0; row_count];
        let out_of_range_counts = encode_rows(encoder, dataset, &mut matrix, &mut unit_indices);

        let mut tasks = vec![Vec::new(); dataset.unit_count * target_count];
        let mut incomplete_rows = Vec::new();
        let target_columns = read_all_columns(dataset.targets);
        let weight_columns = dataset.weights.map(read_all_columns);
        for (row_index, unit_index) in (0..)
            .zip(unit_indices)
            .filter(|&(_, unit_index)| (unit_index as usize) < dataset.unit_count)
        {
            let weight = weight_columns
                .as_ref()
                .map_or(1.0, |columns| columns[0][row_index as usize] as f32);
            let row = matrix.row_mut(row_index);
            if !(weight.is_normal() && weight > 0.0) {
                continue;
            }
            if row[0].is_nan() {
                let missing_input_indices: Vec<_> = (0..input_count)
                    .filter(|input_index| row[1 + input_index].is_nan())
                    .collect();
                if missing_input_indices.len() == input_count {
                    continue;
                }
                row[0] = 1.0;
                incomplete_rows.push(IncompleteRow {
                    row_index,
                    missing_input_indices,
                });
            }
            for (samples, target_column) in tasks[unit_index as usize * target_count..]
                .iter_mut()
                .zip(&target_columns)
            {
                let y = target_column[row_index as usize];
                if y.abs() < MAX_RAW_MAGNITUDE && !encoder.sentinels.contains(&y) {
                    samples.push(WeightedSample {
                        row_index,
                        weight,
                        y,
                    });
                }
            }
        }
        Ok(Self {
            matrix,
            tasks,
            incomplete_rows,
            out_of_range_counts,
        })
    }

    /// Returns the number of rows of each task.
    pub fn count_task_rows(&self) -> Vec<usize> {
        self.tasks.iter().map(Vec::len).collect()
    }

    /// Returns the indices of the inputs that are missing from one row.
    pub fn missing_input_indices(&self, row_index: u32) -> &[usize] {
        self.incomplete_rows
            .binary_search_by_key(&row_index, |incomplete_row| incomplete_row.row_index)
            .map_or(&[], |index| {
                &self.incomplete_rows[index].missing_input_indices
            })
    }

    /// Removes every sample whose row has a missing input.
    pub fn drop_incomplete_rows(&mut self) {
        let mut tasks = std::mem::take(&mut self.tasks);
        for samples in &mut tasks {
            samples.retain(|sample| self.missing_input_indices(sample.row_index).is_empty());
        }
        self.tasks = tasks;
        self.incomplete_rows = Vec::new();
    }

    /// Rescales the weights to a mean of 1, and returns Kish's design effect of the weighting.
    pub fn normalise_weights(&mut self) -> f32 {
        let weights = self
            .tasks
            .iter()
            .flatten()
            .map(|sample| f64::from(sample.weight));
        let mean_weight = compute_mean(weights.clone());
        let mean_squared_weight = compute_mean(weights.map(|weight| weight * weight));
        self.tasks
            .iter_mut()
            .flatten()
            .for_each(|sample| sample.weight = (f64::from(sample.weight) / mean_weight) as f32);
        (mean_squared_weight / (mean_weight * mean_weight)).max(1.0) as f32
    }

    /// Merges each group of duplicate rows into one sample that has their total weight.
    ///
    /// Duplicates would otherwise count as independent observations, and leak from the training
    /// folds into the held-out fold. Rows are treated as duplicates only if equal inputs nearly
    /// always have equal targets. Otherwise, as with binary features, equal rows are distinct
    /// observations.
    pub fn merge_duplicates(&mut self) {
        let groups_by_task: Vec<_> = self
            .tasks
            .par_iter()
            .map(|samples| group_equal_rows(&self.matrix, samples))
            .collect();
        let mut duplicate_groups = Vec::new();
        let (mut conflicting_group_count, mut repeated_row_count) = (0, 0);
        for (task_index, groups) in groups_by_task.iter().enumerate() {
            let samples = &self.tasks[task_index];
            for duplicate_indices in groups {
                repeated_row_count += duplicate_indices.len() - 1;
                if duplicate_indices
                    .iter()
                    .all(|&index| samples[index].y == samples[duplicate_indices[0]].y)
                {
                    duplicate_groups.push((task_index, duplicate_indices));
                } else {
                    conflicting_group_count += 1;
                }
            }
        }
        let has_conflicting_targets = 50 * conflicting_group_count > duplicate_groups.len();
        // A few distinct rows that each occur many times indicate a lookup table, such as a tariff.
        let is_lookup_table = duplicate_groups.len().pow(2) < repeated_row_count * self.tasks.len();
        if has_conflicting_targets || is_lookup_table {
            return;
        }
        // Unless most distinct rows are duplicated, a large group is a recurring operating state,
        // such as night-time, and is not merged.
        let distinct_row_count = count_samples(&self.tasks) - repeated_row_count;
        let max_group_size = if 2 * duplicate_groups.len() > distinct_row_count {
            usize::MAX
        } else {
            4
        };
        for (task_index, duplicate_indices) in duplicate_groups
            .into_iter()
            .filter(|(_, duplicate_indices)| duplicate_indices.len() <= max_group_size)
        {
            let samples = &mut self.tasks[task_index];
            for &duplicate_index in &duplicate_indices[1..] {
                samples[duplicate_indices[0]].weight +=
                    std::mem::take(&mut samples[duplicate_index].weight);
            }
        }
        for samples in &mut self.tasks {
            samples.retain(|sample| sample.weight > 0.0);
        }
    }
}

/// Fills `matrix` and `unit_indices` from `dataset` in parallel, and returns the number of
/// out-of-range values of each feature.
///
/// The constant term of a row is set to NaN instead of 1 if any of its inputs is missing.
fn encode_rows(
    encoder: &Encoder,
    dataset: RawDataset,
    matrix: &mut DesignMatrix,
    unit_indices: &mut [u32],
) -> Vec<usize> {
    let (feature_count, input_count) = (encoder.features.len(), matrix.input_count);
    let chunks_per_row = count_term_chunks(input_count);
    let blocks = matrix
        .chunks
        .par_chunks_mut(BLOCK_SIZE * chunks_per_row)
        .zip(unit_indices.par_chunks_mut(BLOCK_SIZE));
    let allocate_buffers = || {
        (
            vec![[0.0; BLOCK_SIZE]; feature_count],
            vec![RowBlock::ZERO; input_count],
        )
    };
    let features_by_block = blocks.enumerate().map_init(
        allocate_buffers,
        |(raw_columns, inputs), (block_index, (chunks, block_unit_indices))| {
            let first_row_index = block_index * BLOCK_SIZE;
            dataset
                .rows
                .features
                .read_rows(first_row_index, block_unit_indices.len(), raw_columns);
            dataset
                .rows
                .units
                .read_unit_indices(first_row_index, block_unit_indices);
            let null_mask = dispatch_simd!(simd => encoder.encode_block(simd, raw_columns, inputs));
            let mut out_of_range_feature_indices = Vec::new();
            for (row_offset, row_chunks) in chunks.chunks_exact_mut(chunks_per_row).enumerate() {
                let row = row_chunks.as_flattened_mut();
                row[0] = 1.0 + null_mask.0[row_offset];
                row[1..]
                    .iter_mut()
                    .zip(&*inputs)
                    .for_each(|(value, input)| *value = input.0[row_offset]);
                if row[0].is_nan() && (block_unit_indices[row_offset] as usize) < dataset.unit_count
                {
                    out_of_range_feature_indices.extend((0..feature_count).filter(
                        |&feature_index| {
                            encoder.is_out_of_range(
                                feature_index,
                                raw_columns[feature_index][row_offset],
                            )
                        },
                    ));
                }
            }
            out_of_range_feature_indices
        },
    );
    let mut out_of_range_counts = vec![0; feature_count];
    for feature_index in features_by_block.flatten_iter().collect::<Vec<_>>() {
        out_of_range_counts[feature_index] += 1;
    }
    out_of_range_counts
}

/// Returns each group of two or more `samples` whose rows have equal hashes, as ascending indices
/// into `samples`.
fn group_equal_rows(matrix: &DesignMatrix, samples: &[WeightedSample<f64>]) -> Vec<Vec<usize>> {
    let hasher = foldhash::fast::FixedState::default();
    let hash_row = |sample: &WeightedSample<f64>| {
        hasher.hash_one(bytemuck::cast_slice::<_, u8>(matrix.row(sample.row_index)))
    };
    let mut indexed_hashes: Vec<_> = samples.iter().map(hash_row).zip(0_usize..).collect();
    indexed_hashes.sort_unstable();
    indexed_hashes
        .chunk_by(|(left_hash, _), (right_hash, _)| left_hash == right_hash)
        .filter(|group| group.len() > 1)
        .map(|group| group.iter().map(|&(_, index)| index).collect())
        .collect()
}
