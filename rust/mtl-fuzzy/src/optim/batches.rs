//! Mini-batch sampling, within one task and across tasks.

use rand::seq::SliceRandom;

use super::rng::Rng;
use crate::data::{TaskSamples, WeightedSample, count_samples};

/// Draws batches from one task without replacement, and reshuffles when too few samples remain.
pub(crate) struct TaskSampler {
    samples: Vec<WeightedSample>,
    next_index: usize,
}

impl TaskSampler {
    pub fn new(samples: Vec<WeightedSample>) -> Self {
        // Starting at the end makes the first call of `next_batch` shuffle the samples.
        Self {
            next_index: samples.len(),
            samples,
        }
    }

    pub fn len(&self) -> usize {
        self.samples.len()
    }

    /// Returns the next `batch_size` samples, or all samples if the task has fewer.
    pub fn next_batch(&mut self, batch_size: usize, rng: &mut Rng) -> &[WeightedSample] {
        let batch_size = batch_size.min(self.samples.len());
        if self.next_index + batch_size > self.samples.len() {
            self.samples.shuffle(rng);
            self.next_index = 0;
        }
        self.next_index += batch_size;
        &self.samples[self.next_index - batch_size..self.next_index]
    }
}

/// One occurrence of a task in the schedule of a [`BatchSampler`].
#[derive(Clone, Copy)]
struct ScheduleEntry {
    task_index: usize,
    /// The task's fraction of all rows, divided by its number of entries.
    row_fraction: f32,
}

/// Draws batches from a few tasks per step, so that the cost of a step is independent of the
/// number of tasks.
pub(crate) struct BatchSampler {
    task_samplers: Vec<TaskSampler>,
    /// The task order of one round, reshuffled for each round. A non-empty task has at least one
    /// entry, and a larger task has proportionally more.
    schedule: Vec<ScheduleEntry>,
    next_index: usize,
    /// The number of task batches in one step.
    pub tasks_per_step: usize,
    /// The maximum number of rows in a task batch.
    pub rows_per_task: usize,
    /// The number of rows in one step, if its tasks have the mean size.
    pub rows_per_step: f32,
}

/// A mini-batch from one task.
pub(crate) struct TaskBatch<'a> {
    pub task_index: usize,
    pub samples: &'a [WeightedSample],
    /// The total number of rows of the task.
    pub task_row_count: usize,
    /// The importance weight. The weighted sum of a step's batch means is an unbiased estimate of
    /// the mean over all rows.
    pub weight: f32,
}

impl BatchSampler {
    /// Returns a sampler whose steps draw about `batch_size` rows from `base_tasks_per_step` tasks.
    pub fn new(tasks: TaskSamples, batch_size: usize, base_tasks_per_step: usize) -> Self {
        let total_row_count = count_samples(&tasks) as f32;
        let mean_row_count =
            total_row_count / tasks.iter().filter(|samples| !samples.is_empty()).count() as f32;
        let mut schedule = Vec::new();
        for (task_index, samples) in tasks
            .iter()
            .enumerate()
            .filter(|(_, samples)| !samples.is_empty())
        {
            let entry_count = (samples.len() as f32 / mean_row_count).round().max(1.0);
            let entry = ScheduleEntry {
                task_index,
                row_fraction: samples.len() as f32 / total_row_count / entry_count,
            };
            schedule.extend(std::iter::repeat_n(entry, entry_count as usize));
        }
        // Small tasks cannot fill a batch, so a step uses up to four times as many of them.
        let tasks_to_fill_batch =
            ((batch_size as f32 / mean_row_count) as usize).min(4 * base_tasks_per_step);
        let tasks_per_step = schedule
            .len()
            .min(base_tasks_per_step.max(tasks_to_fill_batch));
        let rows_per_task =
            (batch_size / tasks_per_step.clamp(1, base_tasks_per_step)).next_multiple_of(4);
        Self {
            task_samplers: tasks.into_iter().map(TaskSampler::new).collect(),
            next_index: schedule.len(),
            schedule,
            tasks_per_step,
            rows_per_task,
            rows_per_step: tasks_per_step as f32 * mean_row_count.min(rows_per_task as f32),
        }
    }

    /// Returns the number of steps in one round, which samples every non-empty task.
    pub fn steps_per_round(&self) -> usize {
        self.schedule.len().div_ceil(self.tasks_per_step.max(1))
    }

    /// Returns a batch from the next task in the schedule.
    pub fn next_batch(&mut self, rng: &mut Rng) -> TaskBatch<'_> {
        if self.next_index == self.schedule.len() {
            self.schedule.shuffle(rng);
            self.next_index = 0;
        }
        let ScheduleEntry {
            task_index,
            row_fraction,
        } = self.schedule[self.next_index];
        self.next_index += 1;
        let task_sampler = &mut self.task_samplers[task_index];
        TaskBatch {
            task_index,
            task_row_count: task_sampler.len(),
            weight: row_fraction * self.schedule.len() as f32 / self.tasks_per_step as f32,
            samples: task_sampler.next_batch(self.rows_per_task, rng),
        }
    }
}
