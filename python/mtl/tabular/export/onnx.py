"""Translation of the graph to ONNX. Each value is a float64 (rows, 1) or (rows, rules) tensor."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from mtl import _native
from mtl.errors import MtlError
from mtl.tabular.export.graph import (
    AffineNode,
    GraphNode,
    LabelEncoding,
    LookupNode,
    NumericInputNode,
    Operation,
    OperationNode,
    iter_topological_order,
)

# Opset 20 is the first with StringSplit, which is used to trim labels.
_OPSET_VERSIONS = {"": 20, "ai.onnx.ml": 4}
# A Protocol Buffers message is limited to 2 GiB.
_MAX_CONSTANT_BYTES = 2_000_000_000
_OPERATORS: dict[Operation, str] = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "sin": "Sin",
    "exp": "Exp",
    "ln": "Log",
    "less": "Less",
    "where": "Where",
    "max": "ReduceMax",
    "sum": "ReduceSum",
}


def serialize_onnx(outputs: Mapping[str, GraphNode], input_columns: Sequence[str]) -> bytes:
    """Return the content of an ONNX file that computes `outputs` from `input_columns`."""
    builder = _OnnxGraphBuilder(reserved_names={*outputs, *input_columns})
    for node in iter_topological_order(list(outputs.values())):
        builder.translate_node(node)
    for name, node in outputs.items():
        builder.add_output(name, node)
    opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSET_VERSIONS.items()]
    model = helper.make_model(
        helper.make_graph(
            builder.onnx_nodes,
            "mtl",
            [_make_column_info(name, builder.input_types[name]) for name in input_columns],
            [_make_column_info(name, TensorProto.DOUBLE) for name in outputs],
            builder.constants,
        ),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="mtl",
        producer_version=_native.__version__,
    )
    return bytes(model.SerializeToString())


def _make_column_info(name: str, element_type: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type, ["rows"])


class _OnnxGraphBuilder:
    """Accumulates ONNX nodes and constants. Each `_add_*` method returns its tensor's name."""

    def __init__(self, reserved_names: set[str]) -> None:
        self.onnx_nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.input_types: dict[str, int] = {}
        self._node_tensors: dict[GraphNode, str] = {}
        self._index_tensors: dict[LabelEncoding, str] = {}
        self._unused_names = (
            name for index in count() if (name := f"v{index}") not in reserved_names
        )
        self._constant_bytes = 0
        self._rule_axis = self._add_constant([1], np.int64)

    def translate_node(self, node: GraphNode) -> None:
        """Add the ONNX nodes that compute `node`, whose dependencies must be translated already."""
        match node:
            case NumericInputNode(column):
                self.input_types[column] = TensorProto.DOUBLE
                self._node_tensors[node] = self._add_node("Unsqueeze", column, self._rule_axis)
            case LookupNode(labels, values):
                self._node_tensors[node] = self._add_lookup(values[:, None], labels)
            case AffineNode():
                self._node_tensors[node] = self._add_affine(node)
            case OperationNode(operation, operands):
                operand_tensors = [
                    self._node_tensors[operand]
                    if isinstance(operand, GraphNode)
                    else self._add_constant(operand)
                    for operand in operands
                ]
                self._node_tensors[node] = self._add_operation(operation, operand_tensors)

    def add_output(self, name: str, node: GraphNode) -> None:
        """Expose the translated scalar `node` as the one-dimensional tensor `name`."""
        inputs = [self._node_tensors[node], self._rule_axis]
        self.onnx_nodes.append(helper.make_node("Squeeze", inputs, [name]))

    def _add_operation(self, operation: Operation, operands: list[str]) -> str:
        if operation == "between":
            value, low, high = operands
            is_above_low = self._add_node("LessOrEqual", low, value)
            is_below_high = self._add_node("LessOrEqual", value, high)
            return self._add_node("And", is_above_low, is_below_high)
        axes = [self._rule_axis] if operation in ("max", "sum") else []
        return self._add_node(_OPERATORS[operation], *operands, *axes)

    def _add_affine(self, node: AffineNode) -> str:
        inputs = [self._node_tensors[input_node] for input_node in node.inputs]
        result = self._add_lookup(node.weights[:, 0], node.labels)
        if node.labels is None and inputs:
            matrix = self._add_node("Concat", *inputs, axis=1)
            return self._add_node("Gemm", matrix, self._add_constant(node.weights[0, 1:]), result)
        # Gathering the weights of all inputs for all rows at once could require gigabytes.
        for weight_index, input_tensor in enumerate(inputs, 1):
            slopes = self._add_lookup(node.weights[:, weight_index], node.labels)
            result = self._add_node("Add", result, self._add_node("Mul", slopes, input_tensor))
        return result

    def _add_lookup(self, table: ArrayLike, labels: LabelEncoding | None) -> str:
        if labels is None:
            return self._add_constant(table)
        if labels not in self._index_tensors:
            self._index_tensors[labels] = self._add_label_encoder(labels)
        return self._add_node("Gather", self._add_constant(table), self._index_tensors[labels])

    def _add_label_encoder(self, labels: LabelEncoding) -> str:
        self.input_types[labels.column] = TensorProto.STRING
        # With `maxsplit=0`, StringSplit only trims whitespace.
        trimmed_labels, substring_counts = next(self._unused_names), next(self._unused_names)
        self.onnx_nodes.append(
            helper.make_node(
                "StringSplit", [labels.column], [trimmed_labels, substring_counts], maxsplit=0
            )
        )
        # Its output has no column if every label is empty, so a column of zeros is appended. The
        # indices are relative to that of the empty label, for which the zeros then stand.
        empty_index = labels.indices.get("", labels.default_index)
        relative_indices = self._add_node(
            "LabelEncoder",
            trimmed_labels,
            domain="ai.onnx.ml",
            keys_strings=list(labels.indices),
            values_int64s=[index - empty_index for index in labels.indices.values()],
            default_int64=labels.default_index - empty_index,
        )
        padded = self._add_node("Pad", relative_indices, self._add_constant([0, 0, 0, 1], np.int64))
        first_column = self._add_node("Gather", padded, self._add_constant(0, np.int64), axis=1)
        return self._add_node("Add", first_column, self._add_constant(empty_index, np.int64))

    def _add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = next(self._unused_names)
        self.onnx_nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _add_constant(self, values: ArrayLike, dtype: type = np.float64) -> str:
        array: Any = np.asarray(values, dtype)
        self._constant_bytes += array.nbytes
        if self._constant_bytes > _MAX_CONSTANT_BYTES:
            raise MtlError(
                f"the model has at least {self._constant_bytes:,} bytes of parameters, expected at "
                f"most {_MAX_CONSTANT_BYTES:,} for ONNX's limit of 2 GiB. Fit fewer rules or units"
            )
        name = next(self._unused_names)
        self.constants.append(numpy_helper.from_array(array, name))
        return name
