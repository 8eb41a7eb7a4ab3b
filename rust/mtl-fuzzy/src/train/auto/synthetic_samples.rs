//! Synthetic samples for distillation: jittered training rows that the ensemble labels, and rows
//! outside the training range with extrapolated labels.

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::search::Ensemble;
use super::trainer::NetworkTrainer;
use crate::data::{
    DesignMatrix, TaskSamples, WeightedSample, compute_min_max, count_samples, iter_target_tasks,
    subsample_tasks,
};
use crate::optim::{Rng, create_rng};

/// The number of rows in the pool that supplies jitter directions and borrowed base rows.
const POOL_SIZE: usize = 4096;
/// The number of rows from which the range of each input is estimated.
const RANGE_SAMPLE_SIZE: usize = 32_768;
/// A task with n rows draws a base row from the pool with probability k / (n + k), for this k.
const POOL_PSEUDO_COUNT: usize = 10;
/// An input with at most this many distinct values is discrete, and is not perturbed.
const MAX_DISCRETE_VALUES: usize = 3;
/// The step of the short-range secant at a boundary, as a fraction of the input range.
const SHORT_SECANT_STEP: f32 = 0.12;
/// The step of the long-range secant at a boundary, as a fraction of the input range.
const LONG_SECANT_STEP: f32 = 0.5;
/// A function has a plateau if its extrapolated slope reaches 0 within this fraction of the range.
const MAX_PLATEAU_DISTANCE: f32 = 0.25;

/// A synthetic design matrix, and the labelled samples of each task.
pub(super) struct SyntheticSamples {
    pub matrix: DesignMatrix,
    pub tasks: TaskSamples,
}

/// The use of a set of synthetic samples, which determines its distribution.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SampleSplit {
    /// A mixture of the default and the wide jitter, plus rows outside the training range.
    Training,
    /// Half the default jitter only.
    Validation,
}

/// A continuous input and its range in the training rows.
#[derive(Clone, Copy)]
struct ContinuousInput {
    /// The index in a design matrix row, where the constant term has index 0.
    term_index: usize,
    min: f32,
    max: f32,
}

/// A generator of [`SyntheticSamples`] for one ensemble.
pub(super) struct SyntheticSampler<'a> {
    trainer: &'a NetworkTrainer<'a>,
    ensemble: &'a Ensemble,
    /// A subsample of the training rows of all tasks.
    pool: Vec<WeightedSample>,
    continuous_inputs: Vec<ContinuousInput>,
}

impl<'a> SyntheticSampler<'a> {
    pub fn new(trainer: &'a NetworkTrainer<'a>, ensemble: &'a Ensemble) -> Self {
        let matrix = trainer.matrix;
        let pool = subsample_tasks(&trainer.tasks, POOL_SIZE).concat();
        let range_samples = subsample_tasks(&trainer.tasks, RANGE_SAMPLE_SIZE).concat();
        let continuous_inputs = (1..=matrix.input_count)
            .filter_map(|term_index| {
                let get_value = |sample: &WeightedSample| matrix.row(sample.row_index)[term_index];
                let mut distinct_values = Vec::new();
                let is_continuous = pool.iter().map(get_value).any(|value| {
                    if !distinct_values.contains(&value) {
                        distinct_values.push(value);
                    }
                    distinct_values.len() > MAX_DISCRETE_VALUES
                });
                let (min, max) =
                    compute_min_max(range_samples.iter().map(|sample| get_value(sample).into()));
                is_continuous.then_some(ContinuousInput {
                    term_index,
                    min: min as f32,
                    max: max as f32,
                })
            })
            .collect();
        Self {
            trainer,
            ensemble,
            pool,
            continuous_inputs,
        }
    }

    /// Returns about `sample_count` labelled samples near the training rows. For
    /// [`SampleSplit::Training`], additional samples lie outside the training range.
    pub fn generate_samples(
        &self,
        sample_count: usize,
        split: SampleSplit,
        rng_stream: u64,
    ) -> SyntheticSamples {
        let hyperparameters = &self.trainer.settings.hyperparameters;
        let rng = &mut create_rng(self.trainer.seed, rng_stream);
        let sample_jitter_scale = |rng: &mut Rng| match split {
            SampleSplit::Training if rng.random::<f32>() < hyperparameters.wide_jitter_fraction => {
                hyperparameters.wide_jitter
            }
            SampleSplit::Training => hyperparameters.synthetic_jitter,
            SampleSplit::Validation => hyperparameters.synthetic_jitter / 2.0,
        };
        let SyntheticSamples { mut matrix, tasks } =
            self.generate_jittered_rows(sample_count, sample_jitter_scale, rng);
        let mut tasks = self.ensemble.predict_samples(&matrix, &tasks);
        if split == SampleSplit::Training && !self.continuous_inputs.is_empty() {
            let extrapolated_count =
                (hyperparameters.extrapolation_fraction * sample_count as f32) as usize;
            let extrapolated_tasks =
                self.generate_extrapolated_samples(&mut matrix, extrapolated_count, rng);
            for (samples, extrapolated_samples) in tasks.iter_mut().zip(extrapolated_tasks) {
                samples.extend(extrapolated_samples);
            }
        }
        SyntheticSamples { matrix, tasks }
    }

    /// Returns about `sample_count` jittered training rows, allocated to the tasks in proportion to
    /// their row counts. The caller must replace the labels.
    ///
    /// The jitter is the difference between two random rows, multiplied by `sample_jitter_scale`.
    fn generate_jittered_rows(
        &self,
        sample_count: usize,
        sample_jitter_scale: impl Fn(&mut Rng) -> f32,
        rng: &mut Rng,
    ) -> SyntheticSamples {
        let NetworkTrainer {
            matrix: training_matrix,
            tasks: training_tasks,
            override_rules,
            ..
        } = self.trainer;
        let mut matrix = training_matrix.empty_like();
        let training_row_count = count_samples(training_tasks);
        let min_samples_per_task = (sample_count / 100)
            .min(4 * sample_count / training_tasks.len())
            .max(8);
        let mut generate_sample = |task_samples: &[WeightedSample]| {
            // A unit with few rows must also predict under conditions that occur only in the rows
            // of other units, so an index past its rows selects a row of the pool.
            let sample_index = rng.random_range(0..task_samples.len() + POOL_PSEUDO_COUNT);
            let [pool_sample, origin_sample, destination_sample] =
                [(); 3].map(|()| self.pool[rng.random_range(0..self.pool.len())]);
            let base_sample = task_samples.get(sample_index).unwrap_or(&pool_sample);
            let (row_index, x) = matrix.push_row(training_matrix, base_sample.row_index);
            // Jitter would move nearly all rows of an override rule out of its narrow region.
            if !override_rules.iter().any(|rule| rule.contains_row(x)) {
                let origin = training_matrix.row(origin_sample.row_index);
                let destination = training_matrix.row(destination_sample.row_index);
                let jitter_scale = sample_jitter_scale(rng);
                for &ContinuousInput { term_index, .. } in &self.continuous_inputs {
                    x[term_index] += jitter_scale * (destination[term_index] - origin[term_index]);
                }
            }
            WeightedSample {
                row_index,
                ..*base_sample
            }
        };
        let tasks = training_tasks
            .iter()
            .map(|task_samples| {
                let task_sample_count = (task_samples.len() * sample_count)
                    .div_ceil(training_row_count)
                    .max(min_samples_per_task * usize::from(!task_samples.is_empty()));
                (0..task_sample_count)
                    .map(|_| generate_sample(task_samples))
                    .collect()
            })
            .collect();
        SyntheticSamples { matrix, tasks }
    }

    /// Appends about `sample_count` rows to `matrix`, each with one input outside its training
    /// range, and returns their labelled samples.
    ///
    /// The rule that dominates outside the range is arbitrary, so the ensemble is evaluated only
    /// inside it. The labels are extrapolated from two secant slopes at the boundary.
    fn generate_extrapolated_samples(
        &self,
        matrix: &mut DesignMatrix,
        sample_count: usize,
        rng: &mut Rng,
    ) -> TaskSamples {
        let (training_matrix, training_tasks) = (self.trainer.matrix, &self.trainer.tasks);
        let hyperparameters = &self.trainer.settings.hyperparameters;
        let training_row_count = count_samples(training_tasks);
        // Each new sample has three stencil rows: the boundary and the two secant endpoints.
        let mut stencil_matrix = training_matrix.empty_like();
        let mut stencil_tasks = vec![Vec::new(); training_tasks.len()];
        let mut tasks = vec![Vec::new(); training_tasks.len()];
        for (task_index, task_samples) in training_tasks.iter().enumerate() {
            let expected_count =
                (task_samples.len() * sample_count) as f32 / training_row_count as f32;
            // Stochastic rounding preserves the expected total.
            let task_sample_count = (expected_count + rng.random::<f32>()) as usize;
            for _ in 0..task_sample_count {
                let ContinuousInput {
                    term_index,
                    min,
                    max,
                } = self.continuous_inputs[rng.random_range(0..self.continuous_inputs.len())];
                let (boundary, signed_range) = if rng.random() {
                    (max, max - min)
                } else {
                    (min, min - max)
                };
                // The base row is the closest to the boundary of four random rows, so that its
                // other inputs are typical of that boundary.
                let compute_proximity = |sample: &WeightedSample| {
                    signed_range * training_matrix.row(sample.row_index)[term_index]
                };
                let base_row_index = (0..4)
                    .filter_map(|_| task_samples.choose(rng))
                    .max_by(|left, right| {
                        compute_proximity(left).total_cmp(&compute_proximity(right))
                    })
                    .map_or(0, |sample| sample.row_index);
                for step in [0.0, SHORT_SECANT_STEP, LONG_SECANT_STEP] {
                    let (row_index, x) = stencil_matrix.push_row(training_matrix, base_row_index);
                    x[term_index] = boundary - step * signed_range;
                    stencil_tasks[task_index].push(WeightedSample::new(row_index, 0.0));
                }
                let distance = hyperparameters.extrapolation_distance * rng.random::<f32>().powi(2);
                let (row_index, x) = matrix.push_row(training_matrix, base_row_index);
                x[term_index] = boundary + distance * signed_range;
                // The value of the sample holds the distance until the label replaces it.
                tasks[task_index].push(WeightedSample::new(row_index, distance));
            }
        }

        let target_count = training_matrix.target_count;
        let target_ranges: Vec<_> = (0..target_count)
            .map(|target_index| {
                let samples =
                    iter_target_tasks(training_tasks, target_index, target_count).flatten();
                compute_min_max(samples.map(|sample| sample.y.into()))
            })
            .collect();
        let stencil_predictions = self
            .ensemble
            .predict_samples(&stencil_matrix, &stencil_tasks);
        for (task_index, (samples, predictions)) in
            tasks.iter_mut().zip(stencil_predictions).enumerate()
        {
            for (sample, [boundary, short_endpoint, long_endpoint]) in
                samples.iter_mut().zip(predictions.as_chunks().0)
            {
                let short_slope = (boundary.y - short_endpoint.y) / SHORT_SECANT_STEP;
                let long_slope = (boundary.y - long_endpoint.y) / LONG_SECANT_STEP;
                let extrapolation = extrapolate_trend(short_slope, long_slope, sample.y);
                // The fit tends to overshoot the few rows at a boundary, so a plateau is clipped to
                // the observed range of the target.
                let (lower, upper) = if extrapolation.is_plateau {
                    target_ranges[task_index % target_count]
                } else {
                    (f64::MIN, f64::MAX)
                };
                let label = f64::from(boundary.y + extrapolation.change)
                    .max(lower)
                    .min(upper);
                sample.y = self.trainer.apply_inverse_link(task_index, label as f32);
                sample.weight = hyperparameters.extrapolation_weight;
            }
        }
        tasks
    }
}

/// The extrapolation of a regression function beyond a boundary of an input range.
struct TrendExtrapolation {
    /// The change from the value at the boundary.
    change: f32,
    /// Whether the slope changes sign before the boundary or reaches 0 near it.
    is_plateau: bool,
}

/// Extrapolates a function by `distance`, a fraction of the input range, from its secant slopes
/// over [`SHORT_SECANT_STEP`] and [`LONG_SECANT_STEP`].
///
/// A linear or steepening function continues with `long_slope`, the smaller in magnitude. A
/// flattening function continues with constant curvature until its slope is 0. A function whose
/// slopes differ in sign is held constant.
fn extrapolate_trend(short_slope: f32, long_slope: f32, distance: f32) -> TrendExtrapolation {
    if short_slope * long_slope <= 0.0 {
        return TrendExtrapolation {
            change: 0.0,
            is_plateau: true,
        };
    }
    if long_slope / short_slope < 1.001 {
        return TrendExtrapolation {
            change: long_slope * distance,
            is_plateau: false,
        };
    }
    // A secant slope equals the derivative of a quadratic at the midpoint of the secant.
    let (short_midpoint, long_midpoint) = (SHORT_SECANT_STEP / 2.0, LONG_SECANT_STEP / 2.0);
    let slope_decay_rate = (long_slope - short_slope) / (long_midpoint - short_midpoint);
    let plateau_distance = short_slope / slope_decay_rate - short_midpoint;
    let clamped_distance = distance.min(plateau_distance).max(0.0);
    let mean_slope = short_slope - slope_decay_rate * (short_midpoint + clamped_distance / 2.0);
    TrendExtrapolation {
        change: mean_slope * clamped_distance,
        is_plateau: plateau_distance < MAX_PLATEAU_DISTANCE,
    }
}
