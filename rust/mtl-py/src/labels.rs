//! Lookup of the index of a unit label or a category level, in each of its memory representations.

use std::hash::Hash;
use std::ops::Range;

use arrow_array::{Array, StringViewArray};
use foldhash::HashMap;
use mtl_fuzzy::{MISSING_UNIT, UNKNOWN_UNIT, slice_with_prefetch};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

/// The maximum length in bytes of a string that an Arrow string view stores inline.
const MAX_INLINE_LEN: usize = 12;

/// Maps labels to indices. The Python caller formats other values, such as floats, as labels.
#[derive(Default)]
#[pyclass(frozen, module = "mtl._native")]
pub struct LabelIndex {
    by_string: HashMap<String, u32>,
    /// The short labels, keyed by their inline Arrow view, which compares as one integer.
    by_inline_view: HashMap<u128, u32>,
    /// The labels in NumPy's encoding, UTF-32.
    by_code_points: HashMap<Vec<u32>, u32>,
    by_integer: HashMap<i128, u32>,
    /// A lookup table for small non-negative integers, which avoids hashing them.
    by_small_integer: Vec<u32>,
}

#[pymethods]
impl LabelIndex {
    #[new]
    fn new(indices: HashMap<String, u32>) -> Self {
        let iter_entries = || indices.iter().map(|(label, &index)| (label, index));
        let by_integer = build_sparse_map(
            iter_entries()
                .filter_map(|(label, index)| Some((parse_canonical_integer(label)?, index))),
        );
        Self {
            by_string: build_sparse_map(
                iter_entries().map(|(label, index)| (label.clone(), index)),
            ),
            by_inline_view: build_sparse_map(
                iter_entries()
                    .filter(|(label, _)| label.len() <= MAX_INLINE_LEN)
                    .map(|(label, index)| (to_inline_view(label), index)),
            ),
            by_code_points: build_sparse_map(
                iter_entries()
                    .map(|(label, index)| (label.chars().map(u32::from).collect(), index)),
            ),
            by_small_integer: (0..2 * by_integer.len() as i128)
                .map(|label| *by_integer.get(&label).unwrap_or(&UNKNOWN_UNIT))
                .collect(),
            by_integer,
        }
    }

    /// Returns the index for a dictionary-encoded column, in which code `n` means `labels[n]`.
    fn for_codes(&self, labels: Vec<Option<PyBackedStr>>) -> Self {
        Self {
            by_small_integer: labels
                .iter()
                .map(|label| self.get_index(label.as_deref().unwrap_or("")))
                .collect(),
            ..Self::default()
        }
    }

    /// Returns the index of `label`, ignoring leading and trailing whitespace.
    ///
    /// The result is `MISSING_UNIT` for an empty label, and `UNKNOWN_UNIT` for an unknown one.
    fn get_index(&self, label: &str) -> u32 {
        match label.trim() {
            "" => MISSING_UNIT,
            label => self.by_string.get(label).copied().unwrap_or(UNKNOWN_UNIT),
        }
    }
}

impl LabelIndex {
    /// Writes the indices of `labels[row_range]` to `output`. The output for a null is unspecified.
    pub fn map_string_views(
        &self,
        labels: &StringViewArray,
        row_range: Range<usize>,
        output: &mut [u32],
    ) {
        let views = slice_with_prefetch(labels.views(), row_range.clone());
        if let Some(&index) =
            find_constant_key(views).and_then(|view| self.by_inline_view.get(&view))
        {
            return output.fill(index);
        }
        // Equal long labels have different views but are usually consecutive, so cache the last.
        let mut cached_label = "";
        let mut cached_index = MISSING_UNIT;
        for ((row_index, view), element) in row_range.zip(views).zip(output) {
            // The low 32 bits of a view are the string's length.
            let is_inline = *view as u32 as usize <= MAX_INLINE_LEN;
            if is_inline && let Some(&index) = self.by_inline_view.get(view) {
                *element = index;
            } else if labels.is_valid(row_index) {
                // The view of a null is undefined, so it must not be dereferenced.
                let label = labels.value(row_index);
                if label != cached_label {
                    cached_label = label;
                    cached_index = self.get_index(label);
                }
                *element = cached_index;
            }
        }
    }

    /// Returns the index of a label in NumPy's encoding: UTF-32, padded with trailing zeros.
    #[inline]
    pub fn get_utf32_index(&self, padded_label: &[u32]) -> u32 {
        if padded_label.len() <= MAX_INLINE_LEN {
            // Fast path: pack a short ASCII label into its inline view, which is cheaper to hash.
            let (bytes, bit_union) =
                padded_label
                    .iter()
                    .rfold((0, 0), |(bytes, bit_union), &code_point| {
                        (bytes << 8 | u128::from(code_point), bit_union | code_point)
                    });
            let view = bytes << 32 | u128::from(16 - u128::leading_zeros(bytes) / 8);
            let is_ascii = bit_union < 128;
            if is_ascii && let Some(&index) = self.by_inline_view.get(&view) {
                return index;
            }
        }
        let last_index = padded_label.iter().rposition(|&code_point| code_point != 0);
        let code_points = &padded_label[..last_index.map_or(0, |index| index + 1)];
        self.by_code_points
            .get(code_points)
            .copied()
            .unwrap_or_else(|| {
                let characters = code_points
                    .iter()
                    .filter_map(|&code_point| char::from_u32(code_point));
                self.get_index(&characters.collect::<String>())
            })
    }

    /// Returns the index of an integer label.
    #[inline]
    pub fn get_integer_index(&self, label: i128) -> u32 {
        *usize::try_from(label)
            .ok()
            .and_then(|small_integer| self.by_small_integer.get(small_integer))
            .or_else(|| self.by_integer.get(&label))
            .unwrap_or(&UNKNOWN_UNIT)
    }
}

/// Returns the Arrow view of a label of at most `MAX_INLINE_LEN` bytes: its length, then its bytes.
fn to_inline_view(label: &str) -> u128 {
    let mut bytes = [0; 16];
    bytes[0] = label.len() as u8;
    bytes[4..][..label.len()].copy_from_slice(label.as_bytes());
    u128::from_le_bytes(bytes)
}

/// Returns the integer that formats as `label`, if any. The label "01" must not match 1.
fn parse_canonical_integer(label: &str) -> Option<i128> {
    label
        .parse()
        .ok()
        .filter(|integer: &i128| integer.to_string() == label)
}

/// Returns a hash map with a low load factor.
///
/// At the default load factor, about 10% of lookups probe a wrong slot first, and the resulting
/// branch mispredictions double the total time.
fn build_sparse_map<K: Hash + Eq>(entries: impl Iterator<Item = (K, u32)>) -> HashMap<K, u32> {
    let mut map: HashMap<_, _> = entries.collect();
    map.reserve((15 * map.len()).min(1 << 13));
    map
}

/// Returns the first key if all `keys` are equal, which is common when rows are grouped by unit.
#[inline]
fn find_constant_key<K: PartialEq + Copy>(keys: &[K]) -> Option<K> {
    let (&first_key, &last_key) = (keys.first()?, keys.last()?);
    (first_key == last_key && keys[1..] == keys[..keys.len() - 1]).then_some(first_key)
}

/// Writes `get_index(key)` to `output` for each key, with a single lookup if all `keys` are equal.
#[inline]
pub fn map_keys<K: PartialEq + Copy>(keys: &[K], output: &mut [u32], get_index: impl Fn(K) -> u32) {
    match find_constant_key(keys) {
        Some(key) => output.fill(get_index(key)),
        None => output
            .iter_mut()
            .zip(keys)
            .for_each(|(element, &key)| *element = get_index(key)),
    }
}
