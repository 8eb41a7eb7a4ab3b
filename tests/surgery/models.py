"""A small multi-head model and gradient utilities for the surgery tests."""

import pytest
import torch
from torch import nn

parametrize_modes = pytest.mark.parametrize(
    "use_features", [False, True], ids=["exact", "features"]
)


class MultiHeadModel(nn.Module):
    """A trunk with one regression head per task. Every instance has the same initial weights."""

    def __init__(self, task_count=3, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 5))
        self.heads = nn.ModuleList(nn.Linear(5, 1) for _ in range(task_count))
        self.to(dtype)

    def forward(self, x, y):
        """Return the loss of each task, and store the trunk's output in `self.features`."""
        self.features = self.trunk(x)
        outputs = [head(self.features)[:, 0] for head in self.heads]
        return [nn.functional.mse_loss(output, y[:, index]) for index, output in enumerate(outputs)]

    def compute_losses(self, seed=0):
        x, y = generate_batch(seed, len(self.heads))
        weight = self.heads[0].weight
        return self(x.to(weight), y.to(weight))


def generate_batch(seed=0, task_count=3):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(16, 4 + task_count, generator=generator).double()
    return values[:, :4], values[:, 4:]


def flatten_tensors(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def flatten_gradients(module):
    return flatten_tensors(parameter.grad for parameter in module.parameters())


def compute_jacobian(losses, inputs):
    """Return one flattened gradient per loss from plain autograd, and retain the graph."""
    inputs = list(inputs)
    rows = [torch.autograd.grad(loss, inputs, retain_graph=True) for loss in losses]
    return torch.stack([flatten_tensors(row) for row in rows])


def compute_gradient(loss, inputs):
    return compute_jacobian([loss], inputs)[0]
