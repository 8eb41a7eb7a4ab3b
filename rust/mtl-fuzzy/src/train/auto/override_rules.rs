//! A greedy histogram search for narrow input regions in which the residuals have a consistent
//! bias, such as a holiday or a storm cut-out. Each region becomes an override rule.
//!
//! Gradient descent does not find these regions, because moving a wide rule towards one does not
//! reduce the loss.

use super::folds::{FOLD_COUNT, assign_fold};
use crate::data::{DesignMatrix, WeightedSample, compute_min_max};
use crate::kernel::{GAUSSIAN_EXPONENT_SCALE, PackedMatrices};
use crate::optim::Hyperparameters;

/// The number of equal-width bins per input, which is enough to resolve the days of a year.
const BIN_COUNT: usize = 512;
/// The lengths, in non-empty bins, of the candidate ranges. All prefixes and suffixes of a
/// histogram are candidates too.
const RANGE_LENGTHS: [usize; 10] = [1, 2, 3, 4, 6, 9, 13, 20, 30, 45];
/// The maximum fraction of the rows in the region of one override rule.
const MAX_ROW_FRACTION: f32 = 0.1;
/// The squared z-score that the mean of a region must exceed with any one fold excluded.
const MIN_SQUARED_Z_SCORE: f32 = 40.0;
/// The number of rejected candidates after which the search stops.
const MAX_REJECTION_COUNT: usize = 6;
/// The width of a rule along an input that does not affect its activation.
pub(super) const UNBOUNDED_WIDTH: f32 = 1e8;

/// A closed interval of one input.
#[derive(Clone, Copy, Debug)]
struct InputInterval {
    input_index: usize,
    lower: f32,
    upper: f32,
}

/// The Gaussian membership function of a rule along one input.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GaussianMembership {
    pub centre: f32,
    pub width: f32,
}

/// A rule whose activation dominates all others in a region defined by one or two intervals.
#[derive(Clone, Debug)]
pub(crate) struct OverrideRule {
    intervals: Vec<InputInterval>,
    /// The unnormalised activation is `exp(log_weight)` at the centre of the region, and 1 at the
    /// endpoints of an interval.
    pub log_weight: f32,
    /// The mean residual in the region.
    pub mean_effect: f32,
    /// The number of rows in the region.
    pub row_count: f32,
    /// The fraction of the total sum of squares that `mean_effect` explains.
    pub explained_fraction: f32,
}

impl OverrideRule {
    /// Returns whether the design matrix row `x` is in the region of this rule.
    pub fn contains_row(&self, x: &[f32]) -> bool {
        self.intervals.iter().all(|interval| {
            (interval.lower..=interval.upper).contains(&x[1 + interval.input_index])
        })
    }

    /// Returns the membership function of this rule along input `input_index`.
    pub fn compute_membership(&self, input_index: usize) -> GaussianMembership {
        match self
            .intervals
            .iter()
            .find(|interval| interval.input_index == input_index)
        {
            Some(interval) => {
                let half_width = (interval.upper - interval.lower) / 2.0;
                GaussianMembership {
                    centre: interval.lower + half_width,
                    width: (half_width / (2.0 * self.log_weight).sqrt()).max(2e-5),
                }
            }
            None => GaussianMembership {
                centre: 0.0,
                width: UNBOUNDED_WIDTH,
            },
        }
    }

    /// Writes the antecedent of this rule to slot `slot_index` of `packed_antecedents`.
    #[inline(always)]
    pub fn pack_antecedent(&self, packed_antecedents: &mut PackedMatrices, slot_index: usize) {
        for term_index in 1..packed_antecedents.term_count {
            packed_antecedents.set(0, slot_index, term_index, 0.0);
        }
        packed_antecedents.set(
            0,
            slot_index,
            0,
            -self.log_weight * std::f32::consts::LOG2_E,
        );
        for &InputInterval { input_index, .. } in &self.intervals {
            let GaussianMembership { centre, width } = self.compute_membership(input_index);
            let scale = GAUSSIAN_EXPONENT_SCALE / width;
            packed_antecedents.set(0, slot_index, 1 + 2 * input_index, scale);
            packed_antecedents.set(0, slot_index, 2 + 2 * input_index, -centre * scale);
        }
    }
}

/// A design matrix row with its residual and fold.
struct ResidualRow<'a> {
    x: &'a [f32],
    residual: f32,
    fold_index: usize,
}

/// The row count and the residual sum of a set of rows.
#[derive(Clone, Copy, Default)]
struct BinSum {
    row_count: f32,
    residual_sum: f32,
}

impl BinSum {
    /// Adds `residual` with `weight`, which is 1 to insert a row and -1 to remove one.
    fn add_residual(&mut self, residual: f32, weight: f32) {
        self.row_count += weight;
        self.residual_sum += weight * residual;
    }

    /// Returns the reduction in the sum of squares from subtracting the mean of these rows.
    fn compute_gain(self) -> f32 {
        self.residual_sum * self.residual_sum / self.row_count.max(1.0)
    }
}

impl std::ops::Sub for BinSum {
    type Output = Self;

    fn sub(self, subset: Self) -> Self {
        Self {
            row_count: self.row_count - subset.row_count,
            residual_sum: self.residual_sum - subset.residual_sum,
        }
    }
}

/// An inclusive range of the bins of one input, with the gain of its rows.
#[derive(Clone, Copy)]
struct BinRange {
    input_index: usize,
    first_bin_index: usize,
    last_bin_index: usize,
    gain: f32,
}

/// The row counts and residual sums in equal-width bins of one input.
#[derive(Clone)]
struct Histogram {
    input_index: usize,
    lower_edge: f32,
    bin_width: f32,
    bins: Vec<BinSum>,
}

impl Histogram {
    /// Returns an empty histogram that covers the range of input `input_index` in `rows`.
    fn new(rows: &[ResidualRow], input_index: usize) -> Self {
        let (min, max) = compute_min_max(rows.iter().map(|row| row.x[1 + input_index].into()));
        Self {
            input_index,
            lower_edge: min as f32,
            bin_width: ((max - min) as f32 / BIN_COUNT as f32).max(1e-6),
            bins: vec![BinSum::default(); BIN_COUNT],
        }
    }

    fn find_bin(&self, row: &ResidualRow) -> usize {
        (((row.x[1 + self.input_index] - self.lower_edge) / self.bin_width) as usize)
            .min(BIN_COUNT - 1)
    }

    fn is_in_range(&self, row: &ResidualRow, range: BinRange) -> bool {
        (range.first_bin_index..=range.last_bin_index).contains(&self.find_bin(row))
    }

    /// Returns the candidate range with the highest gain that has at most `max_row_count` rows.
    fn find_best_range(&self, max_row_count: f32) -> BinRange {
        let occupied_indices: Vec<_> = (0..BIN_COUNT)
            .filter(|&bin_index| self.bins[bin_index].row_count > 0.0)
            .collect();
        let mut running_total = BinSum::default();
        let mut prefix_sums = vec![running_total];
        for &bin_index in &occupied_indices {
            running_total.row_count += self.bins[bin_index].row_count;
            running_total.residual_sum += self.bins[bin_index].residual_sum;
            prefix_sums.push(running_total);
        }
        let mut best_range = BinRange {
            input_index: self.input_index,
            first_bin_index: 0,
            last_bin_index: 0,
            gain: 0.0,
        };
        let mut evaluate_range = |start_index: usize, end_index: usize| {
            let total = prefix_sums[end_index] - prefix_sums[start_index];
            let has_higher_gain =
                total.residual_sum * total.residual_sum > best_range.gain * total.row_count;
            if has_higher_gain && total.row_count <= max_row_count {
                best_range.first_bin_index = occupied_indices[start_index];
                best_range.last_bin_index = occupied_indices[end_index - 1];
                best_range.gain = total.compute_gain();
            }
        };
        let occupied_count = occupied_indices.len();
        for length in RANGE_LENGTHS {
            (length..=occupied_count)
                .for_each(|end_index| evaluate_range(end_index - length, end_index));
        }
        for split_index in 1..occupied_count {
            evaluate_range(0, split_index);
            evaluate_range(split_index, occupied_count);
        }
        best_range
    }

    /// Returns the interval of `range`, extended on each side halfway to the nearest non-empty bin,
    /// or by `boundary_margin` bins if that side has none.
    fn build_interval(&self, range: BinRange, boundary_margin: f32) -> InputInterval {
        let is_occupied = |bin: &BinSum| bin.row_count > 0.0;
        let compute_margin =
            |gap: Option<usize>| gap.map_or(boundary_margin, |bin_count| bin_count as f32 / 2.0);
        let end_index = range.last_bin_index + 1;
        let lower_gap = self.bins[..range.first_bin_index]
            .iter()
            .rev()
            .position(is_occupied);
        let upper_gap = self.bins[end_index..].iter().position(is_occupied);
        let lower_position = range.first_bin_index as f32 - compute_margin(lower_gap);
        let upper_position = end_index as f32 + compute_margin(upper_gap);
        InputInterval {
            input_index: self.input_index,
            lower: self.lower_edge + lower_position * self.bin_width,
            upper: self.lower_edge + upper_position * self.bin_width,
        }
    }
}

/// Adds `rows` with `weight` to each of `histograms`.
fn accumulate_rows(histograms: &mut [Histogram], rows: &[ResidualRow], weight: f32) {
    for row in rows {
        for histogram in &mut *histograms {
            let bin_index = histogram.find_bin(row);
            histogram.bins[bin_index].add_residual(row.residual, weight);
        }
    }
}

/// Returns the range with the highest gain over all inputs except `excluded_input_index`.
fn select_best_range(
    histograms: &[Histogram],
    excluded_input_index: Option<usize>,
    max_row_count: f32,
) -> Option<BinRange> {
    histograms
        .iter()
        .filter(|histogram| Some(histogram.input_index) != excluded_input_index)
        .map(|histogram| histogram.find_best_range(max_row_count))
        .max_by(|left, right| left.gain.total_cmp(&right.gain))
}

fn sum_squared_residuals(rows: &[ResidualRow]) -> f32 {
    rows.iter().map(|row| row.residual * row.residual).sum()
}

/// Returns up to `max_rule_count` override rules for the regions in which the mean of `residuals`
/// differs from 0. Any values with a null mean of 0, such as outlier flags, may be passed.
///
/// The mean of a region must be significant, must explain `override_min_purity` of the sum of
/// squares in the region, and must recur in several time blocks, so that a single event does not
/// become a rule.
pub(super) fn find_override_rules(
    matrix: &DesignMatrix,
    residuals: &[Vec<WeightedSample>],
    max_rule_count: usize,
    hyperparameters: &Hyperparameters,
) -> Vec<OverrideRule> {
    let mut remaining_rows: Vec<_> = residuals
        .iter()
        .enumerate()
        .flat_map(|(task_index, samples)| {
            samples
                .iter()
                .enumerate()
                .map(move |(sample_index, sample)| ResidualRow {
                    x: matrix.row(sample.row_index),
                    residual: sample.y,
                    fold_index: assign_fold(task_index, sample_index, samples.len(), FOLD_COUNT),
                })
        })
        .collect();
    let row_count = remaining_rows.len() as f32;
    let total_sum_of_squares = sum_squared_residuals(&remaining_rows);
    let min_significant_gain = MIN_SQUARED_Z_SCORE * total_sum_of_squares / row_count;
    let min_gain =
        (hyperparameters.override_min_gain * total_sum_of_squares).max(min_significant_gain);

    let empty_histograms: Vec<_> = (0..matrix.input_count)
        .map(|input_index| Histogram::new(&remaining_rows, input_index))
        .collect();
    let build_histograms = |rows: &[ResidualRow]| {
        let mut histograms = empty_histograms.clone();
        accumulate_rows(&mut histograms, rows, 1.0);
        histograms
    };
    let full_histograms = build_histograms(&remaining_rows);
    let mut remaining_histograms = full_histograms.clone();
    let mut rules = Vec::new();
    let mut rejection_count = 0;
    while rules.len() < max_rule_count && rejection_count < MAX_REJECTION_COUNT {
        // Half of `min_gain` is enough here, because a second interval may double the gain.
        let Some(range) =
            select_best_range(&remaining_histograms, None, MAX_ROW_FRACTION * row_count)
                .filter(|range| range.gain > min_gain / 2.0)
        else {
            break;
        };
        let histogram = &full_histograms[range.input_index];
        let mut region_rows: Vec<_> = remaining_rows
            .extract_if(.., |row| histogram.is_in_range(row, range))
            .collect();
        accumulate_rows(&mut remaining_histograms, &region_rows, -1.0);

        let region_histograms = build_histograms(&region_rows);
        let intervals = if let Some(second_range) =
            select_best_range(&region_histograms, Some(range.input_index), row_count)
            && second_range.gain > 1.5 * range.gain
        {
            let second_histogram = &full_histograms[second_range.input_index];
            region_rows.retain(|row| second_histogram.is_in_range(row, second_range));
            vec![
                histogram.build_interval(range, 16.0),
                second_histogram.build_interval(second_range, 16.0),
            ]
        } else {
            // A single interval at a boundary of the input range extends far beyond it.
            vec![histogram.build_interval(range, 8.0 * BIN_COUNT as f32)]
        };

        let mut region_total = BinSum::default();
        let mut fold_totals = [BinSum::default(); FOLD_COUNT];
        for row in &region_rows {
            region_total.add_residual(row.residual, 1.0);
            fold_totals[row.fold_index].add_residual(row.residual, 1.0);
        }
        let gain = region_total.compute_gain();
        let is_recurring = fold_totals.iter().all(|&fold_total| {
            let complement = region_total - fold_total;
            complement.residual_sum * region_total.residual_sum > 0.0
                && complement.compute_gain() > min_significant_gain.max(0.15 * gain)
        });
        let is_homogeneous =
            gain > hyperparameters.override_min_purity * sum_squared_residuals(&region_rows);
        if is_recurring && is_homogeneous && gain > min_gain {
            // This log weight makes the transition at each endpoint about one bin wide.
            let bin_counts = intervals.iter().map(|interval| {
                (interval.upper - interval.lower) / full_histograms[interval.input_index].bin_width
            });
            let log_weight = bin_counts.fold(20.0, f32::max) * 2.0;
            rules.push(OverrideRule {
                intervals,
                log_weight,
                mean_effect: region_total.residual_sum / region_total.row_count,
                row_count: region_total.row_count,
                explained_fraction: gain / total_sum_of_squares,
            });
        } else {
            rejection_count += 1;
        }
    }
    rules
}
