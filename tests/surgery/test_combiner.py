"""`Combiner` on NumPy arrays, compared with closed forms and direct implementations."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mtl
from mtl.surgery import METHODS, Combiner

SUM_SCALE_METHODS = ("sum", "pcgrad", "gradvac", "gradnorm", "config", "db-mtl")


def generate_gradients(task_count=4, parameter_count=6, seed=0):
    return np.random.default_rng(seed).normal(size=(task_count, parameter_count))


def compute_cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def compute_reference_jgda(gradients):
    """Return the JGDA update from the gradient vectors, without a Gram matrix."""

    def merge_pair(a, b):
        u = (a - b) / np.linalg.norm(a - b)
        return a + b if a @ b >= 0 else (a + b) - ((a + b) @ u) * u

    pairs = [(i, j) for i in range(len(gradients)) for j in range(i)]
    i, j = max(pairs, key=lambda pair: compute_cosine(gradients[pair[0]], gradients[pair[1]]))
    update = merge_pair(gradients[i], gradients[j])
    remaining_indices = set(range(len(gradients))) - {i, j}
    while remaining_indices:
        next_index = max(remaining_indices, key=lambda k: compute_cosine(update, gradients[k]))
        update = merge_pair(update, gradients[next_index])
        remaining_indices.remove(next_index)
    return update


@pytest.mark.parametrize("task_count", [2, 3, 5, 12])
def test_jgda_matches_reference_on_gradient_vectors(task_count):
    task_weights = np.linspace(0.1, 0.9, task_count)
    for seed in range(20):
        gradients = generate_gradients(task_count, 8, seed)
        expected = compute_reference_jgda(gradients / task_count)
        assert_allclose(Combiner("jgda")(gradients), expected, atol=1e-12)
        expected = compute_reference_jgda(gradients * task_weights[:, None])
        actual = Combiner("jgda", task_weights=task_weights)(gradients)
        assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_identical_gradients_keep_their_direction_after_many_steps(method):
    gradients, combiner = np.tile(generate_gradients(1), (3, 1)), Combiner(method)
    factors = {"cagrad": 1.5, "uncertainty": 1.5, "nash": 3**0.5 / np.linalg.norm(gradients[0])}
    factor = factors.get(method, 3 if method in SUM_SCALE_METHODS else 1)
    for _ in range(1000):
        update = combiner(gradients, [1, 1, 1])
    assert_allclose(update, factor * gradients[0], rtol=1e-3 if method == "uncertainty" else 1e-8)


@pytest.mark.parametrize("method", METHODS)
def test_opposite_gradients_cancel_on_every_step(method):
    gradients, combiner = generate_gradients(1) * [[1], [-1]], Combiner(method)
    updates = [combiner(gradients, [1, 1]) for _ in range(1000)]
    assert_allclose(updates, 0, atol=1e-9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_update_avoids_conflict_at_norm_ratio_1e20(method, dtype):
    gradients = np.array([[1, 0], [-1e-20, 1e-20]], dtype)
    update = Combiner(method)(gradients, [1, 1]).astype(float)
    assert compute_cosine(update, [1, 0]) > -1e-6
    if method not in ("sum", "gradnorm", "aligned", "cagrad", "famo", "uncertainty"):
        assert compute_cosine(update, [-1, 1]) > -2e-4


def test_gradvac_targets_moving_average_cosine():
    combiner = Combiner("gradvac")
    for _ in range(100):
        combiner([[1, 0], [0.6, 0.8]])
    target_cosine = 0.6 * (1 - 0.99**100)
    # Adding this multiple of (0, 1) to (1, 0) makes its cosine with (0, 1) equal to the target.
    correction = target_cosine / np.sqrt(1 - target_cosine**2)
    assert_allclose(combiner(np.eye(2)), 1 + correction)


def test_gradnorm_converges_to_target_norms():
    combiner, gradients = Combiner("gradnorm"), np.diag([1.0, 10.0])
    assert_array_equal(combiner(gradients, [4, 2]), [1, 10])
    for _ in range(2000):
        update = combiner(gradients, [1, 1])
    # The ratios of the losses to their initial values are 1/4 and 1/2, and α is 1.5.
    assert update[1] / update[0] == pytest.approx(2**1.5)
    assert update[0] + update[1] / 10 == pytest.approx(2)


def test_gradnorm_weights_stay_positive_with_dominant_task():
    combiner = Combiner("gradnorm")
    for step_index in range(3000):
        weights = combiner.weights(np.diag([1e24, 1.0]), [0.9**step_index, 1.0])
        assert weights.min() > 0
    assert weights[0] < 1e-5


@pytest.mark.parametrize("method", METHODS)
def test_restored_pickled_and_copied_combiners_continue_identically(method):
    combiner = Combiner(method, seed=7, task_weights=[1, 2, 3, 4])
    for seed in range(5):
        combiner(generate_gradients(seed=seed), np.arange(1, 5) + seed)
    restored_combiner = Combiner(method, task_weights=[1, 2, 3, 4])
    restored_combiner.load_state_dict(combiner.state_dict())
    clones = [restored_combiner, pickle.loads(pickle.dumps(combiner)), copy.deepcopy(combiner)]
    for seed in range(5, 10):
        gradients, losses = generate_gradients(seed=seed), [4, 3, 2, 1]
        expected = combiner(gradients, losses)
        for clone in clones:
            assert_array_equal(clone(gradients, losses), expected)


def test_pcgrad_order_depends_on_seed_and_step():
    gradients, combiner = generate_gradients(8, 3), Combiner("pcgrad", seed=1)
    first_update = combiner(gradients)
    assert_array_equal(first_update, Combiner("pcgrad", seed=1)(gradients))
    assert not np.allclose(first_update, combiner(gradients))
    assert not np.allclose(first_update, Combiner("pcgrad", seed=2)(gradients))


def test_update_does_not_depend_on_array_type_or_layout():
    gradients = np.array([[1, 0, 2], [-3, 1, 0]])
    expected = Combiner()(gradients.astype(float))
    for equivalent_gradients in (
        gradients,
        gradients.tolist(),
        np.asfortranarray(gradients, float),
        np.repeat(gradients, 2, axis=1).astype(float)[:, ::2],
        gradients.astype(">f8"),
    ):
        assert_array_equal(Combiner()(equivalent_gradients), expected, strict=True)


def test_float32_gradients_give_float32_update():
    assert Combiner()(generate_gradients().astype(np.float32)).dtype == np.float32


def test_empty_and_zero_gradients_are_accepted():
    assert Combiner()(np.zeros((2, 0))).shape == (0,)
    assert_array_equal(Combiner()(np.zeros((2, 3))), [0, 0, 0])


@pytest.mark.parametrize(
    "create_view",
    [lambda array: array, lambda array: array[5:][::2], memoryview],
    ids=["array", "slice", "memoryview"],
)
def test_pooled_output_buffer_is_not_reused_while_a_view_exists(create_view):
    gradients, combiner = np.ones((2, 1 << 20), np.float32), Combiner("sum")
    view = create_view(combiner(gradients))
    for matrix in (2 * gradients, 3 * gradients, np.ones((3, 1 << 19)), np.ones((4, 1 << 20))):
        assert (combiner(matrix) == matrix.sum(0)).all()
    assert (np.asarray(view) == 2).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "PCgrad"}, 'method must be one of jgda, sum, pcgrad.*got "PCgrad"'),
        ({"method": None}, "method must be one of jgda.*got None"),
        ({"seed": -1}, "seed must be .* -1"),
        ({"task_weights": [1, -1]}, r"task_weights\[1\] must be between 0 and 1e50, got -1"),
        ({"task_weights": [0, 0]}, r"at least one positive value, got \[0.0, 0.0\]"),
        ({"task_weights": [[1, 2]]}, r"one number per task, got shape \(1, 2\)"),
    ],
)
def test_invalid_constructor_arguments_are_rejected(arguments, message):
    with pytest.raises(mtl.MtlError, match=message):
        Combiner(**arguments)


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ([1.0, 2.0], r"shape \(tasks, parameters\).*got \(2,\)"),
        ([[1.0], [1.0, 2.0]], "gradients cannot be converted to a numeric array"),
        ([["1"]], "gradients must contain only real numbers, got a list with dtype str"),
        ([[1.0], [np.nan]], "gradient of task 1 contains NaN"),
    ],
)
def test_invalid_gradients_are_rejected(gradients, message):
    with pytest.raises(mtl.MtlError, match=message):
        Combiner()(gradients)


@pytest.mark.parametrize(
    ("method", "losses", "message"),
    [
        ("gradnorm", None, "losses is required for method gradnorm"),
        ("famo", None, "losses is required for method famo"),
        ("gradnorm", [1, -1], r"losses\[1\] must be .* for method gradnorm.*got -1"),
        ("db-mtl", [1, -1], r"losses\[1\] must be .* for method db-mtl.*got -1"),
        ("uncertainty", [np.nan, 1], r"losses\[0\] must be .* for method uncertainty.*got NaN"),
    ],
)
def test_missing_or_invalid_losses_are_rejected(method, losses, message):
    with pytest.raises(mtl.MtlError, match=message):
        Combiner(method)(np.eye(2), losses)


def test_non_square_gram_matrix_is_rejected():
    with pytest.raises(mtl.MtlError, match=r"gram must be a square matrix, got shape \(2, 3\)"):
        Combiner().weights(np.ones((2, 3)))


def test_task_count_must_match_task_weights():
    with pytest.raises(mtl.MtlError, match="task_weights has length 1, expected 2"):
        Combiner(task_weights=[1])(np.eye(2))


def test_task_count_of_stateful_method_cannot_change():
    combiner = Combiner("gradvac")
    combiner(np.eye(2))
    with pytest.raises(mtl.MtlError, match="this step has 3 tasks, expected 2"):
        combiner(np.eye(3))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (Combiner("sum").state_dict(), "saved by method 'sum', expected 'jgda'"),
        ({}, "not a valid surgery state"),
        (
            Combiner().state_dict() | {"memory": [[1]]},
            r"state of task 0 is \[1.0\], which is invalid for method jgda",
        ),
    ],
)
def test_invalid_state_is_rejected(state, message):
    with pytest.raises(mtl.MtlError, match=message):
        Combiner("jgda").load_state_dict(state)
