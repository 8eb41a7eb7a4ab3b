"""Tabular models. Import from a subpackage only the names that its `__init__` exports."""
