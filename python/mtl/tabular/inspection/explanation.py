"""`Model.explain`: the additive decomposition of each prediction by rule or by feature."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from mtl.argument_validation import check_integer
from mtl.errors import MtlError
from mtl.tabular.frames import Table, select_column
from mtl.tabular.inspection.shapley import ShapleyExplainer
from mtl.tabular.prediction import Predictor
from mtl.tabular.schema import Float64Array

type _Explainer = Callable[[Sequence[pl.Series], pl.Series | None], dict[str, Float64Array]]
"""Maps a batch's input columns and optional row indices to the columns of its explanation."""

_DEFAULT_LEADING_COUNT = 5
_MAX_LEADING_COUNT = 1_000_000


def build_explanation_query(
    predictor: Predictor,
    table: Table,
    by: Any,
    leading: Any = None,
    background: Any = None,
    row_indices: Sequence[int] | None = None,
) -> pl.LazyFrame:
    """Return the result of `Model.explain` as a streaming query, for `row_indices` or all rows."""
    explainer = _create_explainer(predictor, by, leading, background)
    input_names = predictor.resolve_input_columns(table)
    targets = pl.Series(predictor.schema.targets)
    # Columns are renamed to their indices, because an input column may be named "row".
    query = table.frame.select(
        select_column(name).alias(str(index)) for index, name in enumerate(input_names)
    )
    query = query.with_row_index("row").cast({"row": pl.Int64})
    is_rowwise = predictor.is_rowwise(table)
    if row_indices is not None and is_rowwise:
        query = query.head(max(row_indices) + 1)

    def explain_batch(batch: pl.DataFrame) -> pl.DataFrame:
        table_indices, *inputs = batch.get_columns()
        inputs = list(map(pl.Series.alias, inputs, input_names, strict=True))
        batch_indices = None if row_indices is None else table_indices.is_in(row_indices).arg_true()
        columns = explainer(inputs, batch_indices)
        if batch_indices is not None:
            table_indices = table_indices.gather(batch_indices)
        if predictor.mode.correction:
            outputs = predictor.with_log().predict_columns(inputs)
            if batch_indices is not None:
                outputs = [output.gather(batch_indices) for output in outputs]
            corrected = np.column_stack([output.to_numpy() for output in outputs]).ravel()
            columns |= {"prediction": corrected, "neighbours": corrected - columns["prediction"]}
        result_indices = np.arange(len(table_indices) * len(targets))
        selection_indices, target_indices = np.divmod(result_indices, len(targets))
        keys = {
            "row": table_indices.gather(selection_indices),
            "target": targets.gather(target_indices),
        }
        result = pl.DataFrame(keys | columns, nan_to_null=True)
        return result.with_columns(pl.col("^rule_.*$").cast(pl.Int64)) if by == "rule" else result

    return query.map_batches(
        explain_batch,
        schema=explain_batch(query.clear().collect()).schema,
        streamable=is_rowwise,
        predicate_pushdown=False,
        projection_pushdown=False,
        slice_pushdown=False,
    )


def _create_explainer(predictor: Predictor, by: Any, leading: Any, background: Any) -> _Explainer:
    if by not in ("rule", "feature"):
        raise MtlError(f"by must be one of rule, feature, got {by!r}")
    if by == "feature":
        if leading is not None:
            raise MtlError(f'leading={leading!r} requires by="rule" (--by rule), got by="feature"')
        return ShapleyExplainer(predictor, background)
    if background is not None:
        raise MtlError('background requires by="feature" (--by feature), got by="rule"')
    leading_count = check_integer(
        "leading", _DEFAULT_LEADING_COUNT if leading is None else leading, 1, _MAX_LEADING_COUNT
    )
    return partial(_explain_by_rule, predictor, leading_count)


def _explain_by_rule(
    predictor: Predictor,
    leading_count: int,
    inputs: Sequence[pl.Series],
    row_indices: pl.Series | None,
) -> dict[str, Float64Array]:
    explanation = predictor.call_native(
        inputs,
        lambda batch: predictor.core.explain(batch, predictor.mode, leading_count),
        row_indices,
    )
    columns = {"prediction": explanation.prediction, "novelty": explanation.novelty}
    for index in range(explanation.rule.shape[1]):
        rank = index + 1
        columns[f"rule_{rank}"] = explanation.rule[:, index]
        columns[f"strength_{rank}"] = explanation.strength[:, index]
        columns[f"contribution_{rank}"] = explanation.contribution[:, index]
    return columns | {"others": explanation.others, "clipping": explanation.clipping}
