"""Names in pickles of earlier releases resolve to the current classes and functions."""

import pickle
import sys
from importlib import import_module

import pytest

import mtl
from mtl import pickle_migration


def unpickle_global(module_name, name):
    return pickle.loads(f"c{module_name}\n{name}\n.".encode())


@pytest.mark.parametrize(
    ("module_name", "name"),
    [
        (module_name, name)
        for module_name, aliases in pickle_migration.RENAMED_OBJECTS.items()
        for name in aliases
    ],
)
def test_every_old_name_resolves(module_name, name):
    assert callable(unpickle_global(module_name, name))


def test_deleted_module_resolves_through_deleted_parent_packages(monkeypatch):
    aliases = {"OldError": "mtl.errors.MtlError"}
    monkeypatch.setitem(pickle_migration.RENAMED_OBJECTS, "mtl.deleted.child", aliases)
    try:
        assert unpickle_global("mtl.deleted.child", "OldError") is mtl.MtlError
        assert not hasattr(sys.modules["mtl.deleted.child"], "UnknownError")
    finally:
        del sys.modules["mtl.deleted.child"], sys.modules["mtl.deleted"], mtl.deleted


def test_unlisted_module_is_not_found():
    with pytest.raises(ModuleNotFoundError, match=r"mtl\.unlisted"):
        import_module("mtl.unlisted")
