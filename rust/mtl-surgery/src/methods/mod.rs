//! One surgery method per module.
//!
//! Each `compute_weights` takes at least one task, all with non-zero gradients, and returns the
//! weight of each task's gradient.

pub mod aligned;
pub mod cagrad;
pub mod config;
pub mod db_mtl;
pub mod dualproj;
pub mod famo;
pub mod gradnorm;
pub mod gradvac;
pub mod imtl_g;
pub mod jgda;
pub mod mgda;
pub mod nash;
pub mod pcgrad;
pub mod uncertainty;
pub mod upgrad;

/// Added to a loss to avoid division by zero, as in the reference code of FAMO and DB-MTL.
const LOSS_EPSILON: f64 = 1e-8;
