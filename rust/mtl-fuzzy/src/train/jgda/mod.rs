//! The joint gradient descent trainer (MTPM-JGDA) and its gradient surgery baselines.
//!
//! Equation numbers refer to "Design of Multi-Task Parallel Model Based on Fuzzy Neural Networks
//! and Joint Gradient Descent Algorithm".

mod fit;
mod gradient;
mod settings;
#[cfg(test)]
mod tests;
mod training_loop;

pub use settings::Descent;
pub use training_loop::EpochRecord;
