//! Conversion of the options, diagnostics and output arrays that all prediction calls share.

use mtl_fuzzy::{CellIssue, PredictOptions, PredictionDiagnostics};
use numpy::{Element, PyArray2};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::RecordResult;

/// An owned copy of a Python `PredictionMode`.
pub struct PredictionMode {
    /// The options other than the two slices, which must borrow from the fields below.
    scalar_options: PredictOptions<'static>,
    imputable_features: Vec<bool>,
    quantiles: Vec<f64>,
}

impl PredictionMode {
    pub fn from_python(mode: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = mode.py();
        Ok(Self {
            scalar_options: PredictOptions {
                use_fleet_model: mode.getattr(intern!(py, "use_fleet"))?.extract()?,
                unknown_as_fleet: mode.getattr(intern!(py, "unknown_as_fleet"))?.extract()?,
                interval: mode.getattr(intern!(py, "interval"))?.extract()?,
                ..PredictOptions::default()
            },
            imputable_features: extract_items(mode.getattr(intern!(py, "impute"))?)?,
            quantiles: extract_items(mode.getattr(intern!(py, "quantiles"))?)?,
        })
    }

    pub fn as_options(&self) -> PredictOptions<'_> {
        PredictOptions {
            imputable_features: &self.imputable_features,
            quantiles: &self.quantiles,
            ..self.scalar_options
        }
    }
}

/// Returns the items of `tuple`.
///
/// The tuple is usually empty, and the generic extraction would measurably slow a one-row call.
fn extract_items<'py, T: FromPyObjectOwned<'py>>(tuple: Bound<'py, PyAny>) -> PyResult<Vec<T>> {
    if tuple.is_truthy()? {
        tuple.extract()
    } else {
        Ok(Vec::new())
    }
}

/// Returns a Python `Diagnostics`, or Python's `None` if `diagnostics` is empty.
pub fn build_diagnostics_record<'py>(
    py: Python<'py>,
    diagnostics: &PredictionDiagnostics,
) -> RecordResult<'py> {
    if diagnostics.is_empty() {
        return Ok(py.None().into_bound(py));
    }
    let null_causes = build_dict! { py,
        absurd = diagnostics.count_by_column(CellIssue::OutOfRange),
        missing = diagnostics.count_by_column(CellIssue::Missing),
        unknown = diagnostics.count_by_column(CellIssue::Unknown),
        untrained = diagnostics.count_by_column(CellIssue::Untrained),
    };
    build_record! { py, Diagnostics(
        null_count = diagnostics.null_row_count,
        null_causes = null_causes,
        unknown_row = diagnostics.first_unknown_cell.map(|cell| cell.row_index),
        unknown_column = diagnostics.first_unknown_cell.map(|cell| cell.column_index),
        imputed_count = diagnostics.imputed_row_count,
        imputed_by_column = diagnostics.count_by_column(CellIssue::Imputed),
        extrapolated_by_column = diagnostics.count_by_column(CellIssue::Atypical),
    )}
}

/// Returns an uninitialised array of the shape `(output_count, row_count)`.
///
/// Zeroing it is single-threaded, and would add about 20% to the time of a parallel prediction.
pub fn allocate_output<T: Element>(
    py: Python<'_>,
    output_count: usize,
    row_count: usize,
) -> PyResult<Bound<'_, PyArray2<T>>> {
    static NUMPY_EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let shape = (output_count, row_count);
    let array = NUMPY_EMPTY
        .import(py, "numpy", "empty")?
        .call1((shape, T::get_dtype(py)))?;
    Ok(array.cast_into()?)
}
