"""Training checkpoints, from which a repeated call to `fit` resumes."""

import contextlib
import hashlib
import shutil
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from mtl import model_file
from mtl.atomic_write import PathLike, check_writable
from mtl.errors import MtlError, MtlWarning
from mtl.torch import Surgery
from mtl.vision import storage

# Checkpoints are spaced so that writing takes at most about this fraction of the training time.
_MAX_WRITE_TIME_FRACTION = 0.1
_ADAM_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")
_SURGERY_PREFIX = "surgery."


class Checkpoint:
    """The file that holds the state of one fit at the end of an epoch."""

    def __init__(self, path: Path) -> None:
        check_writable(path)
        self.path = path
        self._next_write_time = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_write_time

    def save_state(
        self,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        surgery: Surgery | None,
        loss_history: storage.LossHistory,
    ) -> None:
        start_time = time.monotonic()
        tensors = _get_mutable_state(network)
        for index, adam_state in optimizer.state_dict()["state"].items():
            tensors |= {f"adam.{index}.{key}": adam_state[key] for key in _ADAM_STATE_KEYS}
        surgery_state = surgery.state_dict() if surgery else {}
        averages = surgery_state.pop("averages", {})
        tensors |= {_SURGERY_PREFIX + key: average for key, average in averages.items()}
        header = {"history": loss_history, "surgery": surgery_state}
        model_file.write_model_file(
            self.path, "vision", storage.FORMAT_VERSION, header, storage.to_arrays(tensors)
        )
        write_seconds = time.monotonic() - start_time
        self._next_write_time = start_time + write_seconds / _MAX_WRITE_TIME_FRACTION

    def restore_state(
        self, network: nn.Module, optimizer: torch.optim.Optimizer, surgery: Surgery | None
    ) -> storage.LossHistory:
        """Load the saved state, if the file exists, and return the losses of completed epochs."""
        if not self.path.exists():
            return []
        try:
            header, arrays = model_file.read_model_file(self.path, "vision", storage.FORMAT_VERSION)
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
            network_state = {key: tensors[key] for key in _get_mutable_state(network)}
            network.load_state_dict(network_state, strict=False)
            _restore_optimizer(optimizer, tensors)
            if surgery:
                averages = {
                    name.removeprefix(_SURGERY_PREFIX): tensor
                    for name, tensor in tensors.items()
                    if name.startswith(_SURGERY_PREFIX)
                }
                surgery.load_state_dict(header["surgery"] | {"averages": averages})
            loss_history = [[*map(float, epoch_losses)] for epoch_losses in header["history"]]
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise MtlError(
                f"checkpoint {self.path} is corrupt. Delete it to restart training"
            ) from error
        warnings.warn(
            f"resuming after epoch {len(loss_history)}, from {self.path}", MtlWarning, stacklevel=2
        )
        return loss_history


class Checkpoints:
    """A directory of checkpoints, each named by a digest of the data and settings of its fit.

    Used as a context manager, it deletes the checkpoints that it opened if the block exits without
    an exception.

    Args:
        folder: The directory. The first fit creates it, and raises MtlError if it cannot.

    Example:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> import mtl
        >>> for colour in ("blue", "red"):
        ...     Image.new("RGB", (32, 32), colour).save(f"{colour}.png")
        >>> tasks = {"colour": {"blue": "blue.png", "red": "red.png"}}
        >>> with mtl.vision.Checkpoints("checkpoints") as checkpoints:
        ...     model = mtl.vision.fit(tasks, backbone="resnet18", checkpoints=checkpoints)
        >>> Path("checkpoints").exists()
        False
    """

    def __init__(self, folder: PathLike) -> None:
        self.directory = Path(folder)
        self._run_directories: list[Path] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not self._run_directories:
            return
        if error_type is None:
            for run_directory in self._run_directories:
                shutil.rmtree(run_directory, ignore_errors=True)
        for directory in (*self._run_directories, self.directory):
            with contextlib.suppress(OSError):
                directory.rmdir()

    def open_checkpoint(self, description: str, tensors: Iterable[Tensor]) -> Checkpoint:
        """Return the checkpoint of the fit that `description` and `tensors` identify."""
        digest = hashlib.sha256(description.encode(errors="backslashreplace"))
        for tensor in tensors:
            digest.update(tensor.cpu().contiguous().numpy().data)
        run_directory = self.directory / digest.hexdigest()[:20]
        try:
            run_directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise MtlError(
                f"cannot write checkpoints in {self.directory}: {error.strerror}. "
                "Choose another directory for checkpoints"
            ) from error
        self._run_directories.append(run_directory)
        return Checkpoint(run_directory / "checkpoint.safetensors")


def _get_mutable_state(network: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `network` without the frozen auxiliary network."""
    return {
        name: tensor
        for name, tensor in network.state_dict().items()
        if not name.startswith("auxiliary.")
    }


def _restore_optimizer(optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    state_dict = optimizer.state_dict()
    for index, parameter in enumerate(optimizer.param_groups[0]["params"]):
        if f"adam.{index}.step" in tensors:
            step, *moments = (tensors[f"adam.{index}.{key}"] for key in _ADAM_STATE_KEYS)
            # Fused Adam requires the moments to have the memory format of their parameter.
            moments = [torch.empty_like(parameter).copy_(moment) for moment in moments]
            state_dict["state"][index] = dict(zip(_ADAM_STATE_KEYS, (step, *moments), strict=True))
    optimizer.load_state_dict(state_dict)
