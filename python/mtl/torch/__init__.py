"""Gradient surgery for any PyTorch model."""

from mtl.errors import require_extra

with require_extra("torch"):
    from mtl.torch.lr_scheduler import AdaptiveRates
    from mtl.torch.surgery import Step, Surgery

__all__ = ["AdaptiveRates", "Step", "Surgery"]
