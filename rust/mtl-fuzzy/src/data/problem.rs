//! The input of a trainer: a dataset and the user's metadata about its columns.

use super::dataset::{EncodedDataset, RawDataset};
use super::design_matrix::iter_target_tasks;
use super::encoder::{Encoder, FeatureKind, InputScaling};
use crate::error::{Result, ensure};

/// User-specified bounds of a target. A bound that is set replaces the one inferred from the data.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TargetBounds {
    /// The minimum prediction.
    pub lower: Option<f64>,
    /// The maximum prediction.
    pub upper: Option<f64>,
}

/// A value that the user declared valid for a feature, even if it resembles a sentinel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeclaredValue {
    /// The index of the feature.
    pub feature_index: usize,
    /// The raw value.
    pub value: f64,
}

/// A training dataset with the metadata of its columns.
#[derive(Clone, Copy)]
pub struct TrainingProblem<'a> {
    /// The training rows.
    pub dataset: RawDataset<'a>,
    /// The kind of each feature.
    pub feature_kinds: &'a [FeatureKind],
    /// The values that denote a missing value in features and targets.
    pub sentinels: &'a [f64],
    /// The feature values that are exempt from sentinel detection.
    pub declared_values: &'a [DeclaredValue],
    /// The bounds of each target.
    pub bounds: &'a [TargetBounds],
}

impl TrainingProblem<'_> {
    /// Returns an encoder with the valid ranges that a fit to this problem would use.
    ///
    /// # Errors
    ///
    /// Returns an error if `feature_kinds` is invalid or does not match the feature columns, or if
    /// a size limit is exceeded.
    pub fn fit_encoder(self) -> Result<Encoder> {
        Encoder::fit(self, InputScaling::MinMax)
    }

    /// Fits an encoder, and returns it with the encoded dataset. If `complete_rows_only` is true,
    /// rows with a missing input are excluded.
    pub(crate) fn encode_dataset(
        self,
        scaling: InputScaling,
        complete_rows_only: bool,
    ) -> Result<(Encoder, EncodedDataset)> {
        let (_, target_count) = self.dataset.targets.shape();
        ensure!(
            self.bounds.len() == target_count,
            "bounds has {} entries, expected {target_count} (one per target)",
            self.bounds.len(),
        );
        let encoder = Encoder::fit(self, scaling)?;
        let mut dataset = EncodedDataset::new(&encoder, self.dataset)?;
        if complete_rows_only {
            dataset.drop_incomplete_rows();
        }
        for target_index in 0..target_count {
            ensure!(
                iter_target_tasks(&dataset.tasks, target_index, target_count)
                    .any(|samples| !samples.is_empty()),
                "the target at index {target_index} has 0 rows with usable features, \
                 expected at least 1",
            );
        }
        Ok((encoder, dataset))
    }
}
