//! Descriptive statistics. Sums are sequential, so results do not depend on the thread count.

/// Returns the arithmetic mean of `values`, or 0 if there are none.
pub(crate) fn compute_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values
        .into_iter()
        .fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / f64::max(count, 1.0)
}

/// The mean and the population standard deviation of a set of values.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MeanStd {
    pub mean: f64,
    pub std_dev: f64,
}

/// Returns the mean and the standard deviation of `values`.
pub(crate) fn compute_mean_std(values: impl Iterator<Item = f64> + Clone) -> MeanStd {
    // Shifting by the first value makes both results exact if all values are equal.
    let shift = values.clone().next().unwrap_or(0.0);
    let mean = shift + compute_mean(values.clone().map(|value| value - shift));
    MeanStd {
        mean,
        std_dev: compute_mean(values.map(|value| (value - mean).powi(2))).sqrt(),
    }
}

/// Returns the minimum and the maximum of `values`, or `(∞, -∞)` if there are none.
pub(crate) fn compute_min_max(values: impl IntoIterator<Item = f64>) -> (f64, f64) {
    let empty_range = (f64::INFINITY, f64::NEG_INFINITY);
    values.into_iter().fold(empty_range, |(min, max), value| {
        (min.min(value), max.max(value))
    })
}

/// Returns the order statistic nearest to the quantile at `probability`, or 0 if `values` is empty.
/// The slice is reordered in place.
pub(crate) fn compute_quantile(values: &mut [f64], probability: f64) -> f64 {
    let Some(last_index) = values.len().checked_sub(1) else {
        return 0.0;
    };
    let rank = (last_index as f64 * probability).round() as usize;
    let (_, &mut quantile, _) = values.select_nth_unstable_by(rank, f64::total_cmp);
    quantile
}

/// Returns the median of `values` as [`compute_quantile`] defines it.
pub(crate) fn compute_median(values: impl IntoIterator<Item = f64>) -> f64 {
    compute_quantile(&mut values.into_iter().collect::<Vec<_>>(), 0.5)
}
