//! Vectorisable approximations of elementary functions, and a matrix transpose in registers.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2};

use fearless_simd::prelude::*;

/// The constant `k = √(log₂e / 2)`, for which `exp(-u² / 2) = 2^-(k·u)²`.
pub(crate) const GAUSSIAN_EXPONENT_SCALE: f32 = 0.849_321_8;

/// `1.5 · 2²³`. Adding it rounds a small `f32` to an integer, stored in the low mantissa bits.
const ROUNDING_BIAS: f32 = 12_582_912.0;

/// Returns `2^x` for `x` up to 100, with a relative error below 4e-7.
///
/// The result is at least `2^-40`. That is negligible relative to the maximum activation of 1, and
/// it prevents later products from becoming subnormal, which is slow.
#[inline(always)]
pub(crate) fn exp2<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let x = x.max(-40.0);
    let biased_integer = x + ROUNDING_BIAS;
    let fraction = x - (biased_integer - ROUNDING_BIAS);
    // The coefficients are a minimax fit of `2^fraction` on [-1/2, 1/2] that is exact at 0.
    let mut polynomial = S::f32s::splat(simd, 1.326_472_7e-3);
    for coefficient in [9.671_513e-3, 5.550_733_6e-2, 0.240_222_42, LN_2, 1.0] {
        polynomial = polynomial.mul_add(fraction, coefficient);
    }
    S::f32s::from_bits(polynomial.to_bits() + (biased_integer.to_bits() << 23))
}

/// Returns `sin(2π · turns)` for `turns` from -1/2 to 3/4.
#[inline(always)]
pub(crate) fn sin_turns(turns: f32) -> f32 {
    // Reflect the angle into [-π/2, π/2], where six terms of the Taylor series are sufficient.
    let angle = turns.min(0.5 - turns).max(-0.5 - turns) * std::f32::consts::TAU;
    let mut series = 1.0;
    for divisor in [110.0, 72.0, 42.0, 20.0, 6.0] {
        series = 1.0 - series * (angle * angle) * (1.0 / divisor);
    }
    angle * series
}

/// Returns `ln(1 + |x|)` with the sign of `x`, or NaN if `x` is not finite.
#[inline(always)]
pub(crate) fn symlog(x: f32) -> f32 {
    // Write `1 + |x|` as `2^exponent · mantissa` with the mantissa in [1/√2, √2), where five terms
    // of the series `ln(mantissa) = 2 artanh(ratio)` are sufficient.
    let bits = (1.0 + x.abs()).to_bits() as i32;
    let exponent = (bits - FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa = f32::from_bits((bits - (exponent << 23)) as u32);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let mut series = 2.0 / 9.0;
    for divisor in [7.0, 5.0, 3.0, 1.0] {
        series = series * (ratio * ratio) + 2.0 / divisor;
    }
    // The term `x * 0.0` is NaN if `x` is not finite, and 0 otherwise.
    (exponent as f32 * LN_2 + ratio * series).copysign(x) + x * 0.0
}

/// Returns the transpose of the square matrix whose rows are the first `V::LEN` vectors of `tile`.
#[inline(always)]
pub(crate) fn transpose<S: Simd, V: SimdBase<S>>(mut tile: [V; 16]) -> [V; 16] {
    #[inline(always)]
    fn interleave_rows<S: Simd, V: SimdBase<S>>(tile: [V; 16]) -> [V; 16] {
        let mut interleaved = tile;
        for i in 0..V::LEN / 2 {
            (interleaved[2 * i], interleaved[2 * i + 1]) = tile[i].interleave(tile[i + V::LEN / 2]);
        }
        interleaved
    }
    // The rounds are unrolled by hand, because a loop would spill the tile to memory between them.
    tile = interleave_rows(tile);
    if V::LEN > 2 {
        tile = interleave_rows(tile);
    }
    if V::LEN > 4 {
        tile = interleave_rows(tile);
    }
    if V::LEN > 8 {
        tile = interleave_rows(tile);
    }
    tile
}
