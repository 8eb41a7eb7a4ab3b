"""`Model.expr` behaves like any other Polars expression."""

import pickle
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal
from support.datasets import (
    INTERLEAVED_FEATURES,
    INTERLEAVED_ROLES,
    INTERLEAVED_UNITS,
    make_interleaved_fleet,
    replace_values,
)
from support.warning_capture import expect_row_warning, ignore_column_warning

import mtl
from mtl.tabular.schema.native_adapter import NativeAdapter

parametrize_engine = pytest.mark.parametrize("engine", ["in-memory", "streaming"])

QUERIES = {
    "with_columns": lambda table, y: table.with_columns(residual=pl.col("power") - y),
    "filter": lambda table, y: table.filter(y > 50, pl.col("load") < 70),
    "agg by unit": lambda table, y: table.group_by("unit").agg(y.max(), all=y).sort("unit"),
    "agg by feature": lambda table, y: table.group_by("load").agg(y.min()).sort("load"),
    "filtered agg": lambda table, y: (
        table.group_by("unit").agg(y.filter(y > 50).min()).sort("unit")
    ),
    "over": lambda table, y: table.select(y.over("unit"), maximum=y.max().over("unit")),
    "ordered over": lambda table, y: table.select(y.shift().over("unit", order_by="power")),
    "when": lambda table, y: table.select(pl.when(pl.col("unit") == "A").then(y)),
    "sort": lambda table, y: table.sort(y, "power").head(20),
    "rolling": lambda table, y: table.with_row_index().rolling("index", period="5i").agg(y.max()),
}


def forbid_prediction():
    """Return a context in which passing any rows to the native model fails the test."""
    return patch.object(NativeAdapter, "build_feature_batch", side_effect=AssertionError)


@parametrize_engine
@pytest.mark.parametrize("query_name", QUERIES)
def test_expression_is_equivalent_to_prediction_column(model, frame, query_name, engine):
    build_query = QUERIES[query_name]
    scored = frame.hstack(model.predict(frame)).lazy()
    expected = build_query(scored, pl.col("power_pred")).collect()
    actual = build_query(scored, model.expr()).collect(engine=engine)
    assert_frame_equal(actual, expected, check_exact=True)


@parametrize_engine
def test_multi_target_struct_works_in_group_by(two_target_model, frame, engine):
    heat = two_target_model.expr().struct.field("heat_pred")
    actual = frame.lazy().group_by("unit").agg(heat.max()).collect(engine=engine)
    scored = frame.hstack(two_target_model.predict(frame))
    expected = scored.group_by("unit").agg(pl.max("heat_pred"))
    assert_frame_equal(actual, expected, check_row_order=False)


@parametrize_engine
@pytest.mark.parametrize("row_count", [0, 1, 300])
def test_literal_columns_are_broadcast(model, frame, row_count, engine):
    literals = {"unit": pl.lit("A"), "load": pl.lit(5.0)}
    query = frame.head(row_count).lazy().with_columns(**literals).select(model.expr())
    expected = model.predict(frame.with_columns(**literals)).head(row_count)
    assert_frame_equal(query.collect(engine=engine), expected)


@parametrize_engine
def test_empty_frame_gives_empty_typed_columns(two_target_model, frame, engine):
    expression = two_target_model.expr()
    for empty_frame in (frame.clear(), frame.filter(False), pl.DataFrame(schema=frame.schema)):
        actual = empty_frame.lazy().select(expression.struct.unnest()).collect(engine=engine)
        assert_frame_equal(actual, two_target_model.predict(frame).clear())
        assert_frame_equal(two_target_model.predict(empty_frame), actual)
        assert empty_frame.lazy().group_by("unit").agg(expression).collect(engine=engine).is_empty()


@ignore_column_warning("speed")
@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(INTERLEAVED_UNITS)])
def test_sliced_and_unevenly_chunked_columns_are_accepted(model, frame, dtype):
    frame = frame.with_columns(
        pl.when(pl.col("load") % 7 > 0).then("speed"), pl.col("unit").cast(dtype)
    )
    chunk_sizes = {"unit": 1, "speed": 3, "direction": 70, "load": 300}
    chunked = pl.DataFrame(
        pl.concat([frame[name].slice(start, size) for start in range(0, 300, size)], rechunk=False)
        for name, size in chunk_sizes.items()
    )
    assert chunked["unit"].n_chunks() == 300
    for row_slice in (slice(None), slice(5, 290), slice(67, 68)):
        expected = model.predict(frame)[row_slice]
        assert_frame_equal(model.predict(chunked[row_slice]), expected, check_exact=True)
        assert_frame_equal(chunked[row_slice].select(model.expr()), expected, check_exact=True)


@ignore_column_warning("load")
@pytest.mark.parametrize(
    "dtype",
    [
        *(pl.Int8, pl.UInt8, pl.Int16, pl.UInt32, pl.Int64, pl.UInt64, pl.Int128),
        *(pl.Float16, pl.Float32, pl.Decimal(10, 0), pl.Decimal(38, 20), pl.String),
    ],
    ids=str,
)
def test_feature_accepts_any_numeric_dtype(model, frame, dtype):
    frame = frame.with_columns(pl.when(pl.col("load") != 7).then("load"))
    actual = frame.cast({"load": dtype}).lazy().select(model.expr()).collect(engine="streaming")
    assert_frame_equal(actual, model.predict(frame), check_exact=True)


@pytest.mark.parametrize(
    "dtype", [pl.Categorical, pl.Enum(["unused", *reversed(INTERLEAVED_UNITS)])], ids=str
)
def test_category_order_does_not_affect_unit_matching(model, frame, dtype):
    assert_frame_equal(frame.cast({"unit": dtype}).select(model.expr()), model.predict(frame))


@pytest.mark.parametrize("unrelated_count", [0, 3, 5000])
def test_categorical_may_share_categories_with_other_columns(model, frame, unrelated_count):
    dtype = pl.Categorical(pl.Categories.random())
    unrelated = pl.Series([f"other {index}" for index in range(unrelated_count)], dtype=dtype)
    frame = replace_values(frame, "unit", [5, 9], [None, "Z9"])
    categorical_frame = frame.cast({"unit": unrelated.dtype})
    assert categorical_frame["unit"].to_physical().min() == unrelated_count
    with expect_row_warning(2, 300, "unit"):
        assert_frame_equal(categorical_frame.select(model.expr()), frame.select(model.expr()))
    with pytest.raises(mtl.MtlError, match='unit "Z9"'):
        model.predict(categorical_frame)


def test_whitespace_around_label_is_ignored(model, frame):
    padded = frame.with_columns(unit=" " + pl.col("unit") + "\t")
    assert_frame_equal(model.predict(padded), model.predict(frame))


def test_integer_units_match_in_any_dtype():
    frame = make_interleaved_fleet(200, units=(1, 3, 20, 100))
    model = mtl.fit(frame, "power", method=mtl.Auto(rules=2), **INTERLEAVED_ROLES)
    expected = model.predict(frame)
    assert expected["power_pred"].null_count() == 0
    for dtype in (pl.Int8, pl.UInt64, pl.Int128, pl.Float64, pl.Decimal(9, 2), pl.String):
        assert_frame_equal(frame.cast({"unit": dtype}).select(model.expr()), expected)


def test_integer_7_does_not_match_label_07(model, frame):
    with expect_row_warning(300, 300, "unit"):
        predictions = frame.with_columns(unit=7).select(model.expr())
    assert predictions.to_series().is_null().all()


def test_column_names_are_not_interpreted_as_patterns(frame):
    names = {"speed": "*", "load": "^l.*$", "direction": "vent (°)", "unit": "", "power": "^p$"}
    renamed = frame.rename(names)
    features = [names[name] for name in INTERLEAVED_FEATURES]
    model = mtl.fit(renamed, "^p$", by="", features=features, method=mtl.Auto(rules=2))
    expected = model.predict_array(frame[INTERLEAVED_FEATURES].to_numpy(), frame["unit"])
    for actual in (
        model.predict(renamed),
        model.predict(renamed.lazy()),
        renamed.select(model.expr()),
    ):
        assert actual.columns == ["^p$_pred"]
        assert_array_equal(actual, expected)


def test_schema_is_resolved_without_predicting(model, two_target_model, frame):
    query = frame.lazy().select(model.expr(), two_target_model.expr())
    with forbid_prediction():
        assert query.collect_schema() == {
            "power_pred": pl.Float64,
            "prediction": pl.Struct({"power_pred": pl.Float64, "heat_pred": pl.Float64}),
        }


@parametrize_engine
def test_predicates_and_projections_are_pushed_down(model, frame, tmp_path, engine):
    frame.write_parquet(tmp_path / "rows.parquet")
    scored = pl.scan_parquet(tmp_path / "rows.parquet").with_columns(model.expr())
    predicate = pl.col("load") > 90
    query = scored.filter(predicate).select("power_pred")
    scan_plan = query.explain().partition("SCAN")[2]
    assert "PROJECT 4/6 COLUMNS" in scan_plan
    assert "SELECTION" in scan_plan
    assert_frame_equal(query.collect(engine=engine), model.predict(frame.filter(predicate)))
    with forbid_prediction():
        assert scored.select("speed").collect(engine=engine).height == frame.height


def test_query_with_expression_can_be_pickled(two_target_model, frame):
    query = frame.lazy().select(two_target_model.expr(interval=0.9))
    assert_frame_equal(pickle.loads(pickle.dumps(query)).collect(), query.collect())


@parametrize_engine
def test_row_order_is_preserved_across_batches(model, engine):
    frame = make_interleaved_fleet(600_000, seed=2)
    actual = frame.lazy().select(model.expr()).collect(engine=engine)
    expected = model.predict_array(frame[INTERLEAVED_FEATURES].to_numpy(), frame["unit"])
    assert np.array_equal(actual, expected)
