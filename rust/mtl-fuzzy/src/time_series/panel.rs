//! The standardised residuals of one target, grouped by unit and sorted by timestamp.

use std::cmp::Ordering;

use foldhash::HashMap;
use rayon::prelude::*;

use crate::calibration::FittedValue;
use crate::data::iter_target_tasks;
use crate::error::{Result, ensure};
use crate::model::{Model, NORMAL_90_HALF_WIDTH, Objective, ResidualModel, TaskBaseline};
use crate::optim::Hyperparameters;
use crate::predict::LocationScale;

/// The fraction of the typical half-width that is added to each row's half-width. It bounds the
/// standardised residual of a row with very little noise.
const HALF_WIDTH_FLOOR_FRACTION: f64 = 0.3;
/// The ratio of a residual's standard deviation to its half-width, including that addition.
const STD_DEV_PER_HALF_WIDTH: f64 =
    1.0 / (NORMAL_90_HALF_WIDTH * (1.0 + HALF_WIDTH_FLOOR_FRACTION));
/// Standardised residuals are clipped to this magnitude for fitting.
const MAX_STANDARDISED_RESIDUAL: f32 = 6.0;
/// The minimum number of consecutive stopped rows in an outage.
const MIN_OUTAGE_ROW_COUNT: usize = 3;
/// Residuals are summed in fixed point, so that subtracting one exactly reverses its addition.
const FIXED_POINT_SCALE: f32 = (1 << 20) as f32;

/// The timestamps of a batch of rows.
#[derive(Clone, Copy)]
pub struct Timestamps<'a> {
    /// The absolute times, in any unit that is the same in every call, or NaN where unknown.
    pub absolute: &'a [f64],
    /// The local times in the same unit, which determine the time of day and of week.
    pub local: &'a [f64],
}

impl Timestamps<'_> {
    pub(super) fn validate(&self, row_count: usize) -> Result<()> {
        for (name, values) in [("timestamps", self.absolute), ("local times", self.local)] {
            ensure!(
                values.len() == row_count,
                "{name} has {} rows, expected {row_count}",
                values.len(),
            );
        }
        Ok(())
    }
}

/// The outlier filter's classification of a target value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ObservationStatus {
    /// None of the other statuses applies.
    Valid,
    /// The value and the prediction are both at or below the downtime threshold.
    Idle,
    /// The value is at or below the downtime threshold, and far below the prediction.
    Stopped,
    /// The value is one of at least [`MIN_OUTAGE_ROW_COUNT`] consecutive stopped values.
    Outage,
    /// The model's objective excludes the value, although the unit has not stopped.
    Spike,
    /// The value is missing or out of range.
    Missing,
}

/// A row with a timestamp and a non-null prediction.
#[derive(Clone, Copy)]
pub(super) struct Observation {
    pub row_index: u32,
    pub status: ObservationStatus,
    pub timestamp: f64,
    pub local_time: f64,
    /// The uncorrected prediction and half-widths.
    pub estimate: LocationScale,
    /// The target value, or NaN if the status is `Missing`.
    pub actual: f64,
    /// The predicted standard deviation of the residual, in the target's units.
    pub noise_std_dev: f64,
    /// The residual divided by `noise_std_dev`.
    pub standardised_residual: f32,
    /// The z-score of the prediction among the task's predictions.
    pub prediction_z_score: f32,
    /// The standard deviation of the task's predictions, divided by `noise_std_dev`.
    pub signal_to_noise_ratio: f32,
    /// The ratio of `noise_std_dev` to its typical value for the task.
    pub relative_noise: f32,
}

impl Observation {
    /// Returns whether a model with `objective` is fitted to this observation.
    pub fn is_usable(&self, objective: Objective) -> bool {
        match self.status {
            ObservationStatus::Valid | ObservationStatus::Idle => true,
            ObservationStatus::Stopped => objective == Objective::Mean,
            _ => false,
        }
    }

    pub fn has_stopped(&self) -> bool {
        matches!(
            self.status,
            ObservationStatus::Stopped | ObservationStatus::Outage
        )
    }

    pub fn clipped_residual(&self) -> f32 {
        self.standardised_residual
            .clamp(-MAX_STANDARDISED_RESIDUAL, MAX_STANDARDISED_RESIDUAL)
    }

    /// Returns the least-squares weight, which is the relative noise to the power 1.5.
    ///
    /// The exponent is a compromise: 2 would minimise the error in the target's units, and 0 would
    /// give the most efficient estimate.
    pub fn regression_weight(&self) -> f32 {
        let relative_noise = self.relative_noise.min(10.0);
        relative_noise * relative_noise.sqrt()
    }
}

/// The sum of the clipped residuals of the valid and idle units at one timestamp.
#[derive(Clone, Copy, Default)]
pub(super) struct CrossSectionSum {
    fixed_point_sum: i64,
    pub unit_count: i32,
    pub local_time: f64,
}

impl CrossSectionSum {
    /// Adds `observation` if `sign` is 1, and subtracts it if `sign` is -1.
    pub fn add_observation(&mut self, observation: &Observation, sign: i32) {
        if matches!(
            observation.status,
            ObservationStatus::Valid | ObservationStatus::Idle
        ) {
            self.fixed_point_sum +=
                i64::from(sign) * (observation.clipped_residual() * FIXED_POINT_SCALE) as i64;
            self.unit_count += sign;
        }
    }

    /// Returns the mean residual, or NaN if there are no units.
    pub fn mean(&self) -> f32 {
        self.fixed_point_sum as f32 / (FIXED_POINT_SCALE * self.unit_count as f32)
    }
}

/// One timestamp with the sum of its residuals.
#[derive(Clone, Copy)]
pub(super) struct CrossSection {
    pub timestamp: f64,
    pub sum: CrossSectionSum,
}

/// The observations of one target.
pub(super) struct ResidualPanel {
    pub target_index: usize,
    target_count: usize,
    pub objective: Objective,
    /// The number of rows that are equivalent to one independent observation.
    pub rows_per_observation: f32,
    /// Each unit's observations in time order. Of several with the same timestamp, only the first
    /// is a covariate of other units.
    pub series: Vec<Vec<Observation>>,
    /// The sums over all units, keyed by the bits of the timestamp.
    pub cross_section_sums: HashMap<u64, CrossSectionSum>,
}

impl ResidualPanel {
    /// Builds the panel of `target_index`.
    ///
    /// `estimates` has each row's targets in row-major order. `actual_values` has each row's value
    /// of `target_index`, and without it every observation is missing.
    pub fn new(
        model: &Model,
        residual_model: &ResidualModel,
        target_index: usize,
        estimates: &[LocationScale],
        actual_values: Option<&[f64]>,
        timestamps: Timestamps,
        hyperparameters: &Hyperparameters,
    ) -> Self {
        let target_count = model.network.target_count();
        let task_count = residual_model.task_baselines.len();
        let mut row_indices_by_unit = vec![Vec::new(); task_count / target_count];
        for (row_index, estimate) in
            iter_target_tasks(estimates, target_index, target_count).enumerate()
        {
            let task_index = estimate.task_index as usize;
            if task_index < task_count
                && (estimate.prediction + timestamps.absolute[row_index]).is_finite()
            {
                row_indices_by_unit[task_index / target_count].push(row_index);
            }
        }
        let series =
            row_indices_by_unit
                .into_par_iter()
                .enumerate()
                .map(|(unit_index, row_indices)| {
                    let task_index = unit_index * target_count + target_index;
                    let TaskBaseline {
                        noise_factor,
                        prediction_mean,
                        prediction_std_dev,
                    } = residual_model.task_baselines[task_index];
                    let typical_half_width = noise_factor
                        * model.scales[task_index].std_dev
                        * f64::from(residual_model.typical_half_widths[target_index]);
                    // This ratio reverses any coverage tracking since the task's baseline was set.
                    let baseline_ratio =
                        noise_factor / f64::from(model.intervals.noise_factors[task_index]);
                    let observations = row_indices.into_iter().filter_map(|row_index| {
                        let estimate = estimates[row_index * target_count + target_index];
                        let noise_std_dev = STD_DEV_PER_HALF_WIDTH
                            * (baseline_ratio * estimate.mean_half_width()
                                + HALF_WIDTH_FLOOR_FRACTION * typical_half_width);
                        let value = actual_values.map_or(f64::NAN, |values| values[row_index]);
                        let status = classify_value(model, hyperparameters, &estimate, value);
                        let actual = match status {
                            ObservationStatus::Missing => f64::NAN,
                            _ => value,
                        };
                        let residual = actual - estimate.prediction;
                        let centred_prediction = estimate.prediction - prediction_mean;
                        (noise_std_dev > 0.0 && noise_std_dev.is_finite()).then(|| Observation {
                            row_index: row_index as u32,
                            status,
                            // Adding 0 turns -0 into 0, because timestamps are keyed by their bits.
                            timestamp: timestamps.absolute[row_index] + 0.0,
                            local_time: timestamps.local[row_index],
                            estimate,
                            actual,
                            noise_std_dev,
                            standardised_residual: (residual / noise_std_dev).clamp(-1e4, 1e4)
                                as f32,
                            prediction_z_score: (centred_prediction / prediction_std_dev)
                                .clamp(-1e3, 1e3)
                                as f32,
                            signal_to_noise_ratio: (prediction_std_dev / noise_std_dev).min(1e4)
                                as f32,
                            relative_noise: (NORMAL_90_HALF_WIDTH * noise_std_dev
                                / typical_half_width)
                                as f32,
                        })
                    });
                    let mut observations: Vec<_> = observations.collect();
                    sort_observations(&mut observations);
                    mark_outages(&mut observations);
                    observations
                });
        let series: Vec<_> = series.collect();
        let mut cross_section_sums = HashMap::<_, CrossSectionSum>::default();
        for observation in series
            .iter()
            .flat_map(|observations| iter_first_per_timestamp(observations))
        {
            let sum = cross_section_sums
                .entry(observation.timestamp.to_bits())
                .or_default();
            sum.add_observation(observation, 1);
            sum.local_time = observation.local_time;
        }
        let outlier_filter = model.outlier_filter.as_ref();
        let variance_components = model.variance_components.as_ref();
        Self {
            target_index,
            target_count,
            objective: outlier_filter.map_or(Objective::Mean, |filter| filter.objective),
            rows_per_observation: variance_components.map_or(2.0, |components| {
                components.rows_per_observation(target_index).max(1.0)
            }),
            series,
            cross_section_sums,
        }
    }

    pub fn task_index(&self, unit_index: usize) -> usize {
        unit_index * self.target_count + self.target_index
    }

    /// Returns the usable observations of `unit_index`, at most one for each timestamp.
    pub fn iter_usable(&self, unit_index: usize) -> impl Iterator<Item = &Observation> {
        iter_first_per_timestamp(&self.series[unit_index])
            .filter(|observation| observation.is_usable(self.objective))
    }

    /// Returns the cross-sections with at least one valid or idle unit, in time order.
    pub fn collect_cross_sections(&self) -> Vec<CrossSection> {
        let mut cross_sections: Vec<_> = self
            .cross_section_sums
            .iter()
            .filter(|(_, sum)| sum.unit_count > 0)
            .map(|(&bits, &sum)| CrossSection {
                timestamp: f64::from_bits(bits),
                sum,
            })
            .collect();
        cross_sections.sort_unstable_by(|left, right| left.timestamp.total_cmp(&right.timestamp));
        cross_sections
    }

    /// Returns a stride through each series that selects at most about `max_count` observations.
    pub fn compute_stride(&self, max_count: usize) -> usize {
        let observation_count: usize = self.series.iter().map(Vec::len).sum();
        // A stride that is coprime to 24 and 168 samples every hour of the day and of the week.
        let is_coprime = |stride: &usize| {
            [2, 3, 7]
                .iter()
                .all(|&factor| !stride.is_multiple_of(factor))
        };
        (observation_count / max_count + 1..)
            .find(is_coprime)
            .unwrap_or(1)
    }
}

fn iter_first_per_timestamp(series: &[Observation]) -> impl Iterator<Item = &Observation> {
    series
        .chunk_by(|left, right| left.timestamp == right.timestamp)
        .map(|duplicates| &duplicates[0])
}

/// Advances `cursor` past earlier observations, and returns the first one at `timestamp`, if any.
pub(super) fn seek_timestamp<'a>(
    cursor: &mut &'a [Observation],
    timestamp: f64,
) -> Option<&'a Observation> {
    // Exponential search is fastest here, because the match is usually the next observation.
    let is_earlier = |observation: &Observation| observation.timestamp < timestamp;
    let mut search_len = 1;
    while cursor.get(search_len).is_some_and(is_earlier) {
        search_len *= 2;
    }
    let candidates = &cursor[..cursor.len().min(search_len)];
    *cursor = &cursor[candidates.partition_point(is_earlier)..];
    cursor
        .first()
        .filter(|observation| observation.timestamp == timestamp)
}

/// Sorts by timestamp and then by value, so that the result does not depend on the row order.
fn sort_observations(observations: &mut [Observation]) {
    let build_sort_key = |observation: &Observation| {
        [
            observation.timestamp,
            observation.actual.abs(),
            observation.actual,
            observation.estimate.prediction,
        ]
    };
    if !observations.is_sorted_by(|left, right| left.timestamp < right.timestamp) {
        observations.sort_unstable_by(|left, right| {
            let key_pairs = build_sort_key(left).into_iter().zip(build_sort_key(right));
            key_pairs.fold(Ordering::Equal, |ordering, (left, right)| {
                ordering.then(left.total_cmp(&right))
            })
        });
    }
}

/// Changes the status of each long enough run of stopped observations to `Outage`.
fn mark_outages(observations: &mut [Observation]) {
    // Idle and missing rows do not interrupt a run, because they do not show that the unit runs.
    let is_inactive = |observation: &Observation| {
        matches!(
            observation.status,
            ObservationStatus::Stopped | ObservationStatus::Idle | ObservationStatus::Missing
        )
    };
    for run in observations.chunk_by_mut(|left, right| is_inactive(left) && is_inactive(right)) {
        let stopped_count = run
            .iter()
            .filter(|observation| observation.has_stopped())
            .count();
        if stopped_count >= MIN_OUTAGE_ROW_COUNT {
            run.iter_mut()
                .filter(|observation| observation.has_stopped())
                .for_each(|observation| observation.status = ObservationStatus::Outage);
        }
    }
}

fn classify_value(
    model: &Model,
    hyperparameters: &Hyperparameters,
    estimate: &LocationScale,
    value: f64,
) -> ObservationStatus {
    if value.is_nan() || value.abs() >= 1e150 || model.encoder.sentinels.contains(&value) {
        return ObservationStatus::Missing;
    }
    let Some(filter) = &model.outlier_filter else {
        return ObservationStatus::Valid;
    };
    let task_index = estimate.task_index as usize;
    let scale = &model.scales[task_index];
    let bounds = &filter.bounds[task_index];
    let prediction = scale.standardise(estimate.prediction);
    let fitted_value = FittedValue {
        prediction,
        residual: scale.standardise(value) - prediction,
    };
    let noise_factor = model.intervals.noise_factors[task_index].max(1.0);
    if bounds.is_out_of_range(value) {
        ObservationStatus::Missing
    } else if filter.is_downtime(
        task_index,
        value,
        fitted_value,
        noise_factor,
        hyperparameters,
    ) {
        ObservationStatus::Stopped
    } else if filter.is_outlier(
        task_index,
        value,
        fitted_value,
        noise_factor,
        hyperparameters,
    ) {
        ObservationStatus::Spike
    } else if value.max(estimate.prediction) <= bounds.downtime_threshold {
        ObservationStatus::Idle
    } else {
        ObservationStatus::Valid
    }
}
