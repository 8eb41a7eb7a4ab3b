"""An external sort of rows by unit and time, in bounded memory."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import DTypeLike, NDArray

from mtl.errors import MtlError
from mtl.tabular.frames import describe_error

type ColumnArrays = dict[str, NDArray[Any]]

_MAX_IN_MEMORY_BYTES = 64 * 2**20
_BUCKET_COUNT = 1024
# Small enough for a core's cache, and large enough to amortize NumPy's overhead per call.
_BLOCK_ROWS = 100_000


class UnitIndex:
    """Assigns indices to unit labels: first to `known_labels`, and then to others on first use."""

    def __init__(self, known_labels: Sequence[str]) -> None:
        self.labels = list(known_labels)
        self._dtype = pl.Enum(self.labels)

    def get_indices(self, units: pl.Series) -> NDArray[np.uint32]:
        """Return the index of each label in `units`, which must have no nulls."""
        encoded = units.cast(self._dtype, strict=False)
        if encoded.has_nulls():
            self.labels += sorted(units.filter(encoded.is_null()).unique())
            self._dtype = pl.Enum(self.labels)
            encoded = units.cast(self._dtype)
        return encoded.to_physical().to_numpy().astype(np.uint32)


class ExternalSorter:
    """A bucket sort, through a temporary file, of records with a `unit`, a `time` and `fields`.

    The file is anonymous and is deleted on exit. A small table stays in memory, in a budget that is
    divided among `sorter_count` concurrent sorters.
    """

    def __init__(self, fields: Mapping[str, DTypeLike], sorter_count: int = 1) -> None:
        self._dtype = np.dtype([("time", np.int64), *fields.items(), ("unit", np.uint32)])
        max_bytes = _MAX_IN_MEMORY_BYTES // sorter_count
        self._file = tempfile.SpooledTemporaryFile(max_bytes)  # noqa: SIM115
        self._bucket_offsets: list[NDArray[np.int64]] = []
        self.row_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, **columns: NDArray[Any]) -> None:
        """Append one batch of records to the file, grouped by bucket."""
        records = np.empty(len(columns["unit"]), self._dtype)
        for name, values in columns.items():
            records[name] = values
        buckets = (columns["unit"] % _BUCKET_COUNT).astype(np.uint16)
        if (buckets[1:] < buckets[:-1]).any():
            records = records.take(np.argsort(buckets, kind="stable"))
        bucket_sizes = np.bincount(buckets, minlength=_BUCKET_COUNT)
        self._bucket_offsets.append(self.row_count + np.concatenate([[0], bucket_sizes.cumsum()]))
        self.row_count += len(records)
        try:
            self._file.write(records.view(np.uint8).data)
        except OSError as error:
            raise MtlError(
                f"cannot sort the rows in {tempfile.gettempdir()}: {describe_error(error)}. Set "
                f"TMPDIR to a directory with {self._dtype.itemsize} free bytes per row"
            ) from error

    def iter_blocks(self) -> Iterator[ColumnArrays]:
        """Yield blocks that contain all rows of their units, sorted by unit and time."""
        if not self.row_count:
            return
        offsets, record_size = np.array(self._bucket_offsets), self._dtype.itemsize
        cumulative_counts = (offsets - offsets[:, :1]).sum(axis=0)
        block_starts = np.unique(cumulative_counts[:-1] // _BLOCK_ROWS, return_index=True)[1]
        for first_bucket, end_bucket in pairwise([*block_starts, _BUCKET_COUNT]):
            row_count = cumulative_counts[end_bucket] - cumulative_counts[first_bucket]
            records, offset = np.empty(row_count, self._dtype), 0
            is_nonempty = offsets[:, first_bucket] < offsets[:, end_bucket]
            for start, end in offsets[is_nonempty][:, [first_bucket, end_bucket]].tolist():
                self._file.seek(start * record_size)
                self._file.readinto(records[offset : offset + end - start].view(np.uint8).data)
                offset += end - start
            if row_count:
                records = _sort_records(records)
                yield {name: records[name].copy() for name in self._dtype.names or ()}


def _sort_records(records: NDArray[np.void]) -> NDArray[np.void]:
    units = records["unit"]
    if (units[1:] < units[:-1]).any():
        # NumPy uses a radix sort for integers of up to 16 bits.
        narrow_units = units.astype(np.min_scalar_type(units.max()))
        records = records.take(np.argsort(narrow_units, kind="stable"))
    units, timestamps = records["unit"], records["time"]
    is_same_unit = units[1:] == units[:-1]
    if (is_same_unit & (timestamps[1:] < timestamps[:-1])).any():
        keys = pl.DataFrame({"unit": units, "time": timestamps})
        records = records.take(keys.select(pl.arg_sort_by("unit", "time")).to_series().to_numpy())
    # Break ties by the other fields, so that the result does not depend on the input order.
    if len(tie_indices := np.flatnonzero(is_same_unit & (np.diff(records["time"]) == 0))):
        tie_indices = np.union1d(tie_indices, tie_indices + 1)
        records[tie_indices] = np.sort(records[tie_indices], order=["unit", "time"])
    return records
