"""Python imports follow the layer order, and each entry point loads only its own dependencies."""

import ast
import subprocess
import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest

import mtl

PACKAGE_DIRECTORY = Path(mtl.__file__).parent
TABULAR_DIRECTORY = PACKAGE_DIRECTORY / "tabular"
SOURCE_PATHS = sorted(PACKAGE_DIRECTORY.rglob("*.py"))

# A top-level module may import only from earlier layers.
LAYERS = [
    {"_native", "errors", "formatting", "lazy_exports", "pickle_migration"},
    {"argument_validation", "atomic_write"},
    {"model_file", "figures", "surgery"},
    {"tabular", "torch"},
    {"grey", "presets", "ray", "sklearn"},
    {"report", "vision"},
    {"cli"},
    {"__init__", "__main__"},
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}

TABULAR_LAYERS = [
    "frames",
    "io",
    "schema",
    "preprocessing",
    "prediction",
    "training",
    "metrics",
    "events",
    "inspection",
    "export",
    "serialization",
    "model",
    "model_selection",
    "impact",
]


def iter_nodes(path):
    return ast.walk(ast.parse(path.read_bytes()))


def iter_imported_names(path):
    """Yield the dotted name of each import of `path`, including those inside functions."""
    for node in iter_nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def get_module_parts(path):
    return path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts


def list_exports(layer):
    """Return the names that a subpackage's `__init__` imports, or a module's public names."""
    if (TABULAR_DIRECTORY / f"{layer}.py").exists():
        return [name for name in vars(import_module(f"mtl.tabular.{layer}")) if name[0] != "_"]
    nodes = iter_nodes(TABULAR_DIRECTORY / layer / "__init__.py")
    return [node.name for node in nodes if isinstance(node, ast.alias)]


def test_top_level_modules_import_only_earlier_layers():
    violations = []
    for path in SOURCE_PATHS:
        importer = get_module_parts(path)[0]
        for name in iter_imported_names(path):
            package, *submodules = name.split(".")
            if package == "mtl" and submodules:
                imported = submodules[0] if submodules[0] in LAYER_INDICES else "__init__"
                if imported != importer and LAYER_INDICES[imported] >= LAYER_INDICES[importer]:
                    violations.append(f"{path.relative_to(PACKAGE_DIRECTORY)} imports {name}")
    assert not violations


def test_tabular_layers_import_only_the_exports_of_earlier_layers():
    assert {path.stem for path in TABULAR_DIRECTORY.glob("[a-z]*")} == set(TABULAR_LAYERS)
    exports = {layer: list_exports(layer) for layer in TABULAR_LAYERS}
    violations = []
    for path in [*SOURCE_PATHS, PACKAGE_DIRECTORY / "_native.pyi"]:
        package, importer, *_ = *get_module_parts(path), None
        allowed_layers = TABULAR_LAYERS
        if package == "tabular" and importer in TABULAR_LAYERS:
            allowed_layers = TABULAR_LAYERS[: TABULAR_LAYERS.index(importer)]
        for name in iter_imported_names(path):
            if name.startswith("mtl.tabular") and not name.startswith(f"mtl.{package}.{importer}."):
                layer, _, member = name.removeprefix("mtl.tabular.").partition(".")
                if layer not in allowed_layers or member not in exports[layer]:
                    violations.append(f"{path.relative_to(PACKAGE_DIRECTORY)} imports {name}")
    assert not violations


def test_only_documented_class_names_are_defined_twice():
    paths_by_name = defaultdict(list)
    for path in SOURCE_PATHS:
        for node in iter_nodes(path):
            if isinstance(node, ast.ClassDef):
                paths_by_name[node.name.lstrip("_")].append(path)
    # `mtl.Model` and `mtl.vision.Model` are both public.
    assert {name for name, paths in paths_by_name.items() if len(paths) > 1} == {"Model"}


TABULAR_WORKFLOW = """
wind = mtl.presets.load("wind")
model = mtl.fit(wind.train.gather_every(50), **wind.fit, method=mtl.Auto(rules=2))
model.save("wind.mtl")
wind.test.write_csv("wind.csv")
model, rows = mtl.load("wind.mtl"), mtl.read("wind.csv")
model.evaluate(rows), model.explain(rows), model.rules(), mtl.grey.relate(rows, **wind.fit)
model._repr_html_(), mtl.report, mtl.assess
"""
LAZY_TABULAR_LAYERS = ("training", "metrics", "events", "inspection", "export")


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        pytest.param(
            TABULAR_WORKFLOW,
            {"torch", "matplotlib", "ray", "scipy", "sklearn", "clevercsv"},
            id="tabular",
        ),
        pytest.param(
            "mtl.load",
            {"psutil", *(f"mtl.tabular.{layer}" for layer in LAZY_TABULAR_LAYERS)},
            id="load",
        ),
        pytest.param(
            "from mtl.tabular.inspection import build_explanation_query",
            {"mtl.tabular.inspection.surrogate"},
            id="explain",
        ),
        pytest.param("import mtl.cli", {"polars", "numpy"}, id="cli"),
        pytest.param("mtl.surgery.Combiner", {"polars", "torch"}, id="surgery"),
        pytest.param("mtl.torch.Surgery, mtl.vision.fit", {"polars", "matplotlib"}, id="torch"),
    ],
)
def test_entry_point_does_not_import_unrelated_modules(code, forbidden_modules, tmp_path):
    script = f"import sys, mtl\n{code}\nprint(*sys.modules)"
    command = [sys.executable, "-c", script]
    loaded_modules = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300).split()
    assert not forbidden_modules.intersection(loaded_modules)
