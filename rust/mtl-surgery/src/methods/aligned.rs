//! Aligned-MTL (Senushkin et al., "Independent Component Alignment for Multi-Task Learning",
//! 2023): the mean gradient after every singular value of the Jacobian is set to the smallest.

use crate::Error;
use crate::active_tasks::ActiveTasks;
use crate::eigendecomposition::Eigendecomposition;

pub fn compute_weights(tasks: &ActiveTasks) -> Result<Vec<f64>, Error> {
    let mut gram = Vec::with_capacity(tasks.cosines.len());
    for (i, norm_i) in tasks.norms.iter().enumerate() {
        let row = tasks.cosine_row(i).iter().zip(&tasks.norms);
        gram.extend(row.map(|(cosine, norm_j)| cosine * norm_i * norm_j));
    }
    // This is the authors' rank tolerance. With a smaller one, two nearly parallel gradients would
    // shrink the update to almost zero.
    let tolerance = tasks.len() as f64 * f64::from(f32::EPSILON);
    let decomposition = Eigendecomposition::new(&gram, tasks.len(), tolerance)?;
    let min_eigenvalue = decomposition.min_eigenvalue();
    let compute_scale = |eigenvalue: f64| (min_eigenvalue / eigenvalue).sqrt();
    Ok(decomposition.apply_function(compute_scale, &tasks.task_weights))
}
