//! The joint gradient correction of MTPM-JGDA (eq. 30–33).
//!
//! The two gradients with the highest cosine are merged first. Each later merge adds the remaining
//! gradient that has the highest cosine with the accumulated result.

use crate::active_tasks::ActiveTasks;
use crate::vector::{add_scaled, scale_in_place};

/// Two conflicting vectors with a squared sine below this value are antiparallel up to rounding.
const MIN_SQUARED_SINE: f64 = 1e-13;

pub fn compute_weights(tasks: &ActiveTasks) -> Vec<f64> {
    let first_index = find_first_task(tasks);
    let mut weights = vec![0.0; tasks.len()];
    weights[first_index] = tasks.task_weights[first_index];
    // The accumulated result is represented by its norm and its projection on each gradient.
    let mut norm = tasks.weighted_norm(first_index);
    let mut projections = tasks.cosine_row(first_index).to_vec();
    scale_in_place(&mut projections, norm);

    let mut remaining_indices: Vec<usize> =
        (0..tasks.len()).filter(|&i| i != first_index).collect();
    while let Some(argmax_index) = find_argmax(remaining_indices.iter().map(|&i| projections[i])) {
        let next_index = remaining_indices.remove(argmax_index);
        let cosine = match norm > 0.0 {
            true => projections[next_index] / norm,
            false => 0.0,
        };
        let merged = merge_pair(norm, tasks.weighted_norm(next_index), cosine);
        scale_in_place(&mut weights, merged.weight_a);
        weights[next_index] = merged.weight_b * tasks.task_weights[next_index];
        scale_in_place(&mut projections, merged.weight_a);
        let coefficient = merged.weight_b * tasks.weighted_norm(next_index);
        add_scaled(&mut projections, coefficient, tasks.cosine_row(next_index));
        norm = merged.norm;
    }
    weights
}

/// The vector `weight_a` · a + `weight_b` · b, and its norm.
#[derive(Default)]
struct MergedPair {
    weight_a: f64,
    weight_b: f64,
    norm: f64,
}

/// Returns a + b, minus its component along a − b if the two vectors conflict.
fn merge_pair(norm_a: f64, norm_b: f64, cosine: f64) -> MergedPair {
    let inner_product = norm_a * norm_b * cosine;
    if cosine >= 0.0 {
        return MergedPair {
            weight_a: 1.0,
            weight_b: 1.0,
            norm: (norm_a * norm_a + norm_b * norm_b + 2.0 * inner_product).sqrt(),
        };
    }
    let squared_sine = 1.0 - cosine * cosine;
    if squared_sine < MIN_SQUARED_SINE {
        // The rounding residual has an arbitrary direction, and could cancel the next gradient.
        return MergedPair::default();
    }
    let squared_distance = norm_a * norm_a + norm_b * norm_b - 2.0 * inner_product;
    MergedPair {
        weight_a: 2.0 * (norm_b * norm_b - inner_product) / squared_distance,
        weight_b: 2.0 * (norm_a * norm_a - inner_product) / squared_distance,
        norm: 2.0 * norm_a * norm_b * (squared_sine / squared_distance).sqrt(),
    }
}

/// Returns the lower index of the pair of tasks with the highest cosine.
fn find_first_task(tasks: &ActiveTasks) -> usize {
    let find_max_cosine = |i: usize| {
        let upper_triangle_row = &tasks.cosine_row(i)[i + 1..];
        upper_triangle_row.iter().copied().fold(-1.0, f64::max)
    };
    find_argmax((0..tasks.len()).map(find_max_cosine)).unwrap_or(0)
}

/// Returns the index of the first maximum.
fn find_argmax(values: impl Iterator<Item = f64>) -> Option<usize> {
    values
        .enumerate()
        .reduce(|max, next| if next.1 > max.1 { next } else { max })
        .map(|(index, _)| index)
}
