//! Bindings of the trainers, and of the refit from sufficient statistics.

use mtl_fuzzy::{
    Auto, DeclaredValue, FitResult, PartialStatistics, ProgressMonitor, RawDataset, TrainingProblem,
};
use numpy::{IntoPyArray, PyReadonlyArray2};
use pyo3::prelude::*;

use crate::arrow::ArrowTable;
use crate::model::{NativeModel, build_encoding_record};
use crate::rows::FeatureBatch;
use crate::schema::{Schema, extract_auto, extract_descent, parse_objective};
use crate::threads::run_with_progress;
use crate::{RecordResult, to_mtl_error};

/// Returns a Python `FitResult`. `report` is `fit_result.report`, converted by the caller.
fn build_fit_record<'py, R>(
    fit_result: FitResult<R>,
    report: Bound<'py, PyAny>,
) -> RecordResult<'py> {
    let py = report.py();
    let model = NativeModel::from(fit_result.model);
    build_record! { py, FitResult(
        core = model,
        row_counts = fit_result.task_row_counts,
        out_of_range_counts = fit_result.out_of_range_counts,
        report = report,
    )}
}

/// Features, targets and optional weights, with each unit's rows in time order.
#[pyclass(frozen, module = "mtl._native")]
pub struct TrainingBatch {
    features: Py<FeatureBatch>,
    targets: ArrowTable,
    weights: Option<ArrowTable>,
    schema: Schema,
    sentinels: Vec<f64>,
    declared_values: Vec<DeclaredValue>,
}

#[pymethods]
impl TrainingBatch {
    #[new]
    #[pyo3(signature = (features, targets, schema, sentinels, real_values, weights=None))]
    fn new(
        features: Py<FeatureBatch>,
        targets: Vec<Bound<'_, PyAny>>,
        #[pyo3(from_py_with = Schema::from_python)] schema: Schema,
        sentinels: Vec<f64>,
        real_values: Vec<(usize, f64)>,
        weights: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        Ok(Self {
            features,
            targets: ArrowTable::from_series(&targets, &[])?,
            weights: weights
                .map(|weights| ArrowTable::from_series(&[weights], &[]))
                .transpose()?,
            schema,
            sentinels,
            declared_values: real_values
                .into_iter()
                .map(|(feature_index, value)| DeclaredValue {
                    feature_index,
                    value,
                })
                .collect(),
        })
    }

    /// Fits a model with the `Auto` trainer. The report is a `ModelSelection`.
    fn fit_auto<'py>(
        &self,
        settings: &Bound<'py, PyAny>,
        objective: &str,
        population_size: Option<usize>,
        seed: u64,
        progress: Option<Py<PyAny>>,
    ) -> RecordResult<'py> {
        let py = settings.py();
        let mut trainer = extract_auto(settings)?;
        trainer.objective = parse_objective(objective)?;
        trainer.population_size = population_size;
        let fit_result = self.run_training(py, progress, |problem, monitor| {
            trainer.fit(problem, seed, monitor)
        })?;
        let selection = &fit_result.report;
        let report = build_record! { py, ModelSelection(
            rules = selection.rule_count,
            strength = selection.prior_strength,
            discount = selection.rows_per_observation,
            outliers = selection.outlier_count,
        )}?;
        build_fit_record(fit_result, report)
    }

    /// Fits a model with the `Descent` trainer. The report has one `EpochRecord` per epoch.
    fn fit_descent<'py>(
        &self,
        settings: &Bound<'py, PyAny>,
        specific_rule_counts: Vec<usize>,
        seed: u64,
        progress: Option<Py<PyAny>>,
    ) -> RecordResult<'py> {
        let py = settings.py();
        let trainer = extract_descent(settings, specific_rule_counts)?;
        let fit_result = self.run_training(py, progress, |problem, monitor| {
            trainer.fit(problem, seed, monitor)
        })?;
        let epoch_records = fit_result.report.iter().map(|epoch| {
            build_record! { py, EpochRecord(
                rmse = &epoch.rmse,
                global_rate = epoch.global_rate,
                task_rates = &epoch.task_rates,
                conflicts = epoch.conflict_fraction,
            )}
        });
        let report = epoch_records
            .collect::<PyResult<Vec<_>>>()?
            .into_pyobject(py)?;
        build_fit_record(fit_result, report)
    }

    /// Refits the tasks of `model` that have rows in this batch. The report is the outlier count.
    fn adapt<'py>(&self, model: &NativeModel, settings: &Bound<'py, PyAny>) -> RecordResult<'py> {
        let py = settings.py();
        let trainer = extract_auto(settings)?;
        let fit_result = self.run_training(py, None, |problem, monitor| {
            model.predictor.model().adapt(
                problem.dataset,
                problem.bounds,
                trainer.has_task_offsets,
                &trainer.hyperparameters,
                monitor,
            )
        })?;
        let outlier_count = fit_result.report.into_pyobject(py)?.into_any();
        build_fit_record(fit_result, outlier_count)
    }

    /// Fits only the feature encoder, and returns its `Encoding`.
    fn fit_encoding<'py>(&self, py: Python<'py>) -> RecordResult<'py> {
        let encoder = self.run_training(py, None, |problem, _| problem.fit_encoder())?;
        build_encoding_record(py, &encoder)
    }
}

impl TrainingBatch {
    /// Borrows the batch as a [`TrainingProblem`], and runs `job` on it with [`run_with_progress`].
    pub fn run_training<T: Send>(
        &self,
        py: Python<'_>,
        progress: Option<Py<PyAny>>,
        job: impl FnOnce(TrainingProblem, &ProgressMonitor) -> mtl_fuzzy::Result<T> + Send,
    ) -> PyResult<T> {
        self.features.get().borrow_rows(py, |rows| {
            let problem = TrainingProblem {
                dataset: RawDataset {
                    rows,
                    targets: &self.targets,
                    weights: self.weights.as_ref().map(|weights| weights as _),
                    unit_count: self.schema.unit_count,
                },
                feature_kinds: &self.schema.feature_kinds,
                sentinels: &self.sentinels,
                declared_values: &self.declared_values,
                bounds: &self.schema.target_bounds,
            };
            run_with_progress(py, progress, |monitor| job(problem, monitor))
        })
    }
}

/// The sufficient statistics for refitting a model's consequents. They are additive across shards.
#[pyclass(module = "mtl._native")]
pub struct SufficientStatistics {
    statistics: mtl_fuzzy::SufficientStatistics,
    model: Py<NativeModel>,
    has_task_offsets: bool,
}

#[pymethods]
impl SufficientStatistics {
    #[new]
    fn new(model: Py<NativeModel>, settings: &Bound<'_, PyAny>) -> PyResult<Self> {
        let Auto {
            has_task_offsets,
            hyperparameters,
            ..
        } = extract_auto(settings)?;
        let statistics =
            mtl_fuzzy::SufficientStatistics::new(model.get().predictor.model(), hyperparameters)
                .map_err(to_mtl_error)?;
        Ok(Self {
            statistics,
            model,
            has_task_offsets,
        })
    }

    /// Accumulates the rows of `batch`, and returns its `ExclusionCounts`.
    fn add<'py>(&mut self, py: Python<'py>, batch: &TrainingBatch) -> RecordResult<'py> {
        let model = self.model.get().predictor.model();
        let statistics = &mut self.statistics;
        let exclusion_counts = batch.run_training(py, None, |problem, monitor| {
            statistics.add_batch(model, problem.dataset, monitor)
        })?;
        build_record! { py, ExclusionCounts(
            out_of_range_counts = exclusion_counts.out_of_range_counts,
            outlier_count = exclusion_counts.outlier_count,
        )}
    }

    /// Returns the accumulated statistics as a picklable `PartialStatistics`.
    fn get_state<'py>(&self, py: Python<'py>) -> RecordResult<'py> {
        let PartialStatistics {
            task_indices,
            values,
        } = py.detach(|| self.statistics.to_partial());
        build_record! { py, PartialStatistics(
            tasks = task_indices,
            values = values.into_pyarray(py),
        )}
    }

    /// Adds the `PartialStatistics` of another shard.
    fn merge(&mut self, state: &Bound<'_, PyAny>) -> PyResult<()> {
        let task_indices: Vec<usize> = state.getattr("tasks")?.extract()?;
        let values: PyReadonlyArray2<f64> = state.getattr("values")?.extract()?;
        let values = values.as_array();
        let statistics = &mut self.statistics;
        state
            .py()
            .detach(|| statistics.merge(&task_indices, values))
            .map_err(to_mtl_error)
    }

    /// Returns the number of accumulated rows of each task.
    fn get_row_counts(&self) -> Vec<usize> {
        self.statistics.task_row_counts()
    }

    /// Returns whether the statistics fit in memory. If not, `solve` refits nothing.
    fn is_solvable(&self) -> bool {
        self.statistics.is_solvable()
    }

    /// Returns the model with its consequents refitted to the accumulated rows.
    ///
    /// `fitted_fraction` is the fraction of those rows that the model was already fitted to.
    fn solve(
        &self,
        py: Python<'_>,
        fitted_fraction: f64,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<NativeModel> {
        let model = self.model.get().predictor.model();
        run_with_progress(py, progress, |monitor| {
            self.statistics
                .solve(model, fitted_fraction, self.has_task_offsets, monitor)
                .map(NativeModel::from)
        })
    }
}
