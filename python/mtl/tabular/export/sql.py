"""Translation of the graph to one SELECT statement.

SQL has no variables, so a common subexpression is bound to a column of a stage: a subquery that
precedes all uses of that column. A value that depends on a label is a column of a lookup table,
which is joined in the stage that reads it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from sqlglot import exp, parse_one

from mtl.errors import MtlError
from mtl.tabular.export.graph import (
    AffineNode,
    GraphNode,
    LabelEncoding,
    LookupNode,
    NumericInputNode,
    Operation,
    OperationNode,
    get_dependencies,
    iter_topological_order,
    sum_pairwise,
)
from mtl.tabular.schema import Float64Array

type SqlExpression = Any
"""A node of a SQLGlot syntax tree. It has one parent, so it must be copied to be used twice."""

_DIALECTS = ("duckdb", "postgres", "sqlite")
# PostgreSQL allows 1,664 columns in a SELECT, and SQLite 2,000.
_MAX_COLUMNS = 1600
_MAX_LOOKUP_VALUES = 2_000_000
# The size of the CASE expression for a maximum is quadratic in its number of operands.
_MAX_CASE_OPERANDS = 6
_SOURCE_ALIAS = "mtl_source"
_ARITHMETIC_OPERATORS = {
    "add": exp.Add,
    "subtract": exp.Sub,
    "multiply": exp.Mul,
    "divide": exp.Div,
}
# Parsing from text supports PostgreSQL's booleans, and prevents SQLite from casting "n/a" to 0.
_PARSE_NUMBER_TEMPLATE = parse_one(
    """CASE WHEN :text = 'true' THEN 1 WHEN :text = 'false' THEN 0
    WHEN LTRIM(:text, '+-.e0123456789') = '' AND LTRIM(:text, '+-.e') <> ''
    THEN CAST(:text AS DOUBLE) END"""
).transform(
    # SQLGlot would generate TRIM(LEADING ... FROM ...), which SQLite lacks. LTRIM is portable.
    lambda node: (
        exp.Anonymous(this="LTRIM", expressions=[node.this, node.expression])
        if isinstance(node, exp.Trim)
        else node
    )
)


def generate_sql(outputs: Mapping[str, GraphNode], table: Any, schema: Any, dialect: Any) -> str:
    """Return a query that selects all columns of `table`, followed by `outputs`.

    If `dialect` is None, the query is valid in all of `_DIALECTS`.
    """
    if not (table and isinstance(table, str)):
        raise MtlError(
            f"table must be the name of the table that the query reads, got {table!r}. "
            'Pass table="readings" (--table)'
        )
    if not isinstance(schema, str | None):
        raise MtlError(f"schema must be a string or None, got {schema!r}")
    if dialect not in (None, *_DIALECTS):
        raise MtlError(f"dialect must be one of {', '.join(_DIALECTS)}, got {dialect!r}")
    source = exp.Table(
        this=_quote_identifier(table), db=_quote_identifier(schema) if schema else None
    ).as_(_SOURCE_ALIAS)
    # Generated table names must not shadow `table`.
    builder = _SqlQueryBuilder(dialect, "own_" if table.lower().startswith("mtl_") else "mtl_")
    columns = dict(zip(outputs, builder.translate_graph(list(outputs.values())), strict=True))
    if dialect == "duckdb":
        query = builder.build_flat_query(columns, source)
    else:
        query = builder.build_correlated_query(columns, source)
    if lookup_ctes := builder.build_lookup_ctes():
        query.set("with_", exp.With(expressions=[*lookup_ctes, *query.ctes]))
    return str(query.sql(dialect or "postgres", pretty=True, copy=False)) + "\n"


class _LookupTable(NamedTuple):
    """A table of constants, which is joined on the equality of its `keys` and `join_value`."""

    join_value: SqlExpression
    keys: Sequence[str | int]
    """Labels, or the indices that they map to."""
    columns: list[Float64Array | list[int]]


class _StageColumn(NamedTuple):
    stage_index: int
    """The stage that computes `expression`. Stage 0 reads no other stage."""
    expression: SqlExpression


class _SqlReferences(NamedTuple):
    """The names of the stage columns and of the lookup tables that expressions read."""

    column_names: list[str]
    table_names: list[str]


class _SqlQueryBuilder:
    """Accumulates the stage columns and lookup tables of one query."""

    def __init__(self, dialect: str | None, name_prefix: str) -> None:
        self._dialect, self._name_prefix = dialect, name_prefix
        self._stage_columns: dict[str, _StageColumn] = {}
        self._lookup_tables: dict[str, _LookupTable] = {}
        self._lookup_value_count = 0
        self._current_tables: dict[LabelEncoding, str] = {}
        """For each label column, the lookup table to which its next column is appended."""

    def translate_graph(self, roots: list[GraphNode]) -> list[SqlExpression]:
        """Return an expression for each of the scalar nodes `roots`."""
        nodes = list(iter_topological_order(roots))
        use_counts = Counter(dependency for node in nodes for dependency in get_dependencies(node))
        # An affine node reads each input once per rule, so its inputs are always bound.
        for node in nodes:
            if isinstance(node, AffineNode):
                use_counts.update(node.inputs)
        translations: dict[GraphNode, list[SqlExpression]] = {}
        for node in nodes:
            translations[node] = self._translate_node(node, translations)
            if use_counts[node] > 1:
                translations[node] = list(map(self._bind_column, translations[node]))
        return [translations[root][0] for root in roots]

    def build_correlated_query(
        self, columns: dict[str, SqlExpression], source: SqlExpression
    ) -> SqlExpression:
        """Return a query with one correlated subquery per column, which hides the stage columns."""
        query = exp.select(f"{_SOURCE_ALIAS}.*").from_(source)
        for name, expression in columns.items():
            *inner_stages, final_stage = self._build_stages({name: expression})
            for stage in inner_stages:
                # Without an OFFSET, the planner would inline each expression into all of its uses.
                stage.limit(1, copy=False).offset(0, copy=False)
            subquery = exp.Subquery(this=self._chain_stages(inner_stages, final_stage))
            query.append("expressions", exp.Alias(this=subquery, alias=_quote_identifier(name)))
        return query

    def build_flat_query(
        self, columns: dict[str, SqlExpression], source: SqlExpression
    ) -> SqlExpression:
        """Return a DuckDB query whose stages scan all rows and carry the source row as a struct."""
        *inner_stages, final_stage = self._build_stages(columns)
        inner_stages[0].from_(source, copy=False)
        for stage in inner_stages:
            stage.append("expressions", exp.column(_SOURCE_ALIAS))
        final_stage.set("expressions", [parse_one(f"{_SOURCE_ALIAS}.*"), *final_stage.expressions])
        return self._chain_stages(inner_stages, final_stage)

    def build_lookup_ctes(self) -> list[SqlExpression]:
        """Return a common table expression for each lookup table."""
        return [
            exp.CTE(
                this=_build_values_clause(table),
                alias=exp.TableAlias(
                    this=name, columns=["id", *(f"c{index}" for index in range(len(table.columns)))]
                ),
                materialized=True,
            )
            for name, table in self._lookup_tables.items()
        ]

    def _translate_node(
        self, node: GraphNode, translations: Mapping[GraphNode, list[SqlExpression]]
    ) -> list[SqlExpression]:
        """Return one expression per element of `node`, given its dependencies' expressions."""
        if isinstance(node, NumericInputNode):
            return [self._parse_numeric_column(node.column)]
        if isinstance(node, LookupNode):
            return [self._build_lookup(node.labels, node.values)]
        if isinstance(node, AffineNode):
            inputs = [translations[input_node][0] for input_node in node.inputs]
            return [
                self._build_affine(inputs, rule_weights, node.labels)
                for rule_weights in node.weights.transpose(2, 1, 0)
            ]
        assert isinstance(node, OperationNode)
        operands = [
            translations[operand]
            if isinstance(operand, GraphNode)
            else [_to_number_literal(operand)]
            for operand in node.operands
        ]
        if node.operation == "sum":
            return [_build_sum(operands[0])]
        if node.operation == "max":
            return [self._bind_column(self._build_maximum(operands[0]))]
        length = max(map(len, operands))
        vectors = [_broadcast_elements(elements, length) for elements in operands]
        return [
            _build_operation(node.operation, *map(_copy_if_column, arguments))
            for arguments in zip(*vectors, strict=True)
        ]

    def _parse_numeric_column(self, column: str) -> SqlExpression:
        if self._dialect == "duckdb":
            return exp.TryCast(this=_to_source_column(column), to=exp.DataType.build("double"))
        text = self._bind_column(exp.Lower(this=_to_trimmed_text(column)))
        return exp.replace_placeholders(_PARSE_NUMBER_TEMPLATE, text=text)

    def _build_affine(
        self, inputs: list[SqlExpression], weights: Float64Array, labels: LabelEncoding | None
    ) -> SqlExpression:
        """Return the expression of one rule, for (1 + inputs, label indices) `weights`."""
        intercept = self._build_lookup(labels, weights[0])
        products = (
            exp.Mul(this=input_expression.copy(), expression=self._build_lookup(labels, slopes))
            for input_expression, slopes in zip(inputs, weights[1:], strict=True)
            if slopes.any()
        )
        return _build_sum([intercept, *products])

    def _build_lookup(self, labels: LabelEncoding | None, values: Float64Array) -> SqlExpression:
        """Return a literal if all `values` are equal, and otherwise a column of a lookup table."""
        if labels is None or (values == values[0]).all():
            return _to_number_literal(values[0])
        self._lookup_value_count += len(values)
        if self._lookup_value_count > _MAX_LOOKUP_VALUES:
            raise MtlError(
                f"the model has at least {self._lookup_value_count:,} lookup values, expected at "
                f"most {_MAX_LOOKUP_VALUES:,} for SQL. Export it to ONNX, or fit fewer rules or "
                "units"
            )
        if labels not in self._current_tables:
            table = _LookupTable(self._bind_label_index(labels), range(len(values)), [])
            self._current_tables[labels] = self._add_lookup_table(table)
        table = self._lookup_tables[self._current_tables[labels]]
        if len(table.columns) == _MAX_COLUMNS:
            table = table._replace(columns=[])
            self._current_tables[labels] = self._add_lookup_table(table)
        table.columns.append(values)
        return exp.column(f"c{len(table.columns) - 1}", self._current_tables[labels])

    def _bind_label_index(self, labels: LabelEncoding) -> SqlExpression:
        """Return a stage column that holds the lookup index of each row's label."""
        label = exp.Coalesce(
            this=_to_trimmed_text(labels.column), expressions=[_to_string_literal("")]
        )
        table = _LookupTable(
            self._bind_column(label), list(labels.indices), [list(labels.indices.values())]
        )
        index_column = exp.column("c0", self._add_lookup_table(table))
        default_index = exp.Literal.number(labels.default_index)
        return self._bind_column(exp.func("coalesce", index_column, default_index))

    def _add_lookup_table(self, table: _LookupTable) -> str:
        name = f"{self._name_prefix}table{len(self._lookup_tables)}"
        self._lookup_tables[name] = table
        return name

    def _build_maximum(self, operands: list[SqlExpression]) -> SqlExpression:
        if self._dialect in ("duckdb", "postgres"):
            arguments = [operand.copy() for operand in operands]
            return exp.Anonymous(this="GREATEST", expressions=arguments)
        # SQLite names that function MAX and limits it to 127 arguments, so a tree of CASE is used.
        while len(operands) > 1:
            operands = [
                self._bind_column(_build_case_maximum(operands[start : start + _MAX_CASE_OPERANDS]))
                for start in range(0, len(operands), _MAX_CASE_OPERANDS)
            ]
        return operands[0]

    def _bind_column(self, expression: SqlExpression) -> SqlExpression:
        """Add `expression` to the first stage after its dependencies, and return its column."""
        if isinstance(expression, exp.Column) and not expression.table:
            return expression
        column_names = self._find_references([expression]).column_names
        stage_index = 1 + self._get_last_stage_index(column_names)
        name = f"{self._name_prefix}{len(self._stage_columns)}"
        self._stage_columns[name] = _StageColumn(stage_index, expression)
        return exp.column(name)

    def _get_last_stage_index(self, column_names: list[str]) -> int:
        return max((self._stage_columns[name].stage_index for name in column_names), default=-1)

    def _find_references(self, expressions: Iterable[SqlExpression]) -> _SqlReferences:
        columns = [column for root in expressions for column in root.find_all(exp.Column)]
        table_names = list(
            dict.fromkeys(column.table for column in columns if column.table in self._lookup_tables)
        )
        columns += [self._lookup_tables[name].join_value for name in table_names]
        column_names = list(dict.fromkeys(column.name for column in columns if not column.table))
        return _SqlReferences(column_names, table_names)

    def _build_stages(self, columns: dict[str, SqlExpression]) -> list[SqlExpression]:
        """Return the SELECTs that compute `columns`, in evaluation order and without a FROM."""
        stages: list[SqlExpression] = []
        while columns:
            if len(columns) > _MAX_COLUMNS:
                raise MtlError(
                    f"the model's rules and inputs need {len(columns):,} columns in one SELECT, "
                    f"expected at most {_MAX_COLUMNS:,} for SQL. Export it to ONNX"
                )
            column_names, table_names = self._find_references(columns.values())
            joins = [
                exp.Join(
                    this=exp.table_(name),
                    side="LEFT",
                    on=exp.column("id", name).eq(self._lookup_tables[name].join_value),
                )
                for name in table_names
            ]
            projections = [
                exp.Alias(this=expression, alias=_quote_identifier(name))
                for name, expression in columns.items()
            ]
            stages.insert(0, exp.Select(expressions=projections, joins=joins))
            # The preceding stage computes its own columns, and forwards those of earlier stages.
            preceding_index = self._get_last_stage_index(column_names)
            columns = {
                name: self._stage_columns[name].expression.copy()
                if self._stage_columns[name].stage_index == preceding_index
                else exp.column(name)
                for name in column_names
            }
        return stages

    def _chain_stages(
        self, inner_stages: list[SqlExpression], final_stage: SqlExpression
    ) -> SqlExpression:
        """Make each stage read its predecessor, and add `inner_stages` to `final_stage` as CTEs."""
        for index, (stage, next_stage) in enumerate(pairwise([*inner_stages, final_stage])):
            name = f"{self._name_prefix}stage{index}"
            next_stage.from_(name, copy=False)
            final_stage.with_(name, stage, copy=False)
        return final_stage


def _build_values_clause(table: _LookupTable) -> SqlExpression:
    columns = [
        [
            _to_string_literal(key) if isinstance(key, str) else exp.convert(key)
            for key in table.keys
        ]
    ]
    for values in table.columns:
        if isinstance(values, list):
            columns.append(list(map(exp.convert, values)))
        else:
            # The cast of the first value sets the column type, which PostgreSQL infers as decimal.
            first_value = exp.cast(_to_number_literal(values[0]), "double")
            columns.append([first_value, *map(_to_number_literal, values[1:])])
    rows = [exp.Tuple(expressions=list(row)) for row in zip(*columns, strict=True)]
    return exp.Values(expressions=rows)


def _build_operation(operation: Operation, *operands: SqlExpression) -> SqlExpression:
    if operation in _ARITHMETIC_OPERATORS:
        left, right = map(_add_parentheses, operands)
        return _ARITHMETIC_OPERATORS[operation](this=left, expression=right)
    if operation == "less":
        left, right = operands
        return exp.LT(this=left, expression=right)
    if operation == "between":
        value, low, high = operands
        return exp.Between(this=value, low=low, high=high)
    if operation == "where":
        condition, if_true, if_false = operands
        # Nested conditionals are flattened to one CASE, because SQLite's parser has a small stack.
        case = if_false if isinstance(if_false, exp.Case) else exp.Case(ifs=[], default=if_false)
        case.set("ifs", [exp.If(this=condition, true=if_true), *case.args["ifs"]])
        return case
    return exp.func(operation, *operands, copy=False)


def _build_case_maximum(operands: list[SqlExpression]) -> SqlExpression:
    branches = [
        exp.If(
            this=exp.and_(*(operand >= later_operand for later_operand in operands[index + 1 :])),
            true=operand.copy(),
        )
        for index, operand in enumerate(operands[:-1])
    ]
    return exp.Case(ifs=branches, default=operands[-1].copy()) if branches else operands[0]


def _build_sum(operands: list[SqlExpression]) -> SqlExpression:
    return sum_pairwise(
        operands, lambda left, right: exp.Add(this=left, expression=_add_parentheses(right))
    )


def _add_parentheses(expression: SqlExpression) -> SqlExpression:
    return exp.Paren(this=expression) if isinstance(expression, exp.Binary) else expression


def _copy_if_column(expression: SqlExpression) -> SqlExpression:
    """Return `expression` for use in a new parent. Only columns are used more than once."""
    return expression.copy() if isinstance(expression, exp.Column) else expression


def _broadcast_elements(elements: list[SqlExpression], length: int) -> list[SqlExpression]:
    return elements if len(elements) == length else [elements[0].copy() for _ in range(length)]


def _to_source_column(column: str) -> SqlExpression:
    return exp.column(_quote_identifier(column), _SOURCE_ALIAS)


def _to_trimmed_text(column: str) -> SqlExpression:
    return exp.Trim(this=exp.cast(_to_source_column(column), "text"))


def _to_number_literal(value: float) -> SqlExpression:
    if math.isnan(value):
        return exp.Null()
    # DuckDB parses a literal without an exponent as a decimal.
    text = repr(float(value))
    return exp.Literal(this=text if "e" in text else f"{text}e0", is_string=False)


def _to_string_literal(text: str) -> SqlExpression:
    _check_no_nul(text)
    return exp.Literal.string(text)


def _quote_identifier(name: str) -> SqlExpression:
    _check_no_nul(name)
    return exp.to_identifier(name, quoted=True)


def _check_no_nul(text: str) -> None:
    if "\0" in text:
        raise MtlError(
            f"names and labels in SQL must not contain a NUL byte, got {text!r}. "
            "Rename it and refit"
        )
