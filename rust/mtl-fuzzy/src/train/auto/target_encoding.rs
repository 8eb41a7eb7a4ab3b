//! Target encoding of high-cardinality categories: each level is encoded by its random effect on
//! each target.

use super::initialisation::estimate_variance_ratio;
use crate::data::{
    BLOCK_SIZE, DesignMatrix, Encoder, FeatureKind, RawDataset, WeightedSample, compute_mean,
    iter_target_tasks,
};

/// The number of pilot rounds that update the encodings. One is not enough, because the first
/// network attributes part of the level effects to other features.
pub(super) const ENCODING_ROUND_COUNT: usize = 2;
/// The number of cross-fitting folds. A training row is encoded without its fold, because the
/// encoding of a rare level would otherwise leak the target of that row.
const CROSS_FITTING_FOLD_COUNT: usize = 8;

/// The encoding of one categorical feature for one target, which is one network input.
struct EncodedCategory {
    target_index: usize,
    input_index: usize,
    /// The index of the encoding of level 0 in [`Encoder::target_encodings`].
    encoding_start: usize,
    /// The distance between the encodings of consecutive levels in that array.
    encoding_stride: usize,
    level_count: usize,
    /// The level of each row, or `None` if it is missing or unknown.
    row_level_indices: Vec<Option<u32>>,
    /// The root mean square of the effects, in standardised target units. An input is an effect
    /// divided by this scale.
    effect_scale: f32,
}

/// The weighted sum of a set of residuals, and the sum of their weights.
#[derive(Clone, Copy, Default)]
struct WeightedResidualSum {
    residual_sum: f64,
    weight_sum: f64,
}

/// The estimator of all inputs of kind [`FeatureKind::TargetEncoded`].
pub(super) struct TargetEncoder {
    categories: Vec<EncodedCategory>,
}

impl TargetEncoder {
    pub fn new(encoder: &Encoder, dataset: RawDataset) -> Self {
        let target_count = dataset.targets.shape().1;
        let mut categories = Vec::new();
        let (mut input_start, mut encoding_start) = (0, 0);
        for (feature_index, feature) in encoder.features.iter().enumerate() {
            if let FeatureKind::TargetEncoded {
                level_count,
                input_count,
            } = feature.kind
            {
                let row_level_indices = read_levels(dataset, feature_index, level_count);
                categories.extend((0..input_count.min(target_count)).map(|target_index| {
                    EncodedCategory {
                        target_index,
                        input_index: input_start + target_index,
                        encoding_start: encoding_start + target_index,
                        encoding_stride: input_count,
                        level_count,
                        row_level_indices: row_level_indices.clone(),
                        effect_scale: 0.0,
                    }
                }));
            }
            input_start += feature.kind.input_count();
            encoding_start += feature.kind.encoding_len();
        }
        Self { categories }
    }

    /// Re-estimates the level effects from `residuals` by one backfitting pass, and writes them to
    /// `encoder` and `matrix`. Returns whether there is any target-encoded feature.
    pub fn update_encodings(
        &mut self,
        residuals: &[Vec<WeightedSample>],
        encoder: &mut Encoder,
        matrix: &mut DesignMatrix,
    ) -> bool {
        let mut residuals_by_target: Vec<Vec<_>> = (0..matrix.target_count)
            .map(|target_index| {
                iter_target_tasks(residuals, target_index, matrix.target_count)
                    .flatten()
                    .copied()
                    .collect()
            })
            .collect();
        for category in &mut self.categories {
            category.update_effects(
                &mut residuals_by_target[category.target_index],
                encoder,
                matrix,
            );
        }
        !self.categories.is_empty()
    }
}

/// Returns the level of feature `feature_index` in each row, or `None` outside `0..level_count`.
fn read_levels(dataset: RawDataset, feature_index: usize, level_count: usize) -> Vec<Option<u32>> {
    let features = dataset.rows.features;
    let row_count = features.shape().0;
    let parse_level =
        |&value: &f64| (value >= 0.0 && value < level_count as f64).then_some(value as u32);
    let mut block = [[0.0; BLOCK_SIZE]];
    let mut row_level_indices = Vec::new();
    for block_start in (0..row_count).step_by(BLOCK_SIZE) {
        let block_end = row_count.min(block_start + BLOCK_SIZE);
        features.read_columns(block_start..block_end, feature_index, &mut block);
        row_level_indices.extend(block[0][..block_end - block_start].iter().map(parse_level));
    }
    row_level_indices
}

impl EncodedCategory {
    /// Adds the current effects to `residuals`, estimates new effects from these partial
    /// residuals, and subtracts the new effects again.
    fn update_effects(
        &mut self,
        residuals: &mut [WeightedSample],
        encoder: &mut Encoder,
        matrix: &mut DesignMatrix,
    ) {
        let term_index = 1 + self.input_index;
        let mut residuals_by_level = vec![Vec::new(); self.level_count];
        let mut row_fold_indices = vec![0; self.row_level_indices.len()];
        let mut fold_sums =
            vec![[WeightedResidualSum::default(); CROSS_FITTING_FOLD_COUNT]; self.level_count];
        for residual in residuals.iter_mut() {
            let row_index = residual.row_index as usize;
            residual.y += self.effect_scale * matrix.row(residual.row_index)[term_index];
            if let Some(level_index) =
                self.row_level_indices[row_index].map(|level_index| level_index as usize)
            {
                // The rows of a level are assigned round-robin, so the folds are stratified.
                let fold_index = residuals_by_level[level_index].len() % CROSS_FITTING_FOLD_COUNT;
                row_fold_indices[row_index] = fold_index;
                let fold_sum = &mut fold_sums[level_index][fold_index];
                fold_sum.residual_sum += f64::from(residual.weight * residual.y);
                fold_sum.weight_sum += f64::from(residual.weight);
                residuals_by_level[level_index].push(f64::from(residual.y));
            }
        }
        let variance_ratio = estimate_variance_ratio(residuals_by_level.iter().map(Vec::as_slice));
        let estimate_effect = |level_index: usize, excluded_fold_index: Option<usize>| {
            let (mut residual_sum, mut weight_sum) = (0.0, variance_ratio);
            for (fold_index, fold_sum) in fold_sums[level_index].iter().enumerate() {
                if Some(fold_index) != excluded_fold_index {
                    residual_sum += fold_sum.residual_sum;
                    weight_sum += fold_sum.weight_sum;
                }
            }
            (residual_sum / weight_sum) as f32
        };

        // Prediction uses the effects from all folds, and training uses the out-of-fold effects.
        let level_effects: Vec<_> = (0..self.level_count)
            .map(|level_index| estimate_effect(level_index, None))
            .collect();
        let squared_effects = self
            .row_level_indices
            .iter()
            .flatten()
            .map(|&level_index| f64::from(level_effects[level_index as usize]).powi(2));
        self.effect_scale = (compute_mean(squared_effects).sqrt() as f32).max(1e-3);
        for (level_index, effect) in level_effects.iter().enumerate() {
            let encoding_index = self.encoding_start + level_index * self.encoding_stride;
            encoder.target_encodings[encoding_index] = effect / self.effect_scale;
        }
        for (row_index, (level_index, fold_index)) in
            (0..).zip(self.row_level_indices.iter().zip(row_fold_indices))
        {
            if let Some(level_index) = level_index {
                let effect = estimate_effect(*level_index as usize, Some(fold_index));
                matrix.row_mut(row_index)[term_index] = effect / self.effect_scale;
            }
        }
        for residual in residuals {
            residual.y -= self.effect_scale * matrix.row(residual.row_index)[term_index];
        }
    }
}
