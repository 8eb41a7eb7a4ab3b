"""Distributed fitting and prediction on a Ray Dataset."""

import os
from typing import Any, Unpack
from unittest import mock

from mtl.errors import MtlError, require_extra
from mtl.tabular.frames import ProgressCallback, Table
from mtl.tabular.model import Model, fit_training_set
from mtl.tabular.prediction import PredictOptions
from mtl.tabular.preprocessing import ColumnNames, RoleArguments, prepare_training_set
from mtl.tabular.schema import TrainerConfig, resolve_method

with require_extra("ray"):
    import ray
    from ray.data import Dataset

    from mtl.ray import shards
    from mtl.ray.prediction import append_predictions

__all__ = ["fit", "init", "predict"]


def init(**options: Any) -> None:
    """Start a local Ray cluster that uses only loopback, unless Ray is already connected.

    The dashboard and usage reporting are disabled. Call this before creating a Dataset, which would
    otherwise start Ray with its default settings. As with `ray.init`, an existing cluster is joined
    instead if `address` or `RAY_ADDRESS` names one, or `ray start` has started one.

    Args:
        **options: The keyword arguments of `ray.init`.

    Raises:
        ConnectionError: If Ray cannot connect to the existing cluster.

    Example:
        >>> import mtl
        >>> mtl.ray.init(num_cpus=4)  # doctest: +SKIP
    """
    if ray.is_initialized():
        return
    from ray._private import node, ray_constants, services

    requested_address: Any = options.get("address")
    address = requested_address or services.get_ray_address_from_environment(
        requested_address, None
    )
    if address not in (None, "local"):
        ray.init(**options)
        return
    environment = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        mock.patch.dict(os.environ, environment),
        # Otherwise Ray listens on the interface that routes to a public DNS server.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # The dashboard process queries cloud metadata servers. Ray starts it even with the
        # dashboard and usage reporting disabled, and has no option to prevent that.
        mock.patch.object(node.Node, "start_api_server"),
    ):
        # On a machine with TPUs, their detection would also query a metadata server.
        resources = {"TPU": 0} | (options.get("resources") or {})
        settings: dict[str, Any] = {"include_dashboard": False, **options, "resources": resources}
        ray.init(**settings)


def fit(
    dataset: Dataset,
    target: ColumnNames,
    *,
    method: str | TrainerConfig = "auto",
    seed: int = 0,
    progress: ProgressCallback | None = None,
    **column_arguments: Unpack[RoleArguments],
) -> Model:
    """Fit a model to a Ray Dataset, with the same arguments, validation and result as `mtl.fit`.

    The workers count, sample and accumulate the rows, so the dataset is executed at least three
    times.

    Args:
        dataset: The training rows. Every execution must produce the same rows, so call
            `materialize()` on a non-deterministic dataset.
        target: The name of the target column, or several names.
        method: The training method, as a name or as an `Auto` or `Descent`.
        seed: The random seed.
        progress: A callback that receives the completed fraction of the fit.
        **column_arguments: The column arguments of `mtl.fit`, such as `by`, `features` and `time`.

    Returns:
        The fitted model.

    Raises:
        MtlError: If `dataset` is not a Ray Dataset, is empty or cannot be read, or for any input
            that `mtl.fit` rejects.

    Example:
        >>> import mtl, ray
        >>> mtl.ray.init()  # doctest: +SKIP
        >>> history = ray.data.read_parquet("history/")  # doctest: +SKIP
        >>> model = mtl.ray.fit(history, "power", by="turbine", time="time")  # doctest: +SKIP
    """
    config = resolve_method(method)
    _check_dataset(dataset)
    init()
    schema = shards.get_empty_frame(dataset).schema
    while True:
        try:
            with shards.open_dataset(dataset, schema) as table:
                training_set = prepare_training_set(table, target, **column_arguments)
                training_set.emit_warnings()
                return fit_training_set(training_set, config, seed, progress)
        except shards.SchemaWidenedError as error:
            schema = error.schema


def predict(
    model: Model,
    dataset: Dataset,
    *,
    interval: float | None = None,
    **options: Unpack[PredictOptions],
) -> Dataset:
    """Append a model's predictions to the rows of a Ray Dataset, lazily.

    The result includes the input columns because Ray does not preserve row order. A model with
    `memory` first shuffles the rows by unit, and `neighbours=True` shuffles them by timestamp.

    Args:
        model: A fitted model.
        dataset: The rows to predict.
        interval: The coverage of the prediction intervals to add, such as 0.9.
        **options: The options of `Model.predict`.

    Returns:
        A lazy Dataset with every column of `dataset`, followed by those of `Model.predict`.

    Raises:
        MtlError: If an argument is invalid, or `dataset` lacks an input column or already has an
            output column. An error in the rows, such as an unknown unit, is raised when the result
            is executed.

    Example:
        >>> import mtl, ray
        >>> model = mtl.load("farm.mtl")  # doctest: +SKIP
        >>> mtl.ray.init()  # doctest: +SKIP
        >>> rows = ray.data.read_parquet("history/")  # doctest: +SKIP
        >>> mtl.ray.predict(model, rows, interval=0.9).write_parquet("scored/")  # doctest: +SKIP
    """
    if not isinstance(model, Model):
        raise MtlError(
            f"model must be an mtl.Model, got {type(model).__name__}. Pass the model before the "
            "dataset"
        )
    predictor = model.get_predictor(interval, **options)
    _check_dataset(dataset)
    init()
    empty_frame = shards.get_empty_frame(dataset)
    if collisions := [name for name in predictor.output_columns if name in empty_frame.columns]:
        raise MtlError(
            f'dataset already has a column "{collisions[0]}", which is the name of an output '
            "column. Rename or drop it"
        )
    # Report a missing input column immediately, instead of when the result is executed.
    predictor.resolve_input_columns(Table(empty_frame.lazy(), shards.TABLE_NAME))
    dataset = Dataset.copy(dataset, _deep_copy=True)
    # Without this, Ray wraps the MtlError of an unknown unit in one of its exception types.
    dataset.context.raise_original_map_exception = True
    return append_predictions(dataset, predictor)


def _check_dataset(dataset: object) -> None:
    if not isinstance(dataset, Dataset):
        raise MtlError(
            f"dataset must be a Ray Dataset, got {type(dataset).__name__}. For a table of any size "
            "on one machine, use mtl.fit or Model.predict"
        )
