//! Bindings of grey relational analysis, for `mtl.grey`.

use mtl_grey::{Analysis, ObservationBatch};
use numpy::{IntoPyArray, PyArray2, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;

use crate::threads::run_in_pool;
use crate::to_mtl_error;

/// Computes the grey relational grades of many tasks in three passes over batches of rows.
#[pyclass(module = "mtl._native")]
pub struct GreyAnalysis(Analysis);

#[pymethods]
impl GreyAnalysis {
    #[new]
    fn new(task_count: usize, feature_count: usize) -> Self {
        Self(Analysis::new(task_count, feature_count))
    }

    /// Adds a batch to the current pass. Rows that contain NaN or infinity are excluded.
    fn add_batch(
        &mut self,
        py: Python<'_>,
        task_indices: PyReadonlyArray1<'_, u32>,
        features: PyReadonlyArray2<'_, f64>,
        target: PyReadonlyArray1<'_, f64>,
    ) -> PyResult<()> {
        let batch = ObservationBatch {
            task_indices: Some(task_indices.as_array()),
            features: features.as_array(),
            target: target.as_array(),
        };
        run_in_pool(py, || self.0.add_batch(&batch))?.map_err(to_mtl_error)
    }

    /// Advances to the next pass, and returns the (tasks, features) grades after the last one.
    fn finish_pass<'py>(&mut self, py: Python<'py>) -> Option<Bound<'py, PyArray2<f64>>> {
        self.0.finish_pass().map(|grades| grades.into_pyarray(py))
    }
}

/// Returns task weights that are proportional to `mean_grades` and sum to one.
#[pyfunction]
pub fn compute_grey_weights(mean_grades: Vec<f64>) -> Vec<f64> {
    mtl_grey::compute_task_weights(&mean_grades)
}
