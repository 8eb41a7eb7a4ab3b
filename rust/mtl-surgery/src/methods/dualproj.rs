//! The projection of the mean gradient onto the dual cone of the gradients. This is the projection
//! of GEM (Lopez-Paz and Ranzato, 2017), which Quinton and Rey call DualProj.

use crate::active_tasks::ActiveTasks;
use crate::quadratic_program::solve_nonnegative_qp;
use crate::vector::{add_scaled, dot};

/// The ridge penalty, as a fraction of the trace of the Gram matrix. The value is TorchJD's, and
/// bounds the weights of nearly opposite gradients.
const RIDGE: f64 = 1e-4;
/// Where the ridge would exceed this fraction of a task's squared norm, it decays for that task.
/// Otherwise it would dominate a gradient with 1/100 of the others' norm, and the update could
/// increase that task's loss without constraint.
const MAX_RELATIVE_RIDGE: f64 = 0.1;

pub fn compute_weights(tasks: &ActiveTasks) -> Vec<f64> {
    let projection = DualCone::new(tasks).project_vector(tasks.compute_weighted_sum());
    tasks.convert_to_weights(projection)
}

/// The set of directions whose inner product with every gradient is non-negative.
pub struct DualCone {
    /// The cosine matrix with the ridge added to its diagonal.
    regularised_cosines: Vec<f64>,
}

impl DualCone {
    pub fn new(tasks: &ActiveTasks) -> Self {
        let trace = dot(&tasks.norms, &tasks.norms);
        let mut regularised_cosines = tasks.cosines.clone();
        let diagonal = regularised_cosines.iter_mut().step_by(tasks.len() + 1);
        for (entry, norm) in diagonal.zip(&tasks.norms) {
            let relative_ridge = RIDGE * trace / (norm * norm);
            let decayed_ridge = MAX_RELATIVE_RIDGE * MAX_RELATIVE_RIDGE / relative_ridge;
            *entry += relative_ridge.min(decayed_ridge).max(RIDGE);
        }
        Self {
            regularised_cosines,
        }
    }

    /// Returns the coefficients of the point of the cone that is nearest to `coefficients`.
    pub fn project_vector(&self, mut coefficients: Vec<f64>) -> Vec<f64> {
        let mut violations = vec![0.0; coefficients.len()];
        let rows = self.regularised_cosines.chunks_exact(coefficients.len());
        for (row, &coefficient) in rows.zip(&coefficients) {
            if coefficient != 0.0 {
                add_scaled(&mut violations, -coefficient, row);
            }
        }
        let multipliers = solve_nonnegative_qp(&self.regularised_cosines, &violations);
        add_scaled(&mut coefficients, 1.0, &multipliers);
        coefficients
    }
}
