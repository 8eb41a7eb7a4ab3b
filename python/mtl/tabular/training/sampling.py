"""The bounded stratified sample of a large table, on which the rules are fitted.

A hash of a row's values decides whether it is sampled, so the sample does not depend on the order,
batches or shards of the table. Each stratum (a unit, a task or a level) has a separate rate.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mtl.errors import MtlError
from mtl.tabular.frames import Accumulator, ProgressCallback, Table, select_column
from mtl.tabular.preprocessing import TrainingSet, check_sentinels
from mtl.tabular.schema import Float64Array, Schema
from mtl.tabular.training.tail_sampling import HASH_COLUMN, TailSampler, copy_string_buffers

_MAX_SAMPLE_ROWS = 400_000
_MAX_SAMPLE_VALUES = 1 << 24
_BATCH_ROWS = 65_536
_INDEX_COLUMN = "\0index"
# The minimum expected row count of a stratum, so that none is empty however many there are.
_MIN_QUOTA = 24
# The fraction of the sample that is reserved for rare levels and sparsely measured targets.
_RARE_STRATA_FRACTION = 0.25
# The maximum fractions for one tail of one feature, for all tails, and for all tails within one
# unit. A tail may come from a sensor fault, which the encoder detects only while it is rare.
_TAIL_FRACTION, _ALL_TAILS_FRACTION, _UNIT_TAILS_FRACTION = 0.005, 0.08, 0.12
# The dispersion index (variance / mean) of the hash counts in this many buckets estimates the mean
# multiplicity of a row, with a standard error of about 0.01.
_BUCKET_COUNT = 1 << 14
_MAX_MEAN_MULTIPLICITY = 1.25


def _count_values_per_row(schema: Schema) -> int:
    """Return the number of values in one encoded row."""
    return schema.input_count + len(schema.targets) + 2


def get_max_sample_rows(schema: Schema) -> int:
    """Return the maximum number of rows in a sample of a table with this `schema`."""
    max_row_count = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // _count_values_per_row(schema))
    return max(max_row_count, _MIN_QUOTA * len(schema.units))


def accumulate_rows[A: Accumulator](
    training_set: TrainingSet, create_accumulator: Callable[[], A], progress: ProgressCallback
) -> A:
    """Return an accumulator of all usable rows, with a batch size that suits `training_set`."""
    # A batch must be large enough to amortise its fixed cost per unit.
    preferred_row_count = max(_BATCH_ROWS, 64 * len(training_set.unit_row_counts))
    max_row_count = _MAX_SAMPLE_VALUES // 4 // _count_values_per_row(training_set.schema)
    return training_set.accumulate(
        create_accumulator, min(preferred_row_count, max_row_count), progress
    )


def compute_stratum_quota(
    stratum_sizes: Sequence[int], sample_size: float, min_quota: int = _MIN_QUOTA
) -> float:
    """Return the maximum row count per stratum in a max-min fair allocation of `sample_size`."""
    remaining_size = sample_size
    for index, stratum_size in enumerate(sorted(stratum_sizes)):
        if stratum_size > (equal_quota := remaining_size / (len(stratum_sizes) - index)):
            return max(equal_quota, min_quota)
        remaining_size -= stratum_size
    return max(stratum_sizes, default=0)


def draw_sample(training_set: TrainingSet, seed: int, progress: ProgressCallback) -> pl.DataFrame:
    """Return a sample in time order, and check for sentinels as `collect_sorted` does."""
    schema = training_set.schema
    max_row_count, tail_count = get_max_sample_rows(schema), 2 * len(_get_tail_features(schema))
    tail_size = int(max_row_count * min(_TAIL_FRACTION, _ALL_TAILS_FRACTION / max(tail_count, 1)))
    design = _build_sampling_design(training_set, max_row_count - tail_count * tail_size)
    create_sampler = partial(_SampleAccumulator, schema, design, tail_size, seed)
    sampler = accumulate_rows(training_set, partial(create_sampler, hash_indices=False), progress)
    if sampler.has_many_identical_rows():
        # Identical rows have the same hash, so either all or none of them would be sampled.
        sampler = accumulate_rows(
            training_set, partial(create_sampler, hash_indices=True), progress
        )
    sample = sampler.build_sample(training_set.roles.unit_expression)
    try:
        # The extrema are included twice, because only a repeated value is a sentinel candidate.
        extrema = pl.concat([sampler.get_extrema()] * 2)
        rows = pl.concat([sample.select(map(select_column, extrema.columns)), extrema])
        check_sentinels(Table(rows.lazy()), extrema.columns, schema.parse_options, schema.targets)
    except MtlError:
        # The check of the sample can be a false positive, so confirm it on all rows.
        check_sentinels(
            training_set.table, schema.roles.numeric_columns, schema.parse_options, schema.targets
        )
    return training_set.sort_by_time(sample)


@dataclass(frozen=True)
class Strata:
    """A partition of the rows by `label`, which is null for a row in no stratum."""

    label: pl.Expr
    counts: Mapping[str, int]
    """The row count of each label."""

    def compute_sample_size(self, quota: float) -> float:
        """Return the expected size of a sample with at most `quota` rows per stratum."""
        return sum(min(count, quota) for count in self.counts.values())

    def compute_sampling_rate(self, quota: float) -> pl.Expr:
        """Return each row's inclusion probability under `quota`. It is not clipped to 1."""
        rates = pl.Series([quota / count for count in self.counts.values()], dtype=pl.Float64)
        labels = pl.Series(list(self.counts), dtype=pl.String)
        return self.label.replace_strict(labels, rates, default=0.0)


class _SamplingDesign(NamedTuple):
    rate: pl.Expr
    """The inclusion probability of each row."""
    max_expected_size: float
    """An upper bound of the expected number of sampled rows."""


def _build_sampling_design(training_set: TrainingSet, sample_size: int) -> _SamplingDesign:
    """Return a design for about `sample_size` rows that oversamples the small strata."""
    schema, table = training_set.schema, training_set.table
    unit = training_set.roles.unit_expression

    def count_strata(label: pl.Expr) -> Strata:
        query = table.frame.select(label=label).drop_nulls().group_by("label").len()
        counts = Counter[str]()
        for stratum, row_count in table.collect_shards(query).iter_rows():
            counts[stratum] += row_count
        return Strata(label, counts)

    labels = [
        select_column(feature.name)
        for feature in schema.table_features
        if feature.levels is not None
    ]
    if len(schema.targets) > 1:
        labels += [
            pl.when(select_column(target).is_finite()).then(unit) for target in schema.targets
        ]
    secondary_strata = list(map(count_strata, labels))
    stratum_sizes = [size for strata in secondary_strata for size in strata.counts.values()]
    secondary_quota = compute_stratum_quota(stratum_sizes, _RARE_STRATA_FRACTION * sample_size)
    # A large stratum reaches its quota at the base rate, so it requires no reserved rows.
    base_rate = sample_size / training_set.usable_row_count
    reserved_size = sum(
        max(min(size, secondary_quota) - base_rate * size, 0) for size in stratum_sizes
    )
    unit_strata = Strata(unit, training_set.unit_row_counts)
    unit_quota = compute_stratum_quota([*unit_strata.counts.values()], sample_size - reserved_size)
    quotas = [(unit_strata, unit_quota)]
    quotas += [(strata, secondary_quota) for strata in secondary_strata]
    return _SamplingDesign(
        rate=pl.max_horizontal(strata.compute_sampling_rate(quota) for strata, quota in quotas),
        max_expected_size=sum(strata.compute_sample_size(quota) for strata, quota in quotas),
    )


class _SampleState(NamedTuple):
    sampled_rows: pl.DataFrame
    tail_rows: pl.DataFrame
    extrema: Float64Array
    """Of shape (2, numeric columns): the minima and the maxima."""
    bucket_counts: NDArray[np.int64]
    sampled_count: int
    """The number of sampled rows, including those that were discarded for exceeding the limit."""


class _SampleAccumulator:
    """Collects the sampled rows, the tail rows, the column extrema and a histogram of the hashes.

    With `hash_indices`, a row's hash is that of its index instead of its values.
    """

    def __init__(
        self,
        schema: Schema,
        design: _SamplingDesign,
        tail_size: int,
        seed: int,
        *,
        hash_indices: bool,
    ) -> None:
        self._schema, self._seed, self._hash_indices = schema, seed, hash_indices
        self._hash_threshold = design.rate * 2.0**64
        self._max_row_count = 2 * design.max_expected_size + 1000
        self._bucket_counts = np.zeros(_BUCKET_COUNT, np.int64)
        self._sampled_count = 0
        self._sampled_rows = pl.DataFrame()
        self._tail_sampler = TailSampler(_get_tail_features(schema), tail_size)
        self._extrema = np.full((2, len(schema.roles.numeric_columns)), np.nan)

    def add(self, batch: pl.DataFrame, start_index: int) -> None:
        indices = pl.int_range(start_index, start_index + batch.height, eager=True)
        indices = indices.alias(_INDEX_COLUMN)
        keys = indices.to_frame() if self._hash_indices else batch
        # Polars' hashes are designed for hash tables. A second round makes them uniform enough.
        hashes = keys.hash_rows(self._seed).hash(self._seed).alias(HASH_COLUMN)
        row_metadata = pl.DataFrame([indices, hashes])

        def select_rows(mask: pl.Series) -> pl.DataFrame:
            return copy_string_buffers(batch.filter(mask).hstack(row_metadata.filter(mask)))

        thresholds = batch.with_columns(self._hash_threshold.alias(HASH_COLUMN))
        sampled_rows = select_rows(hashes < thresholds.get_column(HASH_COLUMN))
        tail_rows = select_rows(pl.Series(self._tail_sampler.find_candidates(batch)))
        numeric_columns = map(batch.get_column, self._schema.roles.numeric_columns)
        extrema = np.array([(column.min(), column.max()) for column in numeric_columns], float).T
        buckets = hashes.to_numpy().view(np.int64) & (_BUCKET_COUNT - 1)
        bucket_counts = np.bincount(buckets, minlength=_BUCKET_COUNT)
        self.merge(
            _SampleState(sampled_rows, tail_rows, extrema, bucket_counts, sampled_rows.height)
        )

    def get_state(self) -> _SampleState | None:
        if not self._bucket_counts.any():
            return None
        return _SampleState(
            self._sampled_rows,
            self._tail_sampler.select_tail_rows(),
            self._extrema,
            self._bucket_counts,
            self._sampled_count,
        )

    def merge(self, state: _SampleState | None) -> None:
        if state is None:
            return
        self._bucket_counts += state.bucket_counts
        self._sampled_count += state.sampled_count
        if self._sampled_count <= self._max_row_count:
            if self._sampled_rows.width:
                self._sampled_rows.extend(state.sampled_rows)
            else:
                self._sampled_rows = state.sampled_rows
        self._tail_sampler.add(state.tail_rows)
        minima = np.fmin(self._extrema[0], state.extrema[0])
        maxima = np.fmax(self._extrema[1], state.extrema[1])
        self._extrema = np.array([minima, maxima])

    def get_extrema(self) -> pl.DataFrame:
        """Return two rows: the minimum and the maximum of each numeric column."""
        return pl.DataFrame(self._extrema, self._schema.roles.numeric_columns, orient="row")

    def has_many_identical_rows(self) -> bool:
        """Return whether so many rows are identical that hashing their values biases the sample."""
        return bool(
            self._sampled_count > self._max_row_count
            or self._bucket_counts.var() > _MAX_MEAN_MULTIPLICITY * self._bucket_counts.mean()
        )

    def build_sample(self, unit: pl.Expr) -> pl.DataFrame:
        """Return the sampled and the tail rows in table order. This consumes the accumulator."""
        rows = self._sampled_rows
        unit_counts = rows.lazy().group_by(unit.alias("unit")).len().collect()
        unit_size = unit.replace_strict(unit_counts["unit"], unit_counts["len"], default=0)
        max_tail_rows, row_hash = _UNIT_TAILS_FRACTION * unit_size, pl.col(HASH_COLUMN)
        # The tail rows below the threshold are already in the sample.
        tail_rows = self._tail_sampler.select_tail_rows().filter(row_hash >= self._hash_threshold)
        rows.extend(tail_rows.filter(row_hash.rank("ordinal").over(unit) <= max_tail_rows))
        rows.drop_in_place(HASH_COLUMN)
        sort_order = rows.drop_in_place(_INDEX_COLUMN).arg_sort()
        # Reorder one column at a time, because the memory use of the fit peaks here.
        for column_index in range(rows.width):
            rows.replace_column(column_index, rows.to_series(column_index)[sort_order])
        return rows


def _get_tail_features(schema: Schema) -> list[str]:
    """Return the names of the features that have tails: neither categorical nor circular."""
    return [
        feature.name
        for feature in schema.features
        if feature.levels is None and feature.period is None
    ]
