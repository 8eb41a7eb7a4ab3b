//! The extension module `mtl._native`. This is the only crate that depends on Python.

/// Builds a Python dict from `key = value` pairs. The keys are interned.
macro_rules! build_dict {
    ($py:expr, $($key:ident = $value:expr),* $(,)?) => {{
        let dict = pyo3::types::PyDict::new($py);
        $(dict.set_item(pyo3::intern!($py, stringify!($key)), $value)?;)*
        dict
    }};
}

/// Instantiates a record class of `mtl.tabular.schema` with keyword arguments.
macro_rules! build_record {
    ($py:expr, $class:ident($($fields:tt)*)) => {{
        static CLASS: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        let class = CLASS.import($py, "mtl.tabular.schema", stringify!($class))?;
        class.call((), Some(&build_dict!($py, $($fields)*)))
    }};
}

mod arrow;
mod fit;
mod grey;
mod labels;
mod model;
mod prediction;
mod rows;
mod schema;
mod sentinels;
mod surgery;
mod threads;
mod time_series;

use pyo3::prelude::*;

pyo3::import_exception!(mtl.errors, MtlError);

/// The return type of `build_record!`.
type RecordResult<'py> = PyResult<Bound<'py, PyAny>>;

/// Converts an error or a message to `MtlError`, the package's public exception type.
fn to_mtl_error(error: impl std::fmt::Display) -> PyErr {
    MtlError::new_err(error.to_string())
}

// The `threads` module relies on the GIL to prevent a fork while its mutex is locked.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::fit::{SufficientStatistics, TrainingBatch};
    #[pymodule_export]
    use crate::grey::{GreyAnalysis, compute_grey_weights};
    #[pymodule_export]
    use crate::labels::LabelIndex;
    #[pymodule_export]
    use crate::model::NativeModel;
    #[pymodule_export]
    use crate::rows::FeatureBatch;
    #[pymodule_export]
    use crate::sentinels::find_isolated_values;
    #[pymodule_export]
    use crate::surgery::{AdaptiveRates, Combiner, compute_gram_matrix, list_surgery_methods};
    #[pymodule_export]
    use crate::threads::{set_threads, threads};
    #[pymodule_export]
    use crate::time_series::{
        compute_ewma, estimate_sampling_interval, fit_residual_model, get_ewma_state_size,
        predict_with_correction, predict_with_ewma, update_model,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const CONVENTIONAL_SENTINELS: [f64; mtl_fuzzy::CONVENTIONAL_SENTINELS.len()] =
        mtl_fuzzy::CONVENTIONAL_SENTINELS;

    /// Returns the name of the instruction set that the SIMD kernels use on this processor.
    #[pyfunction]
    fn get_instruction_set() -> &'static str {
        mtl_fuzzy::detect_instruction_set()
    }
}
