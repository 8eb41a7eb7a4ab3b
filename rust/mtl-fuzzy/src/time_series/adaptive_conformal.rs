//! Calibration of the corrected intervals, and online adjustment of interval widths.
//!
//! The adjustment is quantile tracking (Gibbs and Candès, 2021): the logarithm of a width moves in
//! proportion to the observed miss rate minus the nominal one. The long-run miss rate then
//! converges to the nominal rate under any drift.

use ndarray::Array1;

use super::correction::PredictedObservation;
use super::panel::{ObservationStatus, ResidualPanel};
use crate::calibration::compute_score_table;
use crate::data::compute_quantile;
use crate::model::{CorrectedIntervals, compute_signed_quantile};
use crate::optim::Hyperparameters;
use crate::predict::LocationScale;

/// The coverage that is tracked. The widths of other levels stay proportional to its width.
pub(super) const TRACKED_COVERAGE: f64 = 0.9;
/// A score table with fewer scores than this is not used.
const MIN_SCORE_COUNT: f64 = 20.0;
/// A score table with fewer scores than this is replaced when a larger batch arrives.
const SUFFICIENT_SCORE_COUNT: f64 = 500.0;
const MIN_NOISE_FACTOR: f32 = 0.01;
const MAX_NOISE_FACTOR: f32 = 1e4;
/// The cap on the total weight of idle rows, as a multiple of the number of running rows.
const MAX_IDLE_RATIO: f64 = 1.5;

/// Returns the residual of `actual`, divided by the half-width of its tail.
fn compute_signed_score(estimate: &LocationScale, actual: f64) -> f64 {
    let residual = actual - estimate.prediction;
    (residual / estimate.half_widths[usize::from(residual > 0.0)].max(1e-300)).clamp(-1e6, 1e6)
}

impl CorrectedIntervals {
    /// Returns the signed scores of the bounds of an equal-tailed `interval`, and of `quantiles`.
    ///
    /// The result is `None` if `target_index` has fewer than [`MIN_SCORE_COUNT`] scores.
    pub(super) fn compute_score_quantiles(
        &self,
        target_index: usize,
        interval: Option<f64>,
        quantiles: &[f64],
    ) -> Option<Vec<f64>> {
        let score_count = self.score_counts[target_index];
        let find_score = |level: f64| {
            compute_signed_quantile(self.signed_scores.row(target_index), score_count, level)
        };
        let bounds = interval.map(|coverage| {
            [
                find_score(0.5 - coverage / 2.0).min(0.0),
                find_score(0.5 + coverage / 2.0).max(0.0),
            ]
        });
        let quantile_scores = quantiles.iter().map(|&level| find_score(level));
        (score_count >= MIN_SCORE_COUNT).then(|| {
            bounds
                .into_iter()
                .flatten()
                .chain(quantile_scores)
                .collect()
        })
    }

    pub(super) fn needs_calibration(&self, target_index: usize) -> bool {
        self.score_counts[target_index] < SUFFICIENT_SCORE_COUNT
    }

    /// Replaces the score table of `target_index`, if `rows` provides more scores than it has.
    ///
    /// The rows may be training rows, whose scores are optimistic. They are therefore inflated by
    /// the ratio of `held_out_threshold` to the same quantile of their uncorrected scores.
    pub(super) fn recalibrate_scores(
        &mut self,
        target_index: usize,
        held_out_threshold: f64,
        rows: &[PredictedObservation],
    ) {
        let rows: Vec<_> = rows.iter().filter(|row| row.has_value()).collect();
        if rows.len() as f64 > self.score_counts[target_index] {
            let mut uncorrected_scores: Vec<_> = rows
                .iter()
                .map(|row| {
                    compute_signed_score(&row.observation.estimate, row.observation.actual).abs()
                })
                .collect();
            let in_sample_threshold = compute_quantile(&mut uncorrected_scores, TRACKED_COVERAGE);
            let optimism = (held_out_threshold / in_sample_threshold.max(1e-12)).clamp(1.0, 3.0);
            let scores = rows.iter().map(|row| {
                (optimism * compute_signed_score(&row.estimate, row.observation.actual)) as f32
            });
            self.signed_scores
                .row_mut(target_index)
                .assign(&compute_score_table(scores.collect()));
            self.score_counts[target_index] = rows.len() as f64;
        }
    }
}

/// The weighted out-of-sample coverage of one unit's intervals.
pub(super) struct CoverageCounts {
    row_count: f64,
    miss_count: f64,
    /// The width multiplier that would have halved the nominal miss rate. It caps a tracking step.
    sufficient_multiplier: f64,
}

impl CoverageCounts {
    /// Counts the `rows` outside the interval whose lower and upper score are `bound_scores`.
    pub fn new<'a>(
        rows: impl Iterator<Item = PredictedObservation<'a>>,
        bound_scores: &[f64],
    ) -> Self {
        let mut running_ratios = Vec::new();
        let (mut idle_count, mut idle_miss_count, mut outage_miss_count) = (0.0, 0.0, 0.0);
        for row in rows.filter(PredictedObservation::has_value) {
            let score = compute_signed_score(&row.estimate, row.observation.actual);
            // A ratio above 1 is a miss.
            let score_ratio = score.abs() / bound_scores[usize::from(score > 0.0)].abs().max(1e-12);
            match row.observation.status {
                ObservationStatus::Idle => {
                    idle_count += 1.0;
                    idle_miss_count += f64::from(score_ratio > 1.0);
                }
                ObservationStatus::Outage if score_ratio > 1.0 => outage_miss_count += 1.0,
                _ => running_ratios.push(score_ratio),
            }
        }
        // Idle and outage rows are uninformative about a running unit, so their weight is capped.
        let running_count = running_ratios.len() as f64;
        let running_miss_count = running_ratios.iter().filter(|&&ratio| ratio > 1.0).count() as f64;
        let idle_weight = (MAX_IDLE_RATIO * running_count / f64::max(idle_count, 1.0)).min(1.0);
        let outage_miss_count = f64::min(
            outage_miss_count,
            running_count * (1.0 - TRACKED_COVERAGE) / TRACKED_COVERAGE,
        );
        Self {
            row_count: running_count + idle_weight * idle_count + outage_miss_count,
            miss_count: running_miss_count + idle_weight * idle_miss_count + outage_miss_count,
            sufficient_multiplier: compute_quantile(
                &mut running_ratios,
                0.5 + TRACKED_COVERAGE / 2.0,
            ),
        }
    }
}

/// The step size of quantile tracking.
pub(super) struct CoverageTracker {
    /// The maximum change in log width per unit of excess miss rate.
    rate: f64,
    /// The number of rows of a unit at which the step is half of that maximum.
    half_life: f64,
}

impl CoverageTracker {
    pub fn new(rows_per_day: f64, hyperparameters: &Hyperparameters) -> Self {
        Self {
            rate: hyperparameters.coverage_tracking_rate.into(),
            half_life: f64::from(hyperparameters.coverage_half_life_rows).max(3.0 * rows_per_day),
        }
    }

    /// Updates `noise_factors` from `unit_counts`, which covers the first units of `panel`.
    pub fn update_noise_factors(
        &self,
        noise_factors: &mut Array1<f32>,
        panel: &ResidualPanel,
        unit_counts: Vec<CoverageCounts>,
    ) {
        let compute_excess_rate = |row_count: f64, miss_count: f64| {
            miss_count / row_count.max(1e-9) - (1.0 - TRACKED_COVERAGE)
        };
        let fleet_excess_rate = compute_excess_rate(
            unit_counts.iter().map(|counts| counts.row_count).sum(),
            unit_counts.iter().map(|counts| counts.miss_count).sum(),
        );
        let units = unit_counts.iter().enumerate();
        for (unit_index, counts) in units.filter(|(_, counts)| counts.row_count > 0.0) {
            let compute_gain = |half_life: f64| 1.0 - (-counts.row_count / half_life).exp2();
            let unit_excess_rate = compute_excess_rate(counts.row_count, counts.miss_count);
            // The fleet's miss rate has the lower variance, so it has the shorter half-life.
            let excess_rate = 0.6 * compute_gain(self.half_life) * fleet_excess_rate
                + 0.4 * compute_gain(3.0 * self.half_life) * unit_excess_rate;
            let log_step =
                (self.rate * excess_rate).min(counts.sufficient_multiplier.max(1.2).ln());
            let factor = &mut noise_factors[panel.task_index(unit_index)];
            *factor = (*factor * log_step.exp() as f32).clamp(MIN_NOISE_FACTOR, MAX_NOISE_FACTOR);
        }
    }
}
