"""Gradient surgery on NumPy arrays: combine the gradients of several tasks into one update."""

import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mtl import _native
from mtl.argument_validation import check_integer
from mtl.errors import MtlError

__all__ = ["METHODS", "Combiner"]

METHODS = tuple(_native.list_surgery_methods())
"""The names of the surgery methods."""

# The allocator's free lists already reuse buffers below this size.
_MIN_POOLED_BYTES = 1 << 22


class Combiner:
    """A gradient surgery method with its state between steps.

    Args:
        method: One of `METHODS`.
        seed: The seed of the random order in which `pcgrad` and `gradvac` visit the tasks.
        task_weights: One non-negative weight per task. The default is 1 for `sum`, `pcgrad`,
            `gradvac`, `gradnorm`, `config`, `nash`, `db-mtl` and `uncertainty`, and 1 divided by
            the number of tasks for the other methods.

    Raises:
        MtlError: If `method` is unknown, `seed` is not an integer from 0 to 2**64 - 1, or
            `task_weights` has a value outside [0, 1e50] or no positive value.

    Example:
        >>> from mtl.surgery import Combiner
        >>> Combiner("pcgrad")([[1.0, 0.0], [-1.0, 1.0]]).round(3).tolist()
        [0.5, 1.5]
    """

    def __init__(
        self, method: str = "jgda", seed: int = 0, *, task_weights: ArrayLike | None = None
    ) -> None:
        if not isinstance(method, str):
            raise MtlError(f"method must be one of {', '.join(METHODS)}, got {method!r}")
        seed = check_integer("seed", seed, 0, 2**64 - 1)
        self._native_combiner: _native.Combiner = _native.Combiner(method, seed)
        self._method: str = method
        self._buffer_pool: deque[memoryview] = deque(maxlen=1)
        self._task_weights: list[float] | None = parse_task_values("task_weights", task_weights)
        if self._task_weights is not None:
            # A step with zero gradients validates the weights without changing the state.
            task_count = len(self._task_weights)
            self.weights(np.zeros((task_count, task_count)))
            if not any(self._task_weights):
                raise MtlError(
                    f"task_weights must have at least one positive value, got {self._task_weights}"
                )

    @property
    def method(self) -> str:
        """The name of the method."""
        return self._method

    @property
    def compares_gradients(self) -> bool:
        """False if the weights depend only on the losses and on which gradients are zero."""
        return self._native_combiner.compares_gradients()

    def __call__(
        self, gradients: ArrayLike, losses: ArrayLike | None = None
    ) -> NDArray[np.floating[Any]]:
        """Run one step, and return the combined gradient.

        Args:
            gradients: The task gradients, with shape (tasks, parameters). A task whose gradient is
                zero is excluded.
            losses: One non-negative loss per task. Required by `gradnorm`, `db-mtl`, `famo` and
                `uncertainty`.

        Returns:
            The update, with shape (parameters,). Its dtype is float32 for float32 gradients, and
            float64 otherwise.

        Raises:
            MtlError: If `gradients` is not a finite real matrix, required `losses` are missing or
                invalid, or the number of tasks differs from that of `task_weights`, `losses` or the
                method's state. The state is then unchanged.

        Example:
            >>> from mtl.surgery import Combiner
            >>> Combiner("gradnorm")([[1.0, 0.0], [0.0, 2.0]], losses=[0.5, 0.3]).tolist()
            [1.0, 2.0]
        """
        matrix = _to_real_array("gradients", gradients)
        if matrix.ndim != 2 or len(matrix) == 0:
            raise MtlError(
                "gradients must have shape (tasks, parameters) with at least one task, got "
                f"{matrix.shape}. Flatten each task's gradient into one row"
            )
        dtype = np.float32 if matrix.dtype.type is np.float32 else np.float64
        matrix = np.require(matrix, dtype, ["C", "A"])
        update = self._allocate_output(matrix.shape[1], matrix.dtype)
        loss_values = parse_task_values("losses", losses)
        self._native_combiner.combine_gradients(matrix, update, self._task_weights, loss_values)
        return update

    def weights(self, gram: ArrayLike, losses: ArrayLike | None = None) -> NDArray[np.float64]:
        """Run one step on the Gram matrix of the gradients, and return their weights.

        Args:
            gram: `gradients @ gradients.T`, with shape (tasks, tasks).
            losses: One non-negative loss per task. Required by `gradnorm`, `db-mtl`, `famo` and
                `uncertainty`.

        Returns:
            One weight per task. The update is `weights @ gradients`.

        Raises:
            MtlError: If `gram` is not a finite square matrix, required `losses` are missing or
                invalid, or the number of tasks differs from that of `task_weights`, `losses` or the
                method's state. The state is then unchanged.

        Example:
            >>> from mtl.surgery import Combiner
            >>> Combiner("pcgrad").weights([[1.0, -1.0], [-1.0, 2.0]]).round(3).tolist()
            [2.0, 1.5]
        """
        matrix = np.require(_to_real_array("gram", gram), np.float64, "A")
        if matrix.ndim != 2:
            raise MtlError(f"gram must have shape (tasks, tasks), got {matrix.shape}")
        loss_values = parse_task_values("losses", losses)
        return np.array(
            self._native_combiner.compute_weights(matrix, self._task_weights, loss_values)
        )

    def after_step(self, losses: ArrayLike) -> None:
        """Update `famo` from the losses on the last step's batch after that step.

        Without this call, `famo` uses the losses of the next step. Other methods ignore the call.

        Args:
            losses: One loss per task. A task whose loss is zero or not finite is excluded.

        Raises:
            MtlError: If the number of losses differs from the number of tasks in the method's
                state, or `famo` receives a negative loss.

        Example:
            >>> from mtl.surgery import Combiner
            >>> combiner = Combiner("famo")
            >>> update = combiner([[1.0, 0.0], [0.0, 1.0]], losses=[2.0, 1.0])
            >>> combiner.after_step([1.5, 0.9])
        """
        self._native_combiner.record_losses_after_step(parse_task_values("losses", losses) or [])

    def state_dict(self) -> dict[str, Any]:
        """Return the state that later steps depend on.

        Returns:
            A dict of strings, numbers and lists for `load_state_dict`.

        Example:
            >>> from mtl.surgery import Combiner
            >>> Combiner("pcgrad", seed=7).state_dict()
            {'method': 'pcgrad', 'seed': 7, 'steps': 0, 'memory': []}
        """
        return {"method": self._method, **self._native_combiner.get_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a saved state.

        Args:
            state: The result of `state_dict` on a combiner with the same method.

        Raises:
            MtlError: If `state` is malformed or was saved by another method.

        Example:
            >>> from mtl.surgery import Combiner
            >>> combiner = Combiner("pcgrad")
            >>> combiner.load_state_dict(Combiner("pcgrad", seed=7).state_dict())
            >>> combiner
            Combiner('pcgrad', seed=7)
        """
        try:
            if state["method"] != self._method:
                raise MtlError(
                    f"state was saved by method {state['method']!r}, expected {self._method!r}. "
                    "Use the same method, or start without the state"
                )
            self._native_combiner.load_state(state["seed"], state["steps"], state["memory"])
        except (KeyError, TypeError, OverflowError) as error:
            raise MtlError(
                f"state is not a valid surgery state ({error!r}). Pass the result of state_dict()"
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        return {**self.state_dict(), "task_weights": self._task_weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Combiner.__init__(self, state["method"], task_weights=state["task_weights"])
        self.load_state_dict(state)

    def __repr__(self) -> str:
        seed = self._native_combiner.get_state()["seed"]
        suffix = "" if self._task_weights is None else f", task_weights={self._task_weights}"
        return f"Combiner({self._method!r}, seed={seed}{suffix})"

    def _allocate_output(self, length: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return an uninitialised array, reusing the buffer of a garbage-collected earlier output.

        The page faults of a new large buffer can take longer than the step that fills it.
        """
        byte_count = length * dtype.itemsize
        if byte_count < _MIN_POOLED_BYTES:
            return np.empty(length, dtype)
        try:
            buffer = self._buffer_pool.pop()
        except IndexError:
            buffer = None
        if buffer is None or buffer.nbytes != byte_count:
            buffer = np.empty(length, dtype).data
        # The base of `output` is not an array, so every view of `output` references `output` itself
        # and delays the finalizer.
        output = np.frombuffer(buffer, dtype)
        weakref.finalize(output, self._buffer_pool.append, buffer)
        return output


def parse_task_values(name: str, values: ArrayLike | None) -> list[float] | None:
    """Convert the argument `name`, which has one number per task, to a list of floats."""
    if values is None:
        return None
    array = _to_real_array(name, values)
    if array.ndim != 1:
        raise MtlError(f"{name} must have one number per task, got shape {array.shape}")
    return [float(value) for value in array.tolist()]


def _to_real_array(name: str, values: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MtlError(f"{name} cannot be converted to a numeric array: {error}") from error
    if array.dtype.kind not in "fiub":
        raise MtlError(
            f"{name} must contain only real numbers, got a {type(values).__name__} with dtype "
            f"{array.dtype.name}. Pass a list or an array of floats"
        )
    return array
