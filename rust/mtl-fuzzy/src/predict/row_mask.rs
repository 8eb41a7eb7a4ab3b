//! Bit masks with one bit for each row of a block.

use crate::kernel::ROW_BLOCK_SIZE;

/// Returns the mask of the first `row_count` rows.
#[inline(always)]
pub(super) fn mask_first_rows(row_count: usize) -> u64 {
    u64::MAX >> (ROW_BLOCK_SIZE - row_count)
}

/// Returns the mask of the rows whose value satisfies `predicate`.
#[inline(always)]
pub(super) fn mask_matching_rows<T: Copy>(
    values: &[T; ROW_BLOCK_SIZE],
    predicate: impl Fn(T) -> bool,
) -> u64 {
    let mut mask = 0;
    for (row_index, &value) in values.iter().enumerate() {
        mask |= u64::from(predicate(value)) << row_index;
    }
    mask
}
