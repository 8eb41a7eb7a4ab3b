//! Online update of a model's consequents, with the past rows represented by summary statistics.
//!
//! The past rows become the penalty `A` of a [`FactoredDesign`] step. `A` is the Gram matrix that
//! they would have if the rules did not overlap. That is an upper bound, so new rows never move a
//! consequent further than they would in a joint fit with the past rows.

use faer::{Col, Mat};
use ndarray::{Array2, Axis};
use rayon::prelude::*;

use super::conjugate_gradient::{FactoredDesign, compute_inner_product};
use super::normal_equations::{NormalEquationBuilder, encode_and_impute};
use crate::data::{RawDataset, TargetBounds, TaskSamples, WeightedSample, compute_quantile};
use crate::error::Result;
use crate::model::{Model, TargetScale};
use crate::optim::{HuberLoss, Hyperparameters};

/// Added to each rule's share of the past rows, and to their variance along each input.
const MIN_COVERAGE: f32 = 0.01;
const MIN_VARIANCE: f32 = 0.1;

/// A value passes a limit clearly by this share of its task's deviation.
const CLEARLY_PAST: f64 = 0.05;

/// The number of rows that a model was fitted to, and the rate at which their weight decays.
#[derive(Clone, Copy)]
pub(crate) struct ForgettingSchedule<'a> {
    /// The row count of each task. Any later task has just been adapted, and is not updated.
    pub past_row_counts: &'a [usize],
    /// The half-life of a row's weight for a task's intercept and gain, in rows.
    pub half_life: f32,
}

impl Model {
    /// Updates the consequents with the rows of `dataset`, except where `is_excluded(task, row)`.
    ///
    /// Returns the number of out-of-range values of each feature.
    pub(crate) fn update_consequents(
        &mut self,
        dataset: RawDataset,
        bounds: &[TargetBounds],
        is_excluded: impl Fn(usize, u32) -> bool + Sync,
        schedule: ForgettingSchedule,
        has_task_offsets: bool,
        hyperparameters: &Hyperparameters,
    ) -> Result<Vec<usize>> {
        let mut encoded = encode_and_impute(self, dataset)?;
        for (task, values) in encoded
            .tasks
            .iter()
            .enumerate()
            .take(schedule.past_row_counts.len())
        {
            let kept = values
                .iter()
                .filter(|value| !is_excluded(task, value.row_index));
            let scale = outgrown(self.scales[task], kept.map(|value| value.y).collect());
            self.scales[task] = scale.with_bounds(bounds[task % bounds.len()]);
        }
        let penalties = self.require_variance_components()?;
        let screen = self.require_outlier_filter()?;
        let network = &self.network;
        let noise = penalties.residual_variances();
        encoded.normalise_weights();
        (self.imputer).downweight_incomplete_rows(&mut encoded, network, &noise);
        let (builder, loss) = (
            NormalEquationBuilder::new(self),
            HuberLoss::new(screen.objective, hyperparameters),
        );
        let fits = builder
            .compute_fitted_values(&encoded)
            .into_iter()
            .enumerate();
        let residuals = fits.map(|(task, fits)| {
            let learns = task < schedule.past_row_counts.len() && self.scales[task].std_dev > 0.0;
            let rmse =
                self.intervals.noise_factors[task].max(1.0) * noise[task % noise.len()].sqrt();
            let kept = fits
                .iter()
                .filter(|fit| learns && !is_excluded(task, fit.row_index));
            kept.map(|fit| loss.reweight_residual(fit.with_value(fit.y.residual), rmse))
                .collect()
        });
        let residuals: TaskSamples = residuals.collect();

        // Tasks that may not depart from the fleet take one step together.
        let (targets, alone) = (
            network.target_count(),
            has_task_offsets && network.unit_count() > 1,
        );
        let groups: Vec<Vec<usize>> = match alone {
            true => (0..schedule.past_row_counts.len())
                .map(|task| vec![task])
                .collect(),
            false => (0..targets)
                .map(|target| {
                    (target..schedule.past_row_counts.len())
                        .step_by(targets)
                        .collect()
                })
                .collect(),
        };
        let steps = groups.par_iter().map(|tasks| {
            let rows: Vec<_> = tasks.iter().map(|&task| &residuals[task][..]).collect();
            let seen: Vec<_> = tasks
                .iter()
                .map(|&task| schedule.past_row_counts[task])
                .collect();
            rows.iter().any(|rows| !rows.is_empty()).then(|| {
                let design =
                    FactoredDesign::new(&builder, &encoded.matrix, tasks[0], &rows.concat());
                let past = HistoryPrior::new(self, tasks[0]);
                past.step(&design, &rows, &seen, schedule.half_life, hyperparameters)
            })
        });
        let steps: Vec<_> = steps.collect();
        for (tasks, step) in groups.iter().zip(steps) {
            let mut lines = match alone {
                true => self.network.offsets.index_axis_mut(Axis(0), tasks[0]),
                false => self.network.consequents.index_axis_mut(Axis(0), tasks[0]),
            };
            step.inspect(|step| lines += step);
        }
        if alone {
            // The fleet's lines follow its units, whose own predictions stay as they now are.
            self.network.centre_offsets(|_| true);
        }
        Ok(encoded.out_of_range_counts)
    }
}

/// `scale`, with each limit that many of the `values` clearly pass moved out to them.
fn outgrown(mut scale: TargetScale, mut values: Vec<f64>) -> TargetScale {
    if values.len() >= 20 {
        let [low, high] = [0.1, 0.9].map(|share| compute_quantile(&mut values, share));
        let margin = CLEARLY_PAST * scale.std_dev;
        if low < scale.lower - margin {
            scale.lower = compute_quantile(&mut values, 0.0);
        }
        if high > scale.upper + margin {
            scale.upper = compute_quantile(&mut values, 1.0);
        }
    }
    scale
}

/// The prior precision that a task's past rows imply for its consequents.
struct HistoryPrior<'a> {
    model: &'a Model,
    /// The intercept and gain directions, each scaled to change the predictions by about 1.
    intercept_and_gain: [Mat<f32>; 2],
}

impl<'a> HistoryPrior<'a> {
    fn new(model: &'a Model, task: usize) -> Self {
        let (network, summaries) = (&model.network, &model.rule_statistics);
        let (rules, terms) = (network.rule_count(), network.term_count());
        let lines = Mat::from_fn(rules, terms, |rule, term| {
            network.consequents[[task % network.target_count(), rule, term]]
                + network.offsets[[task, rule, term]]
        });
        let usual = |rule: usize| {
            let slopes =
                (1..terms).map(|term| lines[(rule, term)] * summaries.means[[rule, term - 1]]);
            lines[(rule, 0)] + slopes.sum::<f32>()
        };
        let mean: f32 = (0..rules)
            .map(|rule| summaries.coverage[rule] * usual(rule))
            .sum();
        let level = Mat::from_fn(rules, terms, |_, term| f32::from(term == 0));
        // Targets are standardised, so predictions vary by about 1 around their mean.
        let gain = lines - &level * faer::Scale(mean);
        Self {
            model,
            intercept_and_gain: [level, gain],
        }
    }

    /// The step to all details, which fade slowly, and then to the level and the gain. For each
    /// task that takes it, `rows` has its residuals and `seen` the number of its past rows.
    fn step(
        &self,
        design: &FactoredDesign,
        rows: &[&[WeightedSample]],
        seen: &[usize],
        half_life: f32,
        hyperparameters: &Hyperparameters,
    ) -> Array2<f32> {
        // Each new row's weight, and what is left of the past rows' after the last of them.
        let fade = |half_life: f32| {
            let kept = |later: usize| (-(later as f32) / half_life).exp2();
            let weights = rows.iter().flat_map(|own| {
                (own.iter().enumerate()).map(|(at, row)| row.weight * kept(own.len() - at))
            });
            let past = rows.iter().zip(seen).map(|(own, &seen)| {
                half_life * std::f32::consts::LOG2_E * (1.0 - kept(seen)) * kept(own.len())
            });
            (weights.collect::<Vec<_>>(), past.sum::<f32>())
        };
        let mut residuals: Col<f32> = rows.iter().copied().flatten().map(|row| row.y).collect();
        let (weights, past) = fade(half_life * hyperparameters.detail_half_life_multiplier);
        let past = past + hyperparameters.update_prior_rows;
        let mut step = design.solve(&weights, &residuals, |gradient| {
            self.details(gradient, past)
        });
        residuals -= design.predict(&step);
        let (weights, past) = fade(half_life);
        step += design.solve(&weights, &residuals, |gradient| {
            let [level, gain] = (self.intercept_and_gain.each_ref()).map(|along| {
                along * faer::Scale(compute_inner_product(along, gradient) / (past + 10.0))
            });
            level + gain
        });
        Array2::from_shape_fn(step.shape(), |at| step[at])
    }

    /// `A⁻¹·gradient` for so many `past` rows: each rule's line by itself, around its rows' mean.
    fn details(&self, gradient: &Mat<f32>, past: f32) -> Mat<f32> {
        let (summaries, mut step) = (&self.model.rule_statistics, gradient.clone());
        for rule in 0..step.nrows() {
            let rows = past * (summaries.coverage[rule] + MIN_COVERAGE);
            let level = gradient[(rule, 0)];
            step[(rule, 0)] = level / rows;
            for term in 1..step.ncols() {
                let mean = summaries.means[[rule, term - 1]];
                let spread = summaries.std_devs[[rule, term - 1]];
                let slope = (gradient[(rule, term)] - mean * level)
                    / (rows * (spread * spread + MIN_VARIANCE));
                step[(rule, term)] = slope;
                step[(rule, 0)] -= mean * slope;
            }
        }
        step
    }
}
