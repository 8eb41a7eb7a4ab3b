//! Grey relational analysis (MTPM-JGDA, eq. 34–38): the similarity of each feature to a target.
//!
//! Every column is min-max normalised to [0, 1]. Let Δ = |feature − target| in each cell, with Δmin
//! and Δmax taken over all features and rows of a task. The grade of a feature is the mean over the
//! rows of the grey relational coefficient ζ = (Δmin + ρΔmax) / (Δ + ρΔmax), with ρ = 0.5.
//!
//! [`compute_grades`] processes one task in memory. [`Analysis`] processes many tasks in batches.

mod analysis;
mod error;
mod statistics;

use ndarray::{ArrayView1, ArrayView2};

pub use analysis::{Analysis, ObservationBatch};
pub use error::Error;

/// The element type of the features and the target.
pub trait Real: Copy + Sync + Into<f64> {}
impl<F: Copy + Sync + Into<f64>> Real for F {}

/// Returns the grey relational grade of each feature, in (0, 1].
///
/// `features` has shape (rows, features). Rows that contain NaN or infinity are excluded, and the
/// grades are NaN if no row remains.
///
/// # Panics
/// Panics if `features` and `target` have different row counts.
pub fn compute_grades<F: Real>(features: ArrayView2<'_, F>, target: ArrayView1<'_, F>) -> Vec<f64> {
    let batch = ObservationBatch {
        task_indices: None,
        features: features.view(),
        target: target.view(),
    };
    let mut analysis = Analysis::new(1, features.ncols());
    loop {
        analysis
            .add_batch(&batch)
            .expect("target must have one value per row of features");
        if let Some(feature_grades) = analysis.finish_pass() {
            return feature_grades.into_iter().collect();
        }
    }
}

/// Returns the task weights α_t = μ_t / Σμ, where μ_t is the mean grade of task t.
///
/// A task whose mean grade is NaN gets weight zero.
pub fn compute_task_weights(mean_grades: &[f64]) -> Vec<f64> {
    let grade_sum: f64 = mean_grades.iter().filter(|grade| !grade.is_nan()).sum();
    let to_weight = |&grade: &f64| if grade > 0.0 { grade / grade_sum } else { 0.0 };
    mean_grades.iter().map(to_weight).collect()
}
