//! UPGrad (Quinton and Rey, "Jacobian Descent for Multi-Objective Optimization", 2024): the mean
//! of the projections of the gradients onto their dual cone.

use super::dualproj::DualCone;
use crate::active_tasks::ActiveTasks;
use crate::vector::add_scaled;

pub fn compute_weights(tasks: &ActiveTasks) -> Vec<f64> {
    let cone = DualCone::new(tasks);
    let mut coefficients = vec![0.0; tasks.len()];
    for i in 0..tasks.len() {
        let mut unit_gradient = vec![0.0; tasks.len()];
        unit_gradient[i] = 1.0;
        let projection = cone.project_vector(unit_gradient);
        add_scaled(&mut coefficients, tasks.weighted_norm(i), &projection);
    }
    tasks.convert_to_weights(coefficients)
}
