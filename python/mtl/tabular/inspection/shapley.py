"""`Model.explain` by feature: a base value and one interventional Shapley value per feature."""

from collections.abc import Sequence
from copy import replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mtl import _native
from mtl.errors import MtlError, emit_warning
from mtl.formatting import format_count
from mtl.tabular.frames import Table, as_table, select_column
from mtl.tabular.inspection.synthetic_rows import sample_synthetic_rows
from mtl.tabular.prediction import Predictor
from mtl.tabular.preprocessing import materialize_time_features
from mtl.tabular.schema import Float32Array, Float64Array, PredictionMode

_SYNTHETIC_BACKGROUND_ROWS = 128
_MAX_BACKGROUND_ROWS = 1024
_MIN_PERMUTATIONS = 128
# With more features, enumerating all coalitions is much slower than permutation sampling, which is
# nearly as accurate.
_MAX_EXACT_FEATURES = 4
_RESERVED_COLUMNS = ("row", "target", "prediction", "base")


class ShapleyExplainer:
    """Shapley values relative to a `background` table, or to synthetic rows if it is None."""

    def __init__(self, predictor: Predictor, background: Any) -> None:
        self._predictor = predictor
        schema, core = predictor.schema, predictor.core
        if background is None:
            synthetic_rows = sample_synthetic_rows(schema, core, _SYNTHETIC_BACKGROUND_ROWS)
            self._background = core.encode(_native.FeatureBatch(synthetic_rows, 0)).T
        else:
            self._background = _encode_background(predictor, as_table(background))
        self._permutations = _sample_permutations(len(self._background), len(schema.features))
        feature_columns = _resolve_column_names(
            [feature.name for feature in schema.features],
            reserved_names=(*_RESERVED_COLUMNS, predictor.mode.correction),
        )
        self._column_names = ["prediction", "base", *feature_columns]

    def __call__(
        self, inputs: Sequence[pl.Series], row_indices: pl.Series | None
    ) -> dict[str, Float64Array]:
        """Return the explanation's columns, with one entry per row and target in row-major order.

        `inputs` and `row_indices` are passed to `Predictor.call_native`.
        """
        core, mode = self._predictor.core, self._predictor.mode
        result = self._predictor.call_native(
            inputs,
            lambda batch: core.compute_shapley_values(
                batch, mode, self._background, self._permutations
            ),
            row_indices,
        )
        return dict(zip(self._column_names, np.asarray(result.values, np.float64).T, strict=True))


def _resolve_column_names(
    feature_names: Sequence[str], reserved_names: Sequence[str | None]
) -> list[str]:
    """Return a unique column name for each feature, adding a suffix to a reserved name."""
    column_names = []
    for feature_name in feature_names:
        name = feature_name
        while name in reserved_names or (name != feature_name and name in feature_names):
            name += " (feature)"
        column_names.append(name)
    return column_names


def _encode_background(predictor: Predictor, table: Table) -> Float32Array:
    """Return the (rows, inputs) encoding of the complete rows in a random sample of `table`."""
    if predictor.time_dependent_model is not None:
        model, table = materialize_time_features(predictor.time_dependent_model, table)
        predictor = Predictor.from_options(model, None, {})
    # In fleet mode, the unit column is not required.
    fleet_predictor = replace(predictor, mode=PredictionMode(use_fleet=True))
    frame = table.frame.select(map(select_column, fleet_predictor.resolve_input_columns(table)))
    row_count = table.collect(frame.select(pl.len())).item()
    sample_size = min(row_count, _MAX_BACKGROUND_ROWS)
    sample_indices = np.random.default_rng(0).choice(row_count, sample_size, replace=False)
    sample = table.collect(frame.filter(pl.int_range(pl.len()).is_in(sample_indices.tolist())))
    inputs = predictor.core.encode(predictor.adapter.build_feature_batch(sample.get_columns())).T
    inputs = inputs[np.isfinite(inputs).all(axis=1)]
    if not len(inputs):
        raise MtlError(
            "background must have a row with a valid value for every feature, "
            f"got none in {format_count(sample_size, 'row')}"
        )
    if len(inputs) < row_count:
        emit_warning(
            f"using {len(inputs):,} of {format_count(row_count, 'background row')}: the complete "
            f"rows in a random sample of at most {_MAX_BACKGROUND_ROWS:,}"
        )
    return inputs


def _sample_permutations(background_size: int, feature_count: int) -> NDArray[np.uint32]:
    """Return (permutations, features) feature orders, equally many for each background row.

    An empty result selects the exact algorithm.
    """
    permutations_per_row = -(-_MIN_PERMUTATIONS // background_size)
    is_exact = feature_count <= _MAX_EXACT_FEATURES
    permutation_count = 0 if is_exact else background_size * permutations_per_row
    identity_orders = np.tile(np.arange(feature_count, dtype=np.uint32), (permutation_count, 1))
    return np.random.default_rng(0).permuted(identity_orders, axis=1)
