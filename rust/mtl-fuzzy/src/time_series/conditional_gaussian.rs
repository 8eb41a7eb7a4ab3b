//! The distribution of a task's residual given its neighbours, under a joint Gaussian model.
//!
//! The correction is the conditional mean. A neighbour that is missing is marginalised out, and so
//! is one that is an outlier given the other neighbours.

use faer::linalg::solvers::DenseSolveCore;
use faer::{Mat, Side};
use ndarray::s;

use super::correction::ResidualCorrection;
use crate::model::{
    MAX_NEIGHBOURS, NEAREST_NEIGHBOUR_COUNT, NeighbourModel, compute_variable_index,
};

/// The maximum number of variables, rounded up to a multiple of the SIMD width.
pub(super) const VARIABLE_CAPACITY: usize =
    (2 + MAX_NEIGHBOURS + NEAREST_NEIGHBOUR_COUNT).next_multiple_of(8);
/// A variable is an outlier if its z-score given the other variables exceeds this.
pub(super) const OUTLIER_Z_SCORE: f32 = 4.0;
/// The minimum ridge that is added to the diagonal of the correlation matrix.
const MIN_RIDGE: f32 = 0.05;
/// A variable with fewer observations than this is ignored.
const MIN_OBSERVATION_COUNT: f32 = 12.0;

/// One value for each variable of [`NeighbourModel::second_moments`].
pub(super) type VariableVector = [f32; VARIABLE_CAPACITY];

/// Returns whether the variable at `variable_index` is a prediction difference, which follows its
/// neighbour's residual.
pub(super) fn is_prediction_difference(variable_index: usize) -> bool {
    variable_index > 2
        && variable_index < compute_variable_index(NEAREST_NEIGHBOUR_COUNT)
        && variable_index % 2 == 1
}

/// The regression of one task's residual on its standardised covariates.
pub(super) struct ConditionalGaussian {
    /// The reciprocal standard deviation of each covariate, or 0 if the variable is ignored.
    inverse_std_devs: VariableVector,
    /// The inverse of the covariates' regularised correlation matrix.
    precision: Vec<VariableVector>,
    /// The correlation of each covariate with the task's residual.
    response_correlations: VariableVector,
    /// The standard deviation of the task's residual.
    response_std_dev: f32,
    observation_count: f32,
    /// The state in which every covariate is active and 0.
    initial_state: SweepState,
}

/// The state of the regression after some covariates have been marginalised out.
#[derive(Clone, Copy, Default)]
struct SweepState {
    /// The precision times the covariates. Each entry is a covariate's residual given the others,
    /// divided by its conditional variance.
    scaled_residuals: VariableVector,
    /// The regression coefficients, which are the precision times `response_correlations`.
    slopes: VariableVector,
    precision_diagonal: VariableVector,
    /// One bit for each covariate that is still in the regression.
    active_mask: u32,
}

impl ConditionalGaussian {
    /// Returns the regression of `task_index`, or `None` if its moments are too sparse or
    /// inconsistent.
    pub fn new(neighbours: &NeighbourModel, task_index: usize) -> Option<Self> {
        let moments = neighbours.second_moments.slice(s![task_index, .., ..]);
        let observation_counts = neighbours.observation_counts.row(task_index);
        let variable_count = observation_counts.len();
        let mut inverse_std_devs = [0.0; VARIABLE_CAPACITY];
        for (i, &count) in observation_counts.iter().enumerate() {
            if count >= MIN_OBSERVATION_COUNT && moments[[i, i]] > 1e-12 {
                inverse_std_devs[i] = moments[[i, i]].sqrt().recip();
            }
        }
        // Variable 0 is the response, so it is not a covariate.
        let response_inverse_std_dev = std::mem::take(&mut inverse_std_devs[0]);
        let factorise_correlations = |ridge: f32| {
            let correlations = Mat::from_fn(variable_count, variable_count, |i, j| match i == j {
                true => 1.0 + f64::from(ridge),
                false => f64::from(moments[[i, j]] * inverse_std_devs[i] * inverse_std_devs[j]),
            });
            correlations.llt(Side::Lower)
        };
        // Pairwise-complete moments need not be positive definite. The ridge is doubled until half
        // of it is enough to make them so.
        let ridge = (0..8)
            .map(|exponent| MIN_RIDGE * 2_f32.powi(exponent))
            .find(|ridge| {
                response_inverse_std_dev > 0.0 && factorise_correlations(0.5 * ridge).is_ok()
            })?;
        let inverse = factorise_correlations(ridge).ok()?.inverse();
        let is_active = |i: usize| inverse_std_devs[i] > 0.0;
        let build_vector = |compute_entry: &dyn Fn(usize) -> f32| -> VariableVector {
            std::array::from_fn(|i| if is_active(i) { compute_entry(i) } else { 0.0 })
        };
        let precision: Vec<_> = (0..variable_count)
            .map(|i| build_vector(&|j| inverse[(i, j)] as f32))
            .collect();
        let response_correlations =
            build_vector(&|i| moments[[0, i]] * response_inverse_std_dev * inverse_std_devs[i]);
        let initial_state = SweepState {
            scaled_residuals: [0.0; VARIABLE_CAPACITY],
            slopes: build_vector(&|i| compute_dot_product(&precision[i], &response_correlations)),
            precision_diagonal: build_vector(&|i| precision[i][i]),
            active_mask: (0..variable_count)
                .map(|i| u32::from(is_active(i)) << i)
                .sum(),
        };
        Some(Self {
            inverse_std_devs,
            precision,
            response_correlations,
            response_std_dev: response_inverse_std_dev.recip(),
            observation_count: observation_counts[0],
            initial_state,
        })
    }

    /// Returns the correction given `covariates`, or `None` if all are NaN, ignored or outliers.
    ///
    /// `swept_columns` is a scratch buffer.
    #[inline(always)]
    pub fn compute_correction(
        &self,
        mut covariates: VariableVector,
        swept_columns: &mut Vec<VariableVector>,
    ) -> Option<ResidualCorrection> {
        let mut state = self.initial_state;
        let mut missing_mask = 0;
        let pairs = covariates.iter_mut().zip(self.inverse_std_devs);
        for (variable_index, (x, inverse_std_dev)) in pairs.enumerate() {
            missing_mask |= u32::from(x.is_nan()) << variable_index;
            *x = if x.is_nan() {
                0.0
            } else {
                *x * inverse_std_dev
            };
        }
        if state.active_mask & !missing_mask == 0 {
            return None;
        }
        for (precision_row, x) in self.precision.iter().zip(covariates) {
            let pairs = state.scaled_residuals.iter_mut().zip(precision_row);
            pairs.for_each(|(sum, entry)| *sum += entry * x);
        }
        swept_columns.clear();
        while state.active_mask & missing_mask != 0 {
            let variable_index = (state.active_mask & missing_mask).trailing_zeros() as usize;
            self.marginalise_variable(variable_index, &mut state, swept_columns);
        }

        self.remove_outliers(&covariates, &mut state, swept_columns);

        // James-Stein shrinkage removes the part of R² that the slopes explain by sampling error.
        let r_squared =
            compute_dot_product(&state.slopes, &self.response_correlations).clamp(1e-6, 0.999);
        let null_r_squared =
            (state.active_mask.count_ones() as f32 / self.observation_count).min(0.9);
        let shrinkage = (1.0 - null_r_squared * (1.0 - r_squared) / r_squared).max(0.0);
        (state.active_mask != 0).then(|| ResidualCorrection {
            shift: shrinkage
                * self.response_std_dev
                * compute_dot_product(&state.scaled_residuals, &self.response_correlations),
            std_dev_ratio: ((1.0 - r_squared) * (1.0 + null_r_squared) / (1.0 - null_r_squared))
                .min(1.0)
                .sqrt(),
        })
    }

    /// Marginalises out the outliers, by the generalised extreme Studentised deviate test.
    ///
    /// Outliers can mask each other, so candidates are removed cumulatively, and each is tested
    /// against the variance of the covariates that remain.
    #[inline(always)]
    fn remove_outliers(
        &self,
        covariates: &VariableVector,
        state: &mut SweepState,
        swept_columns: &mut Vec<VariableVector>,
    ) {
        let mut trial_state = *state;
        let min_active_count = state.active_mask.count_ones() / 2;
        while trial_state.active_mask.count_ones() > min_active_count {
            let squared_z_scores: VariableVector = std::array::from_fn(|i| {
                trial_state.scaled_residuals[i].powi(2)
                    / trial_state.precision_diagonal[i].max(1e-6)
            });
            // Unlike `f32::max`, a plain comparison is one vector instruction.
            let select_larger = |max: f32, square: f32| if square > max { square } else { max };
            let max_square = squared_z_scores.into_iter().fold(0.0, select_larger);
            if max_square <= OUTLIER_Z_SCORE.powi(2) {
                break;
            }
            let variable_index = squared_z_scores
                .iter()
                .take_while(|&&square| square != max_square)
                .count();
            self.marginalise_variable(variable_index, &mut trial_state, swept_columns);
            if is_prediction_difference(variable_index + 1)
                && trial_state.active_mask >> (variable_index + 1) & 1 == 1
            {
                self.marginalise_variable(variable_index + 1, &mut trial_state, swept_columns);
            }
            let remaining_variance = (1.0
                + compute_dot_product(&trial_state.scaled_residuals, covariates))
                / (1 + trial_state.active_mask.count_ones()) as f32;
            if max_square > OUTLIER_Z_SCORE.powi(2) * remaining_variance {
                *state = trial_state;
            }
        }
    }

    /// Marginalises out `variable_index` with one step of the sweep operator.
    #[inline(always)]
    fn marginalise_variable(
        &self,
        variable_index: usize,
        state: &mut SweepState,
        swept_columns: &mut Vec<VariableVector>,
    ) {
        let mut column = self.precision[variable_index];
        for swept_column in &*swept_columns {
            let pairs = column.iter_mut().zip(swept_column);
            pairs.for_each(|(entry, swept_entry)| {
                *entry -= swept_entry * swept_column[variable_index]
            });
        }
        let pivot_scale = column[variable_index].max(1e-6).sqrt().recip();
        let pivot_residual = state.scaled_residuals[variable_index] * pivot_scale;
        let pivot_slope = state.slopes[variable_index] * pivot_scale;
        state.active_mask &= !(1 << variable_index);
        for (i, entry) in column.iter_mut().enumerate() {
            *entry *= pivot_scale;
            let active_indicator = (state.active_mask >> i & 1) as f32;
            state.scaled_residuals[i] =
                active_indicator * (state.scaled_residuals[i] - *entry * pivot_residual);
            state.slopes[i] = active_indicator * (state.slopes[i] - *entry * pivot_slope);
            state.precision_diagonal[i] -= *entry * *entry;
        }
        swept_columns.push(column);
    }
}

#[inline(always)]
fn compute_dot_product(left: &VariableVector, right: &VariableVector) -> f32 {
    let lane_sums: [f32; 8] = std::array::from_fn(|lane_index| {
        (lane_index..VARIABLE_CAPACITY)
            .step_by(8)
            .map(|i| left[i] * right[i])
            .sum()
    });
    lane_sums.iter().sum()
}

#[cfg(test)]
mod tests {
    use faer::linalg::solvers::Solve;
    use ndarray::{Array1, Array2, Array3};

    use super::*;
    use crate::model::CorrectedIntervals;

    /// The number of variables of a task with three neighbours.
    const VARIABLE_COUNT: usize = 8;
    /// Covariates that are all within one standard deviation. Variable 0 is the response.
    const COVARIATES: [f32; VARIABLE_COUNT] = [f32::NAN, 0.9, 1.1, -0.2, 0.4, 1.3, 0.8, -0.1];

    /// Returns an entry of an AR(1) covariance matrix with unequal variances.
    fn compute_covariance(i: usize, j: usize) -> f64 {
        let [std_dev_i, std_dev_j] = [i, j].map(|variable_index| 1.5 + 0.1 * variable_index as f64);
        std_dev_i * std_dev_j * 0.6_f64.powi(i.abs_diff(j) as i32)
    }

    fn compute_test_correction(covariates: [f32; VARIABLE_COUNT]) -> Option<ResidualCorrection> {
        let neighbours = NeighbourModel {
            unit_indices: Array2::zeros((1, 3)),
            second_moments: Array3::from_shape_fn(
                (1, VARIABLE_COUNT, VARIABLE_COUNT),
                |(_, i, j)| compute_covariance(i, j) as f32,
            ),
            // With this many observations, the James-Stein shrinkage is negligible.
            observation_counts: Array2::from_elem((1, VARIABLE_COUNT), 1e9),
            intervals: CorrectedIntervals {
                noise_factors: Array1::zeros(0),
                signed_scores: Array2::zeros((0, 0)),
                score_counts: Array1::zeros(0),
            },
        };
        let mut padded_covariates = [f32::NAN; VARIABLE_CAPACITY];
        padded_covariates[..VARIABLE_COUNT].copy_from_slice(&covariates);
        ConditionalGaussian::new(&neighbours, 0)?
            .compute_correction(padded_covariates, &mut Vec::new())
    }

    /// Asserts that `correction` is the conditional distribution given `variable_indices` alone.
    fn assert_matches_dense_solve(correction: ResidualCorrection, variable_indices: &[usize]) {
        let count = variable_indices.len();
        let covariance = Mat::from_fn(count, count, |i, j| {
            let ridge_factor = if i == j { 1.0 + MIN_RIDGE } else { 1.0 };
            f64::from(ridge_factor) * compute_covariance(variable_indices[i], variable_indices[j])
        });
        let cross_covariance =
            Mat::from_fn(count, 1, |i, _| compute_covariance(0, variable_indices[i]));
        let slopes = covariance.partial_piv_lu().solve(&cross_covariance);
        let mean: f64 = (0..count)
            .map(|i| slopes[(i, 0)] * f64::from(COVARIATES[variable_indices[i]]))
            .sum();
        let explained_variance = (slopes.transpose() * &cross_covariance)[(0, 0)];
        let std_dev_ratio = (1.0 - explained_variance / compute_covariance(0, 0)).sqrt();
        assert!(
            (f64::from(correction.shift) - mean).abs() < 1e-4
                && (f64::from(correction.std_dev_ratio) - std_dev_ratio).abs() < 1e-4,
            "got {correction:?}, expected shift {mean} and std_dev_ratio {std_dev_ratio}",
        );
    }

    #[test]
    fn correction_matches_a_dense_solve() {
        let correction = compute_test_correction(COVARIATES).unwrap();
        assert_matches_dense_solve(correction, &[1, 2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn missing_covariates_are_marginalised_out() {
        let mut covariates = COVARIATES;
        for variable_index in [1, 4, 5] {
            covariates[variable_index] = f32::NAN;
        }
        assert_matches_dense_solve(compute_test_correction(covariates).unwrap(), &[2, 3, 6, 7]);
    }

    #[test]
    fn outlier_is_marginalised_out_with_its_prediction_difference() {
        let mut covariates = COVARIATES;
        covariates[2] = 30.0;
        let correction = compute_test_correction(covariates).unwrap();
        assert_matches_dense_solve(correction, &[1, 4, 5, 6, 7]);
    }

    #[test]
    fn correction_is_none_if_every_covariate_is_missing() {
        assert!(compute_test_correction([f32::NAN; VARIABLE_COUNT]).is_none());
    }
}
