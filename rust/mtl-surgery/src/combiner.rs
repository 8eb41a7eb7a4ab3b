//! Validates the inputs of a step, dispatches to the method, and holds the state between steps.

use rand::{SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::active_tasks::{ActiveTasks, MAX_TASK_WEIGHT};
use crate::error::{check_length, is_finite_nonnegative};
use crate::methods::{
    aligned, cagrad, config, db_mtl, dualproj, famo, gradnorm, gradvac, imtl_g, jgda, mgda, nash,
    pcgrad, uncertainty, upgrad,
};
use crate::{Error, GramMatrix, Method};

/// An odd multiplier that separates the random streams of consecutive seeds.
const SEED_MULTIPLIER: u64 = 0xD134_2543_DE82_EF95;

/// The state from which a [`Combiner`] resumes exactly.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CombinerState {
    /// Together with `step_count`, determines the random order in which tasks are visited.
    pub seed: u64,
    /// The number of completed steps.
    pub step_count: u64,
    /// One row per task for a stateful method after its first step, and empty otherwise.
    pub task_states: Vec<Vec<f64>>,
}

/// Computes the weights of the task gradients from the [`GramMatrix`] of each step.
#[derive(Debug, Clone)]
pub struct Combiner {
    method: Method,
    state: CombinerState,
    active_tasks: ActiveTasks,
}

impl Combiner {
    /// Creates a combiner. `seed` affects only `pcgrad` and `gradvac`, which shuffle the tasks.
    pub fn new(method: Method, seed: u64) -> Self {
        let state = CombinerState {
            seed,
            ..CombinerState::default()
        };
        Self {
            method,
            state,
            active_tasks: ActiveTasks::default(),
        }
    }

    /// Returns the surgery method.
    pub fn method(&self) -> Method {
        self.method
    }

    /// Returns the state to save in a checkpoint.
    pub fn state(&self) -> &CombinerState {
        &self.state
    }

    /// Returns one weight per task, with `task_weights` included, and advances the state one step.
    ///
    /// The update is Σ `weights[t]` · (gradient t). A task whose gradient or task weight is zero is
    /// excluded before the method runs, and gets weight zero. `task_weights` replace the default of
    /// 1 or 1/T (see [`Method::has_sum_scale`]), where T is the number of remaining tasks.
    /// `gradnorm`, `db-mtl`, `famo` and `uncertainty` require `losses`.
    pub fn compute_weights(
        &mut self,
        gram: &GramMatrix,
        task_weights: Option<&[f64]>,
        losses: Option<&[f64]>,
    ) -> Result<Vec<f64>, Error> {
        let task_count = gram.task_count();
        if let Some(task_weights) = task_weights {
            check_task_weights(task_weights, task_count)?;
        }
        if let Some(losses) = losses {
            check_length("losses", losses.len(), task_count)?;
        }
        self.check_task_count(task_count)?;
        gram.check_finite()?;

        self.active_tasks
            .load_gram(gram, task_weights, self.method.has_sum_scale());
        if self.active_tasks.len() == 0 {
            return Ok(vec![0.0; task_count]);
        }
        let active_weights = self.run_method(task_count, losses)?;
        self.state.step_count = self.state.step_count.wrapping_add(1);
        if active_weights.len() == task_count {
            return Ok(active_weights);
        }
        let mut weights = vec![0.0; task_count];
        for (&task_index, weight) in self.active_tasks.indices.iter().zip(active_weights) {
            weights[task_index] = weight;
        }
        Ok(weights)
    }

    /// Updates the logits of `famo` from the losses on the last step's batch after that step.
    ///
    /// Without this call, `famo` uses the losses of the next step instead. A task whose loss is
    /// zero or not finite is excluded. Other methods ignore the call.
    pub fn record_losses_after_step(&mut self, losses: &[f64]) -> Result<(), Error> {
        self.check_task_count(losses.len())?;
        if self.method == Method::Famo && !self.state.task_states.is_empty() {
            let has_loss = |&index: &usize| losses[index].is_finite() && losses[index] != 0.0;
            let task_indices: Vec<usize> = (0..losses.len()).filter(has_loss).collect();
            let losses = validate_losses(self.method, &task_indices, Some(losses))?;
            famo::update_logits(&task_indices, losses, &mut self.state.task_states);
        }
        Ok(())
    }

    /// Replaces the state with one that was saved by the same method.
    pub fn load_state(&mut self, state: CombinerState) -> Result<(), Error> {
        let is_valid = |task_state: &Vec<f64>| match self.method {
            Method::GradVac => gradvac::is_valid_state(task_state, state.task_states.len()),
            Method::GradNorm => gradnorm::is_valid_state(task_state),
            Method::Famo => famo::is_valid_state(task_state),
            Method::Uncertainty => uncertainty::is_valid_state(task_state),
            _ => false,
        };
        if let Some(task_index) = state.task_states.iter().position(|row| !is_valid(row)) {
            return Err(Error::InvalidTaskState {
                method: self.method,
                task_index,
                values: state.task_states[task_index].clone(),
            });
        }
        self.state = state;
        Ok(())
    }

    fn check_task_count(&self, task_count: usize) -> Result<(), Error> {
        let expected = self.state.task_states.len();
        (expected == 0 || expected == task_count).ok_or(Error::TaskCountChanged {
            method: self.method,
            actual: task_count,
            expected,
        })
    }

    /// Returns the weights of the active tasks. `task_count` includes the inactive tasks.
    fn run_method(&mut self, task_count: usize, losses: Option<&[f64]>) -> Result<Vec<f64>, Error> {
        let CombinerState {
            seed,
            step_count,
            task_states,
        } = &mut self.state;
        let tasks = &self.active_tasks;
        // The generator is reseeded on each step, so a checkpoint needs only two integers for it.
        let create_rng =
            || Xoshiro256PlusPlus::seed_from_u64(seed.wrapping_mul(SEED_MULTIPLIER) ^ *step_count);
        let get_losses = || validate_losses(self.method, &tasks.indices, losses);
        Ok(match self.method {
            Method::Jgda => jgda::compute_weights(tasks),
            Method::Sum => tasks.task_weights.clone(),
            Method::PcGrad => pcgrad::compute_weights(tasks, &mut create_rng()),
            Method::GradVac => {
                gradvac::compute_weights(tasks, &mut create_rng(), task_count, task_states)
            }
            Method::GradNorm => gradnorm::compute_weights(tasks, get_losses()?, task_states),
            Method::Mgda => mgda::compute_weights(tasks),
            Method::UpGrad => upgrad::compute_weights(tasks),
            Method::CaGrad => cagrad::compute_weights(tasks),
            Method::ConFig => config::compute_weights(tasks)?,
            Method::ImtlG => imtl_g::compute_weights(tasks)?,
            Method::Aligned => aligned::compute_weights(tasks)?,
            Method::DualProj => dualproj::compute_weights(tasks),
            Method::Nash => nash::compute_weights(tasks),
            Method::DbMtl => db_mtl::compute_weights(tasks, get_losses()?),
            Method::Famo => famo::compute_weights(tasks, get_losses()?, task_states),
            Method::Uncertainty => uncertainty::compute_weights(tasks, get_losses()?, task_states),
        })
    }
}

fn check_task_weights(task_weights: &[f64], task_count: usize) -> Result<(), Error> {
    check_length("task_weights", task_weights.len(), task_count)?;
    let is_out_of_range = |weight: &f64| !(0.0..=MAX_TASK_WEIGHT).contains(weight);
    match task_weights.iter().position(is_out_of_range) {
        Some(task_index) => Err(Error::InvalidTaskWeight {
            task_index,
            value: task_weights[task_index],
        }),
        None => Ok(()),
    }
}

/// Returns `losses` if they are present, and finite and non-negative at `task_indices`.
fn validate_losses<'a>(
    method: Method,
    task_indices: &[usize],
    losses: Option<&'a [f64]>,
) -> Result<&'a [f64], Error> {
    let losses = losses.ok_or(Error::MissingLosses(method))?;
    let is_invalid = |&index: &usize| !is_finite_nonnegative(losses[index]);
    match task_indices.iter().copied().find(is_invalid) {
        Some(task_index) => Err(Error::InvalidLoss {
            method,
            task_index,
            value: losses[task_index],
        }),
        None => Ok(losses),
    }
}
