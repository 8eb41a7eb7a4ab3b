//! Gradient surgery: computes task weights from the Gram matrix of the task gradients.
//!
//! The update of every method is a weighted sum of the task gradients, and the weights depend on
//! the gradients only through their inner products. A step therefore consists of
//! [`GramMatrix::new`], [`Combiner::compute_weights`] and [`combine_gradients`], of which only the
//! first and the last read the gradients.
//!
//! ```
//! use mtl_surgery::{Combiner, GramMatrix, Method};
//!
//! let gradients = ndarray::array![[1.0, 0.0], [-1.0, 1.0]];
//! let gram = GramMatrix::new(gradients.view());
//! assert!(gram.has_conflict());
//!
//! let mut combiner = Combiner::new(Method::PcGrad, 0);
//! let weights = combiner.compute_weights(&gram, None, None)?;
//! assert!((weights[0] - 2.0).abs() < 1e-12 && (weights[1] - 1.5).abs() < 1e-12);
//! # Ok::<(), mtl_surgery::Error>(())
//! ```

mod active_tasks;
mod adam;
mod combiner;
mod eigendecomposition;
mod error;
mod gram;
mod kernels;
mod learning_rates;
mod method;
mod methods;
mod quadratic_program;
mod vector;

pub use combiner::{Combiner, CombinerState};
pub use error::Error;
pub use gram::GramMatrix;
pub use kernels::{Real, combine_gradients, is_parallel};
pub use learning_rates::{AdaptiveRates, AdaptiveRatesState, RateSettings};
pub use method::Method;
