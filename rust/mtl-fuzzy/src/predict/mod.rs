//! Prediction with a model that is packed for the SIMD kernels.
//!
//! [`batch`] distributes the rows of a call across threads. Each thread evaluates the rules on one
//! block of rows at a time in its [`workspace`], and [`outputs`] converts the result to the
//! targets' units. [`diagnostics`] reports the causes of null predictions.

mod batch;
mod diagnostics;
mod explain;
mod imputation;
mod interval_widths;
mod location_scale;
mod options;
mod outputs;
mod predictor;
mod row_mask;
mod shapley;
mod tail_model;
mod workspace;

pub use batch::Parallelism;
pub use diagnostics::{CellIndex, CellIssue, PredictionDiagnostics};
pub use explain::{Explanation, PredictionBreakdown, RuleContribution};
pub(crate) use location_scale::{LocationScale, LocationScaleBatch};
pub use options::PredictOptions;
pub use outputs::OutputFloat;
pub use predictor::Predictor;
pub use shapley::{ShapleyBackground, ShapleyValues};
