//! Prediction of a unit's residual from the other units' residuals at the same timestamp.

use faer::Mat;
use ndarray::{Axis, aview1};
use rayon::prelude::*;

use super::conditional_gaussian::{
    ConditionalGaussian, OUTLIER_Z_SCORE, VARIABLE_CAPACITY, VariableVector,
    is_prediction_difference,
};
use super::correction::ResidualCorrection;
use super::panel::{Observation, ObservationStatus, ResidualPanel, seek_timestamp};
use crate::kernel::dispatch_simd;
use crate::model::{
    MAX_NEIGHBOURS, NEAREST_NEIGHBOUR_COUNT, NeighbourModel, Objective, compute_variable_index,
};

/// If this fraction of the neighbours has stopped, the stop is site-wide, and [`Objective::Mean`]
/// keeps those neighbours as covariates.
const SITE_STOP_FRACTION: f32 = 0.75;
/// The number of observations to which one batch is subsampled, unless it has very many units.
const MOMENT_SAMPLE_COUNT: usize = 60_000;
/// The half-life of the second moments, in rows of one unit.
const MOMENT_HALF_LIFE: f32 = 4000.0;

/// A reader of one unit's covariates at non-decreasing timestamps.
struct NeighbourReader<'a> {
    panel: &'a ResidualPanel,
    /// The remaining observations of the unit.
    unit_cursor: &'a [Observation],
    /// The remaining observations of each neighbour, in rank order.
    neighbour_cursors: Vec<&'a [Observation]>,
}

impl<'a> NeighbourReader<'a> {
    fn new(neighbours: &NeighbourModel, panel: &'a ResidualPanel, unit_index: usize) -> Self {
        let slots = neighbours.unit_indices.row(panel.task_index(unit_index));
        Self {
            panel,
            unit_cursor: &panel.series[unit_index],
            neighbour_cursors: slots
                .iter()
                .take_while(|&&neighbour_index| neighbour_index >= 0.0)
                .map(|&neighbour_index| &panel.series[neighbour_index as usize][..])
                .collect(),
        }
    }

    /// Returns the covariates of `observation`, with NaN for missing ones and for the response.
    fn read_covariates(&mut self, observation: &Observation) -> VariableVector {
        let panel = self.panel;
        let timestamp = observation.timestamp;
        let mut covariates = [f32::NAN; VARIABLE_CAPACITY];
        // Subtracting the unit and its neighbours leaves the sum over the non-neighbours.
        let mut non_neighbour_sum = panel.cross_section_sums[&timestamp.to_bits()];
        if let Some(first_observation) = seek_timestamp(&mut self.unit_cursor, timestamp) {
            non_neighbour_sum.add_observation(first_observation, -1);
        }
        let (mut present_count, mut stopped_mask) = (0_u32, 0_u32);
        for (rank, cursor) in self.neighbour_cursors.iter_mut().enumerate() {
            let Some(neighbour) = seek_timestamp(cursor, timestamp) else {
                continue;
            };
            non_neighbour_sum.add_observation(neighbour, -1);
            if !matches!(
                neighbour.status,
                ObservationStatus::Missing | ObservationStatus::Spike
            ) {
                covariates[compute_variable_index(rank)] = neighbour.standardised_residual;
                if rank < NEAREST_NEIGHBOUR_COUNT {
                    covariates[compute_variable_index(rank) + 1] = (neighbour.prediction_z_score
                        - observation.prediction_z_score)
                        * observation.signal_to_noise_ratio;
                }
                present_count += 1;
                stopped_mask |= u32::from(neighbour.has_stopped()) << rank;
            }
        }
        let is_site_stopped = stopped_mask.count_ones() as f32
            >= (SITE_STOP_FRACTION * present_count as f32).max(3.0);
        if stopped_mask != 0 && !(is_site_stopped && panel.objective == Objective::Mean) {
            for rank in (0..MAX_NEIGHBOURS).filter(|rank| stopped_mask >> rank & 1 == 1) {
                covariates[compute_variable_index(rank)..compute_variable_index(rank + 1)]
                    .fill(f32::NAN);
            }
        }
        // A mean of fewer than half of the non-neighbours is noisier than the moments assume.
        if 2 * non_neighbour_sum.unit_count as usize + self.neighbour_cursors.len() + 1
            >= panel.series.len()
        {
            covariates[1] = non_neighbour_sum.mean();
        }
        covariates
    }
}

/// The pairwise-complete cross-products of one unit's variables in one panel.
struct CrossProducts {
    /// For each pair of variables, the weighted sum of products over the rows that have both.
    product_sums: Mat<f32>,
    /// For each pair of variables, the total weight of those rows.
    weight_sums: Mat<f32>,
    /// The effective number of observations of each variable.
    observation_counts: Vec<f32>,
}

impl NeighbourModel {
    /// Selects neighbours for the tasks of `panel`, and updates their second moments.
    pub(super) fn fit_panel(&mut self, panel: &ResidualPanel) {
        self.select_neighbours(panel);
        let stride = panel.compute_stride(MOMENT_SAMPLE_COUNT.max(500 * panel.series.len()));
        let unit_products: Vec<_> = (0..panel.series.len())
            .into_par_iter()
            .map(|unit_index| self.compute_cross_products(panel, unit_index, stride))
            .collect();
        for (unit_index, products) in unit_products.into_iter().enumerate() {
            let CrossProducts {
                product_sums,
                weight_sums,
                observation_counts: new_counts,
            } = products;
            let task_index = panel.task_index(unit_index);
            let mut counts = self.observation_counts.row_mut(task_index);
            counts *= (-new_counts[0] * panel.rows_per_observation / MOMENT_HALF_LIFE).exp2();
            let mut moments = self.second_moments.index_axis_mut(Axis(0), task_index);
            for ((i, j), moment) in moments.indexed_iter_mut() {
                if weight_sums[(i, j)] > 0.0 {
                    let old_count = counts[i].min(counts[j]);
                    let new_count = new_counts[i].min(new_counts[j]);
                    let new_moment = product_sums[(i, j)] / weight_sums[(i, j)];
                    *moment += new_count / (old_count + new_count) * (new_moment - *moment);
                }
            }
            counts += &aview1(&new_counts);
        }
    }

    fn compute_cross_products(
        &self,
        panel: &ResidualPanel,
        unit_index: usize,
        stride: usize,
    ) -> CrossProducts {
        let observations: Vec<_> = panel.series[unit_index]
            .iter()
            .step_by(stride)
            .filter(|observation| {
                observation.is_usable(panel.objective)
                    || (observation.has_stopped() && panel.objective == Objective::Mean)
            })
            .collect();
        let mut reader = NeighbourReader::new(self, panel, unit_index);
        let variable_count = self.observation_counts.ncols();
        let mut weighted_values = Mat::<f32>::zeros(variable_count, observations.len());
        let mut weighted_indicators = Mat::<f32>::zeros(variable_count, observations.len());
        let mut observation_counts = vec![0.0; variable_count];
        // A larger stride leaves less autocorrelation, so each row is closer to one observation.
        let observations_per_row = (stride as f32 / panel.rows_per_observation).min(1.0);
        for (index, observation) in observations.iter().enumerate() {
            let mut values = reader.read_covariates(observation);
            let sqrt_weight = observation.regression_weight().sqrt();
            values[0] = observation.standardised_residual;
            for variable_index in
                (0..variable_count).filter(|&variable_index| !values[variable_index].is_nan())
            {
                let max_magnitude = match is_prediction_difference(variable_index) {
                    true => 1e6,
                    false => 2.0 * OUTLIER_Z_SCORE,
                };
                weighted_values[(variable_index, index)] =
                    sqrt_weight * values[variable_index].clamp(-max_magnitude, max_magnitude);
                weighted_indicators[(variable_index, index)] = sqrt_weight;
                observation_counts[variable_index] += observations_per_row;
            }
        }
        CrossProducts {
            product_sums: &weighted_values * weighted_values.transpose(),
            weight_sums: &weighted_indicators * weighted_indicators.transpose(),
            observation_counts,
        }
    }

    /// Returns the correction of every `stride`th observation of each unit.
    ///
    /// The vector of a unit without a usable regression is empty.
    pub(super) fn compute_corrections(
        &self,
        panel: &ResidualPanel,
        stride: usize,
    ) -> Vec<Vec<Option<ResidualCorrection>>> {
        let unit_corrections = panel
            .series
            .par_iter()
            .enumerate()
            .map(|(unit_index, series)| {
                if series.is_empty() {
                    return Vec::new();
                }
                let Some(gaussian) = ConditionalGaussian::new(self, panel.task_index(unit_index))
                else {
                    return Vec::new();
                };
                let mut reader = NeighbourReader::new(self, panel, unit_index);
                let mut swept_columns = Vec::new();
                let mut corrections = Vec::with_capacity(series.len() / stride + 1);
                dispatch_simd!(_simd => for observation in series.iter().step_by(stride) {
                    let covariates = reader.read_covariates(observation);
                    corrections.push(gaussian.compute_correction(covariates, &mut swept_columns));
                });
                corrections
            });
        unit_corrections.collect()
    }
}
