//! The adaptive learning rates of MTPM-JGDA (eq. 39–46).

use std::mem;

use crate::error::{check_length, is_finite_nonnegative};
use crate::{Error, GramMatrix};

/// The hyperparameters of the adaptive learning rates.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RateSettings {
    /// τ: the fraction by which a task's rate increases or decreases in one epoch.
    pub change: f64,
    /// γ: the decay per epoch of the moving average of a task's squared gradient norm.
    pub smoothing: f64,
    /// The lower and upper bound of a task's rate, as multiples of the initial rate.
    pub bounds: (f64, f64),
}

impl Default for RateSettings {
    fn default() -> Self {
        Self {
            change: 0.05,
            smoothing: 0.9,
            bounds: (0.1, 10.0),
        }
    }
}

impl RateSettings {
    fn check_ranges(&self) -> Result<(), Error> {
        for (parameter, value) in [("change", self.change), ("smoothing", self.smoothing)] {
            let is_valid = (0.0..1.0).contains(&value);
            check_parameter(is_valid, parameter, "at least 0 and below 1", value)?;
        }
        let (lower, upper) = self.bounds;
        let is_valid = lower > 0.0 && lower <= 1.0;
        check_parameter(is_valid, "bounds[0]", "above 0 and at most 1", lower)?;
        let is_valid = is_finite_nonnegative(upper - 1.0);
        check_parameter(is_valid, "bounds[1]", "finite and at least 1", upper)
    }
}

/// The state from which [`AdaptiveRates`] resumes exactly. Each vector has one entry per task.
#[derive(Debug, Clone, PartialEq)]
pub struct AdaptiveRatesState {
    /// The learning rate of the shared parameters.
    pub shared_rate: f64,
    /// The learning rates of the task-specific parameters.
    pub task_rates: Vec<f64>,
    /// The most recent error of each task, or NaN before the first.
    pub previous_errors: Vec<f64>,
    /// G: the exponential moving average of ‖g‖², or NaN before the first epoch.
    pub squared_norm_averages: Vec<f64>,
    /// The sum of ‖g‖² over the steps of the current epoch.
    pub squared_norm_sums: Vec<f64>,
    /// The sum of the mean pairwise cosine over the steps of the current epoch.
    pub cosine_sum: f64,
    /// The number of steps in the current epoch.
    pub step_count: u64,
}

/// One learning rate for the shared parameters, and one for each task's specific parameters.
///
/// Call [`record_step`](Self::record_step) on each step and
/// [`update_rates`](Self::update_rates) after each epoch.
#[derive(Debug, Clone)]
pub struct AdaptiveRates {
    initial_rate: f64,
    settings: RateSettings,
    state: AdaptiveRatesState,
}

impl AdaptiveRates {
    /// Creates a schedule in which every rate starts at `initial_rate`.
    pub fn new(
        task_count: usize,
        initial_rate: f64,
        settings: RateSettings,
    ) -> Result<Self, Error> {
        check_parameter(task_count > 0, "task_count", "at least 1", 0.0)?;
        let is_valid = is_finite_nonnegative(initial_rate) && initial_rate > 0.0;
        check_parameter(
            is_valid,
            "learning_rate",
            "finite and positive",
            initial_rate,
        )?;
        settings.check_ranges()?;
        let state = AdaptiveRatesState {
            shared_rate: initial_rate,
            task_rates: vec![initial_rate; task_count],
            previous_errors: vec![f64::NAN; task_count],
            squared_norm_averages: vec![f64::NAN; task_count],
            squared_norm_sums: vec![0.0; task_count],
            cosine_sum: 0.0,
            step_count: 0,
        };
        Ok(Self {
            initial_rate,
            settings,
            state,
        })
    }

    /// Returns the learning rate of the shared parameters.
    pub fn shared_rate(&self) -> f64 {
        self.state.shared_rate
    }

    /// Returns the learning rate of each task's specific parameters.
    pub fn task_rates(&self) -> &[f64] {
        &self.state.task_rates
    }

    /// Returns the state to save in a checkpoint.
    pub fn state(&self) -> &AdaptiveRatesState {
        &self.state
    }

    /// Accumulates the statistics of one step's shared gradients, without changing any rate.
    pub fn record_step(&mut self, gram: &GramMatrix) -> Result<(), Error> {
        let state = &mut self.state;
        check_length("gram", gram.task_count(), state.task_rates.len())?;
        gram.check_finite()?;
        for (task_index, sum) in state.squared_norm_sums.iter_mut().enumerate() {
            *sum += gram.get(task_index, task_index);
        }
        state.cosine_sum += gram.compute_mean_cosine();
        state.step_count += 1;
        Ok(())
    }

    /// Updates the rates at the end of an epoch, from each task's error over that epoch.
    ///
    /// A task's rate η_t increases by τ if its error decreased, decreases by τ if its error
    /// increased, and is unchanged if its error is NaN. The shared rate becomes
    /// mean(η_t) · S / (Σ √G_t + 1), with S = (1 + mean cosine) / 2.
    pub fn update_rates(&mut self, errors: &[f64]) -> Result<(), Error> {
        check_length("errors", errors.len(), self.state.task_rates.len())?;
        self.update_task_rates(errors);
        if self.state.step_count > 0 {
            self.update_shared_rate();
        }
        Ok(())
    }

    /// Replaces the state with one that was saved for the same number of tasks.
    pub fn load_state(&mut self, state: AdaptiveRatesState) -> Result<(), Error> {
        let expected = self.state.task_rates.len();
        for actual in [
            state.task_rates.len(),
            state.previous_errors.len(),
            state.squared_norm_averages.len(),
            state.squared_norm_sums.len(),
        ] {
            (actual == expected).ok_or(Error::RateStateLengthMismatch { actual, expected })?;
        }
        let values = state.task_rates.iter().chain(&state.squared_norm_sums);
        for &value in values.chain([&state.shared_rate]) {
            is_finite_nonnegative(value).ok_or(Error::InvalidRateState(value))?;
        }
        self.state = state;
        Ok(())
    }

    fn update_task_rates(&mut self, errors: &[f64]) {
        let (lower, upper) = self.settings.bounds;
        let (min_rate, max_rate) = (lower * self.initial_rate, upper * self.initial_rate);
        let state = &mut self.state;
        let tasks = state.task_rates.iter_mut().zip(&mut state.previous_errors);
        for ((rate, previous_error), &error) in tasks.zip(errors) {
            let sign = f64::from(error < *previous_error) - f64::from(error > *previous_error);
            *rate = (*rate * (1.0 + sign * self.settings.change)).clamp(min_rate, max_rate);
            if !error.is_nan() {
                *previous_error = error;
            }
        }
    }

    /// Updates the shared rate from the statistics of the current epoch, and resets them.
    fn update_shared_rate(&mut self) {
        let (state, smoothing) = (&mut self.state, self.settings.smoothing);
        let step_count = mem::take(&mut state.step_count) as f64;
        let averages = &mut state.squared_norm_averages;
        for (average, sum) in averages.iter_mut().zip(&mut state.squared_norm_sums) {
            let mean = mem::take(sum) / step_count;
            let previous_average = if average.is_nan() { mean } else { *average };
            *average = smoothing * previous_average + (1.0 - smoothing) * mean;
        }
        // The paper uses the raw cosine, which gives a negative rate when the gradients conflict.
        let similarity = (1.0 + mem::take(&mut state.cosine_sum) / step_count) / 2.0;
        let mean_rate = state.task_rates.iter().sum::<f64>() / state.task_rates.len() as f64;
        let norm_sum: f64 = averages.iter().map(|average| average.sqrt()).sum();
        state.shared_rate = mean_rate * similarity / (norm_sum + 1.0);
    }
}

fn check_parameter(
    is_valid: bool,
    parameter: &'static str,
    expected: &'static str,
    value: f64,
) -> Result<(), Error> {
    is_valid.ok_or(Error::InvalidParameter {
        parameter,
        expected,
        value,
    })
}
