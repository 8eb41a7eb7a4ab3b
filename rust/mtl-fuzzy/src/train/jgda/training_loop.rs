//! The JGDA training loop: Algorithm 1 of the paper, with mini-batches.

use mtl_surgery::{AdaptiveRates, Combiner, GramMatrix, combine_gradients};
use ndarray::{Array1, Array2, Array3};
use rand::RngExt;

use super::gradient::{Backpropagation, apply_gradient, count_parameters_per_rule};
use super::settings::Descent;
use crate::data::{DesignMatrix, TaskSamples, WeightedSample, compute_mean};
use crate::error::Result;
use crate::model::{FuzzyNetwork, TargetScale};
use crate::optim::{Rng, TaskSampler, create_rng};
use crate::progress::ProgressMonitor;

/// The minimum initial rule width of a network with one input.
const MIN_INITIAL_WIDTH: f32 = 0.08;

/// The number of steps between progress updates. Two concurrent runs that updated the monitor on
/// every step would contend for its counter.
const STEPS_PER_PROGRESS_UPDATE: usize = 256;

/// The training metrics of one epoch.
#[derive(Clone, Debug)]
pub struct EpochRecord {
    /// The RMSE of each task over the batches of the epoch, in the units of its target. It is 0
    /// for a task that has no rows or a constant target.
    pub rmse: Vec<f64>,
    /// The learning rate of the shared rules.
    pub global_rate: f64,
    /// The learning rate of the specific rules of each task.
    pub task_rates: Vec<f64>,
    /// The fraction of steps in which the gradients of at least two tasks conflicted.
    pub conflict_fraction: f64,
}

/// The result of one training run.
pub(super) struct DescentResult {
    pub network: FuzzyNetwork,
    pub history: Vec<EpochRecord>,
}

/// The network, optimiser state and buffers of one training run.
pub(super) struct DescentState<'a> {
    settings: &'a Descent,
    matrix: &'a DesignMatrix,
    scales: &'a [TargetScale],
    network: FuzzyNetwork,
    task_samplers: Vec<TaskSampler>,
    /// The number of steps in one pass over the largest task.
    steps_per_epoch: usize,
    rng: Rng,
    backpropagation: Backpropagation,
    /// α. The weights sum to 1 under every surgery method, so that the effective learning rate
    /// does not grow with the task count.
    task_weights: Vec<f64>,
    combiner: Combiner,
    learning_rates: AdaptiveRates,
    /// The loss of each task on its latest batch.
    task_losses: Vec<f64>,
    /// The gradient of each of `task_losses` with respect to the shared rules.
    shared_gradients: Vec<Vec<f32>>,
    combined_gradient: Vec<f32>,
}

impl<'a> DescentState<'a> {
    pub fn new(
        settings: &'a Descent,
        matrix: &'a DesignMatrix,
        mut tasks: TaskSamples,
        scales: &'a [TargetScale],
        seed: u64,
    ) -> Result<Self> {
        // The scale alone predicts a constant target, whose samples would bias the shared
        // consequents towards 0.
        for (samples, scale) in tasks.iter_mut().zip(scales) {
            if scale.std_dev == 0.0 {
                samples.clear();
            }
        }
        let network = initialise_network(settings, matrix, seed);
        let max_row_count = tasks.iter().map(Vec::len).max().unwrap_or(0).max(1);
        let zero_gradient =
            vec![0.0; network.shared_rule_count() * count_parameters_per_rule(&network)];
        let rate_settings = settings.rate_adaptation.unwrap_or_default();
        Ok(Self {
            settings,
            matrix,
            scales,
            steps_per_epoch: max_row_count.div_ceil(settings.batch_size),
            rng: create_rng(seed, 1),
            backpropagation: Backpropagation::new(&network, settings.batch_size.min(max_row_count)),
            network,
            task_weights: compute_task_weights(matrix, &tasks, settings.use_grey_weights),
            combiner: Combiner::new(settings.surgery, seed),
            learning_rates: AdaptiveRates::new(tasks.len(), settings.learning_rate, rate_settings)?,
            task_losses: vec![0.0; tasks.len()],
            shared_gradients: vec![zero_gradient.clone(); tasks.len()],
            combined_gradient: zero_gradient,
            task_samplers: tasks.into_iter().map(TaskSampler::new).collect(),
        })
    }

    /// Runs all epochs, and advances `monitor` by `progress_fraction` in total.
    ///
    /// The returned network is the mean of the iterates of the last 10% of the epochs (tail
    /// averaging). The learning rates do not decay to 0, so the last iterate has mini-batch noise.
    pub fn run_epochs(
        mut self,
        monitor: &ProgressMonitor,
        progress_fraction: f64,
    ) -> Result<DescentResult> {
        let epoch_count = self.settings.epoch_count;
        let first_averaged_epoch_index = epoch_count - epoch_count.div_ceil(10);
        let mut averaged_network = self.network.clone();
        let mut history = Vec::new();
        for epoch_index in 0..epoch_count {
            history.push(self.run_epoch(monitor, progress_fraction / epoch_count as f64)?);
            if let Some(averaged_count) = epoch_index.checked_sub(first_averaged_epoch_index) {
                let weight = 1.0 / (averaged_count + 1) as f32;
                update_running_mean(&mut averaged_network, &self.network, weight);
            }
        }
        Ok(DescentResult {
            network: averaged_network,
            history,
        })
    }

    fn run_epoch(
        &mut self,
        monitor: &ProgressMonitor,
        progress_fraction: f64,
    ) -> Result<EpochRecord> {
        let mut mean_squared_errors = vec![0.0; self.task_samplers.len()];
        let mut conflict_count = 0.0;
        let step_count = self.steps_per_epoch as f64;
        for step_index in 0..self.steps_per_epoch {
            if step_index.is_multiple_of(STEPS_PER_PROGRESS_UPDATE) {
                let reported_step_count =
                    STEPS_PER_PROGRESS_UPDATE.min(self.steps_per_epoch - step_index);
                monitor.advance_progress(
                    progress_fraction * reported_step_count as f64 / step_count,
                )?;
            }
            for (task_index, mean_squared_error) in mean_squared_errors.iter_mut().enumerate() {
                monitor.check_cancelled()?;
                self.update_specific_rules(task_index);
                *mean_squared_error += 2.0 * self.task_losses[task_index] / step_count;
            }
            if self.network.shared_rule_count() > 0 {
                conflict_count += f64::from(self.update_shared_rules()?);
            }
        }
        let record = EpochRecord {
            rmse: mean_squared_errors
                .iter()
                .zip(self.scales)
                .map(|(mean_squared_error, scale)| mean_squared_error.sqrt() * scale.std_dev.abs())
                .collect(),
            global_rate: self.learning_rates.shared_rate(),
            task_rates: self.learning_rates.task_rates().to_vec(),
            conflict_fraction: conflict_count / step_count,
        };
        if self.settings.rate_adaptation.is_some() {
            self.learning_rates.update_rates(&mean_squared_errors)?;
        }
        Ok(record)
    }

    /// Updates the specific rules of task `task_index` on its next batch (eq. 22), and stores its
    /// loss and shared gradient for [`Self::update_shared_rules`].
    fn update_specific_rules(&mut self, task_index: usize) {
        let batch =
            self.task_samplers[task_index].next_batch(self.settings.batch_size, &mut self.rng);
        if batch.is_empty() {
            return;
        }
        let gradient =
            self.backpropagation
                .compute_gradient(&self.network, self.matrix, task_index, batch);
        self.task_losses[task_index] = gradient.loss;
        self.shared_gradients[task_index].copy_from_slice(gradient.shared);
        let first_rule_index = self.network.rule_starts[task_index];
        apply_gradient(
            &mut self.network,
            first_rule_index,
            gradient.specific,
            self.learning_rates.task_rates()[task_index],
            self.settings.min_width,
        );
    }

    /// Updates the shared rules (eq. 44), and returns whether any two task gradients conflicted.
    fn update_shared_rules(&mut self) -> Result<bool> {
        let gradients: Vec<_> = self.shared_gradients.iter().map(Vec::as_slice).collect();
        let gram = GramMatrix::from_rows(&gradients);
        self.learning_rates.record_step(&gram)?;
        let coefficients = self.combiner.compute_weights(
            &gram,
            Some(&self.task_weights),
            Some(&self.task_losses),
        )?;
        combine_gradients(&gradients, &coefficients, &mut self.combined_gradient);

        let network = &mut self.network;
        let rule_gradients = self
            .combined_gradient
            .chunks_exact_mut(count_parameters_per_rule(network));
        for (rule_index, rule_gradient) in rule_gradients.enumerate() {
            let consequent_gradient = &mut rule_gradient[2 * network.input_count()..];
            for (target_index, derivative) in consequent_gradient.iter_mut().enumerate() {
                let consequent = network.consequents[[target_index, rule_index, 0]];
                *derivative += 2.0 * self.settings.l2_penalty * consequent;
            }
        }
        apply_gradient(
            network,
            0,
            &self.combined_gradient,
            self.learning_rates.shared_rate(),
            self.settings.min_width,
        );
        Ok(gram.has_conflict())
    }
}

/// Sets each parameter of `mean_network` to `mean + weight * (iterate - mean)`.
fn update_running_mean(mean_network: &mut FuzzyNetwork, iterate: &FuzzyNetwork, weight: f32) {
    let update_mean = |mean: &mut f32, value: &f32| *mean += weight * (value - *mean);
    mean_network
        .centres
        .zip_mut_with(&iterate.centres, update_mean);
    mean_network
        .widths
        .zip_mut_with(&iterate.widths, update_mean);
    mean_network
        .consequents
        .zip_mut_with(&iterate.consequents, update_mean);
}

/// Returns a network with parameters drawn from U[0, 1], as in the paper, except that the widths
/// have a lower bound.
pub(super) fn initialise_network(
    settings: &Descent,
    matrix: &DesignMatrix,
    seed: u64,
) -> FuzzyNetwork {
    // Squared distances are summed over the inputs. With a constant lower bound, the softmax would
    // saturate as inputs are added, and the gradients of the centres and widths would vanish.
    let min_width =
        (MIN_INITIAL_WIDTH * (matrix.input_count as f32).sqrt()).max(settings.min_width);
    let task_count = settings.specific_rule_counts.len() * matrix.target_count;
    let mut rule_starts = vec![settings.shared_rule_count];
    for task_index in 0..task_count {
        let unit_index = task_index / matrix.target_count;
        rule_starts.push(rule_starts[task_index] + settings.specific_rule_counts[unit_index]);
    }
    let rule_count = rule_starts[task_count];
    let mut rng = create_rng(seed, 0);
    let mut sample_uniform = || rng.random::<f32>();
    let antecedent_shape = (rule_count, matrix.input_count);
    FuzzyNetwork {
        centres: Array2::from_shape_simple_fn(antecedent_shape, &mut sample_uniform),
        widths: Array2::from_shape_simple_fn(antecedent_shape, || sample_uniform().max(min_width)),
        log_weights: Array1::zeros(rule_count),
        consequents: Array3::from_shape_simple_fn(
            (matrix.target_count, rule_count, 1),
            sample_uniform,
        ),
        offsets: Array3::zeros((task_count, settings.shared_rule_count, 1)),
        rule_starts,
    }
}

/// Returns task weights that sum to 1: proportional to the grey relational grades (eq. 38) if
/// `use_grey_weights` is set, and uniform otherwise. A task without rows has weight 0.
fn compute_task_weights(
    matrix: &DesignMatrix,
    tasks: &[Vec<WeightedSample>],
    use_grey_weights: bool,
) -> Vec<f64> {
    let compute_grade = |samples: &Vec<WeightedSample>| {
        if samples.is_empty() || !use_grey_weights {
            return f64::from(!samples.is_empty());
        }
        let shape = (samples.len(), matrix.input_count);
        let x = Array2::from_shape_fn(shape, |(sample_index, input_index)| {
            matrix.row(samples[sample_index].row_index)[1 + input_index]
        });
        let y: Array1<_> = samples.iter().map(|sample| sample.y).collect();
        compute_mean(mtl_grey::compute_grades(x.view(), y.view()))
    };
    mtl_grey::compute_task_weights(&tasks.iter().map(compute_grade).collect::<Vec<_>>())
}
