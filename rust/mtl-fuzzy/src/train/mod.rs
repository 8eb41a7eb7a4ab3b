//! The two trainers, [`Auto`] and [`Descent`]. Neither imports from the other.

mod auto;
mod jgda;

pub use auto::{Auto, ModelSelection};
pub use jgda::{Descent, EpochRecord};
