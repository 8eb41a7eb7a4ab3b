//! Counts of the input cells that made a prediction null or unreliable.
//!
//! Only a block that contains such a cell is read a second time.

use super::options::PredictOptions;
use super::predictor::Predictor;
use super::row_mask::mask_first_rows;
use crate::data::{BLOCK_SIZE, ColumnBlock, InputRows, MISSING_UNIT};

/// The number of variants of [`CellIssue`].
const ISSUE_KIND_COUNT: usize = 6;

/// A problem with one input cell. All but `Imputed` and `Atypical` make the prediction null.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CellIssue {
    /// The value is outside the feature's valid range.
    OutOfRange,
    /// The value is null, non-finite or a sentinel.
    Missing,
    /// The unit or category level did not occur in the training data.
    Unknown,
    /// The unit has no training rows for some target, and the fleet model is not a valid fallback.
    Untrained,
    /// The value is missing or out of range, and was imputed.
    Imputed,
    /// The value is valid, but far outside the range of the training values.
    Atypical,
}

/// The rows of one block that need diagnostics. A mask has one bit for each row.
#[derive(Clone, Copy)]
pub(super) struct BlockFlags {
    pub row_count: usize,
    pub null_mask: u64,
    pub imputed_mask: u64,
    pub has_atypical_values: bool,
}

/// The position of one cell of the input. Cells are ordered by row and then by column.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CellIndex {
    /// The row index.
    pub row_index: usize,
    /// The column index. The features come first, and the unit column last.
    pub column_index: usize,
}

/// The input problems of a prediction call. Columns are indexed as in [`CellIndex`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PredictionDiagnostics {
    /// The number of rows with a null prediction for at least one target.
    pub null_row_count: usize,
    /// The number of rows that were predicted with at least one imputed feature.
    pub imputed_row_count: usize,
    /// The number of cells by column and [`CellIssue`], or empty if no row has an issue.
    issue_counts: Vec<[usize; ISSUE_KIND_COUNT]>,
    /// The first cell with an unknown label, among the rows whose unit is not missing.
    pub first_unknown_cell: Option<CellIndex>,
}

impl PredictionDiagnostics {
    /// Returns the number of cells with `issue` in each column.
    pub fn count_by_column(&self, issue: CellIssue) -> Vec<usize> {
        self.issue_counts
            .iter()
            .map(|column_counts| column_counts[issue as usize])
            .collect()
    }

    /// Returns whether every row was predicted without a [`CellIssue`].
    pub fn is_empty(&self) -> bool {
        self.issue_counts.is_empty()
    }

    /// Returns the combined diagnostics of two disjoint sets of rows.
    pub(crate) fn merge(mut self, other: Self) -> Self {
        if self.is_empty() {
            return other;
        }
        let counts = self.issue_counts.as_flattened_mut().iter_mut();
        for (count, other_count) in counts.zip(other.issue_counts.as_flattened()) {
            *count += other_count;
        }
        self.null_row_count += other.null_row_count;
        self.imputed_row_count += other.imputed_row_count;
        if let Some(cell) = other.first_unknown_cell {
            self.record_unknown_cell(cell);
        }
        self
    }

    fn record_unknown_cell(&mut self, cell: CellIndex) {
        let first_cell = self.first_unknown_cell.get_or_insert(cell);
        *first_cell = cell.min(*first_cell);
    }
}

impl Predictor {
    /// Adds the issues of the flagged rows in the block at `block_start` to `diagnostics`.
    ///
    /// `raw_columns` is a scratch buffer.
    #[cold]
    pub(super) fn diagnose_block(
        &self,
        rows: InputRows,
        block_start: usize,
        flags: BlockFlags,
        options: PredictOptions,
        raw_columns: &mut [ColumnBlock],
        diagnostics: &mut PredictionDiagnostics,
    ) {
        let model = &self.model;
        let encoder = &model.encoder;
        let feature_count = encoder.features.len();
        // A block usually has one flagged row, so read only from the first to the last of them.
        let flagged_mask = match flags.has_atypical_values {
            true => mask_first_rows(flags.row_count),
            false => flags.null_mask | flags.imputed_mask,
        };
        let skipped_count = flagged_mask.trailing_zeros() as usize;
        let null_mask = flags.null_mask >> skipped_count;
        let imputed_mask = flags.imputed_mask >> skipped_count;
        let start_row_index = block_start + skipped_count;
        let row_count = BLOCK_SIZE - flagged_mask.leading_zeros() as usize - skipped_count;
        let mut unit_indices = [0; BLOCK_SIZE];
        if !options.use_fleet_model {
            rows.units
                .read_unit_indices(start_row_index, &mut unit_indices[..row_count]);
        }
        diagnostics.null_row_count += null_mask.count_ones() as usize;
        diagnostics.imputed_row_count += imputed_mask.count_ones() as usize;
        diagnostics
            .issue_counts
            .resize(feature_count + 1, [0; ISSUE_KIND_COUNT]);

        let is_allowed = |issue| issue == CellIssue::Unknown && options.unknown_as_fleet;
        let mut count_issues =
            |column_index: usize,
             mut row_mask: u64,
             find_issue: &dyn Fn(usize) -> Option<CellIssue>| {
                while row_mask != 0 {
                    let row_index = row_mask.trailing_zeros() as usize;
                    row_mask &= row_mask - 1;
                    if let Some(issue) = find_issue(row_index)
                        && !is_allowed(issue)
                    {
                        diagnostics.issue_counts[column_index][issue as usize] += 1;
                        // A row with a missing unit is incomplete, which is not an error.
                        if issue == CellIssue::Unknown && unit_indices[row_index] != MISSING_UNIT {
                            diagnostics.record_unknown_cell(CellIndex {
                                row_index: start_row_index + row_index,
                                column_index,
                            });
                        }
                    }
                }
            };

        let group_size = raw_columns.len();
        for (group_index, features) in encoder.features.chunks(group_size).enumerate() {
            let first_column_index = group_index * group_size;
            let raw_columns = &mut raw_columns[..features.len()];
            rows.features.read_columns(
                start_row_index..start_row_index + row_count,
                first_column_index,
                raw_columns,
            );
            for ((column_index, feature), values) in
                (first_column_index..).zip(features).zip(&*raw_columns)
            {
                let find_issue = |row_index: usize| match values[row_index] {
                    value if encoder.is_missing(column_index, value) => Some(CellIssue::Missing),
                    value if feature.kind.is_unknown_level(value) => Some(CellIssue::Unknown),
                    value => encoder
                        .is_out_of_range(column_index, value)
                        .then_some(CellIssue::OutOfRange),
                };
                count_issues(column_index, null_mask, &find_issue);
                count_issues(column_index, imputed_mask, &|row_index| {
                    find_issue(row_index)
                        .filter(|&issue| issue != CellIssue::Unknown)
                        .map(|_| CellIssue::Imputed)
                });
                if flags.has_atypical_values && feature.kind.level_count().is_none() {
                    count_issues(column_index, mask_first_rows(row_count), &|row_index| {
                        (encoder.is_atypical(column_index, values[row_index])
                            && find_issue(row_index).is_none())
                        .then_some(CellIssue::Atypical)
                    });
                }
            }
        }

        let target_count = model.network.target_count();
        count_issues(
            feature_count,
            null_mask,
            &|row_index| match unit_indices[row_index] as usize {
                _ if options.use_fleet_model => None,
                unit_index if unit_index == MISSING_UNIT as usize => Some(CellIssue::Missing),
                unit_index if unit_index >= model.network.unit_count() => Some(CellIssue::Unknown),
                unit_index => model.scales[unit_index * target_count..][..target_count]
                    .iter()
                    .any(|scale| scale.std_dev_or_nan().is_nan())
                    .then_some(CellIssue::Untrained),
            },
        );
    }
}
