"""The training loop that all methods share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mtl.errors import MtlError
from mtl.torch import Surgery
from mtl.vision.checkpoints import Checkpoint
from mtl.vision.devices import get_half_dtype, use_full_precision, use_mixed_precision
from mtl.vision.methods.network import LabelledInputs, Network, TrainingSchedule
from mtl.vision.progress import ProgressReporter
from mtl.vision.settings import Settings
from mtl.vision.storage import LossHistory

_ENCODING_BATCH_SIZE = 32


def train_network(
    network: Network,
    image_datasets: Sequence[LabelledInputs],
    settings: Settings,
    checkpoint: Checkpoint | None,
    progress: ProgressReporter,
) -> LossHistory:
    """Train `network` in place, and return the mean loss of each task in each epoch."""
    max_image_count = max(len(dataset.labels) for dataset in image_datasets)
    schedule = _resolve_schedule(network.default_schedule, settings, max_image_count)
    runner = _StepRunner(network, settings)
    datasets = _encode_datasets(network, image_datasets, progress)
    steps_per_epoch = math.ceil(max_image_count / schedule.batch_size)
    total_step_count = schedule.epoch_count * steps_per_epoch

    def run_phase(activity: str, epoch_fraction: float) -> None:
        phase_runner = _StepRunner(network, replace(settings, surgery=None))
        step_count = math.ceil(epoch_fraction * schedule.epoch_count) * steps_per_epoch
        phase_batches = _iterate_batches(datasets, schedule.batch_size, step_count, network.device)
        for step_index, batches in enumerate(phase_batches):
            phase_runner.run_step(batches, schedule.learning_rate)
            progress(activity, step_index + 1, step_count)

    network.train()
    loss_history = (
        checkpoint.restore_state(network, runner.optimizer, runner.surgery) if checkpoint else []
    )
    if not loss_history:
        network.prepare_training(datasets, run_phase)

    for epoch_index in range(len(loss_history), schedule.epoch_count):
        # With one seed per epoch, a resumed run makes the same draws as an uninterrupted run.
        seed_stream(settings.seed, epoch_index + 1)
        loss_sums = torch.zeros(len(datasets), device=network.device)
        epoch_batches = _iterate_batches(
            datasets, schedule.batch_size, steps_per_epoch, network.device
        )
        for step_index, batches in enumerate(epoch_batches, epoch_index * steps_per_epoch):
            learning_rate = compute_learning_rate(schedule, step_index, steps_per_epoch)
            loss_sums += runner.run_step(batches, learning_rate)
            progress("training", step_index + 1, total_step_count)
        _check_finite([loss_sums], epoch_index + 1)
        loss_history.append((loss_sums / steps_per_epoch).tolist())
        if checkpoint and (checkpoint.is_due() or len(loss_history) == schedule.epoch_count):
            checkpoint.save_state(network, runner.optimizer, runner.surgery, loss_history)

    network.eval()
    _check_finite(list(network.parameters()), schedule.epoch_count)
    seed_stream(settings.seed, schedule.epoch_count + 1)
    with torch.no_grad():
        network.finalize_training(datasets)
    return loss_history


def seed_stream(seed: int, stream_index: int) -> None:
    """Seed torch with the independent random stream `stream_index` derived from `seed`."""
    torch.manual_seed(int(np.random.SeedSequence([seed, stream_index]).generate_state(1)[0]))


def _iterate_batches(
    datasets: Sequence[LabelledInputs], batch_size: int, step_count: int, device: torch.device
) -> Iterator[list[LabelledInputs]]:
    """Yield one batch per task for each of `step_count` steps."""
    task_indices = [
        sample_batch_indices(len(dataset.labels), batch_size, step_count) for dataset in datasets
    ]
    for step_index in range(step_count):
        yield [
            LabelledInputs(*(tensor[batch_indices[step_index]].to(device) for tensor in dataset))
            for dataset, batch_indices in zip(datasets, task_indices, strict=True)
        ]


def sample_batch_indices(row_count: int, batch_size: int, step_count: int) -> Tensor:
    """Return the row indices of one task for each step, reshuffled after each pass over the rows.

    Every row is used once before any row is reused, and no batch contains a duplicate.
    """
    batch_size = min(batch_size, row_count)
    steps_per_permutation = math.ceil(row_count / batch_size)
    wrapped_indices = torch.arange(steps_per_permutation * batch_size) % row_count
    permutation_count = math.ceil(step_count / steps_per_permutation)
    permutations = [torch.randperm(row_count)[wrapped_indices] for _ in range(permutation_count)]
    return torch.cat(permutations).view(-1, batch_size)[:step_count]


def compute_learning_rate(
    schedule: TrainingSchedule, step_index: int, steps_per_epoch: int
) -> float:
    """Return the learning rate at `step_index`, which counts from the start of training."""
    if schedule.halving_epochs is None:
        return schedule.learning_rate * (1 - step_index / (schedule.epoch_count * steps_per_epoch))
    halving_count = step_index // (schedule.halving_epochs * steps_per_epoch)
    return schedule.learning_rate * 0.5**halving_count


class _StepRunner:
    """Runs Adam steps, with loss scaling and gradient surgery where they apply."""

    def __init__(self, network: Network, settings: Settings) -> None:
        self.network = network
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(parameters, fused=True)
        self.surgery: Surgery | None = None
        if settings.surgery is not None:
            shared_parameters = network.get_shared_parameters()
            self.surgery = Surgery(
                settings.surgery, shared_parameters, seed=settings.seed, distributed=False
            )
        self.scaler = torch.GradScaler(enabled=get_half_dtype(network.device) is torch.float16)

    def run_step(self, batches: Sequence[LabelledInputs], learning_rate: float) -> Tensor:
        """Update the parameters once, and return the losses before the update."""
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.zero_grad()
        losses = self.network.compute_step_losses(batches)
        if self.surgery is None:
            torch.autograd.backward([self.scaler.scale(loss) for loss in losses])
        else:
            self.surgery.backward(losses, scaler=self.scaler)
        if (penalty := self.network.compute_penalty()) is not None:
            torch.autograd.backward(self.scaler.scale(penalty))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return torch.stack(losses).detach()


def _resolve_schedule(
    defaults: TrainingSchedule, settings: Settings, max_image_count: int
) -> TrainingSchedule:
    """Override `defaults` with the values in `settings` that are not None."""
    batch_size = settings.batch_size or defaults.batch_size
    min_epoch_count = math.ceil(defaults.min_step_count / math.ceil(max_image_count / batch_size))
    return replace(
        defaults,
        epoch_count=settings.epochs or max(defaults.epoch_count, min_epoch_count),
        batch_size=batch_size,
        learning_rate=float(settings.learning_rate or defaults.learning_rate),
    )


@torch.no_grad()
def _encode_datasets(
    network: Network, image_datasets: Sequence[LabelledInputs], progress: ProgressReporter
) -> list[LabelledInputs]:
    """Encode all images into host memory, which is usually larger than GPU memory."""
    datasets, encoded_count = [], 0
    # Half precision loses the differences between near-identical images, so a CPU uses float32.
    use_precision = use_mixed_precision if network.device.type == "cuda" else use_full_precision
    for pixels, labels in image_datasets:
        encoded_batches = []
        for batch in torch.split(pixels, _ENCODING_BATCH_SIZE):
            with use_precision(network.device):
                encoded_batches.append(network.encode_images(batch.to(network.device)).cpu())
            encoded_count += len(batch)
            progress("preparing images", encoded_count, network.training_image_count)
        datasets.append(LabelledInputs(torch.cat(encoded_batches), labels))
    return datasets


def _check_finite(tensors: Sequence[Tensor], epoch_number: int) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise MtlError(
            f"training diverged to NaN or infinity in epoch {epoch_number}. Lower learning_rate"
        )
