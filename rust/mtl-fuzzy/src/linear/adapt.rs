//! Closed-form estimation of a new unit's target scale and random effects from its rows.

use faer::Mat;
use ndarray::{Array1, Array3, Axis};
use rayon::prelude::*;

use super::normal_equations::{
    FactorisedSystem, NormalEquationBuilder, add_elementwise, count_equation_values,
    encode_and_impute, factorise_system,
};
use super::prior::{OffsetKind, centre_consequents, uncentre_consequents};
use crate::calibration::{
    FitResult, FittedValue, FleetComparison, ScalePrior, estimate_outlier_bounds,
    infer_new_task_limits,
};
use crate::data::{
    DesignMatrix, RawDataset, TargetBounds, WeightedSample, compute_mean, iter_target_tasks,
};
use crate::error::{Result, check_limit, check_network_size, ensure};
use crate::kernel::{PackedMatrices, PackedRules};
use crate::model::{Model, OutlierFilter, TargetScale};
use crate::optim::{
    Cholesky, HuberLoss, Hyperparameters, estimate_design_effect,
    estimate_short_series_design_effect,
};
use crate::progress::ProgressMonitor;

/// The most parameters of one task that are solved for at once.
const MAX_PARAMETERS: usize = 8192;
/// The folds that give a new unit its held-out residuals.
const FOLDS: usize = 4;
/// However alike the known units are, a new one may differ by this much in level and gain,
const MIN_DEPARTURE: f64 = 0.03;
/// and by this much in any detail.
const MIN_DETAIL: f64 = 0.003;
/// Against a finished curve, smaller differences show another scale than against a pilot's.
const LEEWAY: f64 = 0.2;
/// The priors that a new unit's rows choose from, as multiples of the known units' variances in
/// level and gain, and in detail. The first suits a few rows of a unit like the others.
const PRIORS: [(f64, f64); 5] = [
    (1.0, 0.1),
    (1.0, 1.0),
    (50.0, 1.0),
    (50.0, 30.0),
    (1000.0, 3000.0),
];
/// The logarithm of the odds of each of those over the next.
const LOG_ODDS: f64 = 3.0;

/// One of the [`PRIORS`] on a task's random effects.
struct CandidatePrior {
    precision: Mat<f64>,
    /// The log prior odds plus the log normalising constant, which do not depend on the data.
    log_weight: f64,
}

/// The state that the adaptation of all new tasks of one target shares.
struct TaskAdapter<'a> {
    model: &'a Model,
    builder: &'a NormalEquationBuilder<'a>,
    matrix: &'a DesignMatrix,
    outlier_filter: &'a OutlierFilter,
    hyperparameters: &'a Hyperparameters,
    target: usize,
    /// The variance of the fleet's residuals.
    noise_variance: f32,
    /// The design effect of the fleet's residuals.
    fleet_design_effect: f32,
    scale_prior: ScalePrior,
    /// The candidate priors, or empty if tasks have no random effects.
    priors: Vec<CandidatePrior>,
}

/// The estimates for one adapted task.
struct AdaptedTask {
    scale: TargetScale,
    offsets: Mat<f64>,
    noise_factor: f32,
    outlier_count: usize,
}

impl Model {
    /// Returns the model with `dataset.unit_count` units, and each task with rows refitted to them.
    ///
    /// The predictions of all other tasks are unchanged. Without `has_task_offsets`, the refitted
    /// tasks have no random effects. The report is the number of excluded outliers.
    pub fn adapt(
        &self,
        dataset: RawDataset,
        bounds: &[TargetBounds],
        has_task_offsets: bool,
        hyperparameters: &Hyperparameters,
        monitor: &ProgressMonitor,
    ) -> Result<FitResult<usize>> {
        let penalties = self.require_variance_components()?;
        let outlier_filter = self.require_outlier_filter()?;
        let network = &self.network;
        let (targets, known, tasks) = (
            network.target_count(),
            network.task_count(),
            dataset.unit_count * network.target_count(),
        );
        ensure!(
            bounds.len() == targets,
            "bounds has {} entries, expected {targets}",
            bounds.len()
        );
        check_network_size(network.input_count(), network.rule_count(), tasks)?;
        check_limit(
            "adapted parameters per task (rules × inputs)",
            network.rule_count() * network.term_count(),
            MAX_PARAMETERS,
        )?;
        let (mut encoded, noise) = (
            encode_and_impute(self, dataset)?,
            penalties.residual_variances(),
        );
        encoded.normalise_weights();

        let mut model = self.clone();
        // The fleet's entries come last, and a new task starts as a copy of its fleet's.
        let origin = |task: usize| {
            if task < known {
                task
            } else {
                known + task % targets
            }
        };
        model.scales = (0..tasks + targets)
            .map(|task| self.scales[origin(task)])
            .collect();
        model.intervals.noise_factors = Array1::from_shape_fn(tasks + targets, |task| {
            self.intervals.noise_factors[origin(task)]
        });
        model
            .network
            .rule_starts
            .resize(tasks + 1, network.rule_count());
        model.network.offsets =
            Array3::from_shape_fn((tasks, network.rule_count(), network.term_count()), |at| {
                network.offsets.get(at).copied().unwrap_or(0.0)
            });
        let rows = encoded.count_task_rows();
        encoded.merge_duplicates();
        self.imputer
            .downweight_incomplete_rows(&mut encoded, &model.network, &noise);
        let guards = estimate_outlier_bounds(
            &encoded.tasks,
            targets,
            outlier_filter.objective,
            hyperparameters,
        )
        .into_iter()
        .enumerate();
        let guards = guards.map(|(task, own)| {
            if rows[task] == 0 && task < known {
                outlier_filter.bounds[task]
            } else {
                own
            }
        });
        let mut outlier_filter = OutlierFilter {
            bounds: guards.collect(),
            ..outlier_filter.clone()
        };

        let (builder, mut outliers) = (NormalEquationBuilder::new(self), 0);
        for (target, &bounds) in bounds.iter().enumerate() {
            let kurtosis = outlier_filter.noise_profiles[target].kurtosis.into();
            let scales = iter_target_tasks(&self.scales[..known], target, targets);
            let teacher = TaskAdapter {
                model: self,
                builder: &builder,
                matrix: &encoded.matrix,
                outlier_filter: &outlier_filter,
                hyperparameters,
                target,
                noise_variance: noise[target],
                fleet_design_effect: hyperparameters
                    .compute_design_effect(penalties.rows_per_observation(target)),
                scale_prior: ScalePrior {
                    tolerance_factor: LEEWAY,
                    ..ScalePrior::new(self.scales[known + target], kurtosis, scales)
                },
                priors: if has_task_offsets {
                    self.priors(target)?
                } else {
                    Vec::new()
                },
            };
            let given: Vec<_> = (target..tasks)
                .step_by(targets)
                .filter(|&task| rows[task] > 0)
                .collect();
            let learned = given.par_iter().map(|&task| {
                monitor
                    .check_cancelled()
                    .map(|()| teacher.learn(task, &encoded.tasks[task]))
            });
            for (&task, learned) in given.iter().zip(learned.collect::<Result<Vec<_>>>()?) {
                outlier_filter.bounds[task] =
                    outlier_filter.bounds[task].widen_for_scale(&learned.scale);
                model.scales[task] = learned.scale.with_bounds(bounds);
                model.intervals.noise_factors[task] = learned.noise_factor;
                model
                    .network
                    .offsets
                    .index_axis_mut(Axis(0), task)
                    .assign(&uncentre_consequents(network, learned.offsets.as_ref()));
                outliers += learned.outlier_count;
                (model.residual_model.iter_mut()).for_each(|residuals| residuals.reset_task(task));
            }
        }
        model.outlier_filter = Some(outlier_filter);
        model.validate()?;
        Ok(FitResult {
            model,
            task_row_counts: rows,
            out_of_range_counts: encoded.out_of_range_counts,
            report: outliers,
        })
    }

    /// Each of the [`PRIORS`], together with the ways in which the known units actually differ.
    fn priors(&self, target: usize) -> Result<Vec<CandidatePrior>> {
        let (network, penalties) = (&self.network, self.require_variance_components()?);
        let tasks = (target..network.task_count())
            .step_by(network.target_count() * (network.unit_count() / 1024 + 1));
        let known: Vec<_> = tasks
            .map(|task| centre_consequents(network, network.offsets.index_axis(Axis(0), task)))
            .collect();
        let known = Mat::from_fn(known[0].nrows(), known.len(), |at, unit| {
            known[unit][(at, 0)]
        });
        let known = &known * known.transpose() / known.ncols() as f64;
        let each = PRIORS
            .par_iter()
            .enumerate()
            .map(|(rank, &(broad, detail))| {
                let covariance =
                    penalties.compute_prior_covariance(network, target, |direction, variance| {
                        match direction {
                            OffsetKind::InterceptOrGain => {
                                broad * variance.max(MIN_DEPARTURE.powi(2))
                            }
                            OffsetKind::Detail => detail * variance.max(MIN_DETAIL.powi(2)),
                        }
                    });
                let factor = Cholesky::new((covariance + &known).as_ref());
                CandidatePrior {
                    precision: factor.inverse(),
                    log_weight: -0.5 * factor.log_determinant() - LOG_ODDS * rank as f64,
                }
            });
        Ok(each.collect())
    }
}

impl TaskAdapter<'_> {
    /// The scale, the outliers and the offsets depend on each other, and are settled in turn.
    fn learn(&self, task: usize, values: &[WeightedSample<f64>]) -> AdaptedTask {
        let (noise, size) = (
            &self.outlier_filter.noise_profiles[self.target],
            self.model.network.rule_count() * self.model.network.term_count(),
        );
        let fleet = self.predict(&self.builder.consequents, values);
        let mut kept: Vec<_> = (0..values.len())
            .filter(|&at| !self.outlier_filter.bounds[task].is_out_of_range(values[at].y))
            .collect();
        let (mut scale, mut offsets, mut held_out) =
            (self.scale_prior.scale, Mat::zeros(size, 1), Vec::new());
        let (mut before, [low, high]) = (scale, scale.standardised_limits());
        for round in 0..3 {
            let own: Vec<_> = kept.iter().map(|&at| values[at]).collect();
            let expected: Vec<_> = kept
                .iter()
                .map(|&at| values[at].with_value(fleet[at].max(low).min(high)))
                .collect();
            scale = infer_new_task_limits(
                self.scale_prior.select_task_scale(&FleetComparison::new(
                    &own,
                    &expected,
                    noise,
                    self.fleet_design_effect,
                )),
                &self.scale_prior.scale,
                &own,
            );
            if !scale.has_same_transform(&std::mem::replace(&mut before, scale)) {
                offsets.fill(0.0);
            }
            let fits = self.fits(scale, values, &fleet, &offsets);
            let outlier_filter = self.outlier_filter.for_task(task, &scale);
            let factor = noise.estimate_noise_factor(&fits);
            kept = (0..values.len())
                .filter(|&at| {
                    !outlier_filter.is_outlier(
                        0,
                        values[at].y,
                        fits[at].y,
                        factor,
                        self.hyperparameters,
                    )
                })
                .collect();
            let residuals: Vec<_> = kept
                .iter()
                .map(|&at| fits[at].with_value(fits[at].y.residual))
                .collect();
            let variance = self.noise_variance.max(compute_mean(
                residuals
                    .iter()
                    .map(|row| f64::from(row.weight * row.y * row.y)),
            ) as f32);
            let discount = estimate_design_effect(std::slice::from_ref(&residuals)).max(
                estimate_short_series_design_effect(&expected, noise, self.fleet_design_effect),
            );

            // Each row's departure from the fleet's curve, as one step from the present offsets.
            let loss = HuberLoss::new(self.outlier_filter.objective, self.hyperparameters);
            let departures = kept.iter().map(|&at| {
                let FittedValue {
                    prediction,
                    residual,
                } = fits[at].y;
                let weight = values[at].weight * loss.compute_weight(residual, variance.sqrt())
                    / (variance * discount);
                WeightedSample {
                    row_index: values[at].row_index,
                    weight,
                    y: prediction + residual - fleet[at],
                }
            });
            let departures: Vec<_> = departures.collect();
            let fold_of = |at: usize| at * FOLDS / values.len();
            let folds: Vec<_> = (0..FOLDS)
                .map(|fold| {
                    let rows = departures
                        .iter()
                        .zip(&kept)
                        .filter(|(_, at)| fold_of(**at) == fold);
                    let mut sums = vec![0.0; count_equation_values(size)];
                    self.builder.add_rows(
                        self.matrix,
                        self.fleet_task(),
                        &rows.map(|(row, _)| *row).collect::<Vec<_>>(),
                        &mut sums,
                    );
                    sums
                })
                .collect();
            let without = |left_out: usize| {
                let mut sums = vec![0.0; count_equation_values(size)];
                folds
                    .iter()
                    .enumerate()
                    .filter(|(fold, _)| *fold != left_out)
                    .for_each(|(_, fold)| add_elementwise(&mut sums, fold));
                sums
            };
            let prior = self.likeliest(&without(FOLDS));
            let solve = |left_out: usize| {
                prior.map_or_else(
                    || Mat::zeros(size, 1),
                    |prior| {
                        let FactorisedSystem {
                            factor,
                            right_side: right,
                        } = factorise_system(&without(left_out), prior.precision.as_ref());
                        factor.solve(right.as_ref())
                    },
                )
            };
            offsets = solve(FOLDS);
            for fold in (0..FOLDS).filter(|_| round == 2) {
                let fits = self
                    .fits(scale, values, &fleet, &solve(fold))
                    .into_iter()
                    .enumerate();
                let sound = fits.filter(|(at, _)| {
                    fold_of(*at) == fold && !outlier_filter.bounds[0].is_out_of_range(values[*at].y)
                });
                held_out.extend(sound.map(|(_, fit)| fit.with_value(fit.y.residual)));
            }
        }
        AdaptedTask {
            scale,
            offsets,
            noise_factor: self.interval_factor(held_out),
            outlier_count: values.len() - kept.len(),
        }
    }

    fn fleet_task(&self) -> usize {
        self.model.network.task_count() + self.target
    }

    /// What the fleet's task predicts with these `lines`.
    fn predict(&self, lines: &PackedMatrices, values: &[WeightedSample<f64>]) -> Vec<f32> {
        let mut outputs = Vec::with_capacity(values.len());
        self.matrix.for_each_batch(
            PackedRules {
                antecedents: &self.builder.antecedents,
                consequents: lines,
            },
            self.fleet_task(),
            values,
            |pass, _| outputs.extend(pass.predictions()),
        );
        outputs
    }

    /// How a task with this scale and these offsets from the `fleet`'s predictions fits its values.
    fn fits(
        &self,
        scale: TargetScale,
        values: &[WeightedSample<f64>],
        fleet: &[f32],
        offsets: &Mat<f64>,
    ) -> Vec<WeightedSample<FittedValue>> {
        let (lines, task) = (
            uncentre_consequents(&self.model.network, offsets.as_ref()),
            self.fleet_task(),
        );
        let mut bank = PackedMatrices::new(lines.nrows(), lines.ncols(), vec![0; task + 1]);
        lines
            .indexed_iter()
            .for_each(|((rule, term), &value)| bank.set(task, rule, term, value));
        let ([low, high], own) = (scale.standardised_limits(), self.predict(&bank, values));
        let each = values
            .iter()
            .zip(fleet)
            .zip(own)
            .map(|((value, fleet), own)| {
                value.with_value(FittedValue {
                    prediction: fleet + own,
                    residual: scale.standardise(value.y) - (fleet + own).max(low).min(high),
                })
            });
        each.collect()
    }

    /// The prior under which the rows with these equations are most probable.
    fn likeliest(&self, sums: &[f64]) -> Option<&CandidatePrior> {
        let evidence = |prior: &CandidatePrior| {
            let FactorisedSystem {
                factor,
                right_side: right,
            } = factorise_system(sums, prior.precision.as_ref());
            let explained = (right.transpose() * factor.solve(right.as_ref()))[(0, 0)];
            prior.log_weight + 0.5 * (explained - factor.log_determinant())
        };
        let each = self.priors.iter().map(|prior| (evidence(prior), prior));
        each.max_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, prior)| prior)
    }

    /// A task's noise over the fleet's, from its held-out residuals.
    fn interval_factor(&self, held_out: Vec<WeightedSample>) -> f32 {
        let (intervals, target) = (&self.model.intervals, self.target);
        let mut by_task = vec![Vec::new(); target + 1];
        by_task[target] = held_out;
        let scores = intervals.compute_absolute_scores(
            self.matrix,
            &self.builder.antecedents,
            &intervals.pack_tails(&self.model.network),
            &by_task,
        );
        // The fleet's scores are of units that it knows well, so a worse showing counts in full.
        let typical = compute_mean(
            intervals
                .absolute_scores
                .row(target)
                .iter()
                .map(|&score| score.min(3.0).into()),
        );
        let shown = compute_mean(scores[target].iter().map(|score| score.y.min(3.0).into()))
            / typical.max(1e-12);
        intervals
            .estimate_noise_factor(target, &scores[target])
            .max(shown as f32)
    }
}
