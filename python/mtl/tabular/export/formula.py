"""A model's prediction as a graph: input validation, encoding, the rules and the target bounds."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from mtl import _native
from mtl.tabular.export.graph import (
    AffineNode,
    GraphNode,
    LabelEncoding,
    LookupNode,
    NumericInputNode,
    Operand,
    apply_operation,
    sum_pairwise,
)
from mtl.tabular.frames import format_label, get_numeric_sentinels
from mtl.tabular.prediction import Predictor
from mtl.tabular.schema import (
    UNBOUNDED,
    Encoding,
    Float64Array,
    IndexArray,
    NetworkParameters,
    get_level_inputs,
    index_label_variants,
)

# PostgreSQL raises an error if exp underflows, so activations are clamped to 2⁻⁴⁰ of the maximum.
# The kernels treat a rule as negligible at the same ratio.
_MIN_RELATIVE_LOGIT = -40 * math.log(2)
# The logit of the padding slots of a unit that has fewer specific rules than another.
_PADDING_LOGIT = -1e200
# SQLite converts a number to text with 15 digits, so sentinels match within this relative error.
_SENTINEL_TOLERANCE = 1e-14


def build_prediction_graph(predictor: Predictor) -> dict[str, GraphNode]:
    """Return the node of each output column of `predictor`."""
    schema, mode, network = predictor.schema, predictor.mode, predictor.core.get_parameters()
    inputs_by_feature = list(_encode_features(predictor))
    inputs = tuple(node for feature_inputs in inputs_by_feature for node in feature_inputs)
    # This term is 0, or missing if any feature is, including a feature that no rule depends on.
    first_inputs = [feature_inputs[0] for feature_inputs in inputs_by_feature]
    missing_term = sum_pairwise(first_inputs, GraphNode.__add__) * 0.0

    fleet_index, unit_encoding = len(schema.units), None
    if mode.use_fleet or schema.by is None:
        unit_indices = np.array([fleet_index if mode.use_fleet else 0])
    else:
        unit_encoding = LabelEncoding(schema.by, _index_database_labels(schema.units), fleet_index)
        unit_indices = np.arange(fleet_index + 1)
    is_null = (unit_indices == fleet_index) & (not mode.use_fleet and not mode.unknown_as_fleet)

    outputs = {}
    for target_index, name in enumerate(predictor.output_columns):
        task_indices = unit_indices * len(schema.targets) + target_index
        output = _build_network_output(network, inputs, unit_encoding, task_indices, target_index)
        task_scales = np.where(is_null, np.nan, network.target_scale[task_indices])
        scale = _build_unit_lookup(unit_encoding, task_scales)
        centre = _build_unit_lookup(unit_encoding, network.target_centre[task_indices])
        prediction = output * scale + centre + missing_term
        for sign, bounds in ((-1, network.low[task_indices]), (1, network.high[task_indices])):
            if (sign * bounds < UNBOUNDED).any():
                bound = _build_unit_lookup(unit_encoding, bounds.clip(-UNBOUNDED, UNBOUNDED))
                operands = (prediction, bound) if sign < 0 else (bound, prediction)
                is_out_of_bounds = apply_operation("less", *operands)
                prediction = apply_operation("where", is_out_of_bounds, bound, prediction)
        outputs[name] = prediction
    return outputs


def _encode_features(predictor: Predictor) -> Iterator[list[GraphNode]]:
    """Yield the input nodes of each feature, which reproduce the native encoder."""
    schema, encoding = predictor.schema, predictor.core.get_encoding()
    level_inputs = get_level_inputs(schema, encoding)
    for feature_index, feature in enumerate(schema.features):
        null_values = schema.roles.get_null_values(feature.name)
        centre, gain = encoding.centre[feature_index], encoding.gain[feature_index]
        if feature.levels is not None:
            # The table has one row per level, one for an unknown label and one for a missing label.
            unknown_index, missing_index = len(feature.levels), len(feature.levels) + 1
            level_table = level_inputs[feature.name]
            table = np.vstack([level_table, np.zeros((2, level_table.shape[1]))])
            first_null_index = missing_index if predictor.mode.unknown_as_fleet else unknown_index
            table[first_null_index:] = np.nan
            label_indices = _index_database_labels(feature.levels)
            label_indices |= dict.fromkeys(_list_missing_labels(null_values), missing_index)
            labels = LabelEncoding(feature.name, label_indices, unknown_index)
            yield [LookupNode(labels, values) for values in ((table - centre) * gain).T]
            continue
        sentinels = get_numeric_sentinels(null_values)
        value = _mask_invalid_values(
            NumericInputNode(feature.name), encoding, feature_index, sentinels
        )
        if feature.period is not None:
            angle = value * (math.tau / feature.period)
            # Older ONNX runtimes have no float64 cosine.
            inputs = [apply_operation("sin", angle), apply_operation("sin", angle + math.pi / 2)]
        elif knee := encoding.knee[feature_index]:
            sign = apply_operation("where", apply_operation("less", value, 0.0), -1.0, 1.0)
            inputs = [sign * apply_operation("ln", sign * value / knee + 1.0)]
        else:
            inputs = [value]
        yield [(node - centre) * gain for node in inputs]


def _mask_invalid_values(
    value: GraphNode, encoding: Encoding, feature_index: int, declared_sentinels: list[float]
) -> GraphNode:
    """Return `value`, or a missing value where it is out of range or a sentinel.

    A conventional sentinel is masked only outside the feature's typical range.
    """
    low, high = encoding.low[feature_index], encoding.high[feature_index]
    typical_low, typical_high = encoding.typical_ranges[feature_index]
    lower_sentinel_limit = math.nextafter(typical_low, -math.inf)
    upper_sentinel_limit = math.nextafter(typical_high, math.inf)
    masked_ranges = []
    for declared in declared_sentinels:
        tolerance = abs(declared) * _SENTINEL_TOLERANCE
        masked_ranges.append((declared - tolerance, declared + tolerance))
    for sentinel in np.outer([-1, 1], _native.CONVENTIONAL_SENTINELS).astype(np.float32).ravel():
        # The encoder compares these in float32, so every value that rounds to one is masked.
        with np.errstate(over="ignore"):
            adjacent_floats = np.nextafter(sentinel, np.array([-np.inf, np.inf], np.float32))
        start, end = ((float(sentinel) + float(adjacent)) / 2 for adjacent in adjacent_floats)
        masked_ranges += [
            (start, min(end, lower_sentinel_limit)),
            (max(start, upper_sentinel_limit), end),
        ]
    is_in_range = apply_operation("between", value, max(low, -UNBOUNDED), min(high, UNBOUNDED))
    result = apply_operation("where", is_in_range, value, math.nan)
    for start, end in masked_ranges:
        if (start := max(start, low)) <= (end := min(end, high)):
            is_sentinel = apply_operation("between", value, start, end)
            result = apply_operation("where", is_sentinel, math.nan, result)
    return result


def _build_network_output(
    network: NetworkParameters,
    inputs: tuple[GraphNode, ...],
    unit_encoding: LabelEncoding | None,
    task_indices: IndexArray,
    target_index: int,
) -> GraphNode:
    """Return the activation-weighted mean of the consequents, in scaled target units.

    `task_indices` has the task of each index of `unit_encoding`.
    """
    # The fleet's tasks are last, and have no specific rules or random effects.
    first_rules = np.pad(network.first_rules, (0, len(network.consequents)), "edge")
    shared_rule_count = first_rules[0]
    specific_rule_counts = first_rules[task_indices + 1] - first_rules[task_indices]
    # Each task's slots hold the shared rules, then its specific rules, and then padding.
    slots = np.arange(shared_rule_count + specific_rule_counts.max())
    is_occupied = slots < shared_rule_count + specific_rule_counts[:, None]
    specific_indices = first_rules[task_indices, None] + slots - shared_rule_count
    rule_indices = np.where(slots < shared_rule_count, slots, specific_indices) * is_occupied

    # Expanding the squares makes each logit affine in the inputs and their squares. Float64 has
    # enough precision for the resulting cancellation.
    centres, half_precisions = (
        network.centres.astype(float),
        0.5 / network.widths.astype(float) ** 2,
    )
    intercepts = network.log_weights - (half_precisions * centres**2).sum(axis=1)
    premises = np.column_stack([intercepts, 2 * half_precisions * centres, -half_precisions])
    premises = premises[rule_indices if specific_rule_counts.any() else rule_indices[:1]]
    if specific_rule_counts.any():
        premises[~is_occupied, 0] = _PADDING_LOGIT
    consequents = network.consequents[target_index, rule_indices].astype(float)
    has_random_effect = task_indices < len(network.offsets)
    random_effects = network.offsets[task_indices[has_random_effect]]
    consequents[has_random_effect, :shared_rule_count] += random_effects

    squared_inputs = (node * node for node in inputs)
    logits = _build_affine_node((*inputs, *squared_inputs), premises, unit_encoding)
    relative_logits = logits - apply_operation("max", logits)
    is_negligible = apply_operation("less", relative_logits, _MIN_RELATIVE_LOGIT)
    clamped_logits = apply_operation("where", is_negligible, _MIN_RELATIVE_LOGIT, relative_logits)
    activations = apply_operation("exp", clamped_logits)
    slope_count = consequents.shape[2] - 1
    rule_outputs = _build_affine_node(inputs[:slope_count], consequents, unit_encoding)
    return apply_operation("sum", activations * rule_outputs) / apply_operation("sum", activations)


def _build_affine_node(
    inputs: tuple[GraphNode, ...], weights: Float64Array, unit_encoding: LabelEncoding | None
) -> GraphNode:
    """Return the node for (units, rules, 1 + inputs) `weights`, shared if all units are equal."""
    weights = weights.transpose(0, 2, 1)
    if inputs and (weights == weights[0]).all():
        return AffineNode(inputs, weights[:1], None)
    return AffineNode(inputs, weights, unit_encoding)


def _build_unit_lookup(unit_encoding: LabelEncoding | None, values: Float64Array) -> Operand:
    """Return a lookup of `values` by unit, or a constant if they are all equal."""
    if unit_encoding is None or (values == values[0]).all():
        return float(values[0])
    return LookupNode(unit_encoding, values)


def _index_database_labels(labels: Sequence[str]) -> dict[str, int]:
    """Map each of `labels` to its index, including the forms that a database's cast to text has.

    These are integers as floats, timestamps without fractional seconds, and booleans as 0 and 1.
    """
    indices = index_label_variants(labels)
    aliases = {
        f"{label}.0": index
        for label, index in indices.items()
        if re.fullmatch(r"0|-?[1-9]\d*", label)
    }
    aliases |= {
        label.removesuffix(".000000"): index for label, index in indices.items() if ":" in label
    }
    if set(indices) <= {"false", "true"}:
        aliases |= {str(int(label == "true")): index for label, index in indices.items()}
    return aliases | indices


def _list_missing_labels(null_values: list[float | str]) -> list[str]:
    """Return the strings that denote a missing value of a categorical feature."""
    sentinels = get_numeric_sentinels(null_values, np.float64)
    return ["", *map(format_label, [*null_values, *sentinels]), *map(repr, sentinels)]
