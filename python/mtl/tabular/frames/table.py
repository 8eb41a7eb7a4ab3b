"""`Table`: a lazy query together with its source and its execution strategy."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import polars as pl

from mtl.errors import MtlError
from mtl.formatting import quote_shell_argument
from mtl.tabular.frames.columns import (
    find_column,
    find_value_columns,
    is_text,
    match_columns,
    select_column,
)
from mtl.tabular.frames.polars_config import limit_prefetch, translate_read_errors

ProgressCallback = Callable[[float], object]
"""A callback that receives the completed fraction of an operation."""

ROW_INDEX_COLUMN = "__mtl_row_index"
"""The name of the column that `Table.with_row_index` adds."""

_MAX_HINT_SCAN_ROWS = 20_000_000
_SPILL_BATCH_ROWS = 1_000_000


class Accumulator(Protocol):
    """A mergeable aggregate over rows, which may be split into any batches and shards."""

    def add(self, batch: pl.DataFrame, start_index: int) -> None:
        """Add `batch`, whose rows have globally unique consecutive indices from `start_index`."""

    def get_state(self) -> Any:
        """Return the accumulated state in a picklable form."""

    def merge(self, state: Any, /) -> None:
        """Merge the result of `get_state` on a later shard."""


class Cell(NamedTuple):
    """A value, cast to a string, and the zero-based index of its row."""

    row_index: int
    text: str


@dataclass(frozen=True, eq=False)
class Table:
    """A LazyFrame with the metadata for error messages, and the methods that execute queries.

    The `query` argument of a method must be derived from `frame`.
    """

    frame: pl.LazyFrame
    origin: str | None = None
    """The name of the source in messages, such as a file name. None for the caller's own frame."""
    describe_row: Callable[[int], str] = "row {} (counting from 0)".format
    """Maps a zero-based row index to a location for messages, such as a line of a file."""
    is_deduplicated: bool = False
    """Whether duplicate rows have been dropped."""
    ambiguity_errors: Mapping[str, str] = field(default_factory=dict)
    """For each column with an ambiguous decimal mark, the error to raise if it is used."""

    is_sequential: ClassVar[bool] = True
    """Whether a single accumulator receives all batches, in row order."""

    @property
    def name(self) -> str:
        """The name of the table in messages."""
        return self.origin or "the table"

    @cached_property
    def dtypes(self) -> pl.Schema:
        """The schema of `frame`."""
        with translate_read_errors(self.name):
            return self.frame.collect_schema()

    def find_column(self, name: str) -> str:
        """Return the exact name of the column that matches `name`, or raise MtlError."""
        try:
            return find_column(name, self.dtypes, self.name)
        except MtlError as error:
            if (
                isinstance(name, str)
                and not self.has_columns(name)
                and (hint := self.suggest_remedy(name))
            ):
                raise MtlError(f"{error}. {hint}") from None
            raise

    def suggest_remedy(self, name: str) -> str:
        """Return a hint on how to obtain the missing column `name`, or "" if there is none."""
        match_counts = (
            select_column(column).cast(pl.String).str.strip_chars().eq(name).sum()
            for column, dtype in self.dtypes.items()
            if is_text(dtype)
        )
        with suppress(MtlError):
            query = self.frame.head(_MAX_HINT_SCAN_ROWS).select(match_counts)
            for column, match_count in self.collect(query).to_dict().items():
                value_columns = find_value_columns(self.dtypes, column)[:1]
                # A single match without a value column is more likely a second header line.
                if match_count.item() > 1 or (match_count.item() and value_columns):
                    pivot_argument = quote_shell_argument(",".join([column, *value_columns]))
                    return (
                        f'"{name}" is a value of column "{column}". To create one column per '
                        f"value, pass --pivot {pivot_argument} (pivot= in mtl.read)"
                    )
        return ""

    def has_columns(self, *names: str) -> bool:
        """Return whether each of `names` matches at least one column."""
        return all(match_columns(name, self.dtypes) for name in names)

    def with_frame(self, query: pl.LazyFrame) -> Self:
        """Return a copy with `query` as its frame, and the same source and execution strategy."""
        return replace(self, frame=query)

    def with_row_index(self) -> Table:
        """Return a copy with the strictly increasing column `ROW_INDEX_COLUMN`."""
        return self.with_frame(self.frame.with_row_index(ROW_INDEX_COLUMN))

    def to_verbatim(self) -> Table:
        """Return the table for text output: each cell's source text, but with a decimal point."""
        return self

    def collect(self, query: pl.LazyFrame | None = None) -> pl.DataFrame:
        """Execute `query`, or `frame` by default, with the streaming engine."""
        with translate_read_errors(self.name):
            return (self.frame if query is None else query).collect(engine="streaming")

    def select(self, columns: pl.Expr | Iterable[pl.Expr]) -> pl.DataFrame:
        """Evaluate the expressions `columns` on `frame`."""
        return self.collect(self.frame.select(columns))

    def iter_batches(
        self, query: pl.LazyFrame, batch_size: int = 250_000
    ) -> Iterator[pl.DataFrame]:
        """Execute `query`, and yield its result in order in batches of height `batch_size`."""
        with translate_read_errors(self.name):
            yield from query.collect_batches(chunk_size=batch_size, engine="streaming")

    def collect_shards(self, query: pl.LazyFrame) -> pl.DataFrame:
        """Execute `query` on each shard and concatenate the results. A local table is one shard."""
        with limit_prefetch():
            return self.collect(query)

    def accumulate[A: Accumulator](
        self,
        create_accumulator: Callable[[], A],
        batch_size: int,
        row_count: int,
        progress: ProgressCallback,
    ) -> A:
        """Add all rows to an accumulator, and return it.

        Args:
            create_accumulator: The factory of an empty accumulator.
            batch_size: The number of rows per batch.
            row_count: The number of rows in the table, which is the denominator of the progress.
            progress: The callback that is called after each batch.
        """
        accumulator, processed_count = create_accumulator(), 0
        with limit_prefetch():
            for batch in self.iter_batches(self.frame, batch_size):
                accumulator.add(batch, processed_count)
                processed_count += batch.height
                progress(processed_count / row_count)
        return accumulator

    def accumulate_groups[A: Accumulator](
        self,
        create_accumulator: Callable[[], A],
        key_column: str | None,
        partition_count: int,
        row_count: int,
        progress: ProgressCallback,
    ) -> A:
        """Add all rows to an accumulator, with one batch per hash partition of `key_column`.

        Rows with equal keys are in the same batch. There are at most `partition_count` partitions,
        which are spilled to temporary files. The other arguments are those of `accumulate`.
        """
        accumulator, processed_count = create_accumulator(), 0
        with TemporaryDirectory(prefix="mtl-") as spill_directory:
            spill_paths: dict[int, list[Path]] = {}
            with limit_prefetch():
                batches = self.iter_batches(self.frame, _SPILL_BATCH_ROWS)
                for batch_index, batch in enumerate(batches):
                    for partition_index, partition in partition_by_hash(
                        batch, key_column, partition_count
                    ):
                        path = Path(spill_directory, f"{partition_index}-{batch_index}")
                        path.write_bytes(pickle.dumps(partition))
                        spill_paths.setdefault(partition_index, []).append(path)
            for partition_index in sorted(spill_paths):
                partition = pl.concat(
                    pickle.loads(path.read_bytes()) for path in spill_paths[partition_index]
                )
                accumulator.add(partition, processed_count)
                processed_count += partition.height
                progress(processed_count / row_count)
        return accumulator

    def find_first(self, value: pl.Expr, where: pl.Expr) -> Cell | None:
        """Return `value` in the first row in which `where` is true, or None if there is none."""
        query = self.frame.select(text=value.cast(pl.String), where=where).with_row_index("index")
        first_row = self.collect(query.filter("where").head(1))
        return Cell(first_row["index"][0], first_row["text"][0]) if first_row.height else None


def partition_by_hash(
    frame: pl.DataFrame, key_column: str | None, partition_count: int
) -> Iterator[tuple[int, pl.DataFrame]]:
    """Yield the index and the rows of each non-empty hash partition of `key_column`."""
    if key_column is None or partition_count < 2:
        yield 0, frame
        return
    partition_indices = (select_column(key_column).hash() % partition_count).alias(ROW_INDEX_COLUMN)
    partitions = frame.with_columns(partition_indices).partition_by(
        ROW_INDEX_COLUMN, as_dict=True, include_key=False
    )
    for (partition_index,), partition in partitions.items():
        yield partition_index, partition
