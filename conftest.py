"""Configuration for the doctests of python/mtl. It is outside the package, so no wheel has it."""

import pytest


def pytest_collection_modifyitems(items):
    """Allow MtlWarning in doctests, because the bundled data has outliers and nulls."""
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.filterwarnings("ignore::mtl.MtlWarning"))


@pytest.fixture(autouse=True)
def doctest_working_directory(request):
    """Run each doctest in an empty temporary directory, because examples write files."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
