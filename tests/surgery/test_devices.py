"""Mixed precision, and agreement between CPU and GPU."""

import itertools

import pytest

from mtl.surgery import METHODS

torch = pytest.importorskip("torch")

from surgery.models import (  # noqa: E402
    MultiHeadModel,
    flatten_gradients,
    flatten_tensors,
    parametrize_modes,
)
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from mtl.torch import Surgery, gradients  # noqa: E402

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")
parametrize_devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=requires_gpu)]
)


class Trainer:
    def __init__(self, method, device, use_features):
        self.model = MultiHeadModel(dtype=torch.float32).to(device)
        self.surgery = Surgery(method, self.model.trunk)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.device = device
        self.use_features = use_features

    def run_step(self, scaler, *, scale_manually=False):
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.float16, enabled=scaler.is_enabled()):
            losses = self.model.compute_losses()
        features = self.model.features if self.use_features else None
        if scale_manually:
            step = self.surgery.backward(scaler.scale(losses), features=features)
        else:
            step = self.surgery.backward(losses, features=features, scaler=scaler)
        scaler.step(self.optimizer)
        scaler.update()
        return step

    def flatten_parameters(self):
        return flatten_tensors(self.model.parameters())


class CpuTensorRecorder(TorchDispatchMode):
    """Records the size of every CPU tensor that an operation returns."""

    def __init__(self):
        super().__init__()
        self.element_counts = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_cpu:
            self.element_counts.append(result.numel())
        return result


@parametrize_devices
@parametrize_modes
@pytest.mark.parametrize(
    ("method", "scale_manually"),
    [
        *itertools.product(["jgda", "gradvac", "gradnorm", "upgrad"], [False, True]),
        *itertools.product(["nash", "db-mtl", "famo", "uncertainty"], [False]),
    ],
)
def test_overflow_skips_step_and_later_steps_match_float32(
    method, device, use_features, scale_manually
):
    amp_trainer = Trainer(method, device, use_features)
    float32_trainer = Trainer(method, device, use_features)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**40, backoff_factor=2.0**-30)
    initial_parameters = amp_trainer.flatten_parameters()
    initial_state = amp_trainer.surgery.state_dict()

    assert amp_trainer.run_step(scaler, scale_manually=scale_manually).overflowed
    assert amp_trainer.flatten_parameters().equal(initial_parameters)
    assert amp_trainer.surgery.state_dict() == initial_state
    assert scaler.get_scale() == 2.0**10

    for _ in range(3):
        actual_step = amp_trainer.run_step(scaler, scale_manually=scale_manually)
        expected_step = float32_trainer.run_step(torch.amp.GradScaler(device, enabled=False))
        assert not actual_step.overflowed
    expected_parameters = float32_trainer.flatten_parameters()
    assert_close(amp_trainer.flatten_parameters(), expected_parameters, atol=5e-4, rtol=0)
    if not scale_manually and amp_trainer.surgery.compares_gradients:
        assert_close(actual_step.gram, expected_step.gram, atol=2e-3, rtol=0.01)


@requires_gpu
@parametrize_modes
@pytest.mark.parametrize("method", METHODS)
def test_gpu_matches_cpu_and_copies_only_gram_matrix_to_host(method, use_features):
    def run_backward(model):
        losses = model.compute_losses()
        features = model.features if use_features else None
        with CpuTensorRecorder() as recorder:
            Surgery(method, model.trunk).backward(losses, features=features)
        return recorder.element_counts

    cpu_model, gpu_model = MultiHeadModel(), MultiHeadModel().cuda()
    run_backward(cpu_model)
    copied_element_counts = run_backward(gpu_model)
    assert_close(flatten_gradients(gpu_model), flatten_gradients(cpu_model).cuda())
    assert max(copied_element_counts, default=0) <= 3 * 3


@parametrize_devices
def test_device_gram_matrix_accumulates_blocks_in_float64(device, monkeypatch):
    # No public call reaches this function without an accelerator, or sets its block size.
    monkeypatch.setattr(gradients, "_MAX_BLOCK_ELEMENTS", 20)
    rows = torch.linspace(-1e-30, 2e-30, 3 * 25, device=device).view(3, 25)
    expected = rows.double() @ rows.double().T
    assert_close(gradients._compute_gram_on_device(list(rows)), expected, atol=0, rtol=1e-12)
