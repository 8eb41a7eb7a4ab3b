"""Prediction on a Ray Dataset.

If a prediction depends on other rows, the dataset is first shuffled so that they share a partition:
by unit for EWMA features, and by timestamp for the neighbour correction.
"""

from collections.abc import Iterator
from copy import replace
from functools import partial

import polars as pl
import pyarrow as pa
from ray.data import Dataset

from mtl.ray import shards
from mtl.tabular.frames import Table, partition_by_hash, to_labels
from mtl.tabular.prediction import Predictor
from mtl.tabular.preprocessing import (
    get_time_columns,
    materialize_time_features,
    parse_timestamps,
    to_rowwise_model,
)
from mtl.tabular.schema import FittedModel

# A worker holds one hash partition of the units or timestamps in memory at a time.
_PARTITION_COUNT = 256


def append_predictions(dataset: Dataset, predictor: Predictor) -> Dataset:
    """Return `dataset` with the output columns of `predictor` appended."""
    model = predictor.time_dependent_model
    predict_partition = partial(_predict_partition, predictor, ())
    if model is None or not (model.schema.roles.memory or predictor.mode.correction):
        result: Dataset = dataset.map_batches(
            partial(predict_partition, 0), batch_size=None, batch_format="pyarrow"
        )
        return result
    partition_by_unit = partial(_partition_by_unit, model)
    if not predictor.mode.correction:
        return shards.map_partitions(dataset, partition_by_unit, predict_partition)
    if model.schema.roles.memory:
        # The EWMAs need a unit's rows together, so they are computed before the shuffle by time.
        dataset = shards.map_partitions(
            dataset, partition_by_unit, partial(_append_time_features, model)
        )
        temporary_columns = tuple(feature.name for feature in model.schema.time_features)
        model = to_rowwise_model(model)
        predictor = replace(predictor, adapter=model.adapter, time_dependent_model=model)
        predict_partition = partial(_predict_partition, predictor, temporary_columns)
    return shards.map_partitions(dataset, partial(_partition_by_time, model), predict_partition)


def _to_local_table(block: pa.Table) -> Table:
    return Table(shards.to_polars(block).lazy(), shards.TABLE_NAME)


def _predict_partition(
    predictor: Predictor, temporary_columns: tuple[str, ...], _partition_index: int, block: pa.Table
) -> pa.Table:
    """Append the predictions to `block`, and drop its `temporary_columns`."""
    shards.limit_threads_to_task_cpus()
    input_columns = predictor.resolve_input_columns(_to_local_table(block.slice(0, 0)))
    inputs = shards.to_polars(block.select(list(dict.fromkeys(input_columns))))
    for column in predictor.predict_columns(list(map(inputs.get_column, input_columns))):
        block = block.append_column(column.name, column.to_arrow())
    return block.drop_columns(list(temporary_columns))


def _append_time_features(model: FittedModel, _partition_index: int, block: pa.Table) -> pa.Table:
    shards.limit_threads_to_task_cpus()
    _, table = materialize_time_features(model, _to_local_table(block))
    rows = table.collect()
    for feature in model.schema.time_features:
        column = rows.get_column(feature.name)
        if feature.levels is not None:
            column = column.cast(pl.String)
        block = block.append_column(feature.name, column.to_arrow())
    return block


def _partition_by_unit(model: FittedModel, block: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    table = _to_local_table(block)
    if model.schema.by is None:
        return iter([(0, block)])
    unit_column = table.find_column(model.schema.by)
    labels = table.select(to_labels(unit_column, table.dtypes[unit_column])).to_series()
    return _partition_by_key(block, labels)


def _partition_by_time(model: FittedModel, block: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    rows, roles = shards.to_polars(block), model.schema.roles
    time_columns = get_time_columns(Table(rows.lazy(), shards.TABLE_NAME), roles)
    timestamps = parse_timestamps(list(map(rows.get_column, time_columns)), roles)
    return _partition_by_key(block, pl.Series(timestamps.absolute))


def _partition_by_key(block: pa.Table, keys: pl.Series) -> Iterator[tuple[int, pa.Table]]:
    """Yield the index and the rows of each non-empty hash partition of `keys`."""
    indexed_keys = keys.to_frame("key").with_row_index("row")
    for partition_index, partition in partition_by_hash(indexed_keys, "key", _PARTITION_COUNT):
        yield partition_index, block.take(partition["row"].to_arrow())
