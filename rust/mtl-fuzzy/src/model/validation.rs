//! Shape and value checks. Their errors identify an array by its name in the model file.

use std::fmt::Debug;

use crate::error::{Error, Result, ensure};

/// Returns an error unless the `actual` shape of the array `name` equals the `expected` shape.
pub(super) fn check_shape(name: &str, actual: &[usize], expected: &[usize]) -> Result<()> {
    ensure!(
        actual == expected,
        "array {name} has shape {actual:?}, expected {expected:?}"
    );
    Ok(())
}

/// Returns an error unless the `actual` row count of the array `name` equals the `expected` one.
pub(super) fn check_row_count(name: &str, actual: usize, expected: usize) -> Result<()> {
    ensure!(
        actual == expected,
        "array {name} has {actual} rows, expected {expected}"
    );
    Ok(())
}

/// Returns an error for the first of the `values` of the array `name` that fails `is_valid`.
/// `expected` describes a valid value in the message.
pub(super) fn check_values<'a, T: Copy + Debug + 'a>(
    name: &str,
    values: impl IntoIterator<Item = &'a T>,
    expected: &str,
    is_valid: impl Fn(T) -> bool,
) -> Result<()> {
    match values.into_iter().find(|&&value| !is_valid(value)) {
        Some(value) => Err(Error::Invalid(format!(
            "array {name} has the value {value:?}, expected {expected}"
        ))),
        None => Ok(()),
    }
}

/// Returns an error unless all `values` have a magnitude below 1e9. With such parameters, no kernel
/// overflows on an input within the encoder's valid range.
pub(super) fn check_magnitudes<'a>(
    name: &str,
    values: impl IntoIterator<Item = &'a f32>,
) -> Result<()> {
    check_values(name, values, "a magnitude below 1e9", |value| {
        value.abs() < 1e9
    })
}

/// Returns an error if any of `values` is negative or NaN.
pub(super) fn check_non_negative<'a, T: Copy + Debug + Into<f64> + 'a>(
    name: &str,
    values: impl IntoIterator<Item = &'a T>,
) -> Result<()> {
    check_values(name, values, "a non-negative number", |value| {
        value.into() >= 0.0
    })
}
