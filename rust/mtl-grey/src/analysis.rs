//! Grey relational analysis of many tasks over a stream of row batches.

use std::ops::Range;

use ndarray::{Array2, ArrayView1, ArrayView2};
use rayon::prelude::*;

use crate::statistics::{Pass, TaskStatistics};
use crate::{Error, Real};

/// The minimum number of rows per parallel chunk. Chunks are merged in order, so the result does
/// not depend on the thread count.
const MIN_CHUNK_SIZE: usize = 1 << 15;

/// A batch of rows, which may belong to different tasks.
#[derive(Debug, Clone, Copy)]
pub struct ObservationBatch<'a, F> {
    /// The task index of each row. If `None`, all rows belong to task 0.
    pub task_indices: Option<ArrayView1<'a, u32>>,
    /// The features, with shape (rows, features) and any memory layout.
    pub features: ArrayView2<'a, F>,
    /// The target value of each row.
    pub target: ArrayView1<'a, F>,
}

/// Computes grades in three passes over the same rows, in memory independent of the row count.
///
/// Call [`add_batch`](Self::add_batch) for every batch and then [`finish_pass`](Self::finish_pass),
/// and repeat until the latter returns the grades. To distribute a pass over workers, use
/// [`create_partial`](Self::create_partial) and [`merge_partial`](Self::merge_partial).
#[derive(Debug, Clone, PartialEq)]
pub struct Analysis {
    pass: Pass,
    feature_count: usize,
    task_statistics: Vec<TaskStatistics>,
}

impl Analysis {
    /// Creates an analysis at the start of its first pass.
    pub fn new(task_count: usize, feature_count: usize) -> Self {
        Self {
            pass: Pass::ColumnRanges,
            feature_count,
            task_statistics: vec![TaskStatistics::new(feature_count); task_count],
        }
    }

    /// Adds `batch` to the current pass. Rows that contain NaN or infinity are excluded.
    pub fn add_batch<F: Real>(&mut self, batch: &ObservationBatch<'_, F>) -> Result<(), Error> {
        self.check_batch(batch)?;
        let row_count = batch.features.nrows();
        if row_count <= MIN_CHUNK_SIZE {
            self.add_rows(batch, 0..row_count);
            return Ok(());
        }
        // A partial analysis costs as much as one row per task, so chunks grow with the task count.
        let chunk_size = MIN_CHUNK_SIZE.max(16 * self.task_count());
        let partials: Vec<Self> = (0..row_count.div_ceil(chunk_size))
            .into_par_iter()
            .map(|chunk_index| {
                let start = chunk_index * chunk_size;
                let mut partial = self.create_partial();
                partial.add_rows(batch, start..row_count.min(start + chunk_size));
                partial
            })
            .collect();
        partials
            .iter()
            .try_for_each(|partial| self.merge_partial(partial))
    }

    /// Advances to the next pass, and returns the grades if the last pass has finished.
    ///
    /// The grades have shape (tasks, features), and are NaN for a task without a finite row.
    pub fn finish_pass(&mut self) -> Option<Array2<f64>> {
        self.pass = match self.pass {
            Pass::ColumnRanges => Pass::DifferenceRange,
            Pass::DifferenceRange => Pass::Coefficients,
            Pass::Coefficients => {
                let shape = (self.task_count(), self.feature_count);
                return Some(Array2::from_shape_fn(
                    shape,
                    |(task_index, feature_index)| {
                        self.task_statistics[task_index].compute_grade(feature_index)
                    },
                ));
            }
        };
        None
    }

    /// Returns an analysis in the same pass, to accumulate other rows and be merged into this one.
    pub fn create_partial(&self) -> Self {
        let statistics = self.task_statistics.iter();
        Self {
            task_statistics: statistics.map(TaskStatistics::create_partial).collect(),
            ..*self
        }
    }

    /// Adds the statistics of the rows that `partial` has accumulated.
    pub fn merge_partial(&mut self, partial: &Self) -> Result<(), Error> {
        for (property, actual, expected) in [
            ("pass index", partial.pass as usize, self.pass as usize),
            ("feature count", partial.feature_count, self.feature_count),
            ("task count", partial.task_count(), self.task_count()),
        ] {
            (actual == expected).ok_or(Error::IncompatibleAnalysis {
                property,
                actual,
                expected,
            })?;
        }
        for (statistics, other) in self
            .task_statistics
            .iter_mut()
            .zip(&partial.task_statistics)
        {
            statistics.merge_partial(other);
        }
        Ok(())
    }

    fn task_count(&self) -> usize {
        self.task_statistics.len()
    }

    fn check_batch<F>(&self, batch: &ObservationBatch<'_, F>) -> Result<(), Error> {
        let (row_count, feature_count) = batch.features.dim();
        (feature_count == self.feature_count).ok_or(Error::FeatureCountMismatch {
            actual: feature_count,
            expected: self.feature_count,
        })?;
        let check_row_count = |parameter, actual: usize| {
            (actual == row_count).ok_or(Error::RowCountMismatch {
                parameter,
                actual,
                expected: row_count,
            })
        };
        check_row_count("target", batch.target.len())?;
        let mut max_task_index = 0;
        if let Some(task_indices) = batch.task_indices {
            check_row_count("task_indices", task_indices.len())?;
            max_task_index = task_indices.fold(0, |max, &index| index.max(max));
        }
        if row_count > 0 && max_task_index as usize >= self.task_count() {
            return Err(Error::TaskIndexOutOfRange {
                task_index: max_task_index,
                task_count: self.task_count(),
            });
        }
        Ok(())
    }

    fn add_rows<F: Real>(&mut self, batch: &ObservationBatch<'_, F>, row_indices: Range<usize>) {
        let mut features = vec![0.0; self.feature_count];
        for row_index in row_indices {
            for (feature_index, value) in features.iter_mut().enumerate() {
                *value = batch.features[[row_index, feature_index]].into();
            }
            let target: f64 = batch.target[row_index].into();
            if target.is_finite() && features.iter().all(|value| value.is_finite()) {
                let task_index = batch.task_indices.map_or(0, |indices| indices[row_index]);
                self.task_statistics[task_index as usize].add_row(self.pass, &features, target);
            }
        }
    }
}
