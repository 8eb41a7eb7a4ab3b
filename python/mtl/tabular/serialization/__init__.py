"""The header and arrays of a tabular model file, and migrations of older formats."""

from mtl.tabular.serialization.format import FORMAT_VERSION, from_header, to_header
