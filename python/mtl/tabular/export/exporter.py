"""The entry point of `Model.export`, which selects the format from the file extension."""

from pathlib import Path
from typing import Any

from mtl.atomic_write import PathLike, check_writable, replace_atomically
from mtl.errors import MtlError, require_extra
from mtl.tabular.export.formula import build_prediction_graph
from mtl.tabular.prediction import Predictor


def export_model(
    predictor: Predictor, path: PathLike, table: Any, schema: Any, dialect: Any
) -> None:
    """Validate the arguments of `Model.export`, and write the file atomically."""
    extension = Path(path).suffix.lower()
    if extension not in (".onnx", ".sql"):
        raise MtlError(f"path must end in .onnx or .sql, got {path}")
    if predictor.time_dependent_model is not None:
        roles = predictor.schema.roles
        raise MtlError(
            f"export requires a model without time features, got memory={roles.memory} and "
            f"calendar={roles.calendar}. Compute the time features as columns, and refit without "
            "memory and calendar"
        )
    if predictor.unknown_label_hint:
        raise MtlError(
            'unknown must be "null" or "fleet", got "error". An export cannot raise an error for '
            "an unknown label"
        )
    if colliding_names := set(predictor.output_columns) & set(predictor.input_columns):
        raise MtlError(
            f'input column "{min(colliding_names)}" has the name of a prediction column, expected '
            "distinct names. Rename it and refit"
        )
    check_writable(path)
    if extension == ".sql":
        with require_extra("sql"):
            from mtl.tabular.export.sql import generate_sql
        content = generate_sql(build_prediction_graph(predictor), table, schema, dialect).encode()
    else:
        for name, value in {"table": table, "schema": schema, "dialect": dialect}.items():
            if value is not None:
                raise MtlError(f"{name} applies only to SQL, got {value!r}. Omit it for ONNX")
        with require_extra("onnx"):
            from mtl.tabular.export.onnx import serialize_onnx
        content = serialize_onnx(build_prediction_graph(predictor), predictor.input_columns)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
