"""The header keys of a model file are derived from field names, so a rename would change them."""

import json

import polars as pl
import pytest
import safetensors
from support.datasets import make_farm, replace_values
from support.model_fixtures import fit_farm

import mtl

# These are the keys that release 0.2.0 writes. A change to them requires a new format version.
COMMON_KEY_PATHS = {
    "checksum",
    "kind",
    "layout.bounds",
    "layout.by",
    "layout.clock.dated",
    "layout.clock.naive",
    "layout.clock.zone",
    "layout.conventions.layout.column_names",
    "layout.conventions.layout.decimal",
    "layout.conventions.layout.header_line",
    "layout.conventions.layout.pivot",
    "layout.conventions.layout.replaced",
    "layout.conventions.real_values",
    "layout.conventions.time_format",
    "layout.conventions.time_zone",
    "layout.day_first",
    "layout.features[].effects",
    "layout.features[].levels",
    "layout.features[].name",
    "layout.features[].period",
    "layout.null_values",
    "layout.targets",
    "layout.time",
    "layout.units",
    "trainer",
    "training.objective",
    "training.rows",
    "training.seed",
    "training.weight",
    "version",
}
AUTO_KEY_PATHS = {
    "layout.timing.calendar",
    "layout.timing.country",
    "layout.timing.half_lives",
    "layout.timing.remembered",
    "layout.timing.step",
    "training.choice.discount",
    "training.choice.outliers",
    "training.choice.rules",
    "training.choice.strength",
    "training.dropped[].cause",
    "training.dropped[].column",
    "training.dropped[].rows",
    "training.history",
    "training.incomplete[].cause",
    "training.incomplete[].column",
    "training.incomplete[].rows",
    "training.method.linear",
    "training.method.offsets",
    "training.method.rules",
}
DESCENT_KEY_PATHS = {
    "layout.timing",
    "training.choice",
    "training.dropped",
    "training.history[].conflicts",
    "training.history[].global_rate",
    "training.history[].rmse",
    "training.history[].task_rates",
    "training.incomplete",
    "training.method.adaptive",
    "training.method.batch_size",
    "training.method.epochs",
    "training.method.grey",
    "training.method.learning_rate",
    "training.method.least_width",
    "training.method.penalty",
    "training.method.rate_bounds",
    "training.method.rate_change",
    "training.method.rate_smoothing",
    "training.method.shared_rules",
    "training.method.specific_rules",
    "training.method.surgery",
}


def collect_key_paths(node, prefix=""):
    """Return the dotted path of each leaf under `node`. `[]` marks the objects of a list."""
    if isinstance(node, dict) and node:
        prefix = f"{prefix}." if prefix else ""
        children = [(f"{prefix}{key}", child) for key, child in node.items()]
    elif isinstance(node, list) and node and isinstance(node[0], dict):
        children = [(f"{prefix}[]", child) for child in node]
    else:
        return {prefix}
    return {path for child_path, child in children for path in collect_key_paths(child, child_path)}


def save_and_read_header(model, path):
    model.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["mtl"])


def test_auto_header_keys_match_version_2(tmp_path):
    frame = make_farm().with_columns(mode=pl.Series(["eco", "boost"] * 200))
    frame = replace_values(frame, "power", [3], None)
    frame = replace_values(frame, "speed", [5], None)
    (csv_path := tmp_path / "farm.csv").write_text("Exported by SCADA\n" + frame.write_csv())
    with pytest.warns(mtl.MtlWarning, match='"(power|speed)"'):
        model = fit_farm(
            mtl.read(csv_path),
            features=["speed", "temperature", "mode"],
            memory=True,
            calendar="US",
            null_values=[-1, {"speed": 99}],
            real_values={"temperature": -99},
        )
    header = save_and_read_header(model.reading(header_line=2), tmp_path / "model.mtl")
    assert header["layout"]["conventions"]["layout"]["header_line"] == [2]
    assert collect_key_paths(header) == COMMON_KEY_PATHS | AUTO_KEY_PATHS


def test_descent_header_keys_match_version_2(tmp_path):
    model = fit_farm(make_farm(), method=mtl.Descent(epochs=2))
    header = save_and_read_header(model, tmp_path / "model.mtl")
    assert collect_key_paths(header) == COMMON_KEY_PATHS | DESCENT_KEY_PATHS
