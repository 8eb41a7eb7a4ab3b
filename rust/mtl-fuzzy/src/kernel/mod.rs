//! The `f32` SIMD kernels, written once and compiled for every instruction set.
//!
//! Prediction assigns one row to each vector lane ([`row_blocks`]), which avoids horizontal sums.
//! Training assigns one rule to each lane ([`forward_backward`]), so that gradients accumulate
//! lane-wise.

mod forward_backward;
mod math;
mod packed_parameters;
pub(crate) mod row_blocks;

pub(crate) use forward_backward::{
    ForwardBackward, GradientSums, TERM_CHUNK_SIZE, TermChunk, count_term_chunks,
};
pub(crate) use math::{GAUSSIAN_EXPONENT_SCALE, exp2, sin_turns, symlog, transpose};
pub(crate) use packed_parameters::{PackedMatrices, PackedRules, RULE_GROUP_SIZE, RuleGroup};
pub(crate) use row_blocks::{BlockTasks, ROW_BLOCK_SIZE, RowBlock};

use fearless_simd::Level;

/// Returns the name of the instruction set that the kernels use on this processor.
pub fn detect_instruction_set() -> &'static str {
    fn count_lanes<S: fearless_simd::Simd>(_: S) -> usize {
        <S::f32s as fearless_simd::SimdBase<S>>::LEN
    }
    match fearless_simd::dispatch!(Level::new(), simd => count_lanes(simd)) {
        16 => "AVX-512",
        8 => "AVX2",
        _ if cfg!(target_arch = "aarch64") => "NEON",
        _ if cfg!(any(target_arch = "x86", target_arch = "x86_64")) => "SSE",
        _ => "scalar",
    }
}

/// Evaluates `$body` with `$simd` bound to the widest instruction set that this processor supports.
macro_rules! dispatch_simd {
    ($simd:ident => $body:expr) => {
        fearless_simd::dispatch!(fearless_simd::Level::new(), $simd => $body)
    };
}
pub(crate) use dispatch_simd;

#[cfg(test)]
pub(crate) mod reference;
#[cfg(test)]
mod tests;
