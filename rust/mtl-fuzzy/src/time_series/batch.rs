//! A batch of timestamped rows, with their target values and a model's predictions.

use super::panel::{ResidualPanel, Timestamps};
use super::time_order::estimate_sampling_interval;
use crate::data::{
    ColumnSource, MeanStd, RawDataset, compute_mean, compute_mean_std, iter_target_tasks,
    read_all_columns,
};
use crate::error::{Result, ensure};
use crate::model::{MAX_NEIGHBOURS, Model, ResidualModel, TaskBaseline, TimeGrid};
use crate::optim::Hyperparameters;
use crate::predict::{LocationScale, PredictOptions, Predictor};

/// A unit is allowed one neighbour for this many of its rows.
const ROWS_PER_NEIGHBOUR: f64 = 20.0;
const MAX_DAILY_SLOT_COUNT: f64 = 48.0;
const MAX_WEEKLY_SLOT_COUNT: f64 = 168.0;

/// A dataset with the timestamps of its rows.
#[derive(Clone, Copy)]
pub struct TimeSeriesDataset<'a> {
    /// The rows and their targets.
    pub dataset: RawDataset<'a>,
    /// The timestamps of the rows.
    pub timestamps: Timestamps<'a>,
}

/// The predictions and target values from which residual panels are built.
pub(super) struct ResidualBatch<'a> {
    model: &'a Model,
    /// One estimate for each row and target, in row-major order.
    pub estimates: Vec<LocationScale>,
    /// The observed values, with one column for each target.
    pub target_columns: Vec<Vec<f64>>,
    timestamps: Timestamps<'a>,
    hyperparameters: &'a Hyperparameters,
}

/// Validates that `targets` has `row_count` rows and `target_count` columns.
pub(super) fn validate_target_shape(
    targets: &dyn ColumnSource,
    row_count: usize,
    target_count: usize,
) -> Result<()> {
    let shape = targets.shape();
    ensure!(
        shape == (row_count, target_count),
        "targets has shape {shape:?}, expected ({row_count}, {target_count})",
    );
    Ok(())
}

impl<'a> ResidualBatch<'a> {
    /// Predicts every row of the dataset, and imputes any missing features.
    pub fn new(
        predictor: &'a Predictor,
        TimeSeriesDataset {
            dataset,
            timestamps,
        }: TimeSeriesDataset<'a>,
        hyperparameters: &'a Hyperparameters,
    ) -> Result<Self> {
        let model = predictor.model();
        let (row_count, _) = dataset.rows.features.shape();
        validate_target_shape(dataset.targets, row_count, model.network.target_count())?;
        timestamps.validate(row_count)?;
        let options = PredictOptions {
            imputable_features: &vec![true; model.encoder.features.len()],
            ..PredictOptions::default()
        };
        Ok(Self {
            model,
            estimates: predictor
                .predict_location_scale(dataset.rows, options)?
                .estimates,
            target_columns: read_all_columns(dataset.targets),
            timestamps,
            hyperparameters,
        })
    }

    pub fn build_panel(
        &self,
        residual_model: &ResidualModel,
        target_index: usize,
    ) -> ResidualPanel {
        ResidualPanel::new(
            self.model,
            residual_model,
            target_index,
            &self.estimates,
            Some(&self.target_columns[target_index]),
            self.timestamps,
            self.hyperparameters,
        )
    }

    /// Returns the model's sampling interval, or else an estimate if any unit has two timestamps.
    pub fn resolve_sampling_interval(&self) -> Option<f64> {
        if let Some(residual_model) = &self.model.residual_model {
            return Some(residual_model.sampling_interval());
        }
        let network = &self.model.network;
        let unit_indices: Vec<_> = iter_target_tasks(&self.estimates, 0, network.target_count())
            .map(|estimate| estimate.task_index / network.target_count() as u32)
            .collect();
        estimate_sampling_interval(
            &unit_indices,
            self.timestamps.absolute,
            network.unit_count(),
        )
    }

    /// Returns a copy of the model's residual model, or a new one, with an entry for every task.
    pub fn prepare_residual_model(&self, sampling_interval: f64, day_length: f64) -> ResidualModel {
        let model = self.model;
        let mut task_predictions = vec![Vec::new(); model.network.task_count()];
        for estimate in &self.estimates {
            if estimate.prediction.is_finite()
                && let Some(predictions) = task_predictions.get_mut(estimate.task_index as usize)
            {
                predictions.push(estimate.prediction);
            }
        }
        let row_counts = task_predictions.iter().map(Vec::len);
        let mean_row_count = compute_mean(row_counts.map(|count| count as f64));
        let mut residual_model = model.residual_model.clone().unwrap_or_else(|| {
            self.create_residual_model(sampling_interval, day_length, mean_row_count)
        });
        let past_counts = residual_model.neighbours.observation_counts.column(0);
        let total_row_count = f64::from(past_counts.mean().unwrap_or(0.0)) + mean_row_count;
        let neighbour_count = ((total_row_count / ROWS_PER_NEIGHBOUR) as usize)
            .min(MAX_NEIGHBOURS)
            .min(model.network.unit_count() - 1);
        residual_model.resize(task_predictions.len(), neighbour_count);

        for (task_index, predictions) in task_predictions.iter().enumerate() {
            if residual_model.task_baselines[task_index].noise_factor == 0.0
                && !predictions.is_empty()
            {
                let noise_factor = model.intervals.noise_factors[task_index].max(1e-3);
                let MeanStd { mean, std_dev } = compute_mean_std(predictions.iter().copied());
                // A short series underestimates the variation of the predictions.
                let min_fraction = if predictions.len() < 500 { 0.7 } else { 0.1 };
                let min_std_dev = model.scales[task_index].std_dev * min_fraction;
                residual_model.task_baselines[task_index] = TaskBaseline {
                    noise_factor: noise_factor.into(),
                    prediction_mean: mean,
                    prediction_std_dev: std_dev.max(min_std_dev).max(1e-150),
                };
                residual_model.neighbours.intervals.noise_factors[task_index] = noise_factor;
                residual_model.forecast.intervals.noise_factors[task_index] = noise_factor;
            }
        }
        residual_model
    }

    /// Returns a residual model without tasks, with the cycles that `mean_row_count` rows support.
    fn create_residual_model(
        &self,
        sampling_interval: f64,
        day_length: f64,
        mean_row_count: f64,
    ) -> ResidualModel {
        // A cycle is modelled if it has several slots, and a unit has at least two rows per slot.
        let count_slots = |period: f64, max_slot_count: f64| {
            let slot_count = (period / sampling_interval).round().min(max_slot_count);
            if slot_count > 1.0 && mean_row_count >= 2.0 * slot_count {
                slot_count
            } else {
                0.0
            }
        };
        let time_grid = TimeGrid {
            sampling_interval,
            day_length,
            daily_slot_count: count_slots(day_length, MAX_DAILY_SLOT_COUNT),
            weekly_slot_count: count_slots(7.0 * day_length, MAX_WEEKLY_SLOT_COUNT),
        };
        let typical_half_widths = (0..self.model.network.target_count())
            .map(|target_index| self.compute_typical_half_width(target_index))
            .collect();
        ResidualModel::empty(time_grid, typical_half_widths)
    }

    /// Returns the mean standardised half-width of `target_index` at a noise factor of 1.
    fn compute_typical_half_width(&self, target_index: usize) -> f32 {
        let model = self.model;
        let half_widths =
            iter_target_tasks(&self.estimates, target_index, model.network.target_count())
                .filter(|estimate| estimate.prediction.is_finite())
                .map(|estimate| {
                    let task_index = estimate.task_index as usize;
                    estimate.mean_half_width()
                        / (f64::from(model.intervals.noise_factors[task_index])
                            * model.scales[task_index].std_dev)
                })
                .filter(|half_width| half_width.is_finite());
        compute_mean(half_widths).clamp(1e-6, 1e6) as f32
    }
}
