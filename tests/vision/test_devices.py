"""GPU settings that can be tested without a GPU."""

from functools import partial

import pytest
import torch
from torch.backends import cudnn

from mtl.vision.devices import get_memory_format, use_full_precision


@pytest.mark.parametrize("user_precision", ["ieee", "tf32"])
def test_full_precision_preserves_user_settings(user_precision, monkeypatch, request):
    monkeypatch.setattr(cudnn, "deterministic", True)
    request.addfinalizer(partial(setattr, cudnn.conv, "fp32_precision", cudnn.conv.fp32_precision))
    cudnn.conv.fp32_precision = user_precision
    with use_full_precision(torch.device("cuda")):
        assert cudnn.conv.fp32_precision == "ieee"
        assert cudnn.deterministic
    assert cudnn.conv.fp32_precision == user_precision


def test_mps_uses_the_contiguous_memory_format():
    assert get_memory_format(torch.device("mps")) is torch.contiguous_format
