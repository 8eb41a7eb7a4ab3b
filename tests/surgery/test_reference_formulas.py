"""The loss-weighting methods, compared with their papers' formulas in plain autograd."""

import pytest

import mtl

torch = pytest.importorskip("torch")

from surgery.models import (  # noqa: E402
    MultiHeadModel,
    compute_gradient,
    compute_jacobian,
    flatten_gradients,
    flatten_tensors,
)
from torch.testing import assert_close  # noqa: E402

from mtl.torch import AdaptiveRates, Surgery  # noqa: E402

LOSS_SCALES = torch.tensor([1.0, 30.0, 0.1]).double()


def compute_scaled_losses(model, seed):
    return torch.stack(model.compute_losses(seed)) * LOSS_SCALES


def train_model(backward, after_step=None):
    """Return the parameters after 30 steps that use the callbacks `backward` and `after_step`."""
    model = MultiHeadModel()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for seed in range(30):
        optimizer.zero_grad()
        backward(compute_scaled_losses(model, seed))
        optimizer.step()
        if after_step is not None:
            with torch.no_grad():
                after_step(compute_scaled_losses(model, seed))
    return flatten_tensors(model.parameters())


def test_uncertainty_minimises_gaussian_negative_log_likelihood():
    log_variances = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([log_variances], lr=0.025)

    def run_reference_backward(losses):
        adam.zero_grad()
        ((losses / log_variances.exp() + log_variances) / 2).sum().backward()
        adam.step()

    actual = train_model(Surgery("uncertainty").backward)
    assert_close(actual, train_model(run_reference_backward))


@pytest.mark.parametrize("use_after_step", [True, False])
def test_famo_matches_published_algorithm(use_after_step):
    logits = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([logits], lr=0.025, weight_decay=1e-3)
    previous_losses = None

    def update_logits(losses):
        nonlocal previous_losses
        if previous_losses is not None:
            adam.zero_grad()
            with torch.enable_grad():
                (logits.softmax(0) @ (previous_losses / losses).log()).backward()
            adam.step()
            previous_losses = None

    def run_reference_backward(losses):
        nonlocal previous_losses
        update_logits(losses.detach())
        previous_losses = losses.detach()
        probabilities = logits.detach().softmax(0)
        (probabilities @ losses.log() / (probabilities / previous_losses).sum()).backward()

    surgery = Surgery("famo")
    actual = train_model(surgery.backward, surgery.after_step if use_after_step else None)
    expected = train_model(run_reference_backward, update_logits if use_after_step else None)
    assert_close(actual, expected)
    assert logits.abs().max() > 0.05


def test_db_mtl_equalises_norms_of_averaged_log_loss_gradients():
    model, averages = MultiHeadModel(), 0
    surgery = Surgery("db-mtl", model.trunk)
    for seed in range(5):
        log_losses = compute_scaled_losses(model, seed).log()
        averages = 0.9 * averages + 0.1 * compute_jacobian(log_losses, model.trunk.parameters())
        norms = averages.norm(dim=1)
        expected_heads = compute_gradient(log_losses.sum(), model.heads.parameters())
        model.zero_grad()
        surgery.backward(compute_scaled_losses(model, seed))
        assert_close(flatten_gradients(model.trunk), norms.max() / norms @ averages)
        assert_close(flatten_gradients(model.heads), expected_heads)


def test_db_mtl_with_features_equalises_norms_without_averaging():
    model = MultiHeadModel()
    losses = compute_scaled_losses(model, 0)
    jacobian = compute_jacobian(losses.log(), [model.features])
    norms = jacobian.norm(dim=1)
    model.features.retain_grad()
    Surgery("db-mtl").backward(losses, features=model.features)
    assert_close(model.features.grad.flatten(), norms.max() / norms @ jacobian)


@pytest.mark.parametrize("method", ["famo", "uncertainty"])
def test_loss_weighting_methods_run_one_backward_pass(method):
    model, hook_calls = MultiHeadModel(), []
    model.trunk[0].weight.register_hook(hook_calls.append)
    model.heads[0].weight.register_hook(hook_calls.append)
    step = Surgery(method, model.trunk).backward(model.compute_losses())
    assert len(hook_calls) == 2
    assert torch.from_numpy(step.gram).isnan().all()


@pytest.mark.parametrize("method", ["famo", "uncertainty"])
def test_scheduler_rejects_loss_weighting_methods(method):
    model = MultiHeadModel()
    with pytest.raises(mtl.MtlError, match=f"computes per-task gradients, got '{method}'"):
        AdaptiveRates(torch.optim.SGD(model.parameters()), Surgery(method, model.trunk))
