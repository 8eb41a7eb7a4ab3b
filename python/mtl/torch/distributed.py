"""Gradient averaging over the processes of data-parallel training.

DistributedDataParallel hooks the accumulation into `.grad`, so it does not average the results of
`autograd.grad`. Surgery is also nonlinear, so each task's gradient must be averaged before the
gradients are combined.
"""

import math
import sys
import zlib
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mtl.errors import MtlError
from mtl.torch.gradients import TaskGradients


class ReplicaGroup:
    """The processes that train replicas of one model. Every method is a collective operation."""

    def __init__(self, process_group: "dist.ProcessGroup | None", device: torch.device) -> None:
        self._process_group = process_group
        self._device = device
        self.world_size = dist.get_world_size(process_group)

    def check_consistency(self, parameters: Sequence[Tensor], task_count: int) -> None:
        """Raise MtlError in every process if their all-reduce calls would differ and deadlock."""
        shapes_and_dtypes = [(tuple(tensor.shape), tensor.dtype) for tensor in parameters]
        checksum = zlib.crc32(repr([task_count, *shapes_and_dtypes]).encode())
        # One maximum of (x, −x) gives (max x, −min x), whose sum is zero only if all x are equal.
        extrema = torch.tensor([checksum, -checksum], device=self._device)
        dist.all_reduce(extrema, dist.ReduceOp.MAX, self._process_group)
        if extrema.sum() != 0:
            raise MtlError(
                "all processes must have the same number of losses and the same parameters, but "
                f"another differs from this one, which has {task_count} losses and "
                f"{len(parameters)} parameters. Pass one loss per task in every process (None for "
                "an absent task), and pass the parameters outside the trunk as "
                "Surgery(..., specific=heads.parameters())"
            )

    def average_array(self, values: ArrayLike) -> NDArray[np.float64]:
        """Return the elementwise mean of a small array over the processes."""
        sums = torch.tensor(np.asarray(values), dtype=torch.float64, device=self._device)
        dist.all_reduce(sums, group=self._process_group)
        return (sums / self.world_size).numpy(force=True)

    def average_losses(self, losses: list[float]) -> list[float]:
        """Return each task's loss on the combined batch, or NaN if it is NaN in every process."""
        is_missing = np.isnan(losses)
        means, missing_fractions = self.average_array(
            [np.where(is_missing, 0.0, losses), is_missing]
        )
        return [float(loss) for loss in np.where(missing_fractions < 1, means, math.nan)]

    def average_gradients(
        self, gradients: list[TaskGradients], parameters: Sequence[Tensor]
    ) -> None:
        """Replace the first `len(parameters)` entries of `gradients` with their means.

        A gradient that is None in every process remains None.
        """
        local_masks = [
            [gradient is not None for gradient in task_gradients]
            for task_gradients in gradients[: len(parameters)]
        ]
        global_masks = self.average_array(local_masks) > 0
        pending_requests = []
        for index, (parameter, task_mask) in enumerate(zip(parameters, global_masks, strict=True)):
            if not task_mask.any():
                continue
            buffer = parameter.new_zeros((task_mask.sum(), *parameter.shape))
            buffer_rows = iter(buffer)
            means = [next(buffer_rows) if has_gradient else None for has_gradient in task_mask]
            for mean, gradient in zip(means, gradients[index], strict=True):
                if mean is not None and gradient is not None:
                    mean.add_(gradient, alpha=1 / self.world_size)
            gradients[index] = means
            request = dist.all_reduce(buffer, group=self._process_group, async_op=True)
            pending_requests.append(request)
        for request in pending_requests:
            request.wait()


def find_replica_group(
    distributed: "dist.ProcessGroup | bool", tensors: Sequence[Tensor]
) -> ReplicaGroup | None:
    """Return the group on the device of `tensors`, or None if training is not distributed."""
    if distributed is False or not (dist.is_available() and dist.is_initialized()):
        return None
    device = tensors[0].device if tensors else torch.device("cpu")
    replicas = ReplicaGroup(None if distributed is True else distributed, device)
    return replicas if replicas.world_size > 1 else None


def check_not_sharded(tensors: Sequence[Tensor]) -> None:
    """Raise MtlError for a sharded tensor. The hooks of FSDP assume one standard backward pass."""
    # These modules are slow to import, and no tensor is sharded unless they are already loaded.
    dtensor_type = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    fsdp_module_type = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    state_registry = sys.modules.get("torch.distributed._composable_state")
    fsdp_modules = [
        module
        for module in getattr(state_registry, "_module_state_mapping", ())
        if isinstance(module, fsdp_module_type)
    ]
    fsdp_ids = {id(parameter) for module in fsdp_modules for parameter in module.parameters()}

    def is_sharded(tensor: Tensor) -> bool:
        is_flattened = hasattr(tensor, "_is_flat_param") or hasattr(tensor, "_fsdp_flattened")
        if is_flattened or isinstance(tensor, dtensor_type) or id(tensor) in fsdp_ids:
            return True
        # FSDP frees the storage of an inner module's gathered parameter after its forward pass.
        return bool(fsdp_modules and tensor.numel() and not tensor.untyped_storage().nbytes())

    for tensor in tensors:
        if is_sharded(tensor):
            raise MtlError(
                "surgery requires unsharded parameters, got an FSDP or DTensor parameter of shape "
                f"{tuple(tensor.shape)}. Sharding stores only part of the summed gradient, and "
                "surgery needs each task's full gradient. Use DistributedDataParallel"
            )
