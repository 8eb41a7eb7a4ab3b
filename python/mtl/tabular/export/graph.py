"""The computation graph of a prediction, from which ONNX and SQL are generated.

For each row of a table, a node's value is a float64 scalar or a vector with one element per rule.
Scalars are broadcast against vectors. A missing value is NaN, or NULL in SQL, and propagates.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from mtl.tabular.schema import Float64Array

type Operation = Literal[
    "add",
    "subtract",
    "multiply",
    "divide",
    "sin",
    "exp",
    "ln",
    "less",
    "between",
    "where",
    "max",
    "sum",
]
type Operand = GraphNode | float


class GraphNode:
    """A node of the graph. Nodes compare by identity, and a shared node is evaluated once."""

    def __add__(self, other: Operand) -> GraphNode:
        return OperationNode("add", (self, other))

    def __sub__(self, other: Operand) -> GraphNode:
        return OperationNode("subtract", (self, other))

    def __mul__(self, other: Operand) -> GraphNode:
        return OperationNode("multiply", (self, other))

    def __truediv__(self, other: Operand) -> GraphNode:
        return OperationNode("divide", (self, other))


@dataclass(frozen=True, eq=False)
class LabelEncoding:
    """The mapping from a column of labels to lookup indices. Labels are trimmed first."""

    column: str
    indices: Mapping[str, int]
    """The index of each label. The key of a null is the empty string."""
    default_index: int
    """The index of a label that is not in `indices`."""


@dataclass(frozen=True, eq=False)
class NumericInputNode(GraphNode):
    """A numeric input column."""

    column: str


@dataclass(frozen=True, eq=False)
class LookupNode(GraphNode):
    """The element of `values` at the index of the row's label."""

    labels: LabelEncoding
    values: Float64Array


@dataclass(frozen=True, eq=False)
class AffineNode(GraphNode):
    """For each rule, an intercept plus the dot product of its slopes and `inputs`."""

    inputs: tuple[GraphNode, ...]
    weights: Float64Array
    """Of shape (label indices, 1 + inputs, rules). Without `labels`, the first size is 1."""
    labels: LabelEncoding | None


@dataclass(frozen=True, eq=False)
class OperationNode(GraphNode):
    """An element-wise operation, or the reduction of a vector by `max` or `sum`.

    `less` and `between` are the conditions of `where`. They are false for a missing value.
    """

    operation: Operation
    operands: tuple[Operand, ...]


def apply_operation(operation: Operation, *operands: Operand) -> GraphNode:
    """Return the node that applies `operation` to `operands`."""
    return OperationNode(operation, operands)


def sum_pairwise[T](values: list[T], add: Callable[[T, T], T]) -> T:
    """Return the sum of `values` as a balanced tree, because parsers limit expression depth."""
    if len(values) == 1:
        return values[0]
    middle = len(values) // 2
    return add(sum_pairwise(values[:middle], add), sum_pairwise(values[middle:], add))


def iter_topological_order(roots: list[GraphNode]) -> Iterator[GraphNode]:
    """Yield `roots` and their transitive dependencies once each, dependencies first."""
    visited_nodes: set[GraphNode] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            yield node
        elif node not in visited_nodes:
            visited_nodes.add(node)
            stack.append((node, True))
            stack += [(dependency, False) for dependency in reversed(get_dependencies(node))]


def get_dependencies(node: GraphNode) -> list[GraphNode]:
    """Return the nodes whose values `node` reads directly."""
    if isinstance(node, OperationNode):
        return [operand for operand in node.operands if isinstance(operand, GraphNode)]
    return list(node.inputs) if isinstance(node, AffineNode) else []
