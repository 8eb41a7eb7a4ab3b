"""A Ray Dataset as a `Table` whose queries can run on each shard.

The table's LazyFrame scans the reader that is registered under its key in the current process: the
entire dataset on the driver, and one shard on a worker. The queries that validate, sample and
accumulate a local table can therefore be sent to the workers unchanged.
"""

import math
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import replace
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple, override

import polars as pl
import pyarrow as pa
import ray
from polars.io.plugins import register_io_source
from ray.data import Dataset
from ray.data.context import ShuffleStrategy
from ray.data.expressions import monotonically_increasing_id

from mtl import _native
from mtl.errors import MtlError
from mtl.tabular.frames import (
    ROW_INDEX_COLUMN,
    Accumulator,
    ProgressCallback,
    Table,
    allow_unknown_time_zones,
    describe_error,
    normalize_time_zones,
    partition_by_hash,
    translate_read_errors,
)

TABLE_NAME = "the dataset"
"""The name of a dataset in messages."""

_ROW_ID_COLUMN = "__mtl_start"
# An accumulator's state can be as large as a million rows, so a task amortises it over batches.
_MAX_BATCHES_PER_TASK = 64
# Workers merge `_MERGE_FAN_IN` states at a time, until at most `_MAX_DRIVER_STATES` remain.
_MERGE_FAN_IN = 4
_MAX_DRIVER_STATES = 16

type _Reader = Callable[[list[str], int | None], Iterable[pl.DataFrame]]
"""A function from column names and an optional row limit to batches of rows."""

_READERS: dict[str, _Reader] = {}


class SchemaWidenedError(Exception):
    """A shard needs wider types than assumed, such as floats in a CSV column of integers."""

    def __init__(self, schema: pl.Schema) -> None:
        super().__init__(schema)
        self.schema = schema


class _ShardState(NamedTuple):
    """The result of `Accumulator.get_state` on a worker, and the number of rows that it covers."""

    state: Any
    row_count: int


def to_polars(block: pa.Table) -> pl.DataFrame:
    """Convert a block of a dataset to a DataFrame, with time zones that Polars supports."""
    with translate_read_errors(TABLE_NAME), allow_unknown_time_zones():
        frame = pl.DataFrame(block)
        conversions = normalize_time_zones(frame.schema)
        return frame.with_columns(conversions) if conversions else frame


def get_empty_frame(dataset: Dataset) -> pl.DataFrame:
    """Return a DataFrame with no rows and the columns of the first block of `dataset`."""
    schema = dataset.schema(fetch_if_missing=False)
    if schema is not None and isinstance(schema.base_schema, pa.Schema) and schema.names:
        return to_polars(schema.base_schema.empty_table())
    for block in _iter_blocks(_copy_with_ordered_execution(dataset).limit(1)):
        return to_polars(block).clear()
    raise MtlError(f"{TABLE_NAME} has no rows, expected at least 1")


def limit_threads_to_task_cpus() -> None:
    """Set the native thread count to the number of CPUs that Ray assigned to the current task."""
    context: Any = ray.get_runtime_context()
    thread_count = max(math.ceil(context.get_assigned_resources().get("CPU", 1)), 1)
    if _native.threads() != thread_count:
        _native.set_threads(thread_count)


@contextmanager
def open_dataset(dataset: Dataset, schema: pl.Schema) -> Iterator[Table]:
    """Yield `dataset` as a table that distributes its queries over the cluster."""
    reader_key = uuid.uuid4().hex
    table = _ShardedTable(
        _create_lazy_scan(reader_key, schema),
        TABLE_NAME,
        dataset=_copy_with_ordered_execution(dataset),
        reader_key=reader_key,
    )
    with _register_reader(reader_key, table.read_columns):
        yield table


@dataclass(frozen=True, eq=False, kw_only=True)
class _ShardedTable(Table):
    dataset: Dataset = field(repr=False)
    reader_key: str
    is_sequential: ClassVar[bool] = False

    def read_columns(self, names: list[str], row_limit: int | None) -> Iterator[pl.DataFrame]:
        """Stream the columns `names` through the driver."""
        dataset = self.dataset.select_columns(names)
        if row_limit is not None:
            dataset = dataset.limit(row_limit)
        return map(to_polars, _iter_blocks(dataset))

    @override
    def suggest_remedy(self, name: str) -> str:
        return ""

    @override
    def with_row_index(self) -> Table:
        # Ray's row ids differ between executions, so the result must be materialised.
        dataset = _copy_with_ordered_execution(
            self.dataset.with_column(ROW_INDEX_COLUMN, monotonically_increasing_id()).materialize()
        )
        schema = pl.Schema({**self.dtypes, ROW_INDEX_COLUMN: pl.Int64()})
        table = replace(self, frame=_create_lazy_scan(self.reader_key, schema), dataset=dataset)
        _READERS[self.reader_key] = table.read_columns
        return table

    @override
    def collect_shards(self, query: pl.LazyFrame) -> pl.DataFrame:
        query_shard = partial(_query_shard, self.reader_key, query)
        results = _iter_results(_map_batches(self._project_dataset(query), query_shard, None))
        return pl.concat([pl.DataFrame(schema=query.collect_schema()), *results])

    @override
    def accumulate[A: Accumulator](
        self,
        create_accumulator: Callable[[], A],
        batch_size: int,
        row_count: int,
        progress: ProgressCallback,
    ) -> A:
        cpu_count = max(_get_cluster_cpu_count(), 1)
        rows_per_task = min(
            max(row_count // (2 * cpu_count), batch_size), _MAX_BATCHES_PER_TASK * batch_size
        )
        dataset = self._project_dataset(self.frame).with_column(
            _ROW_ID_COLUMN, monotonically_increasing_id()
        )
        accumulate_shard = partial(
            _accumulate_shard, self.reader_key, self.frame, create_accumulator, batch_size
        )
        states = _map_batches(dataset, accumulate_shard, rows_per_task)
        return _reduce_states(
            states, row_count / rows_per_task, create_accumulator, row_count, progress
        )

    @override
    def accumulate_groups[A: Accumulator](
        self,
        create_accumulator: Callable[[], A],
        key_column: str | None,
        partition_count: int,
        row_count: int,
        progress: ProgressCallback,
    ) -> A:
        partition_count = max(partition_count, 2 * _get_cluster_cpu_count())
        states = map_partitions(
            self._project_dataset(self.frame),
            partial(_partition_shard, self.reader_key, self.frame, key_column, partition_count),
            _wrap_as_task(partial(_accumulate_partition, create_accumulator)),
        )
        return _reduce_states(states, partition_count, create_accumulator, row_count, progress)

    def _project_dataset(self, query: pl.LazyFrame) -> Dataset:
        """Return the dataset with only the columns that a dry run of `query` requests."""
        requested_columns: list[str] = []

        def record_columns(names: list[str], _row_limit: int | None) -> list[pl.DataFrame]:
            requested_columns.extend(names)
            return []

        with _register_reader(self.reader_key, record_columns):
            self.collect(query)
        return self.dataset.select_columns(list(dict.fromkeys(requested_columns)))


def _get_cluster_cpu_count() -> int:
    return int(ray.cluster_resources().get("CPU", 1))


def _reduce_states[A: Accumulator](
    states: Dataset,
    state_count: float,
    create_accumulator: Callable[[], A],
    total_row_count: int,
    progress: ProgressCallback,
) -> A:
    """Merge about `state_count` pickled `_ShardState`s into one accumulator, by tree reduction."""
    cpus_per_task = 1.0
    while state_count > _MAX_DRIVER_STATES:
        state_count /= _MERGE_FAN_IN
        # Ray fuses consecutive stages with equal resource requests, which would leave each merge
        # task with a single state.
        cpus_per_task *= 0.9
        merge_states = partial(_merge_states, create_accumulator)
        states = _map_batches(states, merge_states, _MERGE_FAN_IN, cpus_per_task)
    accumulator, merged_row_count = create_accumulator(), 0
    for shard_state in _iter_results(states):
        accumulator.merge(shard_state.state)
        merged_row_count += shard_state.row_count
        progress(merged_row_count / total_row_count)
    return accumulator


def map_partitions[Frame: (pa.Table, pl.DataFrame)](
    dataset: Dataset,
    partition_block: Callable[[pa.Table], Iterable[tuple[int, Frame]]],
    process_partition: Callable[[int, Frame], pa.Table],
) -> Dataset:
    """Shuffle `dataset` into partitions, and return the results of `process_partition` on each.

    Args:
        dataset: The rows to shuffle.
        partition_block: Splits a block into pairs of a partition index and its rows.
        process_partition: Receives a partition index and that partition's rows from all blocks.
    """

    def pack_partitions(block: pa.Table) -> pa.Table:
        partitions = list(partition_block(block)) if block.num_rows else []
        indices = pa.array([index for index, _ in partitions], pa.int64())
        payloads = pa.array([pickle.dumps(rows) for _, rows in partitions], pa.large_binary())
        return pa.table({"partition": indices, "payload": payloads})

    def unpack_and_process(packed_partition: pa.Table) -> pa.Table:
        index = packed_partition["partition"][0].as_py()
        frames = list(_unpickle_payloads(packed_partition))
        if isinstance(frames[0], pl.DataFrame):
            return process_partition(index, pl.concat(frames))
        return process_partition(index, pa.concat_tables(frames, promote_options="permissive"))

    packed = dataset.map_batches(pack_partitions, batch_size=None, batch_format="pyarrow")
    # The default shuffle reserves actors, which leave a small cluster no CPUs for its tasks.
    packed.context.shuffle_strategy = ShuffleStrategy.SORT_SHUFFLE_PULL_BASED
    return packed.groupby("partition").map_groups(unpack_and_process, batch_format="pyarrow")


def _copy_with_ordered_execution(dataset: Dataset) -> Dataset:
    """Return a copy that preserves row order and has no progress bars. `dataset` is unchanged."""
    dataset_copy: Dataset = Dataset.copy(dataset, _deep_copy=True)
    dataset_copy.context.execution_options.preserve_order = True
    dataset_copy.context.enable_progress_bars = False
    return dataset_copy


@contextmanager
def _register_reader(reader_key: str, reader: _Reader) -> Iterator[None]:
    """Register `reader` within the block, and restore any previous reader afterwards."""
    previous_reader = _READERS.get(reader_key)
    _READERS[reader_key] = reader
    try:
        yield
    finally:
        del _READERS[reader_key]
        if previous_reader is not None:
            _READERS[reader_key] = previous_reader


def _create_lazy_scan(reader_key: str, schema: pl.Schema) -> pl.LazyFrame:
    return register_io_source(partial(_scan_registered_reader, reader_key, schema), schema=schema)


def _scan_registered_reader(
    reader_key: str,
    schema: pl.Schema,
    names: list[str] | None,
    predicate: pl.Expr | None,
    row_limit: int | None,
    _batch_size: int | None,
) -> Iterator[pl.DataFrame]:
    """Yield the batches of a Polars IO source, cast to `schema`.

    Raises:
        SchemaWidenedError: If a batch needs a wider type than `schema` has.
    """
    names = names or schema.names()
    empty_frame = pl.DataFrame(schema={name: schema[name] for name in names})
    yield empty_frame
    for frame in _READERS[reader_key](names, row_limit):
        frame = pl.concat([empty_frame, frame], how="diagonal_relaxed")
        if frame.schema != empty_frame.schema:
            raise SchemaWidenedError(pl.Schema({**schema, **frame.schema}))
        yield frame if predicate is None else frame.filter(predicate)


def _iter_blocks(dataset: Dataset) -> Iterator[pa.Table]:
    """Execute `dataset`, and yield its non-empty blocks."""
    try:
        blocks: Iterable[pa.Table] = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
        yield from (block for block in blocks if block.num_rows)
    except ray.exceptions.RayError as error:
        reason = describe_error(getattr(error, "cause", error))
        raise MtlError(f"cannot read {TABLE_NAME}: {reason}") from error


def _map_batches(
    dataset: Dataset,
    process_batch: Callable[[pa.Table], Any],
    batch_size: int | None,
    cpus_per_task: float = 1,
) -> Dataset:
    """Return a dataset with one row per batch, which holds the pickled `process_batch` result."""
    options: dict[str, Any] = {} if cpus_per_task == 1 else {"num_cpus": cpus_per_task}
    results: Dataset = dataset.map_batches(
        _wrap_as_task(process_batch), batch_size=batch_size, batch_format="pyarrow", **options
    )
    return results


def _wrap_as_task(function: Callable[..., Any]) -> Callable[..., pa.Table]:
    """Wrap `function` so that it returns its pickled result as a table of one row."""

    def run_task(*arguments: Any) -> pa.Table:
        limit_threads_to_task_cpus()
        try:
            result = function(*arguments)
        except (MtlError, SchemaWidenedError) as error:
            # Ray would log invalid input as a task failure, so the driver raises the error instead.
            result = error
        return pa.table({"payload": pa.array([pickle.dumps(result)], pa.large_binary())})

    return run_task


def _unpickle_payloads(block: pa.Table) -> Iterator[Any]:
    """Yield the objects in the `payload` column, and raise any that is an exception."""
    for payload in block["payload"]:
        result = pickle.loads(payload.as_buffer())
        if isinstance(result, Exception):
            raise result
        yield result


def _iter_results(dataset: Dataset) -> Iterator[Any]:
    for block in _iter_blocks(dataset):
        yield from _unpickle_payloads(block)


def _create_shard_reader(shard: pa.Table) -> _Reader:
    def read_columns(names: list[str], row_limit: int | None) -> list[pl.DataFrame]:
        available_names = [name for name in names if name in shard.column_names]
        return [to_polars(shard.select(available_names).slice(0, row_limit))]

    return read_columns


def _query_shard(reader_key: str, query: pl.LazyFrame, shard: pa.Table) -> pl.DataFrame:
    with _register_reader(reader_key, _create_shard_reader(shard)):
        return Table(query, TABLE_NAME).collect()


def _accumulate_shard(
    reader_key: str,
    query: pl.LazyFrame,
    create_accumulator: Callable[[], Accumulator],
    batch_size: int,
    shard: pa.Table,
) -> _ShardState:
    accumulator, row_count = create_accumulator(), 0
    first_row_id = shard[_ROW_ID_COLUMN][0].as_py()
    with _register_reader(reader_key, _create_shard_reader(shard)):
        for batch in Table(query, TABLE_NAME).iter_batches(query, batch_size):
            accumulator.add(batch, first_row_id + row_count)
            row_count += batch.height
    return _ShardState(accumulator.get_state(), row_count)


def _partition_shard(
    reader_key: str, query: pl.LazyFrame, by: str | None, partition_count: int, shard: pa.Table
) -> Iterator[tuple[int, pl.DataFrame]]:
    return partition_by_hash(_query_shard(reader_key, query, shard), by, partition_count)


def _accumulate_partition(
    create_accumulator: Callable[[], Accumulator], partition_index: int, rows: pl.DataFrame
) -> _ShardState:
    accumulator = create_accumulator()
    # A partition has fewer than 2**32 rows, so the row indices of different ones do not overlap.
    accumulator.add(rows, partition_index << 32)
    return _ShardState(accumulator.get_state(), rows.height)


def _merge_states(create_accumulator: Callable[[], Accumulator], states: pa.Table) -> _ShardState:
    accumulator, row_count = create_accumulator(), 0
    for shard_state in _unpickle_payloads(states):
        accumulator.merge(shard_state.state)
        row_count += shard_state.row_count
    return _ShardState(accumulator.get_state(), row_count)
