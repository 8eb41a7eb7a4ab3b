//! Detection of sentinel candidates in a single column, outside a fit.

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;

/// Returns an `IsolatedValue` for each repeated value that is far from all other `values`.
#[pyfunction]
pub fn find_isolated_values<'py>(
    py: Python<'py>,
    values: PyReadonlyArray1<f64>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let values = values.as_array();
    let candidates = py.detach(|| mtl_fuzzy::find_isolated_values(values.iter().copied()));
    let records = candidates.iter().map(|candidate| {
        build_record! { py, IsolatedValue(
            value = candidate.value,
            row_count = candidate.row_count,
            gap = candidate.relative_gap,
        )}
    });
    records.collect()
}
