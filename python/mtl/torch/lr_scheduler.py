"""A PyTorch scheduler for the adaptive learning rates of MTPM-JGDA."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mtl import _native
from mtl.errors import MtlError
from mtl.surgery import parse_task_values
from mtl.torch.surgery import Step, Surgery

# Checkpoints store the native state as a tuple of these fields, in this order.
_RATE_STATE_FIELDS = (
    "shared_rate",
    "task_rates",
    "previous_errors",
    "squared_norm_averages",
    "squared_norm_sums",
    "cosine_sum",
    "step_count",
)


class AdaptiveRates(LRScheduler):
    """A scheduler with one learning rate for the shared parameters and one for each task.

    Call `step` once per epoch. A task's rate increases when its error decreases, and decreases when
    its error increases. The shared rate is proportional to the mean of the task rates, and is lower
    when the task gradients conflict or have large norms. Each rate is applied as a factor on the
    initial learning rate of its parameter group.

    Args:
        optimizer: An optimiser with separate parameter groups for the shared parameters and for the
            specific parameters of each task.
        surgery: The `Surgery` whose steps provide the losses and the Gram matrices.
        groups: The task index of each parameter group, or None for a shared group. By default, the
            groups that contain shared parameters are shared, and the others are the tasks in order.
        change: The fraction by which a task's rate increases or decreases in one epoch.
        smoothing: The decay per epoch of the moving average of each squared gradient norm.
        bounds: The minimum and maximum factor on a task's initial rate.

    Raises:
        MtlError: If the method of `surgery` is `famo` or `uncertainty`, the parameter groups cannot
            be mapped to tasks, or `change`, `smoothing` or `bounds` is out of range.

    Example:
        >>> import torch
        >>> from mtl.torch import AdaptiveRates, Surgery
        >>> trunk, *heads = (torch.ones(1, requires_grad=True) for _ in range(3))
        >>> optimizer = torch.optim.SGD([{"params": [p]} for p in (trunk, *heads)], lr=0.1)
        >>> surgery = Surgery("jgda", shared=[trunk])
        >>> scheduler = AdaptiveRates(optimizer, surgery)
        >>> for epoch in range(2):
        ...     optimizer.zero_grad()
        ...     step = surgery.backward([(trunk * head).square() for head in heads])
        ...     optimizer.step()
        ...     scheduler.step()
        >>> [round(rate, 3) for rate in scheduler.get_last_lr()]
        [0.022, 0.105, 0.105]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        surgery: Surgery,
        *,
        groups: Sequence[int | None] | None = None,
        change: float = 0.05,
        smoothing: float = 0.9,
        bounds: tuple[float, float] = (0.1, 10.0),
    ) -> None:
        if not surgery.compares_gradients:
            raise MtlError(
                "surgery must use a method that computes per-task gradients, got "
                f"{surgery.state_dict()['method']!r}. Use a method other than famo and "
                "uncertainty, or one of PyTorch's schedulers"
            )
        # `state_dict` uses the attribute names as keys, so they are part of the checkpoint format.
        self._groups = _infer_group_tasks(optimizer, surgery) if groups is None else list(groups)
        task_count = _count_tasks(self._groups, len(optimizer.param_groups))
        lower_bound, upper_bound = bounds
        self._rates = _native.AdaptiveRates(
            task_count, change, smoothing, (lower_bound, upper_bound)
        )
        # Row 0 is each task's loss sum in the current epoch, and row 1 is its batch count.
        self._losses = np.zeros((2, task_count))
        super().__init__(optimizer)
        surgery.register_step_hook(self._record_step)

    def step(self, errors: ArrayLike | None = None) -> None:
        """Update the learning rates at the end of an epoch.

        Args:
            errors: One error per task, such as a validation error. The default is each task's mean
                training loss since the previous call. NaN leaves a task's rate unchanged.

        Raises:
            MtlError: If `errors` does not have one number per task.

        Example:
            >>> import torch
            >>> from mtl.torch import AdaptiveRates, Surgery
            >>> trunk, *heads = (torch.ones(1, requires_grad=True) for _ in range(3))
            >>> optimizer = torch.optim.SGD([{"params": [p]} for p in (trunk, *heads)], lr=1.0)
            >>> scheduler = AdaptiveRates(optimizer, Surgery("jgda", shared=[trunk]))
            >>> for validation_errors in ([2.0, 2.0], [1.0, 3.0]):
            ...     optimizer.step()
            ...     scheduler.step(validation_errors)
            >>> scheduler.get_last_lr()[1:]
            [1.05, 0.95]
        """
        if isinstance(errors, Tensor):
            errors = errors.tolist()
        task_errors = parse_task_values("errors", errors)
        if task_errors is None:
            loss_sums, batch_counts = self._losses
            with np.errstate(invalid="ignore"):
                task_errors = (loss_sums / batch_counts).tolist()
        self._rates.update_rates(task_errors)
        self._losses[:] = 0
        super().step()

    def get_lr(self) -> list[float | Tensor]:
        """Return the learning rate of each parameter group."""
        shared_factor, *task_factors = self._rates.get_factors()
        return [
            base_rate * (shared_factor if task_index is None else task_factors[task_index])
            for base_rate, task_index in zip(self.base_lrs, self._groups, strict=True)
        ]

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the scheduler, including the statistics of the current epoch.

        Returns:
            A dict of numbers, lists and tuples for `load_state_dict`.

        Example:
            >>> import torch
            >>> from mtl.torch import AdaptiveRates, Surgery
            >>> trunk, *heads = (torch.ones(1, requires_grad=True) for _ in range(3))
            >>> optimizer = torch.optim.SGD([{"params": [p]} for p in (trunk, *heads)])
            >>> scheduler = AdaptiveRates(optimizer, Surgery("jgda", shared=[trunk]))
            >>> scheduler.state_dict()["last_epoch"]
            0
        """
        native_state = self._rates.get_state()
        rates = tuple(native_state[field] for field in _RATE_STATE_FIELDS)
        return super().state_dict() | {"_rates": rates, "_losses": self._losses.tolist()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a saved state.

        Args:
            state_dict: The result of `state_dict` on a scheduler with the same number of tasks.

        Raises:
            MtlError: If `state_dict` is malformed or has a different number of tasks.

        Example:
            >>> import torch
            >>> from mtl.torch import AdaptiveRates, Surgery
            >>> trunk, *heads = (torch.ones(1, requires_grad=True) for _ in range(3))
            >>> optimizer = torch.optim.SGD([{"params": [p]} for p in (trunk, *heads)])
            >>> scheduler = AdaptiveRates(optimizer, Surgery("jgda", shared=[trunk]))
            >>> checkpoint = scheduler.state_dict()
            >>> scheduler.load_state_dict(checkpoint)
        """
        try:
            losses = np.array(state_dict["_losses"])
            self._rates.load_state(dict(zip(_RATE_STATE_FIELDS, state_dict["_rates"], strict=True)))
        except (KeyError, TypeError) as error:
            raise MtlError(
                f"state_dict is not a valid AdaptiveRates state ({error!r}). "
                "Pass the result of state_dict()"
            ) from error
        super().load_state_dict(state_dict | {"_rates": self._rates, "_losses": losses})

    def _record_step(self, step: Step) -> None:
        task_count = self._losses.shape[1]
        if len(step.losses) != task_count:
            raise MtlError(
                f"losses has length {len(step.losses)}, expected {task_count}, which is the number "
                "of tasks in the scheduler's parameter groups. Give each task a separate group"
            )
        self._rates.record_step(step.gram)
        # A batch without labels has a loss of zero or NaN, which must not affect the mean loss.
        has_labels = np.abs(step.losses) > 0
        self._losses += [np.where(has_labels, step.losses, 0.0), has_labels]


def _infer_group_tasks(optimizer: Optimizer, surgery: Surgery) -> list[int | None]:
    """Return the task index of each parameter group, or None for a shared group."""
    # With `features=`, `surgery.shared` can be empty. The first group is then the trunk.
    shared_parameters = set(surgery.shared or optimizer.param_groups[0]["params"])
    task_indices = itertools.count()
    return [
        next(task_indices) if shared_parameters.isdisjoint(group["params"]) else None
        for group in optimizer.param_groups
    ]


def _count_tasks(groups: list[int | None], group_count: int) -> int:
    """Return the number of tasks, after checking that `groups` numbers them from 0 without gaps."""
    task_indices = {index for index in groups if index is not None}
    is_consecutive = task_indices == set(range(len(task_indices)))
    if len(groups) != group_count or not task_indices or not is_consecutive:
        raise MtlError(
            f"groups must map the optimiser's {group_count} parameter groups to consecutive task "
            f"indices from 0, got {groups}. Give the optimiser a group for the trunk and one for "
            "each task, in order, or pass each group's task index, as in groups=[None, 0, 1]"
        )
    return len(task_indices)
