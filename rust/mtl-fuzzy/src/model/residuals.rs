//! The stored model of residual correlation: across units at one timestamp, and over time.

use ndarray::{Array, Array1, Array2, Array3, Array4, Axis, Dimension, IntoDimension, Slice};

use super::intervals::SCORE_QUANTILE_COUNT;
use super::network::FuzzyNetwork;
use super::validation::{check_non_negative, check_row_count, check_shape, check_values};
use crate::error::{Result, ensure};

/// The maximum number of neighbours of a unit.
pub(crate) const MAX_NEIGHBOURS: usize = 20;
/// The number of nearest neighbours that contribute a second covariate: the difference between
/// their prediction and the unit's.
pub(crate) const NEAREST_NEIGHBOUR_COUNT: usize = 8;
/// The horizons for which forecast regressions are fitted, in sampling intervals.
pub(crate) const FORECAST_HORIZONS: [f64; 16] = [
    1., 2., 3., 5., 8., 12., 18., 24., 36., 48., 72., 120., 168., 336., 720., 1440.,
];
/// The number of non-seasonal EWMAs of the residuals of a series.
pub(crate) const RECENT_EWMA_COUNT: usize = 3;
/// The number of EWMAs that are the regressors of a forecast.
pub(crate) const REGRESSOR_COUNT: usize = 11;

/// The sampling interval of the rows, and the seasonal cycles that forecasts model.
///
/// The slot counts are floats because model files store all four fields in one array.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeGrid {
    /// The typical time between consecutive rows of a unit.
    pub sampling_interval: f64,
    /// The length of a day in the timestamps' unit, or 0 if the timestamps are only counters.
    pub day_length: f64,
    /// The number of slots in the daily cycle, or 0 if that cycle is not modelled.
    pub daily_slot_count: f64,
    /// The number of slots in the weekly cycle, or 0 if that cycle is not modelled.
    pub weekly_slot_count: f64,
}

/// A daily or weekly cycle.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SeasonalCycle {
    /// The period, in the timestamps' unit.
    pub period: f64,
    /// The number of slots in one period, or 0 if the cycle is not modelled.
    pub slot_count: usize,
}

/// The statistics that standardise a task's residuals.
///
/// They are fixed when the task first has rows, and are all 0 until then.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TaskBaseline {
    /// The ratio of the task's noise scale to the fleet's.
    pub noise_factor: f64,
    /// The mean of the task's predictions.
    pub prediction_mean: f64,
    /// The standard deviation of the task's predictions.
    pub prediction_std_dev: f64,
}

/// The parameters of neighbour corrections and forecasts.
///
/// It can have fewer tasks than the network, because units added after the fit may have no entries.
#[derive(Clone, Debug, PartialEq)]
pub struct ResidualModel {
    /// The sampling interval and the seasonal cycles.
    pub time_grid: TimeGrid,
    /// The typical half-width of an interval in standardised units, with shape (targets,).
    pub typical_half_widths: Array1<f32>,
    /// The baseline of each task.
    pub task_baselines: Vec<TaskBaseline>,
    /// The correlation across units.
    pub neighbours: NeighbourModel,
    /// The correlation over time.
    pub forecast: ForecastModel,
}

/// The second moments of each task's residual and its neighbours' residuals at the same timestamp.
#[derive(Clone, Debug, PartialEq)]
pub struct NeighbourModel {
    /// The unit indices of each task's neighbours, with shape (tasks, neighbours). A row starts
    /// with the nearest neighbour and is padded with -1.
    pub unit_indices: Array2<f32>,
    /// The second moments, with shape (tasks, variables, variables). The variables are the task's
    /// residual, the mean residual of the units that are not neighbours, and then each neighbour's
    /// residual, followed by its prediction difference if it is among the nearest.
    pub second_moments: Array3<f32>,
    /// The number of observations of each variable, with shape (tasks, variables).
    pub observation_counts: Array2<f32>,
    /// The interval calibration of predictions that are corrected with neighbours.
    pub intervals: CorrectedIntervals,
}

/// The EWMAs of recent residuals, and the regressions of future residuals on them.
///
/// There is one series for the fleet of each target, followed by one for each task.
#[derive(Clone, Debug, PartialEq)]
pub struct ForecastModel {
    /// The timestamp of the last residual of each series, with shape (targets + tasks,).
    pub last_timestamps: Array1<f64>,
    /// The value and the weight of each EWMA, with shape (targets + tasks, EWMAs, 2).
    pub ewma_states: Array3<f32>,
    /// The sums of the cross products of the regressors and the future residual, with shape
    /// (targets, horizons, regressors + 2, regressors + 2). The last diagonal element of each
    /// matrix is the total weight.
    pub cross_products: Array4<f64>,
    /// The interval calibration of forecasts.
    pub intervals: CorrectedIntervals,
}

/// The calibration that replaces that of [`ConformalIntervals`] for corrected predictions.
///
/// [`ConformalIntervals`]: crate::ConformalIntervals
#[derive(Clone, Debug, PartialEq)]
pub struct CorrectedIntervals {
    /// The noise factor of each task, with shape (tasks,).
    pub noise_factors: Array1<f32>,
    /// Evenly spaced quantiles of the signed scores, with shape (targets, quantiles).
    pub signed_scores: Array2<f32>,
    /// The number of scores that those quantiles summarise, with shape (targets,).
    pub score_counts: Array1<f64>,
}

/// Returns the index of the variable that holds the residual of the neighbour at `rank`. This is
/// also the number of variables of a task with `rank` neighbours.
pub(crate) fn compute_variable_index(rank: usize) -> usize {
    2 + rank + rank.min(NEAREST_NEIGHBOUR_COUNT)
}

/// Returns the expected shape of [`ForecastModel::cross_products`].
fn compute_cross_product_shape(target_count: usize) -> [usize; 4] {
    let dimension = REGRESSOR_COUNT + 2;
    [target_count, FORECAST_HORIZONS.len(), dimension, dimension]
}

impl ResidualModel {
    /// Returns a model without tasks, with one target for each of `typical_half_widths`.
    pub(crate) fn empty(time_grid: TimeGrid, typical_half_widths: Array1<f32>) -> Self {
        let target_count = typical_half_widths.len();
        let intervals = CorrectedIntervals {
            noise_factors: Array1::zeros(0),
            signed_scores: Array2::zeros((target_count, SCORE_QUANTILE_COUNT)),
            score_counts: Array1::zeros(target_count),
        };
        Self {
            time_grid,
            typical_half_widths,
            task_baselines: Vec::new(),
            neighbours: NeighbourModel {
                unit_indices: Array2::zeros((0, 0)),
                second_moments: Array3::zeros((0, 0, 0)),
                observation_counts: Array2::zeros((0, 2)),
                intervals: intervals.clone(),
            },
            forecast: ForecastModel {
                last_timestamps: Array1::zeros(0),
                ewma_states: Array3::zeros((0, 0, 2)),
                cross_products: Array4::zeros(compute_cross_product_shape(target_count)),
                intervals,
            },
        }
    }

    /// Pads the arrays with empty entries to `task_count` tasks and at least `neighbour_count`
    /// neighbours per task.
    pub(crate) fn resize(&mut self, task_count: usize, neighbour_count: usize) {
        let neighbour_count = neighbour_count.max(self.neighbours.unit_indices.ncols());
        let variable_count = compute_variable_index(neighbour_count);
        let (series_count, ewma_count) = (self.series_index(task_count), self.count_ewmas());
        self.task_baselines
            .resize(task_count, TaskBaseline::default());
        let (neighbours, forecast) = (&mut self.neighbours, &mut self.forecast);
        pad_array(
            &mut neighbours.unit_indices,
            (task_count, neighbour_count),
            -1.0,
        );
        pad_array(
            &mut neighbours.second_moments,
            (task_count, variable_count, variable_count),
            0.0,
        );
        pad_array(
            &mut neighbours.observation_counts,
            (task_count, variable_count),
            0.0,
        );
        pad_array(&mut neighbours.intervals.noise_factors, task_count, 1.0);
        pad_array(&mut forecast.last_timestamps, series_count, f64::MIN);
        pad_array(
            &mut forecast.ewma_states,
            (series_count, ewma_count, 2),
            0.0,
        );
        pad_array(&mut forecast.intervals.noise_factors, task_count, 1.0);
    }

    /// Returns the typical time between consecutive rows of a unit.
    pub fn sampling_interval(&self) -> f64 {
        self.time_grid.sampling_interval
    }

    /// Returns the number of sampling intervals per day, or 0 if the timestamps are only counters.
    pub(crate) fn rows_per_day(&self) -> f64 {
        self.time_grid.day_length / self.sampling_interval()
    }

    /// Returns the index of a task's series in the [`ForecastModel`].
    pub(crate) fn series_index(&self, task_index: usize) -> usize {
        self.typical_half_widths.len() + task_index
    }

    /// Returns the daily and the weekly cycle.
    pub(crate) fn seasonal_cycles(&self) -> [SeasonalCycle; 2] {
        [
            SeasonalCycle {
                period: self.time_grid.day_length,
                slot_count: self.time_grid.daily_slot_count as usize,
            },
            SeasonalCycle {
                period: 7.0 * self.time_grid.day_length,
                slot_count: self.time_grid.weekly_slot_count as usize,
            },
        ]
    }

    /// Returns the number of EWMAs per series: the non-seasonal ones, and two per seasonal slot.
    fn count_ewmas(&self) -> usize {
        let [daily_cycle, weekly_cycle] = self.seasonal_cycles();
        RECENT_EWMA_COUNT + 2 * (daily_cycle.slot_count + weekly_cycle.slot_count)
    }

    /// Clears the state of a task, which a refit of its consequents has invalidated.
    pub(crate) fn reset_task(&mut self, task_index: usize) {
        if task_index < self.task_baselines.len() {
            let series_index = self.series_index(task_index);
            self.task_baselines[task_index] = TaskBaseline::default();
            self.neighbours
                .observation_counts
                .row_mut(task_index)
                .fill(0.0);
            self.forecast.last_timestamps[series_index] = f64::MIN;
            self.forecast
                .ewma_states
                .index_axis_mut(Axis(0), series_index)
                .fill(0.0);
        }
    }

    /// Returns an error if an array does not match `network` or has an invalid value.
    pub(crate) fn validate(&self, network: &FuzzyNetwork) -> Result<()> {
        let (target_count, task_count) = (network.target_count(), self.task_baselines.len());
        self.time_grid.validate()?;
        check_shape(
            "residuals.typical",
            self.typical_half_widths.shape(),
            &[target_count],
        )?;
        ensure!(
            task_count <= network.task_count() && task_count.is_multiple_of(target_count),
            "array residuals.frames has {task_count} rows, expected a multiple of {target_count} \
             that is at most {}",
            network.task_count(),
        );
        self.neighbours.validate(task_count, target_count)?;
        self.forecast
            .validate(task_count, target_count, self.count_ewmas())
    }
}

impl TimeGrid {
    fn validate(&self) -> Result<()> {
        check_values(
            "residuals.clock",
            [&self.sampling_interval],
            "a positive sampling interval",
            |interval| interval > 0.0,
        )?;
        check_values(
            "residuals.clock",
            [&self.daily_slot_count, &self.weekly_slot_count],
            "a slot count from 0 to 1024",
            |slot_count| (0.0..=1024.0).contains(&slot_count),
        )
    }
}

impl NeighbourModel {
    fn validate(&self, task_count: usize, target_count: usize) -> Result<()> {
        let (row_count, neighbour_count) = self.unit_indices.dim();
        check_row_count("residuals.peers.units", row_count, task_count)?;
        ensure!(
            neighbour_count <= MAX_NEIGHBOURS,
            "array residuals.peers.units has {neighbour_count} columns, expected at most \
             {MAX_NEIGHBOURS}",
        );
        let unit_count = task_count / target_count;
        check_values(
            "residuals.peers.units",
            &self.unit_indices,
            &format!("a unit index below {unit_count}"),
            |unit_index| unit_index < unit_count as f32,
        )?;
        let variable_count = compute_variable_index(neighbour_count);
        check_shape(
            "residuals.peers.moments",
            self.second_moments.shape(),
            &[task_count, variable_count, variable_count],
        )?;
        check_shape(
            "residuals.peers.weights",
            self.observation_counts.shape(),
            &[task_count, variable_count],
        )?;
        self.intervals
            .validate("residuals.peers", task_count, target_count)
    }
}

impl ForecastModel {
    fn validate(&self, task_count: usize, target_count: usize, ewma_count: usize) -> Result<()> {
        let series_count = target_count + task_count;
        check_shape(
            "residuals.trends.last",
            self.last_timestamps.shape(),
            &[series_count],
        )?;
        check_shape(
            "residuals.trends.means",
            self.ewma_states.shape(),
            &[series_count, ewma_count, 2],
        )?;
        check_shape(
            "residuals.trends.sums",
            self.cross_products.shape(),
            &compute_cross_product_shape(target_count),
        )?;
        self.intervals
            .validate("residuals.trends", task_count, target_count)
    }
}

impl CorrectedIntervals {
    /// Validates the arrays, whose names in the model file start with `prefix`.
    fn validate(&self, prefix: &str, task_count: usize, target_count: usize) -> Result<()> {
        check_shape(
            &format!("{prefix}.factors"),
            self.noise_factors.shape(),
            &[task_count],
        )?;
        check_shape(
            &format!("{prefix}.scores"),
            self.signed_scores.shape(),
            &[target_count, SCORE_QUANTILE_COUNT],
        )?;
        let counts_name = format!("{prefix}.rows");
        check_shape(&counts_name, self.score_counts.shape(), &[target_count])?;
        check_non_negative(&counts_name, &self.score_counts)
    }
}

/// Enlarges `array` to `shape`, and sets each new element to `fill_value`.
fn pad_array<T: Clone, D: Dimension>(
    array: &mut Array<T, D>,
    shape: impl IntoDimension<Dim = D>,
    fill_value: T,
) {
    let shape = shape.into_dimension();
    if array.raw_dim() != shape {
        let mut padded_array = Array::from_elem(shape, fill_value);
        padded_array
            .slice_each_axis_mut(|axis| Slice::from(..array.len_of(axis.axis)))
            .assign(array);
        *array = padded_array;
    }
}
