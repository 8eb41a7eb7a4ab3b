//! Selection of each unit's neighbours by residual correlation, net of the fleet's mean residual.

use faer::Mat;
use rayon::prelude::*;

use super::panel::{CrossSection, Observation, ResidualPanel, seek_timestamp};
use crate::model::{NeighbourModel, Objective};

/// Neighbours are selected within groups of at most this many units that are adjacent by name,
/// which keeps the cost linear in the number of units.
const MAX_CANDIDATE_COUNT: usize = 1024;
/// The maximum number of timestamps from which correlations are computed.
const MAX_TIMESTAMP_COUNT: usize = 2048;

impl NeighbourModel {
    /// Fills the vacant neighbour slots of the tasks of `panel`.
    pub(super) fn select_neighbours(&mut self, panel: &ResidualPanel) {
        let unit_count = panel.series.len();
        let slot_count = self.unit_indices.ncols();
        let has_vacant_slot = |unit_index: usize| {
            slot_count > 0
                && self.unit_indices[[panel.task_index(unit_index), slot_count - 1]] < 0.0
        };
        if !(0..unit_count).any(has_vacant_slot) {
            return;
        }
        let mut cross_sections = panel.collect_cross_sections();
        cross_sections.retain(|cross_section| cross_section.sum.unit_count > 1);
        let stride = (cross_sections.len() / MAX_TIMESTAMP_COUNT + 1) | 1;
        let cross_sections: Vec<_> = cross_sections.into_iter().step_by(stride).collect();
        let group_size = unit_count.div_ceil(unit_count.div_ceil(MAX_CANDIDATE_COUNT));
        let rankings = panel.series.par_chunks(group_size).flat_map_iter(|group| {
            // If there are more candidates than slots, a correlation must exceed the largest one
            // that this many independent candidates would be expected to have.
            let null_squared_correlation = (2.0 * (group.len() as f32).ln() + 2.0)
                * panel.rows_per_observation
                / cross_sections.len() as f32;
            let min_correlation = match unit_count > slot_count + 1 {
                true => null_squared_correlation.sqrt(),
                false => f32::MIN,
            };
            let residuals = compute_centred_residuals(group, &cross_sections, panel.objective);
            let gram_matrix = residuals.transpose() * &residuals;
            (0..group.len()).map(move |unit_index| {
                rank_by_correlation(&gram_matrix, unit_index, min_correlation, slot_count)
            })
        });
        for (unit_index, ranking) in rankings.collect::<Vec<_>>().into_iter().enumerate() {
            let group_start = unit_index / group_size * group_size;
            let mut slots = self.unit_indices.row_mut(panel.task_index(unit_index));
            for index_in_group in ranking {
                let candidate_index = (group_start + index_in_group) as f32;
                let is_available =
                    |&neighbour: &f32| neighbour < 0.0 || neighbour == candidate_index;
                if let Some(slot_index) = slots.iter().position(is_available) {
                    slots[slot_index] = candidate_index;
                }
            }
        }
    }
}

/// Returns each residual minus its cross-sectional mean, or 0 if it is missing or unusable.
///
/// The result has shape (timestamps, units).
fn compute_centred_residuals(
    series: &[Vec<Observation>],
    cross_sections: &[CrossSection],
    objective: Objective,
) -> Mat<f32> {
    let mut residuals = Mat::zeros(cross_sections.len(), series.len());
    for (unit_index, mut cursor) in series.iter().map(Vec::as_slice).enumerate() {
        let column = residuals.col_as_slice_mut(unit_index);
        for (residual, cross_section) in column.iter_mut().zip(cross_sections) {
            if let Some(observation) = seek_timestamp(&mut cursor, cross_section.timestamp)
                && observation.is_usable(objective)
            {
                *residual = observation.clipped_residual() - cross_section.sum.mean();
            }
        }
    }
    residuals
}

/// Returns up to `max_count` other units above `min_correlation` with `unit_index`, the highest
/// first.
fn rank_by_correlation(
    gram_matrix: &Mat<f32>,
    unit_index: usize,
    min_correlation: f32,
    max_count: usize,
) -> Vec<usize> {
    let compute_correlation = |candidate_index: usize| {
        let norm_product = (gram_matrix[(unit_index, unit_index)]
            * gram_matrix[(candidate_index, candidate_index)])
            .sqrt();
        gram_matrix[(candidate_index, unit_index)] / norm_product.max(1e-20)
    };
    let mut correlations: Vec<_> = (0..gram_matrix.nrows())
        .filter(|&candidate_index| candidate_index != unit_index)
        .map(|candidate_index| (compute_correlation(candidate_index), candidate_index))
        .filter(|&(correlation, _)| correlation > min_correlation)
        .collect();
    correlations.sort_by(|(left, _), (right, _)| right.total_cmp(left));
    correlations
        .iter()
        .take(max_count)
        .map(|&(_, candidate_index)| candidate_index)
        .collect()
}
