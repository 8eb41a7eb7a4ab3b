//! Refitting of the consequents of a model that was trained on a sample, from all rows' statistics.

use faer::{Mat, MatRef};
use ndarray::{Axis, s};
use rayon::prelude::*;

use super::normal_equations::{FactorisedSystem, add_elementwise, factorise_system};
use super::prior::uncentre_consequents;
use super::sufficient_statistics::{
    FIRST_EQUATION_COLUMN, ROW_COUNT_COLUMN, SQUARED_ERROR_COLUMN, SufficientStatistics,
    WEIGHT_COLUMN,
};
use crate::error::Result;
use crate::model::{Model, Objective};
use crate::optim::Cholesky;
use crate::progress::ProgressMonitor;

/// The prior deviation of a step to the shared lines, beyond that of a task's offsets. Without it,
/// a fleet of identical units could learn nothing from its rows.
const SHARED_DEVIATION: f64 = 0.1;

impl SufficientStatistics {
    /// Returns `model` with its consequents refitted to all rows that were added.
    ///
    /// `trained_fraction` is the fraction of those rows that `model` was trained on. Without
    /// `has_task_offsets`, only the shared consequents change.
    pub fn solve(
        &self,
        model: &Model,
        trained_fraction: f64,
        has_task_offsets: bool,
        monitor: &ProgressMonitor,
    ) -> Result<Model> {
        self.validate_shape(model)?;
        let (network, mut solved) = (&model.network, model.clone());
        for target in (0..network.target_count()).filter(|_| self.is_solvable()) {
            let tasks = (target..network.task_count()).step_by(network.target_count());
            let tasks: Vec<_> = tasks
                .filter(|&task| self.of(task)[SQUARED_ERROR_COLUMN] > 0.0)
                .collect();
            if tasks.is_empty() {
                continue;
            }
            let system = TargetSystem::new(
                self,
                model,
                target,
                &tasks,
                1.0 - trained_fraction.clamp(0.0, 1.0),
                monitor,
            )?;
            // A lone unit is its own fleet.
            if has_task_offsets && network.unit_count() > 1 {
                system.step_each(&mut solved)?;
            } else {
                system.step_together(&mut solved);
            }
            system.finish_level(&mut solved)?;
        }
        solved.validate()?;
        Ok(solved)
    }

    fn of(&self, task: usize) -> &[f64] {
        self.values.row(task).to_slice().unwrap_or_default()
    }
}

/// The normal equations of one target. The prior mean is the model's current consequents.
struct TargetSystem<'a> {
    sums: &'a SufficientStatistics,
    model: &'a Model,
    target: usize,
    tasks: &'a [usize],
    monitor: &'a ProgressMonitor,
    /// The variance of the held-out residuals.
    variance: f64,
    /// The number of rows that are equivalent to one independent observation.
    rows_per_observation: f64,
    /// The product of `variance`, `rows_per_observation` and the mean row weight.
    penalty_scale: f64,
    /// The fraction of the step that is taken, which is that of the rows outside the training
    /// sample. A table slightly too large for memory thus gives nearly the in-memory model.
    step_fraction: f64,
    /// The prior covariance of a task's random effects.
    covariance: Mat<f64>,
}

impl<'a> TargetSystem<'a> {
    fn new(
        sums: &'a SufficientStatistics,
        model: &'a Model,
        target: usize,
        tasks: &'a [usize],
        step_fraction: f64,
        monitor: &'a ProgressMonitor,
    ) -> Result<Self> {
        let penalties = model.require_variance_components()?;
        let total = |column: usize| tasks.iter().map(|&task| sums.of(task)[column]).sum::<f64>();
        let variance = f64::from(penalties.residual_variances()[target]);
        let rows_per_observation = f64::from(penalties.rows_per_observation(target));
        Ok(Self {
            sums,
            model,
            target,
            tasks,
            monitor,
            variance,
            rows_per_observation,
            penalty_scale: variance * rows_per_observation * total(WEIGHT_COLUMN)
                / total(ROW_COUNT_COLUMN),
            step_fraction,
            covariance: penalties.compute_prior_covariance(
                &model.network,
                target,
                |_, variance| variance,
            ),
        })
    }

    /// `Q`: the penalty on a step to the shared lines.
    fn shared_penalty(&self) -> Mat<f64> {
        let mut covariance = self.covariance.clone();
        (0..covariance.nrows()).for_each(|at| covariance[(at, at)] += SHARED_DEVIATION.powi(2));
        Cholesky::new(covariance.as_ref()).inverse() * self.penalty_scale
    }

    /// One step for all tasks: `(Σ H_t + Q)·Δ = Σ b_t`.
    fn step_together(&self, solved: &mut Model) {
        let mut pooled = vec![0.0; self.sums.values.ncols()];
        for &task in self.tasks {
            add_elementwise(&mut pooled, self.sums.of(task));
        }
        let penalty = self.shared_penalty();
        let FactorisedSystem {
            factor,
            right_side: right,
        } = factorise_system(&pooled[FIRST_EQUATION_COLUMN..], penalty.as_ref());
        let step = factor.solve(right.as_ref());
        self.shift_shared(solved, step.as_ref());
        let gain = dot(step.as_ref(), (right + &penalty * &step).as_ref());
        let freedom = freedom(factor.inverse().as_ref(), penalty.as_ref());
        for &task in self.tasks {
            self.tighten_intervals(solved, task, &pooled, gain, freedom);
        }
    }

    /// A step `Δ` to the shared lines and a step `e_t` to each task's offsets, which have the
    /// penalty `P`. Then `(H_t + P)·(Δ + e_t) = b_t + P·Δ`, and eliminating the `e_t` leaves one
    /// system for `Δ`.
    fn step_each(&self, solved: &mut Model) -> Result<()> {
        let penalty = &(Cholesky::new(self.covariance.as_ref()).inverse() * self.penalty_scale);
        let (size, count) = (penalty.nrows(), self.tasks.len());
        let equations = |task: usize| -> Result<_> {
            self.monitor
                .advance_progress(0.5 / self.model.network.task_count() as f64)?;
            Ok(factorise_system(
                &self.sums.of(task)[FIRST_EQUATION_COLUMN..],
                penalty.as_ref(),
            ))
        };

        // Fixed chunks, added in order, keep the result the same on any number of threads.
        let chunks = ((1 << 24) / (size * size)).clamp(2, 16);
        let chunks = self.tasks.par_chunks(count.div_ceil(chunks)).map(|tasks| {
            let (mut inverses, mut steps) = (Mat::zeros(size, size), Mat::zeros(size, 1));
            let mut freedoms = Vec::new();
            for &task in tasks {
                let FactorisedSystem {
                    factor,
                    right_side: right,
                } = equations(task)?;
                let inverse = factor.inverse();
                freedoms.push(freedom(inverse.as_ref(), penalty.as_ref()));
                inverses += inverse;
                steps += factor.solve(right.as_ref());
            }
            Ok((inverses, steps, freedoms))
        });
        let (mut matrix, mut steps) = (Mat::<f64>::zeros(size, size), Mat::<f64>::zeros(size, 1));
        let mut freedoms = Vec::new();
        for chunk in chunks.collect::<Result<Vec<_>>>()? {
            matrix += chunk.0;
            steps += chunk.1;
            freedoms.extend(chunk.2);
        }
        let matrix = self.shared_penalty() + penalty * count as f64 - penalty * matrix * penalty;
        let shared = Cholesky::new(matrix.as_ref()).solve((penalty * steps).as_ref());
        self.shift_shared(solved, shared.as_ref());

        let pull = penalty * &shared;
        let steps = self.tasks.par_iter().map(|&task| {
            let FactorisedSystem {
                factor,
                right_side: right,
            } = equations(task)?;
            let whole = factor.solve((&right + &pull).as_ref());
            let own = &whole - &shared;
            let gain = dot(whole.as_ref(), (right + penalty * &own).as_ref());
            Ok((
                uncentre_consequents(&self.model.network, own.as_ref()),
                gain,
            ))
        });
        let steps = steps.collect::<Result<Vec<_>>>()?;
        for ((&task, (step, gain)), freedom) in self.tasks.iter().zip(steps).zip(freedoms) {
            let mut offsets = solved.network.offsets.index_axis_mut(Axis(0), task);
            offsets.scaled_add(self.step_fraction as f32, &step);
            self.tighten_intervals(solved, task, self.sums.of(task), gain, freedom);
        }
        Ok(())
    }

    /// Takes the rest of the step in the fleet's level, so that predictions add up over all rows.
    /// The rows that were seen had no part in that step: they added up already.
    fn finish_level(&self, solved: &mut Model) -> Result<()> {
        if self.model.require_outlier_filter()?.objective == Objective::Mean {
            let (rules, mut shortfall, mut weight) = (self.model.network.rule_count(), 0.0, 0.0);
            for sums in self.tasks.iter().map(|&task| self.sums.of(task)) {
                // Firing strengths add up to 1, so the levels' sums add up to the residuals'.
                shortfall += sums[FIRST_EQUATION_COLUMN..][..rules].iter().sum::<f64>();
                weight += sums[WEIGHT_COLUMN];
            }
            let mut levels = solved.network.consequents.slice_mut(s![self.target, .., 0]);
            levels += ((1.0 - self.step_fraction) * shortfall / weight) as f32;
        }
        Ok(())
    }

    fn shift_shared(&self, solved: &mut Model, step: MatRef<f64>) {
        let lines = &mut solved.network.consequents;
        let mut lines = lines.index_axis_mut(Axis(0), self.target);
        lines.scaled_add(
            self.step_fraction as f32,
            &uncentre_consequents(&self.model.network, step),
        );
    }

    /// Takes off a task's intervals what the step took off its squared residuals (`gain`), less
    /// what `freedom` fitted parameters would gain by chance.
    fn tighten_intervals(
        &self,
        solved: &mut Model,
        task: usize,
        sums: &[f64],
        gain: f64,
        freedom: f64,
    ) {
        let factor = f64::from(self.model.intervals.noise_factors[task]);
        let gain = (gain - 2.0 * freedom * self.penalty_scale).max(0.0) * self.step_fraction
            / sums[WEIGHT_COLUMN];
        // New rows show the error better than the sample's folds did, unless they repeat its rows.
        let (shown, held_out) = (
            sums[SQUARED_ERROR_COLUMN] / sums[WEIGHT_COLUMN],
            self.variance * factor * factor,
        );
        let trust = self.step_fraction / self.rows_per_observation.max(1.0);
        let before = shown + (1.0 - trust) * (held_out - shown).max(0.0);
        let after = ((before - gain).max(0.01 * before) / self.variance).sqrt();
        solved.intervals.noise_factors[task] = after.min(factor) as f32;
    }
}

/// Returns the effective degrees of freedom, from `(H + P)⁻¹` and `P`.
fn freedom(inverse: MatRef<f64>, penalty: MatRef<f64>) -> f64 {
    penalty.nrows() as f64 - dot(inverse, penalty)
}

/// The sum of the products of two matrices' entries.
fn dot(a: MatRef<f64>, b: MatRef<f64>) -> f64 {
    let columns = a.col_iter().zip(b.col_iter());
    columns.map(|(a, b)| a.transpose() * b).sum()
}
