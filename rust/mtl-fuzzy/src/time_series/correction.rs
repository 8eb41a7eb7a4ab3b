//! The correction of one prediction by the conditional distribution of its residual.

use super::panel::{Observation, ObservationStatus};
use crate::model::{CorrectedIntervals, Model};
use crate::predict::LocationScale;

/// A shift is itself an estimate, so this fraction of it is added in quadrature to a half-width.
const SHIFT_UNCERTAINTY_FRACTION: f64 = 0.5;

/// The conditional distribution of a standardised residual.
#[derive(Clone, Copy, Debug)]
pub(super) struct ResidualCorrection {
    /// The conditional mean, in units of the row's noise standard deviation.
    pub shift: f32,
    /// The ratio of the conditional to the unconditional standard deviation.
    pub std_dev_ratio: f32,
}

/// An observation with the estimate, possibly corrected, that it is scored against.
#[derive(Clone, Copy)]
pub(super) struct PredictedObservation<'a> {
    pub observation: &'a Observation,
    pub estimate: LocationScale,
}

impl<'a> PredictedObservation<'a> {
    /// Pairs `observation` with its uncorrected estimate.
    pub fn without_correction(observation: &'a Observation) -> Self {
        Self {
            observation,
            estimate: observation.estimate,
        }
    }

    pub fn has_value(&self) -> bool {
        self.observation.status != ObservationStatus::Missing
    }
}

impl ResidualCorrection {
    /// Returns `observation` with its corrected prediction and half-widths.
    pub fn correct_observation<'a>(
        self,
        model: &Model,
        intervals: &CorrectedIntervals,
        observation: &'a Observation,
    ) -> PredictedObservation<'a> {
        let uncorrected = observation.estimate;
        let task_index = uncorrected.task_index as usize;
        let shift = f64::from(self.shift) * observation.noise_std_dev;
        let noise_ratio = f64::from(
            intervals.noise_factors[task_index] / model.intervals.noise_factors[task_index],
        );
        let shift_variance = (SHIFT_UNCERTAINTY_FRACTION * shift).powi(2);
        let estimate = LocationScale {
            task_index: uncorrected.task_index,
            prediction: model.scales[task_index].clip_to_bounds(uncorrected.prediction + shift),
            half_widths: uncorrected.half_widths.map(|half_width| {
                let scaled_width = noise_ratio * half_width;
                f64::from(self.std_dev_ratio)
                    * (scaled_width * scaled_width + shift_variance).sqrt()
            }),
        };
        PredictedObservation {
            observation,
            estimate,
        }
    }
}

/// Returns each of `observations` whose entry in `corrections` is not `None`, corrected.
pub(super) fn apply_corrections<'a>(
    model: &Model,
    intervals: &CorrectedIntervals,
    observations: impl IntoIterator<Item = &'a Observation>,
    corrections: Vec<Option<ResidualCorrection>>,
) -> impl Iterator<Item = PredictedObservation<'a>> {
    observations
        .into_iter()
        .zip(corrections)
        .filter_map(|(observation, correction)| {
            Some(correction?.correct_observation(model, intervals, observation))
        })
}
