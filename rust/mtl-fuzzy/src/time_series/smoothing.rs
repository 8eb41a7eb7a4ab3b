//! Exponential smoothing of a residual series, overall and by the time of day and of week.

use ndarray::{Axis, aview2};
use rayon::prelude::*;

use super::panel::{CrossSection, Observation, ResidualPanel};
use super::time_order::DecayStep;
use crate::model::{RECENT_EWMA_COUNT, REGRESSOR_COUNT, ResidualModel, SeasonalCycle};

/// The half-lives of the latest residuals' means, in steps.
const RECENT_LIVES: [f64; RECENT_EWMA_COUNT] = [0.3, 3.0, 24.0];
/// Those of the means at the same time of earlier days and of earlier weeks, in days and weeks.
const CYCLE_LIVES: [[f64; 2]; 2] = [[0.7, 7.0], [1.5, 6.0]];
/// The means that a series has for one time: the recent ones, two by the day, and two by the week.
const OWN_MEANS: usize = RECENT_EWMA_COUNT + 4;
/// Those of the fleet's that a forecast reads, beside all of the unit's own.
const FLEET_MEANS: [usize; REGRESSOR_COUNT - OWN_MEANS] = [0, 2, 3, 4];
/// After a gap of this many weeks, the same hour tells nothing.
const SEASON: f64 = 8.0;

/// The EWMAs on which a forecast is regressed.
pub(super) type Regressors = [f32; REGRESSOR_COUNT];

/// The recent and seasonal EWMAs of one residual series.
#[derive(Clone)]
pub(super) struct SeasonalSmoother {
    /// The timestamp of the last residual, or `f64::MIN` if there is none.
    pub last_timestamp: f64,
    /// Each mean with its weight: the recent ones, and then two for each slot of each cycle.
    means: Vec<[f32; 2]>,
    step: f64,
    /// The length and the slots of a day and of a week.
    cycles: [SeasonalCycle; 2],
    /// The gap that was last met, and what the recent means keep and gain over it.
    gap: f64,
    fades: [DecayStep; RECENT_EWMA_COUNT],
    /// For each cycle, what a slot's two means keep at each row.
    slot_fades: [[f32; 2]; 2],
}

impl SeasonalSmoother {
    /// Returns the stored smoother of the mean residual of all units.
    pub fn for_fleet(residuals: &ResidualModel, panel: &ResidualPanel) -> Self {
        Self::stored(residuals, panel.target_index)
    }

    /// Returns the stored smoother of the residuals of `unit`.
    pub fn for_unit(residuals: &ResidualModel, panel: &ResidualPanel, unit: usize) -> Self {
        Self::stored(residuals, residuals.series_index(panel.task_index(unit)))
    }

    fn stored(residuals: &ResidualModel, series: usize) -> Self {
        let (step, cycles) = (residuals.sampling_interval(), residuals.seasonal_cycles());
        let slot_fades = [0, 1].map(|cycle| {
            let SeasonalCycle {
                period: length,
                slot_count: slots,
            } = cycles[cycle];
            let visits = (step * slots as f64 / length).min(1.0);
            CYCLE_LIVES[cycle].map(|life| (-visits / life).exp2() as f32)
        });
        let means = residuals.forecast.ewma_states.index_axis(Axis(0), series);
        Self {
            last_timestamp: residuals.forecast.last_timestamps[series],
            means: means.outer_iter().map(|pair| [pair[0], pair[1]]).collect(),
            step,
            cycles,
            gap: f64::NAN,
            fades: Default::default(),
            slot_fades,
        }
    }

    /// For each cycle that is followed, where its two means of the time `local_time` start.
    fn slots(&self, local_time: f64) -> [Option<usize>; 2] {
        let starts = [
            RECENT_EWMA_COUNT,
            RECENT_EWMA_COUNT + 2 * self.cycles[0].slot_count,
        ];
        [0, 1].map(|cycle| {
            let SeasonalCycle {
                period: length,
                slot_count: slots,
            } = self.cycles[cycle];
            let slot = || {
                ((local_time * slots as f64 / length + 1e-6).floor() as i64)
                    .rem_euclid(slots as i64)
            };
            (slots > 0).then(|| starts[cycle] + 2 * slot() as usize)
        })
    }

    pub fn add_observation(&mut self, observation: &Observation) {
        self.add(
            observation.timestamp,
            observation.local_time,
            observation.clipped_residual(),
        );
    }

    /// Adds the mean residual of each of `cross_sections`, which are in time order.
    pub fn add_cross_sections(&mut self, cross_sections: &[CrossSection]) {
        for CrossSection { timestamp, sum } in cross_sections {
            self.add(*timestamp, sum.local_time, sum.mean());
        }
    }

    fn add(&mut self, time: f64, local_time: f64, error: f32) {
        if time <= self.last_timestamp {
            return;
        }
        let gap = time - std::mem::replace(&mut self.last_timestamp, time);
        if gap != self.gap {
            self.gap = gap;
            self.fades = RECENT_LIVES.map(|life| DecayStep::new(gap / self.step, life));
        }
        let fade = |[mean, weight]: &mut [f32; 2], kept: f32, gain: f32| {
            *weight = kept * *weight + gain;
            *mean += gain / weight.max(1e-30) * (error - *mean);
        };
        for (mean, step) in self.means.iter_mut().zip(self.fades) {
            fade(mean, step.decay_factor as f32, step.gain as f32);
        }
        if gap > SEASON * self.cycles[1].period {
            self.means[RECENT_EWMA_COUNT..].fill([0.0; 2]);
        }
        for (start, fades) in self.slots(local_time).into_iter().zip(self.slot_fades) {
            for (at, kept) in start.into_iter().flat_map(|start| start..).zip(fades) {
                fade(&mut self.means[at], kept, 1.0 - kept);
            }
        }
    }

    /// Returns the EWMAs of this unit and of `fleet` for a forecast at `local_time`.
    pub fn compute_regressors(&self, fleet: &Self, local_time: f64) -> Regressors {
        let slots = self.slots(local_time);
        let read = |series: &Self, mean: usize| match mean.checked_sub(RECENT_EWMA_COUNT) {
            None => series.means[mean][0],
            Some(at) => slots[at / 2].map_or(0.0, |start| series.means[start + at % 2][0]),
        };
        std::array::from_fn(|regressor| match regressor.checked_sub(OWN_MEANS) {
            None => read(self, regressor),
            Some(at) => read(fleet, FLEET_MEANS[at]),
        })
    }
}

impl ResidualModel {
    /// Advances the stored smoothers of the panel's target to the end of `panel`.
    pub(super) fn advance_smoothers(&mut self, panel: &ResidualPanel) {
        let mut fleet = SeasonalSmoother::for_fleet(self, panel);
        fleet.add_cross_sections(&panel.collect_cross_sections());
        let units = (0..panel.series.len()).into_par_iter().map(|unit| {
            let mut own = SeasonalSmoother::for_unit(self, panel, unit);
            panel
                .iter_usable(unit)
                .for_each(|point| own.add_observation(point));
            (self.series_index(panel.task_index(unit)), own)
        });
        let units: Vec<_> = units.collect();
        for (series, smoother) in units.into_iter().chain([(panel.target_index, fleet)]) {
            self.forecast.last_timestamps[series] = smoother.last_timestamp;
            let mut means = self.forecast.ewma_states.index_axis_mut(Axis(0), series);
            means.assign(&aview2(&smoother.means));
        }
    }
}
