//! Fitting of the residual model, and calibration of its corrected intervals.

use super::adaptive_conformal::TRACKED_COVERAGE;
use super::batch::{ResidualBatch, TimeSeriesDataset};
use super::correction::apply_corrections;
use super::direct_forecast::{DirectForecaster, Hindcast};
use super::panel::ResidualPanel;
use crate::error::Result;
use crate::model::{FORECAST_HORIZONS, Model, ResidualModel};
use crate::optim::Hyperparameters;
use crate::predict::Predictor;

/// The approximate size of the subsample on which corrected intervals are calibrated.
const CALIBRATION_SAMPLE_COUNT: usize = 6000;
/// The longest horizon on which forecast intervals are calibrated, in sampling intervals.
const MAX_CALIBRATION_HORIZON: f64 = 48.0;

impl Predictor {
    /// Returns the model with a residual model that is fitted to its training rows in `dataset`.
    ///
    /// The model is unchanged if no unit has two distinct timestamps. `day_length` is in the
    /// timestamps' unit, or is 0 if the timestamps are only counters.
    pub fn fit_residual_model(
        &self,
        dataset: TimeSeriesDataset,
        day_length: f64,
        hyperparameters: &Hyperparameters,
    ) -> Result<Model> {
        let batch = ResidualBatch::new(self, dataset, hyperparameters)?;
        let mut model = self.model().clone();
        if let Some(sampling_interval) = batch.resolve_sampling_interval() {
            let mut residual_model = batch.prepare_residual_model(sampling_interval, day_length);
            for target_index in 0..model.network.target_count() {
                let panel = batch.build_panel(&residual_model, target_index);
                residual_model.fit_panel(&model, &panel);
                residual_model.advance_smoothers(&panel);
            }
            model.residual_model = Some(residual_model);
        }
        model.validate()?;
        Ok(model)
    }
}

impl ResidualModel {
    /// Updates the neighbour and forecast models, and their intervals, with one target's `panel`.
    pub(super) fn fit_panel(&mut self, model: &Model, panel: &ResidualPanel) {
        let target_index = panel.target_index;
        let hindcasts = self.generate_hindcasts(panel);
        self.neighbours.fit_panel(panel);
        self.accumulate_hindcasts(panel, &hindcasts);
        let held_out_threshold = model
            .intervals
            .compute_threshold(target_index, TRACKED_COVERAGE);
        if self.neighbours.intervals.needs_calibration(target_index) {
            self.calibrate_neighbour_intervals(model, panel, held_out_threshold);
        }
        if self.forecast.intervals.needs_calibration(target_index) {
            self.calibrate_forecast_intervals(model, target_index, &hindcasts, held_out_threshold);
        }
    }

    fn calibrate_neighbour_intervals(
        &mut self,
        model: &Model,
        panel: &ResidualPanel,
        held_out_threshold: f64,
    ) {
        let stride = panel.compute_stride(CALIBRATION_SAMPLE_COUNT);
        let unit_corrections = self.neighbours.compute_corrections(panel, stride);
        let intervals = &mut self.neighbours.intervals;
        let mut rows = Vec::new();
        for (series, corrections) in panel.series.iter().zip(unit_corrections) {
            let subsample = series.iter().step_by(stride);
            rows.extend(apply_corrections(model, intervals, subsample, corrections));
        }
        intervals.recalibrate_scores(panel.target_index, held_out_threshold, &rows);
    }

    fn calibrate_forecast_intervals(
        &mut self,
        model: &Model,
        target_index: usize,
        hindcasts: &[Hindcast],
        held_out_threshold: f64,
    ) {
        let forecaster = DirectForecaster::new(self, target_index);
        let intervals = &mut self.forecast.intervals;
        let eligible_hindcasts = hindcasts.iter().filter(|hindcast| {
            FORECAST_HORIZONS[hindcast.horizon_index] <= MAX_CALIBRATION_HORIZON
        });
        let stride = (eligible_hindcasts.clone().count() / CALIBRATION_SAMPLE_COUNT) | 1;
        let rows: Vec<_> = eligible_hindcasts
            .step_by(stride)
            .map(|hindcast| {
                forecaster
                    .predict_horizon(hindcast.horizon_index, &hindcast.regressors)
                    .correct_observation(model, intervals, hindcast.observation)
            })
            .collect();
        intervals.recalibrate_scores(target_index, held_out_threshold, &rows);
    }
}
