//! Detection of candidate sentinels: repeated values that are far from the rest of their column.

use super::stats::compute_median;

/// The minimum number of rows in which a candidate must occur.
const MIN_ROW_COUNT: usize = 3;
/// A column with fewer distinct values is treated as discrete, so its gaps can have any size.
const MIN_DISTINCT_COUNT: usize = 8;
/// A discrete column is an ordinal scale, such as a rating, if it has this many consecutive values.
const MIN_ORDINAL_LEVELS: usize = 4;
/// The minimum distance of a candidate from an ordinal scale, as a multiple of the scale's range.
/// For a negative value below a non-negative scale, the minimum is 1.
const MIN_ORDINAL_GAP: f64 = 10.0;
/// The maximum number of distinct values in candidates tail that are initially treated as outliers.
const MAX_TAIL_VALUES: usize = 5;
/// Up to this relative gap, a candidate must also be more frequent than the nearest inliers.
/// Otherwise it is the extreme of a column in which every value is duplicated.
const MIN_UNAMBIGUOUS_GAP: f64 = 3.0;
/// The relative gap above which a negative value is isolated from an almost non-negative column.
const MIN_SIGN_CHANGE_GAP: f64 = 0.1;

/// A repeated value that is far from the inliers of its column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IsolatedValue {
    /// The raw value.
    pub value: f64,
    /// The number of rows that have the value.
    pub row_count: usize,
    /// The inlier that is nearest to the value.
    pub nearest_inlier: f64,
    /// The distance to `nearest_inlier`, divided by the range of the inliers. It exceeds 1 unless
    /// the value was detected by its sign.
    pub relative_gap: f64,
}

/// Returns the isolated values among the finite `values`. Each is either a sentinel or a valid
/// operating state, such as a standstill.
pub fn find_isolated_values(values: impl Iterator<Item = f64>) -> Vec<IsolatedValue> {
    let mut values: Vec<_> = values.filter(|value| value.is_finite()).collect();
    values.sort_unstable_by(f64::total_cmp);
    let runs = values.chunk_by(|a, b| a == b);
    let runs: Vec<_> = runs.map(|run| (run[0], run.len())).collect();
    if runs.len() < MIN_DISTINCT_COUNT {
        return find_ordinal_outliers(&runs);
    }
    let (strays, value) = (MAX_TAIL_VALUES.min(runs.len() / 4), |index: usize| {
        runs[index].0
    });
    let (mut first, mut last) = (strays, runs.len() - 1 - strays);
    let spacing = compute_median(
        (first..last)
            .step_by(last / 1000 + 1)
            .map(|index| value(index + 1) - value(index)),
    );
    loop {
        let span = value(last) - value(first);
        let joins_below = || {
            let (next, gap) = (value(first - 1), value(first) - value(first - 1));
            let changes_sign = next < 0.0 && value(first) > 0.05 * next;
            gap <= span && !(changes_sign && gap > (MIN_SIGN_CHANGE_GAP * span).max(10.0 * spacing))
        };
        if last + 1 < runs.len() && value(last + 1) - value(last) <= span {
            last += 1;
        } else if first > 0 && joins_below() {
            first -= 1;
        } else {
            break;
        }
    }
    let span = value(last) - value(first);
    let candidates = (0..first).chain(last + 1..runs.len()).filter_map(|index| {
        let (end, tail) = match index < first {
            true => (first, &runs[first..first + strays]),
            false => (last, &runs[last + 1 - strays..=last]),
        };
        let (rows, distance) = (runs[index].1, (value(index) - value(end)).abs());
        let strays = runs[..first].iter().chain(&runs[last + 1..]);
        let near = strays.filter(|run| (run.0 - value(index)).abs() <= span.min(distance) / 2.0);
        let is_alone = 10 * rows >= 9 * near.map(|run| run.1).sum::<usize>();
        let stands_out = distance > MIN_UNAMBIGUOUS_GAP * span
            || rows as f64 > 2.0 * compute_median(tail.iter().map(|run| run.1 as f64));
        (rows >= MIN_ROW_COUNT && is_alone && stands_out).then_some(IsolatedValue {
            value: value(index),
            row_count: rows,
            nearest_inlier: value(end),
            relative_gap: distance / span,
        })
    });
    candidates.collect()
}

/// Returns the isolated values of an ordinal scale, given its sorted `(value, row_count)` pairs.
fn find_ordinal_outliers(runs: &[(f64, usize)]) -> Vec<IsolatedValue> {
    let mut stretches = runs.chunk_by(|a, b| b.0 - a.0 == 1.0);
    let Some(&[(low, _), .., (high, _)]) =
        stretches.find(|steps| steps.len() >= MIN_ORDINAL_LEVELS)
    else {
        return Vec::new();
    };
    let others = runs.iter().filter(|run| run.0 < low || run.0 > high);
    let candidates = others.map(|&(value, rows)| {
        let nearest = value.clamp(low, high);
        let gap = (value - nearest).abs() / (high - low);
        let is_far = gap > MIN_ORDINAL_GAP || (gap > 1.0 && value < 0.0 && low >= 0.0);
        is_far.then_some(IsolatedValue {
            value,
            row_count: rows,
            nearest_inlier: nearest,
            relative_gap: gap,
        })
    });
    // If any value off the scale is close to it, the column is discrete and has no sentinels.
    let mut far = candidates.collect::<Option<Vec<_>>>().unwrap_or_default();
    far.retain(|repeat| repeat.row_count >= MIN_ROW_COUNT);
    far
}

#[cfg(test)]
mod tests {
    use super::find_isolated_values;

    fn detect_values(inliers: impl Iterator<Item = f64>, extra_values: &[f64]) -> Vec<f64> {
        let isolated_values = find_isolated_values(inliers.chain(extra_values.iter().copied()));
        isolated_values
            .iter()
            .map(|isolated| isolated.value)
            .collect()
    }

    fn generate_grid(max: u32) -> impl Iterator<Item = f64> + Clone {
        (0..=500).map(move |index| f64::from(index * max) / 500.0)
    }

    #[test]
    fn detects_sentinels_in_both_tails_despite_single_outlier() {
        let sentinels = [[-200.0; 9], [1e6; 9], [77.0; 9]].concat();
        assert_eq!(
            detect_values(generate_grid(30).chain([1e9]), &sentinels),
            [-200.0, 77.0, 1e6]
        );
        assert_eq!(detect_values(generate_grid(1500), &[-200.0; 9]), [-200.0]);
    }

    #[test]
    fn ignores_regimes_saturation_and_duplicated_extremes() {
        assert!(detect_values(generate_grid(30), &[[499.0, 500.0, 501.0]; 9].concat()).is_empty());
        assert!(detect_values(generate_grid(30), &[40.0; 99]).is_empty());
        assert!(
            detect_values(
                generate_grid(30)
                    .chain([70.0])
                    .flat_map(|value| [value; 24]),
                &[]
            )
            .is_empty()
        );
    }
}
