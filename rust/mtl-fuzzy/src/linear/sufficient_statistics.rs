//! Sufficient statistics of the consequents. They are additive over batches and shards of rows.

use ndarray::{Array2, ArrayView2, Axis};
use rayon::prelude::*;

use super::normal_equations::{
    NormalEquationBuilder, add_elementwise, count_equation_values, encode_and_impute,
};
use crate::data::RawDataset;
use crate::error::{Result, ensure};
use crate::model::{FuzzyNetwork, Model};
use crate::optim::{HuberLoss, Hyperparameters};
use crate::progress::ProgressMonitor;

/// The most values that the sums of all tasks may hold: 1 GiB.
const MAX_VALUES: usize = 1 << 27;
/// The most parameters of one task that are summed for. A row costs their square.
const MAX_PARAMETERS: usize = 4096;

/// The column with the number of usable rows of a task.
pub(super) const ROW_COUNT_COLUMN: usize = 0;
/// The column with the total sample weight of those rows.
pub(super) const WEIGHT_COLUMN: usize = 1;
/// The column with the weighted sum of squared residuals, `rᵀr`.
pub(super) const SQUARED_ERROR_COLUMN: usize = 2;
/// The first column of the packed normal equations.
pub(super) const FIRST_EQUATION_COLUMN: usize = 3;

/// The normal equations of a step from a model's current consequents, for each task.
#[derive(Clone, Debug, PartialEq)]
pub struct SufficientStatistics {
    /// One row of statistics for each task. The samples are reweighted for the model's loss.
    pub(super) values: Array2<f64>,
    hyperparameters: Hyperparameters,
}

/// The parameters of each task that sums are kept for: all of them, or none if they are too many.
fn summed(network: &FuzzyNetwork) -> usize {
    let size = network.rule_count() * network.term_count();
    if can_store_statistics(network.task_count(), size) {
        size
    } else {
        0
    }
}

/// Returns whether the statistics of `task_count` tasks are within the size limits.
pub(crate) fn can_store_statistics(task_count: usize, parameters_per_task: usize) -> bool {
    parameters_per_task <= MAX_PARAMETERS
        && task_count * (FIRST_EQUATION_COLUMN + count_equation_values(parameters_per_task))
            <= MAX_VALUES
}

/// The sufficient statistics of the tasks that have rows in one shard.
#[derive(Clone, Debug, PartialEq)]
pub struct PartialStatistics {
    /// The indices of those tasks.
    pub task_indices: Vec<usize>,
    /// One row of statistics for each of `task_indices`.
    pub values: Array2<f64>,
}

/// The numbers of values that were excluded from a batch.
#[derive(Clone, Debug, PartialEq)]
pub struct ExclusionCounts {
    /// The number of out-of-range values of each feature.
    pub out_of_range_counts: Vec<usize>,
    /// The number of target values that were excluded as outliers.
    pub outlier_count: usize,
}

impl SufficientStatistics {
    /// Returns the statistics of zero rows.
    pub fn new(model: &Model, hyperparameters: Hyperparameters) -> Result<Self> {
        model.require_variance_components()?;
        Ok(Self {
            values: Array2::zeros(Self::shape(model)),
            hyperparameters,
        })
    }

    /// Returns whether the model is small enough to be refitted. If not, rows are only counted.
    pub fn is_solvable(&self) -> bool {
        self.values.ncols() > FIRST_EQUATION_COLUMN
    }

    /// Returns the number of usable rows of each task.
    pub fn task_row_counts(&self) -> Vec<usize> {
        let rows = self.values.column(ROW_COUNT_COLUMN);
        rows.iter().map(|&rows| rows as usize).collect()
    }

    fn shape(model: &Model) -> (usize, usize) {
        (
            model.network.task_count(),
            FIRST_EQUATION_COLUMN + count_equation_values(summed(&model.network)),
        )
    }

    /// Validates that the statistics have the shape that `model` requires.
    pub(super) fn validate_shape(&self, model: &Model) -> Result<()> {
        ensure!(
            self.values.dim() == Self::shape(model),
            "the sufficient statistics have shape {:?}, expected {:?} for this model",
            self.values.dim(),
            Self::shape(model),
        );
        Ok(())
    }

    /// Adds the rows of `dataset`, and returns the numbers of excluded values.
    pub fn add_batch(
        &mut self,
        model: &Model,
        dataset: RawDataset,
        monitor: &ProgressMonitor,
    ) -> Result<ExclusionCounts> {
        self.validate_shape(model)?;
        ensure!(
            dataset.unit_count == model.network.unit_count(),
            "dataset has {} units, expected {}",
            dataset.unit_count,
            model.network.unit_count(),
        );
        let penalties = model.require_variance_components()?;
        let screen = model.require_outlier_filter()?;
        let hyperparameters = &self.hyperparameters;
        let (mut encoded, noise) = (
            encode_and_impute(model, dataset)?,
            penalties.residual_variances(),
        );
        for (mut sums, samples) in self.values.rows_mut().into_iter().zip(&encoded.tasks) {
            sums[ROW_COUNT_COLUMN] += samples.len() as f64;
            sums[WEIGHT_COLUMN] += samples
                .iter()
                .map(|sample| f64::from(sample.weight))
                .sum::<f64>();
        }
        model
            .imputer
            .downweight_incomplete_rows(&mut encoded, &model.network, &noise);
        let (builder, loss) = (
            NormalEquationBuilder::new(model),
            HuberLoss::new(screen.objective, hyperparameters),
        );
        let (table, fits) = (&encoded.matrix, builder.compute_fitted_values(&encoded));

        let width = self.values.ncols();
        let tasks = self
            .values
            .as_slice_mut()
            .unwrap_or_default()
            .par_chunks_mut(width)
            .enumerate();
        // A constant is predicted by its scale alone.
        let present =
            tasks.filter(|(task, _)| !fits[*task].is_empty() && model.scales[*task].std_dev > 0.0);
        let outliers = present.map(|(task, sums)| {
            let factor = model.intervals.noise_factors[task].max(1.0);
            let rmse = factor * noise[task % noise.len()].sqrt();
            let rows = encoded.tasks[task].iter().zip(&fits[task]);
            let kept = rows.filter(|(value, fit)| {
                !screen.is_outlier(task, value.y, fit.y, factor, hyperparameters)
            });
            let kept = Vec::from_iter(
                kept.map(|(_, fit)| loss.reweight_residual(fit.with_value(fit.y.residual), rmse)),
            );
            sums[SQUARED_ERROR_COLUMN] += kept
                .iter()
                .map(|row| f64::from(row.weight * row.y * row.y))
                .sum::<f64>();
            builder.add_rows_in_parallel(
                table,
                task,
                &kept,
                &mut sums[FIRST_EQUATION_COLUMN..],
                monitor,
            )?;
            Ok(fits[task].len() - kept.len())
        });
        Ok(ExclusionCounts {
            outlier_count: outliers.sum::<Result<usize>>()?,
            out_of_range_counts: encoded.out_of_range_counts,
        })
    }

    /// Returns the statistics of the tasks that have rows, for [`merge`](Self::merge).
    pub fn to_partial(&self) -> PartialStatistics {
        let tasks =
            (0..self.values.nrows()).filter(|&task| self.values[[task, ROW_COUNT_COLUMN]] > 0.0);
        let tasks: Vec<_> = tasks.collect();
        let values = self.values.select(Axis(0), &tasks);
        PartialStatistics {
            task_indices: tasks,
            values,
        }
    }

    /// Adds the statistics of another shard, which has one row of `values` for each task index.
    pub fn merge(&mut self, task_indices: &[usize], values: ArrayView2<f64>) -> Result<()> {
        let (task_count, column_count) = self.values.dim();
        ensure!(
            values.dim() == (task_indices.len(), column_count),
            "values has shape {:?}, expected ({}, {column_count})",
            values.dim(),
            task_indices.len(),
        );
        ensure!(
            values.is_standard_layout(),
            "values must be contiguous and row-major, got strides {:?}",
            values.strides(),
        );
        for &task in task_indices {
            ensure!(
                task < task_count,
                "task_indices must be below {task_count}, got {task}"
            );
        }
        for (&task, other) in task_indices.iter().zip(values.rows()) {
            let own = self.values.row_mut(task).into_slice().unwrap_or_default();
            add_elementwise(own, other.to_slice().unwrap_or_default());
        }
        Ok(())
    }
}
