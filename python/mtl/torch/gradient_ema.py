"""The exponential moving averages (EMAs) of the task gradients that DB-MTL uses."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from mtl.errors import MtlError
from mtl.torch.gradients import TaskGradients, compute_weighted_sum

EMA_DECAY = 0.9
"""β: the weight of the previous average in each update, as in the authors' code."""

type GradientAverages = dict[str, Tensor]
"""The averages without loss scaling, keyed by "{parameter_index}.{task_index}"."""


def update_averages(
    averages: GradientAverages,
    gradients: list[TaskGradients],
    parameters: Mapping[int, Tensor],
    is_task_active: Sequence[bool],
    loss_scale: float,
) -> GradientAverages:
    """Return the new averages, and store them in the first `len(parameters)` `gradients`.

    `parameters` is keyed by parameter index, and `averages` is not modified. An inactive task
    retains its average, and its entries in `gradients` become None.
    """
    new_averages = dict(averages)
    weights = [(1 - EMA_DECAY) / loss_scale, EMA_DECAY]
    for gradient_index, (parameter_index, parameter) in enumerate(parameters.items()):
        smoothed_gradients: list[Tensor | None] = [None] * len(is_task_active)
        for task_index, gradient in enumerate(gradients[gradient_index]):
            key = f"{parameter_index}.{task_index}"
            average = compute_weighted_sum([gradient, averages.get(key)], weights, parameter)
            if is_task_active[task_index] and average is not None:
                average = average.coalesce() if average.is_sparse else average
                smoothed_gradients[task_index] = new_averages[key] = average
        gradients[gradient_index] = smoothed_gradients
    return new_averages


def load_averages(
    saved_averages: Mapping[str, Tensor], shared: Sequence[Tensor]
) -> GradientAverages:
    """Return `saved_averages`, each with the device and dtype of its parameter in `shared`."""
    parameters = {str(index): parameter for index, parameter in enumerate(shared)}
    averages = {}
    for key, average in saved_averages.items():
        parameter = parameters.get(key.partition(".")[0])
        if parameter is None or parameter.shape != average.shape:
            mismatch = (
                f"matches none of the {len(shared)} shared parameters"
                if parameter is None
                else f"has shape {tuple(average.shape)}, expected {tuple(parameter.shape)}"
            )
            raise MtlError(
                f"state['averages'][{key!r}] {mismatch}. The state was saved for other shared "
                "parameters, so start without it"
            )
        averages[key] = average.to(parameter.detach())
    return averages
