//! The default trainer: shared rules with linear consequents, and per-task offsets that are shrunk
//! towards the fleet as random effects.
//!
//! A fit selects feature transforms, runs a pilot fit, selects inputs, cross-validates an ensemble,
//! and distils the ensemble into one network. [`Auto::fit`] runs these stages in order.

mod cross_validation;
mod distillation;
mod feature_selection;
mod fit;
mod folds;
mod initialisation;
mod link;
mod log_transform;
mod mixed_model;
mod outlier_filter;
mod override_rules;
mod pilot;
mod pilot_network;
mod pilot_result;
mod prior;
mod run_config;
mod search;
mod settings;
mod synthetic_samples;
mod target_encoding;
#[cfg(test)]
mod tests;
mod trainer;
mod training_loop;
mod weights;

pub use fit::ModelSelection;
pub use settings::Auto;
