"""Time `jgda` on `wind-dswe` against the same algorithm and batch size in PyTorch autograd.

    python benches/descent.py dswe-wind.zip [--torch-epochs N]

Both use one thread and the same initial network. The mtl time covers all of `mtl.fit`, which also
validates and encodes the table and trains a second time to calibrate intervals. The PyTorch time
covers only the training loop, which runs one forward and one backward pass per step for both tasks.
"""

import argparse
import math
import time
from copy import replace
from statistics import median
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

import mtl

MAX_STEP_NORM = 0.25


class Rules(NamedTuple):
    """Rule parameters, with the centres, the widths and the consequent along the last axis."""

    shared: Tensor
    """Shape (rules, parameters)."""
    task_specific: Tensor
    """Shape (tasks, rules, parameters)."""

    def stack_per_task(self) -> Tensor:
        """Return, for each task, a copy of the shared rules followed by its specific rules."""
        return torch.cat([self.shared.expand(2, -1, -1), self.task_specific], 1)


class ScaledDataset(NamedTuple):
    """Min-max scaled inputs (tasks, rows, inputs) and targets (tasks, rows)."""

    train_x: Tensor
    train_y: Tensor
    test_x: Tensor
    test_y: Tensor
    target_ranges: np.ndarray
    """The range of each task's training targets before scaling."""


def compute_predictions(rules: Tensor, x: Tensor) -> Tensor:
    """Evaluate `rules` (tasks, rules, parameters) on `x` (tasks, rows, inputs)."""
    centres, widths, consequents = rules.split([x.shape[-1], x.shape[-1], 1], dim=-1)
    distances = ((x[:, :, None] - centres[:, None]) / widths[:, None]).square().sum(-1)
    return ((-0.5 * distances).softmax(-1) @ consequents).squeeze(-1)


def compute_gradient_coefficients(gram: list[list[float]], weights: list[float]) -> list[float]:
    """Return the coefficients that combine two task gradients with Gram matrix `gram`.

    The combination is the weighted sum. If the gradients conflict, its component along the
    difference of the weighted gradients is removed.
    """
    (g11, g12), (_, g22) = gram
    w1, w2 = weights
    g11, g12, g22 = w1 * w1 * g11, w1 * w2 * g12, w2 * w2 * g22
    projection = (g11 - g22) / (g11 + g22 - 2 * g12) if g12 < 0 else 0
    return [w1 * (1 - projection), w2 * (1 + projection)]


def compute_grey_weights(x: Tensor, y: Tensor) -> list[float]:
    """Return the tasks' grey relational grades, normalised to sum to 1."""
    distances = (scale_min_max(x) - scale_min_max(y)[..., None]).abs().flatten(1)
    min_distance, max_distance = distances.aminmax(dim=1, keepdim=True)
    grades = ((min_distance + 0.5 * max_distance) / (distances + 0.5 * max_distance)).mean(1)
    return (grades / grades.sum()).tolist()


def scale_min_max(values: Tensor) -> Tensor:
    """Scale `values` to [0, 1] along axis 1."""
    minimum, maximum = values.aminmax(dim=1, keepdim=True)
    return (values - minimum) / (maximum - minimum)


def train_jgda(
    shared: Tensor, task_specific: Tensor, x: Tensor, y: Tensor, settings: mtl.Descent
) -> Rules:
    """Train MTPM-JGDA on two tasks with equal row counts.

    Updates `shared` and `task_specific` in place, and returns their means over the last 10% of the
    epochs.
    """
    row_count, input_count = x.shape[1:]
    task_weights = compute_grey_weights(x, y)
    batch_count = math.ceil(row_count / settings.batch_size)
    task_rates, shared_rate = np.full(2, settings.learning_rate), settings.learning_rate
    previous_losses, squared_norm_ema = None, None
    snapshots: list[Rules] = []

    def apply_gradient(rules: Tensor, gradient: Tensor, learning_rate: float) -> None:
        norm = torch.linalg.vector_norm(gradient).item()
        rules.sub_(gradient, alpha=min(learning_rate, MAX_STEP_NORM / max(norm, 1e-30)))
        rules[:, input_count:-1].clamp_(min=settings.least_width)

    for _ in range(settings.epochs):
        task_indices, permutations = torch.arange(2)[:, None], torch.rand(2, row_count).argsort()
        x_batches = x[task_indices, permutations].split(settings.batch_size, 1)
        y_batches = y[task_indices, permutations].split(settings.batch_size, 1)
        losses, squared_norms, cosine_sum = np.zeros(2), np.zeros(2), 0
        for x_batch, y_batch in zip(x_batches, y_batches, strict=True):
            # Each task has a copy of the shared rules, so one backward pass gives both gradients.
            rules = Rules(shared, task_specific).stack_per_task().requires_grad_()
            loss = (compute_predictions(rules, x_batch) - y_batch).square().mean(1)
            (gradient,) = torch.autograd.grad(0.5 * loss.sum(), rules)
            for task_index in range(2):
                apply_gradient(
                    task_specific[task_index],
                    gradient[task_index, len(shared) :],
                    task_rates[task_index],
                )
            shared_gradients = gradient[:, : len(shared)].flatten(1)
            gram = (shared_gradients @ shared_gradients.T).tolist()
            coefficients = gradient.new_tensor(compute_gradient_coefficients(gram, task_weights))
            combined_gradient = (coefficients @ shared_gradients).view_as(shared)
            combined_gradient[:, -1].add_(shared[:, -1], alpha=2 * settings.penalty)
            apply_gradient(shared, combined_gradient, shared_rate)
            losses += loss.tolist()
            squared_norms += gram[0][0], gram[1][1]
            cosine_sum += gram[0][1] / max(math.sqrt(gram[0][0] * gram[1][1]), 1e-300)

        if previous_losses is not None:
            task_rates *= 1 + settings.rate_change * np.sign(previous_losses - losses)
            task_rates = task_rates.clip(*np.multiply(settings.rate_bounds, settings.learning_rate))
        previous_losses, squared_norms = losses, squared_norms / batch_count
        if squared_norm_ema is None:
            squared_norm_ema = squared_norms
        smoothing = settings.rate_smoothing
        squared_norm_ema = smoothing * squared_norm_ema + (1 - smoothing) * squared_norms
        mean_cosine, norm_sum = cosine_sum / batch_count, np.sqrt(squared_norm_ema).sum()
        shared_rate = task_rates.mean() * (1 + mean_cosine) / 2 / (norm_sum + 1)
        snapshots.append(Rules(shared.clone(), task_specific.clone()))

    last_snapshots = snapshots[-math.ceil(settings.epochs / 10) :]
    return Rules(
        torch.stack([snapshot.shared for snapshot in last_snapshots]).mean(0),
        torch.stack([snapshot.task_specific for snapshot in last_snapshots]).mean(0),
    )


def extract_rules(model: mtl.Model) -> Rules:
    """Return the rule parameters of a model with two tasks."""
    arrays, shared_rule_count = model.arrays(), model.method.shared_rules
    parameters = np.hstack(
        [arrays["network.centres"], arrays["network.widths"], arrays["network.consequents"][0]]
    )
    return Rules(
        torch.tensor(parameters[:shared_rule_count]),
        torch.tensor(parameters[shared_rule_count:]).unflatten(0, (2, -1)),
    )


def get_initialisation_settings(settings: mtl.Descent) -> mtl.Descent:
    """Return settings for which a fit yields the initial network of `settings`."""
    return replace(settings, epochs=1, learning_rate=1e-12)


def build_scaled_dataset(preset: mtl.presets.Preset) -> ScaledDataset:
    """Scale the inputs by their range over both tasks, and the target by its range per task."""

    def encode_table(table: pl.DataFrame) -> np.ndarray:
        partitions = table.partition_by("turbine")
        values = np.array([rows.select(*preset.fit["features"], "power") for rows in partitions])
        speed, direction, other_columns = np.split(values, [1, 2], axis=-1)
        angle = np.radians(direction)
        return np.concatenate([speed, np.sin(angle), np.cos(angle), other_columns], axis=-1)

    train, test = encode_table(preset.train), encode_table(preset.test)
    minimum = np.tile(train.min((0, 1)), (2, 1, 1))
    maximum = np.tile(train.max((0, 1)), (2, 1, 1))
    minimum[:, 0, -1], maximum[:, 0, -1] = train[..., -1].min(1), train[..., -1].max(1)
    ranges = maximum - minimum
    train, test = (torch.tensor((values - minimum) / ranges).float() for values in (train, test))
    return ScaledDataset(
        train_x=train[..., :-1],
        train_y=train[..., -1],
        test_x=test[..., :-1],
        test_y=test[..., -1],
        target_ranges=ranges[:, 0, -1],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument(
        "--torch-epochs", type=int, help="run this many PyTorch epochs and extrapolate the time"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mtl.set_threads(1)
    preset = mtl.presets.load("wind-dswe", arguments.data)
    settings = mtl.Descent(**preset.descent)
    initial_rules = extract_rules(
        mtl.fit(preset.train, **preset.fit, method=get_initialisation_settings(settings))
    )
    dataset = build_scaled_dataset(preset)
    fit_durations: list[float] = []

    def run_timed_fit() -> mtl.Model:
        start_time = time.perf_counter()
        model = mtl.fit(preset.train, **preset.fit, method=settings)
        fit_durations.append(time.perf_counter() - start_time)
        return model

    for _ in range(3):
        run_timed_fit()
    torch_epoch_count = arguments.torch_epochs or settings.epochs
    start_time = time.perf_counter()
    rules = train_jgda(
        *initial_rules,
        dataset.train_x,
        dataset.train_y,
        replace(settings, epochs=torch_epoch_count),
    )
    torch_seconds = (time.perf_counter() - start_time) * settings.epochs / torch_epoch_count
    for _ in range(3):
        model = run_timed_fit()

    predictions = compute_predictions(rules.stack_per_task(), dataset.test_x).clamp(0, 1)
    scaled_rmse = (predictions - dataset.test_y).square().mean(1).sqrt().numpy()
    torch_rmse = scaled_rmse * dataset.target_ranges
    mtl_rmse, mtl_seconds = model.evaluate(preset.test)["rmse"].to_numpy(), median(fit_durations)
    print(f"{settings.epochs} epochs, batch size {settings.batch_size}, one thread")
    print(f"mtl    {mtl_seconds:7.3f} s  test RMSE {mtl_rmse.round(3)}")
    print(
        f"torch  {torch_seconds:7.3f} s  test RMSE {torch_rmse.round(3)} "
        f"after {torch_epoch_count} epochs"
    )
    print(f"ratio  {torch_seconds / mtl_seconds:7.0f}    (goal: 50)")


if __name__ == "__main__":
    main()
