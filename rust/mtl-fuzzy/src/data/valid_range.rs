//! Estimation of the range outside which a raw value is treated as a sensor fault.

use super::stats::{compute_median, compute_min_max, compute_quantile};

/// The margin of the valid range on each side, as a multiple of the training range. The margin of
/// the typical range is 1.
const VALID_MARGIN: f64 = 3.0;
/// A series with fewer median crossings, such as a counter or one week of temperatures, has not
/// covered its full range, so its margins are widened.
const MIN_MEDIAN_CROSSINGS: f64 = 40.0;
/// The fraction of the training values in each tail that may be out of range.
const TRIM_FRACTION: f64 = 0.02;
/// The maximum margin, as a multiple of the training range. It prevents overflow in the kernels.
const MAX_MARGIN: f64 = 1e6;

/// The magnitudes of the sentinels that data loggers commonly write for a missing value.
pub const CONVENTIONAL_SENTINELS: [f64; 31] = [
    99.0,
    99.9,
    99.99,
    999.0,
    999.25,
    999.9,
    999.99,
    9999.0,
    9999.9,
    9999.99,
    99_999.0,
    999_999.0,
    9_999_999.0,
    888.0,
    6999.0,
    7777.0,
    7999.0,
    8888.0,
    3276.7,
    3276.8,
    6553.5,
    32_767.0,
    32_768.0,
    65_535.0,
    2_147_483_647.0,
    2_147_483_648.0,
    4_294_967_295.0,
    1e20,
    1e30,
    9.969_21e36,
    3.402_823_5e38,
];

/// Returns whether `|value|` equals one of the [`CONVENTIONAL_SENTINELS`] in `f32` precision.
pub(crate) fn is_conventional_sentinel(value: f64) -> bool {
    CONVENTIONAL_SENTINELS
        .iter()
        .any(|&sentinel| sentinel as f32 == value.abs() as f32)
}

/// An inclusive range, as `(min, max)`.
pub(crate) type ValueRange = (f64, f64);

/// Estimates the valid and the typical range of a column from its training values.
pub(crate) struct RangeEstimator {
    /// The range of the values that no wide gap separates from the bulk of the distribution.
    inlier_range: ValueRange,
    /// The first decile, the median and the last decile.
    deciles: [f64; 3],
    /// The factor that widens the margins of a series with few median crossings.
    margin_multiplier: f64,
    /// The lower bound of the training range in the calculation of the margins.
    min_span: f64,
}

impl RangeEstimator {
    /// Returns an estimator for `units`, which holds each unit's finite values in time order. The
    /// margins assume a training range of at least `min_span`.
    pub fn new(units: &[Vec<f64>], min_span: f64) -> Self {
        let mut values = units.concat();
        let mut subsample: Vec<_> = values
            .iter()
            .step_by(values.len() / 20_000 + 1)
            .copied()
            .collect();
        let [low, tenth, middle, ninth, high] = [TRIM_FRACTION, 0.1, 0.5, 0.9, 1.0 - TRIM_FRACTION]
            .map(|probability| compute_quantile(&mut subsample, probability));
        let crossings = units.iter().map(|unit| {
            let crossed = unit
                .windows(2)
                .filter(|pair| (pair[0] > middle) != (pair[1] > middle));
            crossed.take(MIN_MEDIAN_CROSSINGS as usize).count()
        });
        // The inlier range includes the median of every unit.
        let filled = units.iter().filter(|unit| !unit.is_empty());
        let medians =
            filled.map(|unit| compute_median(unit.iter().step_by(unit.len() / 1000 + 1).copied()));
        let mut estimator = Self {
            inlier_range: compute_min_max(medians.chain([low, high])),
            deciles: [tenth, middle, ninth],
            margin_multiplier: MIN_MEDIAN_CROSSINGS / crossings.max().unwrap_or(0).max(1) as f64,
            min_span,
        };
        values
            .retain(|&value| value < estimator.inlier_range.0 || value > estimator.inlier_range.1);
        // The inlier range converges in a few iterations. The limit only bounds the run time.
        for _ in 0..16 {
            let ((low, high), before) = (estimator.valid_range(), estimator.inlier_range);
            estimator.add_inliers(
                values
                    .iter()
                    .copied()
                    .filter(|value| (low..=high).contains(value)),
            );
            if estimator.inlier_range == before {
                break;
            }
        }
        estimator
    }

    /// Extends the inlier range to include `values`, regardless of their distance.
    pub fn add_inliers(&mut self, values: impl Iterator<Item = f64>) {
        self.inlier_range =
            compute_min_max(values.chain([self.inlier_range.0, self.inlier_range.1]));
    }

    /// Returns the range outside which any value is out of range.
    pub fn valid_range(&self) -> ValueRange {
        self.widen_range(VALID_MARGIN)
    }

    /// Returns the range outside which a conventional sentinel is out of range.
    pub fn typical_range(&self) -> ValueRange {
        self.widen_range(1.0)
    }

    fn widen_range(&self, base_margin: f64) -> ValueRange {
        let ((low, high), [tenth, middle, ninth]) = (self.inlier_range, self.deciles);
        let span = (high - low).max(self.min_span);
        // A heavy-tailed variable, such as rainfall, will exceed its observed extremes.
        let compute_margin = |extreme: f64, shoulder: f64| {
            let tail = (0.25 * extreme / shoulder.abs()).max(1.0);
            span * (base_margin * self.margin_multiplier * tail * tail).min(MAX_MARGIN)
        };
        match span {
            0.0 => (f64::MIN, f64::MAX),
            _ => (
                (low - compute_margin(middle - low, middle - tenth)).max(f64::MIN),
                (high + compute_margin(high - middle, ninth - middle)).min(f64::MAX),
            ),
        }
    }
}

/// Returns the valid range of a target. It excludes the `values` whose distance from the inliers
/// exceeds `max_relative_gap` times the range of the inliers.
///
/// Only distinct values are considered, so a rare event in a zero-inflated target remains valid and
/// a sentinel is excluded at any frequency. With fewer than `min_distinct_count` distinct values,
/// the range is unbounded.
pub(crate) fn compute_inlier_range(
    values: impl Iterator<Item = f64>,
    max_relative_gap: f64,
    min_distinct_count: usize,
) -> ValueRange {
    let mut values: Vec<_> = values.collect();
    let mut distinct: Vec<_> = values
        .iter()
        .step_by(values.len() / 4096 + 1)
        .copied()
        .collect();
    distinct.sort_unstable_by(f64::total_cmp);
    distinct.dedup();
    if distinct.len() < min_distinct_count {
        return (f64::MIN, f64::MAX);
    }
    // Of three distinct values, the two that are closer together are the initial inliers.
    let (trimmed, last) = (distinct.len().div_ceil(10), distinct.len() - 1);
    let mut inlier_range = match distinct[..] {
        [low, middle, high] if middle - low < high - middle => (low, middle),
        [_, middle, high] => (middle, high),
        _ => (distinct[trimmed], distinct[last - trimmed]),
    };
    loop {
        let margin = max_relative_gap * (inlier_range.1 - inlier_range.0);
        let valid = (
            (inlier_range.0 - margin).max(f64::MIN),
            (inlier_range.1 + margin).min(f64::MAX),
        );
        values.retain(|&value| value < inlier_range.0 || value > inlier_range.1);
        let near = values
            .iter()
            .copied()
            .filter(|value| (valid.0..=valid.1).contains(value));
        let grown = compute_min_max(near.chain([inlier_range.0, inlier_range.1]));
        if grown == inlier_range {
            return valid;
        }
        inlier_range = grown;
    }
}

#[cfg(test)]
mod tests {
    use super::{RangeEstimator, compute_inlier_range};

    fn estimate_valid_range(units: &[Vec<f64>]) -> (f64, f64) {
        RangeEstimator::new(units, 0.0).valid_range()
    }

    fn generate_temperatures(row_count: usize) -> Vec<f64> {
        (0..row_count)
            .map(|hour| 15.0 + 12.0 * (hour as f64 * 0.26).sin())
            .collect()
    }

    #[test]
    fn valid_range_excludes_sensor_fault_and_includes_heat_wave() {
        let mut values = generate_temperatures(5000);
        values
            .iter_mut()
            .step_by(100)
            .for_each(|value| *value = -273.2);
        let (low, high) = estimate_valid_range(&[values]);
        assert!((-273.0..-40.0).contains(&low) && (50.0..200.0).contains(&high));
    }

    #[test]
    fn valid_range_is_wide_for_heavy_tailed_values() {
        let rain = (0..5000).map(|hour| {
            if hour % 25 == 0 {
                0.1 + hour as f64 / 5e3
            } else {
                0.0
            }
        });
        assert!(estimate_valid_range(&[rain.collect()]).1 > 100.0);
    }

    #[test]
    fn valid_range_is_wide_for_monotonic_counter() {
        assert!(estimate_valid_range(&[(0..500).map(f64::from).collect()]).1 > 50_000.0);
    }

    #[test]
    fn valid_range_includes_small_unit_with_different_scale() {
        assert!(estimate_valid_range(&[generate_temperatures(5000), vec![9000.0; 20]]).1 > 9000.0);
    }

    #[test]
    fn inlier_range_excludes_frequent_sentinel_and_includes_rare_event() {
        let glitches = generate_temperatures(1000).into_iter().chain([1e7; 400]);
        assert!((27.0..1e7).contains(&compute_inlier_range(glitches, 100.0, 3).1));
        let claims = [0.0; 2000].into_iter().chain([900.0, 4000.0, 25_000.0]);
        assert!(compute_inlier_range(claims, 100.0, 3).1 > 25_000.0);
    }
}
