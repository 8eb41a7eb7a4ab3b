"""The imports of the `mtl-fuzzy` crate are acyclic, both between directories and within each."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[1] / "rust" / "mtl-fuzzy" / "src"

# A module may import only from the layers that are listed before its own.
LAYERS = [
    {"error", "progress"},
    {"kernel"},
    {"data"},
    {"model"},
    {"predict"},
    {"optim"},
    {"calibration"},
    {"linear"},
    {"time_series", "train"},
]
LAYER_INDICES = {module: index for index, modules in enumerate(LAYERS) for module in modules}
MODULE_DIRECTORIES = sorted(path.parent for path in SOURCE_DIRECTORY.rglob("mod.rs"))

for_each_directory = pytest.mark.parametrize(
    "directory",
    MODULE_DIRECTORIES,
    ids=lambda directory: directory.relative_to(SOURCE_DIRECTORY).as_posix(),
)


def read_sources(directory):
    """Return the code of each file in `directory` by module name, without comments or tests."""
    sources = {}
    for path in directory.glob("*.rs"):
        if path.stem != "tests" and not path.match("kernel/reference.rs"):
            code, _, _ = path.read_text(encoding="utf-8").partition("#[cfg(test)]\nmod tests {")
            sources[path.stem] = re.sub(r"//.*", "", code)
    return sources


def find_sibling_imports(code):
    """Return the first segment of each `super::` path, or "" for a braced list of segments."""
    return set(re.findall(r"\bsuper::(\w*)", code))


def test_every_top_level_module_has_a_layer():
    assert {path.stem for path in SOURCE_DIRECTORY.iterdir()} == {"lib", *LAYER_INDICES}


@for_each_directory
def test_directory_imports_only_from_earlier_layers(directory):
    layer_index = LAYER_INDICES[directory.relative_to(SOURCE_DIRECTORY).parts[0]]
    violations = [
        f"{module}.rs imports crate::{imported_module}"
        for module, code in read_sources(directory).items()
        for imported_module in re.findall(r"\bcrate::(\w*)", code)
        if LAYER_INDICES.get(imported_module, len(LAYERS)) >= layer_index
    ]
    assert not violations


@for_each_directory
def test_submodules_are_private(directory):
    # The compiler then restricts other directories to the re-exports of mod.rs.
    public_modules = {
        name
        for code in read_sources(directory).values()
        for name in re.findall(r"^pub\S* mod (\w+)", code, re.MULTILINE)
    }
    assert not public_modules or directory.name == "kernel"


@for_each_directory
def test_files_import_siblings_by_module_name(directory):
    # An import through a re-export of mod.rs would hide an edge from the test for cycles.
    sources = read_sources(directory)
    violations = [
        f"{module}.rs imports super::{name}"
        for module, code in sources.items()
        for name in find_sibling_imports(code) - sources.keys()
    ]
    assert not violations


@for_each_directory
def test_file_imports_are_acyclic(directory):
    graph = {module: find_sibling_imports(code) for module, code in read_sources(directory).items()}
    TopologicalSorter(graph).prepare()  # Raises CycleError, which lists the files of a cycle.
