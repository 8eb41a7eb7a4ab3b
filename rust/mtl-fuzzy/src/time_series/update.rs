//! Online updates. Each new row is first predicted, to measure coverage, and then fitted.

use super::adaptive_conformal::{CoverageCounts, CoverageTracker, TRACKED_COVERAGE};
use super::batch::{ResidualBatch, TimeSeriesDataset};
use super::correction::{PredictedObservation, apply_corrections};
use super::panel::{ObservationStatus, ResidualPanel};
use crate::data::{TargetBounds, compute_mean, compute_median};
use crate::error::{Result, ensure};
use crate::linear::ForgettingSchedule;
use crate::model::{Model, ResidualModel};
use crate::optim::Hyperparameters;
use crate::predict::Predictor;

/// The result of [`Predictor::update`].
pub struct UpdateResult {
    /// The updated model.
    pub predictor: Predictor,
    /// The number of out-of-range values of each feature.
    pub out_of_range_counts: Vec<usize>,
    /// The number of target values that were excluded as outages or by the objective.
    pub outlier_count: usize,
}

impl Predictor {
    /// Returns the model after an update with the later rows in `dataset`.
    ///
    /// `day_length` is in the timestamps' unit, or is 0 if the timestamps are only counters.
    /// `past_row_counts` has the number of earlier rows of each task, and omits the tasks that were
    /// just added. Without `has_task_offsets`, only the shared consequents change.
    pub fn update(
        &self,
        dataset: TimeSeriesDataset,
        day_length: f64,
        past_row_counts: &[usize],
        bounds: &[TargetBounds],
        has_task_offsets: bool,
        hyperparameters: &Hyperparameters,
    ) -> Result<UpdateResult> {
        let (batch, old) = (
            ResidualBatch::new(self, dataset, hyperparameters)?,
            self.model(),
        );
        let (targets, mut model) = (old.network.target_count(), old.clone());
        ensure!(
            bounds.len() == targets,
            "bounds has {} entries, expected {targets}",
            bounds.len(),
        );
        let task_count = old.network.task_count();
        ensure!(
            (1..=task_count).contains(&past_row_counts.len())
                && past_row_counts.len().is_multiple_of(targets),
            "past_row_counts has {} entries, expected a multiple of {targets} from {targets} to \
             {task_count}",
            past_row_counts.len(),
        );
        // One row a unit shows no step. A description is then only used to judge those rows.
        let step = batch.resolve_sampling_interval();
        let mut residuals =
            batch.prepare_residual_model(step.unwrap_or(day_length.max(1.0)), day_length);

        let (mut set_aside, mut outliers) = (vec![true; batch.estimates.len()], 0);
        for target in 0..targets {
            let panel = batch.build_panel(&residuals, target);
            residuals.track(
                old,
                &mut model,
                &panel,
                past_row_counts.len() / targets,
                hyperparameters,
            );
            residuals.fit_panel(old, &panel);
            for point in panel.series.iter().flatten() {
                let (row, is_usable) = (point.row_index as usize, point.is_usable(panel.objective));
                let has_value = point.status != ObservationStatus::Missing
                    || batch.target_columns[target][row].is_finite();
                set_aside[row * targets + target] = !is_usable;
                outliers += usize::from(has_value && !is_usable);
            }
        }
        let fading = ForgettingSchedule {
            past_row_counts,
            half_life: half_life(past_row_counts, residuals.rows_per_day(), hyperparameters),
        };
        let is_set_aside =
            |task: usize, row: u32| set_aside[row as usize * targets + task % targets];
        let absurd = model.update_consequents(
            dataset.dataset,
            bounds,
            is_set_aside,
            fading,
            has_task_offsets,
            hyperparameters,
        )?;
        model.validate()?;

        let mut predictor = Predictor::new(model);
        if step.is_some() {
            // The means are of what the new lines leave, or a forecast would mend that part twice.
            let batch = ResidualBatch::new(&predictor, dataset, hyperparameters)?;
            (0..targets).for_each(|target| {
                residuals.advance_smoothers(&batch.build_panel(&residuals, target))
            });
            predictor.set_residual_model(residuals)?;
        }
        Ok(UpdateResult {
            predictor,
            out_of_range_counts: absurd,
            outlier_count: outliers,
        })
    }
}

/// Returns the half-life of a row's weight for a unit's intercept, in rows.
fn half_life(past_row_counts: &[usize], rows_a_day: f64, hyperparameters: &Hyperparameters) -> f32 {
    let days = f64::from(hyperparameters.half_life_days) * rows_a_day;
    let quarter = compute_median(past_row_counts.iter().map(|&rows| rows as f64)) / 4.0;
    days.min(quarter)
        .max(hyperparameters.min_half_life_rows.into()) as f32
}

impl ResidualModel {
    /// Moves each kind of interval of the first `known` units by how it did on the panel.
    fn track(
        &mut self,
        old: &Model,
        new: &mut Model,
        panel: &ResidualPanel,
        known: usize,
        hyperparameters: &Hyperparameters,
    ) {
        let (tracker, series) = (
            CoverageTracker::new(self.rows_per_day(), hyperparameters),
            &panel.series[..known],
        );
        let plain_cuts =
            old.intervals
                .compute_score_quantiles(panel.target_index, Some(TRACKED_COVERAGE), &[]);
        let plain = series.iter().map(|points| {
            let rows = points.iter().map(PredictedObservation::without_correction);
            CoverageCounts::new(rows, &plain_cuts)
        });
        let factors = &mut new.intervals.noise_factors;
        tracker.update_noise_factors(factors, panel, plain.collect());

        // A unit that the model has yet to meet is as noisy as the others have become.
        let changes = (0..known).map(|unit| panel.task_index(unit)).map(|task| {
            let change = factors[task] / old.intervals.noise_factors[task].max(1e-6);
            f64::from(change).max(1e-6).ln()
        });
        let change = compute_mean(changes).exp() as f32;
        factors[old.network.task_count() + panel.target_index] *= change;

        let (by_peers, by_trends) = (
            self.neighbours.compute_corrections(panel, 1),
            self.compute_forecasts(panel),
        );
        for (widths, corrections) in [
            (&mut self.neighbours.intervals, by_peers),
            (&mut self.forecast.intervals, by_trends),
        ] {
            let cuts =
                widths.compute_score_quantiles(panel.target_index, Some(TRACKED_COVERAGE), &[]);
            let cuts = cuts.as_ref().unwrap_or(&plain_cuts);
            let each = series.iter().zip(corrections).map(|(points, corrections)| {
                CoverageCounts::new(apply_corrections(old, widths, points, corrections), cuts)
            });
            let each = each.collect();
            tracker.update_noise_factors(&mut widths.noise_factors, panel, each);
        }
    }
}
