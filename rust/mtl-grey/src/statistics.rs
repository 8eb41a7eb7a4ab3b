//! The statistics that each of the three passes accumulates for one task.

/// ρ, the resolution coefficient.
const RESOLUTION: f64 = 0.5;
/// A Δmax below this value is the rounding error of columns that normalise to equal values.
const ROUNDING_TOLERANCE: f64 = 1e-12;

/// A running minimum and maximum.
#[derive(Debug, Clone, Copy, PartialEq)]
struct MinMax {
    min: f64,
    max: f64,
}

impl MinMax {
    const EMPTY: Self = Self {
        min: f64::INFINITY,
        max: f64::NEG_INFINITY,
    };

    fn include_value(&mut self, value: f64) {
        self.min = self.min.min(value);
        self.max = self.max.max(value);
    }

    fn include_range(&mut self, other: Self) {
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
    }

    /// Returns `value` normalised to [0, 1], or 0 if the column is constant.
    fn normalise_value(self, value: f64) -> f64 {
        // Halve first, because the difference of two finite values can overflow.
        let half_width = self.max / 2.0 - self.min / 2.0;
        if half_width > 0.0 {
            (value / 2.0 - self.min / 2.0) / half_width
        } else {
            0.0
        }
    }
}

/// A pass over the rows. Each pass requires the result of the previous pass over all rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pass {
    /// Finds the minimum and maximum of each feature and of the target.
    ColumnRanges,
    /// Finds Δmin and Δmax.
    DifferenceRange,
    /// Sums the grey relational coefficients ζ.
    Coefficients,
}

/// The statistics of one task. Merging them over any partition of the rows gives those of all rows.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct TaskStatistics {
    feature_ranges: Vec<MinMax>,
    target_range: MinMax,
    /// Δmin and Δmax.
    difference_range: MinMax,
    /// The sum of ζ for each feature, over `row_count` rows.
    coefficient_sums: Vec<f64>,
    row_count: u64,
}

impl TaskStatistics {
    pub fn new(feature_count: usize) -> Self {
        Self {
            feature_ranges: vec![MinMax::EMPTY; feature_count],
            target_range: MinMax::EMPTY,
            difference_range: MinMax::EMPTY,
            coefficient_sums: vec![0.0; feature_count],
            row_count: 0,
        }
    }

    /// Returns a copy with zero sums. The ranges are retained, because merging them is idempotent.
    pub fn create_partial(&self) -> Self {
        let mut partial = self.clone();
        partial.coefficient_sums.fill(0.0);
        partial.row_count = 0;
        partial
    }

    pub fn merge_partial(&mut self, partial: &Self) {
        for (range, &other) in self.feature_ranges.iter_mut().zip(&partial.feature_ranges) {
            range.include_range(other);
        }
        self.target_range.include_range(partial.target_range);
        self.difference_range
            .include_range(partial.difference_range);
        for (sum, other) in self
            .coefficient_sums
            .iter_mut()
            .zip(&partial.coefficient_sums)
        {
            *sum += other;
        }
        self.row_count += partial.row_count;
    }

    pub fn add_row(&mut self, pass: Pass, features: &[f64], target: f64) {
        if pass == Pass::ColumnRanges {
            for (range, &value) in self.feature_ranges.iter_mut().zip(features) {
                range.include_value(value);
            }
            self.target_range.include_value(target);
            return;
        }
        let normalised_target = self.target_range.normalise_value(target);
        let differences = self
            .feature_ranges
            .iter()
            .zip(features)
            .map(|(range, &value)| (range.normalise_value(value) - normalised_target).abs());
        if pass == Pass::DifferenceRange {
            differences.for_each(|difference| self.difference_range.include_value(difference));
            return;
        }
        let MinMax { min, max } = self.difference_range;
        for (sum, difference) in self.coefficient_sums.iter_mut().zip(differences) {
            *sum += match max > ROUNDING_TOLERANCE {
                true => (min + RESOLUTION * max) / (difference + RESOLUTION * max),
                false => 1.0,
            };
        }
        self.row_count += 1;
    }

    pub fn compute_grade(&self, feature_index: usize) -> f64 {
        self.coefficient_sums[feature_index] / self.row_count as f64
    }
}
