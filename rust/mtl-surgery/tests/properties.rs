//! Asserts each mathematical property once, for every method that should satisfy it.

use std::ops::Range;

use mtl_surgery::Method::{self, *};
use mtl_surgery::{Combiner, Error, GramMatrix};
use ndarray::{Array1, Array2, Axis, array, s};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Returns the weights of the first step of `method`.
fn compute_weights(
    method: Method,
    gradients: &Array2<f64>,
    task_weights: Option<&[f64]>,
    losses: Option<&[f64]>,
) -> Array1<f64> {
    let gram = GramMatrix::new(gradients.view());
    let weights = Combiner::new(method, 0).compute_weights(&gram, task_weights, losses);
    Array1::from(weights.unwrap())
}

fn compute_weighted_update(
    method: Method,
    gradients: &Array2<f64>,
    task_weights: Option<&[f64]>,
) -> Array1<f64> {
    let losses = vec![1.0; gradients.nrows()];
    compute_weights(method, gradients, task_weights, Some(&losses)).dot(gradients)
}

fn compute_update(method: Method, gradients: &Array2<f64>) -> Array1<f64> {
    compute_weighted_update(method, gradients, None)
}

fn compute_norm(vector: &Array1<f64>) -> f64 {
    vector.dot(vector).sqrt()
}

fn is_close(actual: &Array1<f64>, expected: &Array1<f64>) -> bool {
    compute_norm(&(actual - expected)) <= 1e-7 * compute_norm(expected) + 1e-12
}

/// Returns the smallest scalar projection of `update` on any gradient.
fn compute_min_projection(gradients: &Array2<f64>, update: &Array1<f64>) -> f64 {
    gradients
        .outer_iter()
        .map(|gradient| gradient.dot(update) / gradient.dot(&gradient).sqrt())
        .fold(f64::INFINITY, f64::min)
}

fn generate_gradients(
    task_counts: Range<usize>,
    parameter_count: usize,
) -> impl Strategy<Value = Array2<f64>> {
    let row = prop::collection::vec(-1.0..1.0, parameter_count);
    prop::collection::vec(row, task_counts).prop_map(move |rows| {
        Array2::from_shape_vec((rows.len(), parameter_count), rows.concat()).unwrap()
    })
}

/// Generates scaled small integers, so that gradients are often zero, duplicate, opposite or
/// linearly dependent.
fn generate_degenerate_gradients() -> impl Strategy<Value = Array2<f64>> {
    let scale = prop::sample::select(vec![1.0, 1.0, 1.0, 0.3, 1e-20, 1e20]);
    prop::collection::vec((prop::array::uniform3(-1..=1), scale), 1..9).prop_map(|rows| {
        Array2::from_shape_fn((rows.len(), 3), |(i, j)| {
            let (integers, scale) = rows[i];
            f64::from(integers[j]) * scale
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn update_conflicts_with_neither_of_two_tasks(
        mut gradients in generate_gradients(2..3, 3),
        exponent in -20..=20,
    ) {
        gradients.row_mut(1).mapv_inplace(|x| x * 10_f64.powi(exponent));
        for method in [Jgda, PcGrad, GradVac, Mgda, ConFig, ImtlG, Nash, DbMtl] {
            let update = compute_update(method, &gradients);
            let min_projection = compute_min_projection(&gradients, &update);
            prop_assert!(min_projection >= -1e-9 * compute_norm(&update), "{method}");
        }
    }

    #[test]
    fn jgda_merges_conflicting_pair_to_twice_the_min_norm_point(
        gradients in generate_gradients(2..3, 3),
    ) {
        let expected = match GramMatrix::new(gradients.view()).has_conflict() {
            true => compute_update(Mgda, &gradients) * 2.0,
            false => compute_update(Sum, &gradients),
        };
        let actual = compute_weighted_update(Jgda, &gradients, Some(&[1.0, 1.0]));
        prop_assert!(is_close(&actual, &expected));
    }

    #[test]
    fn update_conflicts_with_none_of_many_tasks(gradients in generate_gradients(2..8, 8)) {
        // UPGrad and DualProj can violate the cone constraint by an amount that their ridge sets.
        let tolerances =
            [(Mgda, 1e-12), (ConFig, 1e-9), (Nash, 0.0), (UpGrad, 5e-3), (DualProj, 5e-3)];
        for (method, tolerance) in tolerances {
            let update = compute_update(method, &gradients);
            prop_assert!(compute_min_projection(&gradients, &update) >= -tolerance, "{method}");
        }
    }

    #[test]
    fn mgda_satisfies_kkt_conditions(
        gradients in prop_oneof![
            generate_gradients(1..12, 3),
            generate_gradients(1..12, 12),
            generate_degenerate_gradients(),
        ],
    ) {
        let gram = GramMatrix::new(gradients.view());
        let get_norm = |i: usize| gram.get(i, i).sqrt();
        let active_indices = Vec::from_iter((0..gram.task_count()).filter(|&i| get_norm(i) > 0.0));
        prop_assume!(!active_indices.is_empty());
        let weights = compute_weights(Mgda, &gradients, None, None);
        prop_assert!(weights.iter().all(|&weight| weight >= 0.0));
        prop_assert!((weights.sum() - 1.0).abs() < 1e-12);

        let update = weights.dot(&gradients);
        let min_norm = active_indices.iter().map(|&i| get_norm(i)).fold(f64::INFINITY, f64::min);
        for i in active_indices {
            let slack =
                (gradients.row(i).dot(&update) - update.dot(&update)) / get_norm(i) / min_norm;
            prop_assert!(slack > -1e-9 && (weights[i] == 0.0 || slack < 1e-9), "task {i}: {slack}");
        }
    }

    #[test]
    fn cagrad_maximises_min_inner_product_within_its_ball(
        gradients in generate_gradients(1..8, 8),
    ) {
        let weights = compute_weights(CaGrad, &gradients, None, None);
        let (mean, update) = (gradients.mean_axis(Axis(0)).unwrap(), weights.dot(&gradients));
        prop_assert!((compute_norm(&(&update - &mean)) / compute_norm(&mean) - 0.5).abs() < 1e-8);

        let products = gradients.dot(&update);
        let min_product = products.iter().copied().fold(f64::INFINITY, f64::min);
        let multipliers = weights - 1.0 / products.len() as f64;
        for (multiplier, product) in multipliers.into_iter().zip(products) {
            prop_assert!(multiplier >= 0.0 && multiplier * (product - min_product) < 1e-8);
        }
    }

    #[test]
    fn nash_solves_bargaining_equation(
        mut gradients in generate_gradients(1..8, 12),
        exponent in -20..=20,
        powers in prop::array::uniform7(prop::sample::select(&[1.0, 1.0, 0.3, 1e-2, 1e2])),
    ) {
        gradients.row_mut(0).mapv_inplace(|x| x * 10_f64.powi(exponent));
        let powers = &powers[..gradients.nrows()];
        let weights = compute_weights(Nash, &gradients, Some(powers), None);
        let utilities = gradients.dot(&weights.dot(&gradients));
        for ((weight, utility), power) in weights.into_iter().zip(utilities).zip(powers) {
            let relative_error = (weight * utility / power - 1.0).abs();
            prop_assert!(weight > 0.0 && relative_error < 1e-3, "{weight} {utility} {power}");
        }
    }

    #[test]
    fn update_is_invariant_to_scale_of_one_loss(
        gradients in generate_gradients(2..7, 8),
        factor in 1.0..1e6,
    ) {
        let (mut scaled_gradients, mut losses) = (gradients.clone(), vec![1.0; gradients.nrows()]);
        scaled_gradients.row_mut(0).mapv_inplace(|x| x * factor);
        losses[0] = factor;
        for method in [Nash, DbMtl] {
            let weights = compute_weights(method, &scaled_gradients, None, Some(&losses));
            let expected = compute_update(method, &gradients);
            prop_assert!(is_close(&weights.dot(&scaled_gradients), &expected), "{method}");
        }
    }

    #[test]
    fn update_is_invariant_to_task_order(gradients in generate_gradients(1..7, 8)) {
        let reversed_gradients = gradients.slice(s![..;-1, ..]).to_owned();
        for method in Method::ALL.into_iter().filter(|method| ![PcGrad, GradVac].contains(method)) {
            let actual = compute_update(method, &reversed_gradients);
            prop_assert!(is_close(&actual, &compute_update(method, &gradients)), "{method}");
        }
    }

    #[test]
    fn scaling_all_gradients_scales_update(
        gradients in generate_gradients(1..7, 8),
        exponent in -100..100,
    ) {
        let factor = 10_f64.powi(exponent);
        for method in Method::ALL {
            let expected_factor = if method == Nash { 1.0 } else { factor };
            let actual = compute_update(method, &(&gradients * factor)) / expected_factor;
            prop_assert!(is_close(&actual, &compute_update(method, &gradients)), "{method}");
        }
    }

    #[test]
    fn zero_gradient_or_zero_weight_excludes_task(gradients in generate_gradients(2..7, 8)) {
        let other_gradients = gradients.slice(s![1.., ..]).to_owned();
        let mut zeroed_gradients = gradients.clone();
        zeroed_gradients.row_mut(0).fill(0.0);
        let task_weights: Vec<f64> = (0..gradients.nrows()).map(|index| index as f64).collect();
        for method in Method::ALL {
            let expected = compute_update(method, &other_gradients);
            prop_assert_eq!(compute_update(method, &zeroed_gradients), expected);

            let actual = compute_weighted_update(method, &gradients, Some(&task_weights));
            let expected =
                compute_weighted_update(method, &other_gradients, Some(&task_weights[1..]));
            prop_assert!(is_close(&actual, &expected), "{method}");
        }
    }

    #[test]
    fn degenerate_gradients_give_finite_weights_on_every_step(
        gradients in generate_degenerate_gradients(),
        task_weights in prop::option::of(
            prop::array::uniform8(prop::sample::select(&[1e-200, 1e-50, 1.0, 1e50]))
        ),
    ) {
        let task_weights = task_weights.as_ref().map(|weights| &weights[..gradients.nrows()]);
        let (gram, losses) = (GramMatrix::new(gradients.view()), vec![0.0; gradients.nrows()]);
        for method in Method::ALL {
            let mut combiner = Combiner::new(method, 0);
            for _ in 0..3 {
                let weights = combiner.compute_weights(&gram, task_weights, Some(&losses)).unwrap();
                let is_finite = weights.iter().all(|weight| weight.is_finite());
                prop_assert!(is_finite, "{method}: {weights:?}");
            }
        }
    }
}

#[test]
fn larger_task_weight_rotates_update_toward_that_gradient() {
    let gradients = array![[1.0, 0.2], [0.2, 1.0]];
    for method in Method::ALL {
        let update = compute_weighted_update(method, &gradients, Some(&[0.9, 0.1]));
        assert!(update[0] > 1.05 * update[1], "{method}");
    }
}

#[test]
fn single_task_update_is_parallel_to_its_gradient() {
    for method in Method::ALL {
        let factor = match method {
            CaGrad => 1.5,
            Uncertainty => 0.5,
            Nash => 0.2,
            _ => 1.0,
        };
        let update = compute_update(method, &array![[3.0, -4.0]]);
        assert!(is_close(&update, &(array![3.0, -4.0] * factor)), "{method}");
    }
}

#[test]
fn opposite_gradients_cancel() {
    for method in Method::ALL {
        let update = compute_update(method, &array![[0.1, 0.7], [-0.1, -0.7]]);
        assert!(compute_norm(&update) < 1e-12, "{method}");
    }
}

/// The rank tolerance of the authors' implementation has the same effect.
#[test]
fn aligned_treats_nearly_parallel_gradients_as_parallel() {
    let update = compute_update(Aligned, &array![[1.0, 0.0], [1.0, 1e-4]]);
    assert!(is_close(&update, &array![1.0, 5e-5]));
}

#[test]
fn failed_step_leaves_state_unchanged() {
    let valid_gram = GramMatrix::new(array![[1.0, 0.0], [-1.0, 2.0]].view());
    let invalid_gram = GramMatrix::new(array![[1.0, 0.0], [f64::NAN, 2.0]].view());
    let losses = [1.0, 2.0];
    for method in Method::ALL {
        let mut combiner = Combiner::new(method, 0);
        combiner
            .compute_weights(&valid_gram, None, Some(&losses))
            .unwrap();
        let expected_state = combiner.state().clone();
        let result = combiner.compute_weights(&invalid_gram, None, Some(&losses));
        assert_eq!(result, Err(Error::NonFiniteGradient { task_index: 1 }));
        assert_eq!(combiner.state(), &expected_state, "{method}");
    }
}

#[test]
fn method_names_round_trip() {
    for method in Method::ALL {
        assert_eq!(method.to_string().parse(), Ok(method));
    }
}
