"""Fixtures for all tests.

The surgery and vision tests run on hosts without Polars, so each fixture imports the tabular code
itself.
"""

import signal

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and the subprocesses that tests interrupt inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def farm_model():
    """A four-rule model of `make_farm()`."""
    from support.datasets import make_farm
    from support.model_fixtures import fit_farm

    return fit_farm(make_farm())


@pytest.fixture
def limit_training_sample(monkeypatch):
    """A function that lowers the size of the training sample, so that a small fit is streamed."""
    from mtl.tabular.training import sampling

    def set_sample_limits(max_rows=None, *, max_values=None, batch_rows=None):
        limits = {
            "_MAX_SAMPLE_ROWS": max_rows,
            "_MAX_SAMPLE_VALUES": max_values,
            "_BATCH_ROWS": batch_rows,
        }
        for name, limit in limits.items():
            if limit is not None:
                monkeypatch.setattr(sampling, name, limit)

    return set_sample_limits


@pytest.fixture
def force_file_scan(monkeypatch):
    """A function after which text files are scanned by each query instead of loaded into memory.

    Its argument `max_cache_bytes` limits the size of the parsed copy in the temporary directory.
    """
    from mtl.tabular.io import reader

    def set_reader_limits(max_cache_bytes=None):
        monkeypatch.setattr(reader, "_MAX_IN_MEMORY_BYTES", 0)
        if max_cache_bytes is not None:
            monkeypatch.setattr(reader, "_MAX_CACHE_BYTES", max_cache_bytes)

    return set_reader_limits


@pytest.fixture
def force_external_sort(monkeypatch):
    """A function that lowers the memory limit of the external sort, so that it spills to disk."""
    from mtl.tabular.metrics import external_sort

    def set_sort_limits(max_bytes, *, block_rows=None):
        monkeypatch.setattr(external_sort, "_MAX_IN_MEMORY_BYTES", max_bytes)
        if block_rows is not None:
            monkeypatch.setattr(external_sort, "_BLOCK_ROWS", block_rows)

    return set_sort_limits


@pytest.fixture
def set_table_batch_rows(monkeypatch):
    """A function that sets the default number of rows in each batch that a table yields."""
    from mtl.tabular.frames import Table

    def set_batch_rows(row_count):
        monkeypatch.setattr(Table.iter_batches, "__defaults__", (row_count,))

    return set_batch_rows


@pytest.fixture(params=["in_memory", "scanned"])
def write_table_file(request, tmp_path, force_file_scan):
    """A function that writes a file. The test runs once for each way in which files are read."""
    if request.param == "scanned":
        force_file_scan()

    def write_file(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file
