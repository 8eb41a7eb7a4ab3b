//! Bindings of gradient surgery, for `mtl.surgery` and `mtl.torch`.

use std::sync::{Mutex, MutexGuard, PoisonError};

use mtl_surgery::{AdaptiveRatesState, CombinerState, GramMatrix, Method, RateSettings, Real};
use numpy::{Element, PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;

use crate::threads::run_in_pool;
use crate::to_mtl_error;

/// Runs `kernel` without the GIL. Small gradients bypass the thread pool, because waking its
/// threads takes longer than the kernel.
fn run_kernel<T: Send>(
    py: Python<'_>,
    parameter_count: usize,
    kernel: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    match mtl_surgery::is_parallel(parameter_count) {
        true => run_in_pool(py, kernel),
        false => Ok(py.detach(kernel)),
    }
}

fn to_gram_matrix(matrix: &PyReadonlyArray2<'_, f64>) -> PyResult<GramMatrix> {
    GramMatrix::from_matrix(matrix.as_array()).map_err(to_mtl_error)
}

/// Returns the names of the surgery methods.
#[pyfunction]
pub fn list_surgery_methods() -> [&'static str; Method::ALL.len()] {
    Method::ALL.map(Method::name)
}

/// One contiguous array per task, all with the same length and dtype.
#[derive(FromPyObject)]
pub enum GradientVectors<'py> {
    Float32(Vec<PyReadonlyArray1<'py, f32>>),
    Float64(Vec<PyReadonlyArray1<'py, f64>>),
}

/// Returns the Gram matrix of gradients that are stored in separate arrays.
#[pyfunction]
pub fn compute_gram_matrix<'py>(
    py: Python<'py>,
    gradients: GradientVectors<'py>,
) -> PyResult<Bound<'py, PyArray2<f64>>> {
    let matrix = match gradients {
        GradientVectors::Float32(arrays) => compute_typed_gram_matrix(py, &arrays),
        GradientVectors::Float64(arrays) => compute_typed_gram_matrix(py, &arrays),
    }?;
    PyArray1::from_slice(py, matrix.as_slice()).reshape([matrix.task_count(); 2])
}

fn compute_typed_gram_matrix<F: Real + Element>(
    py: Python<'_>,
    arrays: &[PyReadonlyArray1<'_, F>],
) -> PyResult<GramMatrix> {
    let gradients = arrays
        .iter()
        .map(|array| array.as_slice())
        .collect::<Result<Vec<_>, _>>()?;
    let parameter_count = gradients.first().map_or(0, |gradient| gradient.len());
    if let Some(task_index) = gradients
        .iter()
        .position(|row| row.len() != parameter_count)
    {
        let length = gradients[task_index].len();
        return Err(to_mtl_error(format!(
            "the gradient of task {task_index} has length {length}, expected {parameter_count}"
        )));
    }
    run_kernel(py, parameter_count, || GramMatrix::from_rows(&gradients))
}

/// A C-contiguous array of shape (tasks, parameters).
#[derive(FromPyObject)]
pub enum GradientMatrix<'py> {
    Float32(PyReadonlyArray2<'py, f32>),
    Float64(PyReadonlyArray2<'py, f64>),
}

/// A [`CombinerState`] as a Python dict. The keys are part of the checkpoint format.
#[derive(IntoPyObject)]
struct CombinerStateDict {
    seed: u64,
    #[pyo3(item("steps"))]
    step_count: u64,
    #[pyo3(item("memory"))]
    task_states: Vec<Vec<f64>>,
}

/// A surgery method with its state.
#[pyclass(frozen, module = "mtl._native")]
pub struct Combiner(Mutex<mtl_surgery::Combiner>);

impl Combiner {
    fn lock_inner(&self) -> MutexGuard<'_, mtl_surgery::Combiner> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run_step(
        &self,
        gram: &GramMatrix,
        task_weights: Option<&[f64]>,
        losses: Option<&[f64]>,
    ) -> PyResult<Vec<f64>> {
        let weights = self
            .lock_inner()
            .compute_weights(gram, task_weights, losses);
        weights.map_err(to_mtl_error)
    }

    fn combine_typed_gradients<F: Real + Element>(
        &self,
        gradients: &PyReadonlyArray2<'_, F>,
        output: &Bound<'_, PyAny>,
        task_weights: Option<&[f64]>,
        losses: Option<&[f64]>,
    ) -> PyResult<()> {
        let (py, matrix) = (gradients.py(), gradients.as_array());
        let mut output_array = output.cast::<PyArray1<F>>()?.try_readwrite()?;
        let output = output_array.as_slice_mut()?;
        if output.len() != matrix.ncols() {
            let (actual, expected) = (output.len(), matrix.ncols());
            let message = format!("output has length {actual}, expected {expected}");
            return Err(to_mtl_error(message));
        }
        let rows: Option<Vec<&[F]>> = matrix.outer_iter().map(|row| row.to_slice()).collect();
        let rows = rows.ok_or_else(|| {
            let strides = matrix.strides();
            to_mtl_error(format!(
                "gradients must have contiguous rows, got element strides {strides:?}"
            ))
        })?;
        run_kernel(py, output.len(), || {
            let weights = self.run_step(&GramMatrix::from_rows(&rows), task_weights, losses)?;
            mtl_surgery::combine_gradients(&rows, &weights, output);
            Ok(())
        })?
    }
}

#[pymethods]
impl Combiner {
    #[new]
    fn new(method: &str, seed: u64) -> PyResult<Self> {
        let method = method.parse().map_err(to_mtl_error)?;
        Ok(Self(Mutex::new(mtl_surgery::Combiner::new(method, seed))))
    }

    /// Runs one step on a Gram matrix, and returns the weight of each gradient.
    fn compute_weights(
        &self,
        gram: PyReadonlyArray2<'_, f64>,
        task_weights: Option<Vec<f64>>,
        losses: Option<Vec<f64>>,
    ) -> PyResult<Vec<f64>> {
        let (py, gram) = (gram.py(), to_gram_matrix(&gram)?);
        py.detach(|| self.run_step(&gram, task_weights.as_deref(), losses.as_deref()))
    }

    /// Runs one step on `gradients`, and writes their weighted sum to `output`.
    fn combine_gradients(
        &self,
        gradients: GradientMatrix<'_>,
        output: &Bound<'_, PyAny>,
        task_weights: Option<Vec<f64>>,
        losses: Option<Vec<f64>>,
    ) -> PyResult<()> {
        let (task_weights, losses) = (task_weights.as_deref(), losses.as_deref());
        match gradients {
            GradientMatrix::Float32(matrix) => {
                self.combine_typed_gradients(&matrix, output, task_weights, losses)
            }
            GradientMatrix::Float64(matrix) => {
                self.combine_typed_gradients(&matrix, output, task_weights, losses)
            }
        }
    }

    /// Records the losses on the last step's batch after that step.
    fn record_losses_after_step(&self, losses: Vec<f64>) -> PyResult<()> {
        let result = self.lock_inner().record_losses_after_step(&losses);
        result.map_err(to_mtl_error)
    }

    /// Returns whether the weights depend on the gradients, and not only on the losses.
    fn compares_gradients(&self) -> bool {
        self.lock_inner().method().compares_gradients()
    }

    /// Returns the seed, the step count and the per-task state as a dict.
    fn get_state(&self) -> CombinerStateDict {
        let state = self.lock_inner().state().clone();
        CombinerStateDict {
            seed: state.seed,
            step_count: state.step_count,
            task_states: state.task_states,
        }
    }

    /// Replaces the state with one that was saved by the same method.
    fn load_state(&self, seed: u64, step_count: u64, task_states: Vec<Vec<f64>>) -> PyResult<()> {
        let state = CombinerState {
            seed,
            step_count,
            task_states,
        };
        self.lock_inner().load_state(state).map_err(to_mtl_error)
    }
}

/// The adaptive learning rates, as multiples of the initial rate.
#[pyclass(module = "mtl._native")]
pub struct AdaptiveRates(mtl_surgery::AdaptiveRates);

/// An [`AdaptiveRatesState`] as a Python dict.
#[derive(FromPyObject, IntoPyObject)]
#[pyo3(from_item_all)]
struct AdaptiveRatesStateDict {
    shared_rate: f64,
    task_rates: Vec<f64>,
    previous_errors: Vec<f64>,
    squared_norm_averages: Vec<f64>,
    squared_norm_sums: Vec<f64>,
    cosine_sum: f64,
    step_count: u64,
}

#[pymethods]
impl AdaptiveRates {
    #[new]
    fn new(task_count: usize, change: f64, smoothing: f64, bounds: (f64, f64)) -> PyResult<Self> {
        let settings = RateSettings {
            change,
            smoothing,
            bounds,
        };
        mtl_surgery::AdaptiveRates::new(task_count, 1.0, settings)
            .map(Self)
            .map_err(to_mtl_error)
    }

    /// Accumulates the statistics of one step's Gram matrix.
    fn record_step(&mut self, gram: PyReadonlyArray2<'_, f64>) -> PyResult<()> {
        self.0
            .record_step(&to_gram_matrix(&gram)?)
            .map_err(to_mtl_error)
    }

    /// Updates the rates at the end of an epoch, from each task's error.
    fn update_rates(&mut self, errors: Vec<f64>) -> PyResult<()> {
        self.0.update_rates(&errors).map_err(to_mtl_error)
    }

    /// Returns the rate factor of the shared parameters, followed by that of each task.
    fn get_factors(&self) -> Vec<f64> {
        [&[self.0.shared_rate()], self.0.task_rates()].concat()
    }

    /// Returns the state to save in a checkpoint.
    fn get_state(&self) -> AdaptiveRatesStateDict {
        let state = self.0.state().clone();
        AdaptiveRatesStateDict {
            shared_rate: state.shared_rate,
            task_rates: state.task_rates,
            previous_errors: state.previous_errors,
            squared_norm_averages: state.squared_norm_averages,
            squared_norm_sums: state.squared_norm_sums,
            cosine_sum: state.cosine_sum,
            step_count: state.step_count,
        }
    }

    /// Replaces the state with one that was saved for the same number of tasks.
    fn load_state(&mut self, state: AdaptiveRatesStateDict) -> PyResult<()> {
        let state = AdaptiveRatesState {
            shared_rate: state.shared_rate,
            task_rates: state.task_rates,
            previous_errors: state.previous_errors,
            squared_norm_averages: state.squared_norm_averages,
            squared_norm_sums: state.squared_norm_sums,
            cosine_sum: state.cosine_sum,
            step_count: state.step_count,
        };
        self.0.load_state(state).map_err(to_mtl_error)
    }
}
