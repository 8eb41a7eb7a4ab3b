"""`Combiner`, compared with the aggregators of TorchJD."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtl.surgery import Combiner

torch = pytest.importorskip("torch")
aggregation = pytest.importorskip("torchjd.aggregation")


def generate_jacobians(task_count, parameter_count):
    rng = np.random.default_rng(task_count)
    for _ in range(10):
        jacobian = rng.normal(size=(task_count, parameter_count))
        yield jacobian * rng.uniform(1, 2, size=(task_count, 1))


def apply_aggregator(aggregator, jacobian):
    return aggregator(torch.from_numpy(jacobian)).numpy()


@pytest.mark.parametrize("shape", [(2, 5), (3, 4), (5, 50), (12, 20)])
@pytest.mark.parametrize(
    ("method", "aggregator", "tolerance"),
    [
        ("sum", aggregation.Sum(), 1e-12),
        ("upgrad", aggregation.UPGrad(), 1e-9),
        ("dualproj", aggregation.DualProj(), 1e-9),
        ("config", aggregation.ConFIG(), 1e-9),
        ("imtl-g", aggregation.IMTLG(), 1e-9),
        ("aligned", aggregation.AlignedMTL(), 1e-9),
        # TorchJD solves CAGrad with an interior-point solver that has a loose tolerance.
        ("cagrad", aggregation.CAGrad(c=0.5), 1e-3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deterministic_methods_match(method, aggregator, tolerance, shape):
    for jacobian in generate_jacobians(*shape):
        expected = apply_aggregator(aggregator, jacobian)
        assert_allclose(Combiner(method)(jacobian), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("method", "aggregator_type"),
    [
        ("upgrad", aggregation.UPGrad),
        ("dualproj", aggregation.DualProj),
        ("aligned", aggregation.AlignedMTL),
    ],
)
def test_task_weights_match_preference_vector(method, aggregator_type):
    task_weights = torch.tensor([0.1, 0.6, 0.3], dtype=torch.float64)
    for jacobian in generate_jacobians(3, 4):
        expected = apply_aggregator(aggregator_type(pref_vector=task_weights), jacobian)
        assert_allclose(Combiner(method, task_weights=task_weights)(jacobian), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("method", "aggregator"),
    [("pcgrad", aggregation.PCGrad()), ("gradvac", aggregation.GradVac(beta=0.01))],
)
def test_randomised_methods_match_over_consecutive_steps_with_two_tasks(method, aggregator):
    combiner = Combiner(method)
    for jacobian in generate_jacobians(2, 3):
        assert_allclose(combiner(jacobian), apply_aggregator(aggregator, jacobian), atol=1e-6)


@pytest.mark.parametrize(
    ("method", "aggregator_type"),
    [("pcgrad", aggregation.PCGrad), ("gradvac", aggregation.GradVac)],
)
def test_randomised_methods_have_same_set_of_outcomes_with_three_tasks(method, aggregator_type):
    jacobian = np.array([[1.0, 0.1, 0.3], [-0.6, 0.9, 0.1], [-0.5, -0.8, 0.2]])
    torch.manual_seed(0)
    expected = {tuple(apply_aggregator(aggregator_type(), jacobian).round(4)) for _ in range(100)}
    actual = {tuple(Combiner(method, seed)(jacobian).round(4)) for seed in range(100)}
    assert actual == expected
    assert len(expected) == 8


def test_mgda_is_optimal_and_its_norm_does_not_exceed_approximate_solution():
    for jacobian in generate_jacobians(6, 10):
        update = Combiner("mgda")(jacobian)
        approximation = apply_aggregator(aggregation.MGDA(), jacobian)
        assert update @ update <= approximation @ approximation + 1e-12
        assert (jacobian @ update).min() == pytest.approx(update @ update)
