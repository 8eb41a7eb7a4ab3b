"""Export of a model as a computation graph, which is translated to ONNX or SQL."""

from mtl.tabular.export.exporter import export_model
