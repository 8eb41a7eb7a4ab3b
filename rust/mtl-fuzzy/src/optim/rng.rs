//! Seeded random number generators.

use rand::SeedableRng;

/// The generator type of this crate. Its output is identical on every platform.
pub(crate) type Rng = rand::rngs::Xoshiro256PlusPlus;

/// Returns a generator for `seed`. Different values of `stream_id` give independent sequences.
pub(crate) fn create_rng(seed: u64, stream_id: u64) -> Rng {
    Rng::seed_from_u64(
        seed ^ stream_id
            .wrapping_add(1)
            .wrapping_mul(0x9E37_79B9_7F4A_7C15),
    )
}
