"""The forward pass of one unit of a model, as matrix products in JAX, PyTorch and ONNX Runtime.

Each baseline has several variants, and the benchmark reports the fastest. Only the graph from
`Model.export` looks up the unit, checks for invalid values and computes in float64.
"""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from inference_cases import generate_features
from numpy.typing import NDArray

import mtl

type Float32Array = NDArray[np.float32]
type ArrayPredictor = Callable[[Float32Array], Float32Array]

# The blocked variants process this many rows per call, so intermediate matrices fit in the cache.
BLOCK_ROW_COUNT = 10_000
# Above this row count, unblocked intermediate matrices take gigabytes and slow down the call.
MAX_UNBLOCKED_ROW_COUNT = 1_000_000


class Variant(NamedTuple):
    name: str
    predict: ArrayPredictor


class NetworkWeights(NamedTuple):
    """The weights as NumPy, JAX or PyTorch arrays.

    With z = (x - centre) * scale, the rule logits are z² @ quadratic + z @ linear + constant.
    """

    centre: Any
    scale: Any
    quadratic: Any
    linear: Any
    constant: Any
    slopes: Any
    intercepts: Any
    lower_bound: Any
    upper_bound: Any

    @classmethod
    def from_model(cls, model: mtl.Model) -> Self:
        """Extract the first unit and target, folding the target scale into the consequents."""
        arrays = {name: array.astype(np.float64) for name, array in model.arrays().items()}
        centres, precision = arrays["network.centres"], 0.5 / arrays["network.widths"] ** 2
        input_centre, input_scale = arrays["encoder.features"][:, 4:6].T
        target_location, target_scale, lower_bound, upper_bound = arrays["network.scales"][0]
        consequents = target_scale * (
            arrays["network.consequents"][0] + arrays["network.offsets"][0]
        )
        weights = cls(
            centre=input_centre,
            scale=input_scale,
            quadratic=-precision.T,
            linear=(2 * precision * centres).T,
            constant=arrays["network.log_weights"] - (precision * centres**2).sum(axis=1),
            slopes=consequents[:, 1:].T,
            intercepts=consequents[:, 0] + target_location,
            lower_bound=max(lower_bound, -1e38),
            upper_bound=min(upper_bound, 1e38),
        )
        return cls(*(np.array(values, dtype=np.float32, order="C") for values in weights))


def predict_row_major(xp: Any, weights: NetworkWeights, x: Any) -> Any:
    """Predict with (rows, rules) matrices. The array namespace `xp` is torch or jax.numpy."""
    z = (x - weights.centre) * weights.scale
    logits = (z * z) @ weights.quadratic + z @ weights.linear + weights.constant
    rule_outputs = z @ weights.slopes + weights.intercepts
    return _compute_weighted_mean(xp, weights, logits, rule_outputs, axis=1)


def predict_rule_major(xp: Any, weights: NetworkWeights, x: Any) -> Any:
    """Predict with (rules, rows) matrices, so that sums over rules are vectorised across rows."""
    z = ((x - weights.centre) * weights.scale).T
    coefficients = xp.concatenate([weights.quadratic, weights.linear]).T
    logits = coefficients @ xp.concatenate([z * z, z]) + weights.constant[:, None]
    rule_outputs = weights.slopes.T @ z + weights.intercepts[:, None]
    return _compute_weighted_mean(xp, weights, logits, rule_outputs, axis=0)


def _compute_weighted_mean(
    xp: Any, weights: NetworkWeights, logits: Any, rule_outputs: Any, axis: int
) -> Any:
    activations = xp.exp(logits - xp.amax(logits, axis=axis, keepdims=True))
    mean = (activations * rule_outputs).sum(axis) / activations.sum(axis)
    return xp.clip(mean, weights.lower_bound, weights.upper_bound)


def _make_blocked_predictor(predictor: ArrayPredictor, thread_count: int = 1) -> ArrayPredictor:
    map_blocks = ThreadPoolExecutor(thread_count).map if thread_count > 1 else map

    def predict_blocks(x: Float32Array) -> Float32Array:
        predictions = np.empty(len(x), np.float32)

        def predict_block(start: int) -> None:
            end = start + BLOCK_ROW_COUNT
            predictions[start:end] = predictor(x[start:end])

        list(map_blocks(predict_block, range(0, len(x), BLOCK_ROW_COUNT)))
        return predictions

    return predict_blocks


def build_jax_variants(model: mtl.Model, row_count: int, thread_count: int) -> Iterator[Variant]:
    """Yield the JAX variants. XLA itself uses all available cores, whatever `thread_count` is."""
    import jax

    weights = NetworkWeights(*map(jax.numpy.asarray, NetworkWeights.from_model(model)))
    for function in (predict_row_major, predict_rule_major):
        compiled_function = jax.jit(partial(function, jax.numpy, weights))

        def predict_rows(x: Float32Array, forward: Any = compiled_function) -> Float32Array:
            return np.asarray(forward(x))

        if row_count <= MAX_UNBLOCKED_ROW_COUNT:
            yield Variant(function.__name__, predict_rows)
        if row_count > BLOCK_ROW_COUNT:
            predictor = _make_blocked_predictor(predict_rows, thread_count)
            yield Variant(f"{function.__name__}, parallel blocks", predictor)


def build_torch_variants(model: mtl.Model, row_count: int, thread_count: int) -> Iterator[Variant]:
    import torch

    torch.set_num_threads(thread_count)
    torch.compiler.reset()
    weights = NetworkWeights(*map(torch.from_numpy, NetworkWeights.from_model(model)))
    for function in (predict_row_major, predict_rule_major):
        compiled_function = torch.compile(function, dynamic=False, fullgraph=True)

        def predict_rows(x: Float32Array, forward: Any = compiled_function) -> Float32Array:
            return forward(torch, weights, torch.from_numpy(x)).numpy()

        if row_count <= MAX_UNBLOCKED_ROW_COUNT:
            yield Variant(function.__name__, predict_rows)
        if row_count > BLOCK_ROW_COUNT:
            predictor = _make_blocked_predictor(predict_rows)
            yield Variant(f"{function.__name__}, sequential blocks", predictor)


_ONNX_GRAPH_BODIES = {
    "row_major": """
        affine_logits = Gemm(z, linear, constant)
        logits = Gemm(z_squared, quadratic, affine_logits)
        activations = Softmax<axis = 1>(logits)
        rule_outputs = Gemm(z, slopes, intercepts)
        weighted_outputs = Mul(activations, rule_outputs)
        weighted_mean = MatMul(weighted_outputs, rule_ones)""",
    "mean_consequent": """
        affine_logits = Gemm(z, linear, constant)
        logits = Gemm(z_squared, quadratic, affine_logits)
        activations = Softmax<axis = 1>(logits)
        mean_slopes = Gemm<transB = 1>(activations, slopes)
        linear_terms = Mul(mean_slopes, z)
        linear_sum = MatMul(linear_terms, input_ones)
        mean_intercept = MatMul(activations, intercepts)
        weighted_mean = Add(linear_sum, mean_intercept)""",
    "rule_major": """
        affine_logits = Gemm<transA = 1, transB = 1>(linear, z, constant_column)
        logits = Gemm<transA = 1, transB = 1>(quadratic, z_squared, affine_logits)
        max_logit = ReduceMax(logits, first_axis)
        shifted_logits = Sub(logits, max_logit)
        activations = Exp(shifted_logits)
        rule_outputs = Gemm<transA = 1, transB = 1>(slopes, z, intercept_column)
        weighted_outputs = Mul(activations, rule_outputs)
        weighted_sum = MatMul(rule_ones, weighted_outputs)
        activation_sum = MatMul(rule_ones, activations)
        weighted_mean = Div(weighted_sum, activation_sum)""",
}


def build_onnx_variants(model: mtl.Model, row_count: int, thread_count: int) -> Iterator[Variant]:
    import onnx

    weights = NetworkWeights.from_model(model)
    input_count, rule_count = weights.slopes.shape
    constants = weights._asdict() | {
        "rule_ones": np.ones(rule_count, np.float32),
        "input_ones": np.ones(input_count, np.float32),
        "constant_column": weights.constant[:, None],
        "intercept_column": weights.intercepts[:, None],
        "first_axis": np.zeros(1, np.int64),
    }

    def make_variant(name: str, load_predictor: Callable[[int], ArrayPredictor]) -> Variant:
        if row_count <= BLOCK_ROW_COUNT:
            return Variant(name, load_predictor(thread_count))
        predictor = _make_blocked_predictor(load_predictor(1), thread_count)
        return Variant(f"{name}, parallel blocks", predictor)

    for graph_name, graph_body in _ONNX_GRAPH_BODIES.items():
        onnx_model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 21]>
            network (float[row_count, {input_count}] x) => (float[row_count] y) {{
                centred = Sub(x, centre)
                z = Mul(centred, scale)
                z_squared = Mul(z, z)
                {graph_body}
                y = Clip(weighted_mean, lower_bound, upper_bound)
            }}""")
        input_names = {name for node in onnx_model.graph.node for name in node.input}
        onnx_model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name)
            for name, array in constants.items()
            if name in input_names
        )
        yield make_variant(graph_name, partial(_load_graph, onnx_model.SerializeToString()))
    yield make_variant("exported", partial(_load_exported_model, model))


def _load_graph(serialised_model: bytes, thread_count: int) -> ArrayPredictor:
    run_session = _create_session(serialised_model, thread_count).run
    return lambda x: run_session(["y"], {"x": x})[0]


def _load_exported_model(model: mtl.Model, thread_count: int) -> ArrayPredictor:
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/model.onnx"
        model.export(path)
        run_session = _create_session(path, thread_count).run

    def predict_rows(x: Float32Array) -> Float32Array:
        columns = dict(zip(model.features, x.T.astype(np.float64, order="C"), strict=True))
        return run_session(None, columns | {model.by: np.full(len(x), model.units[0])})[0]

    return predict_rows


def _create_session(path_or_bytes: str | bytes, thread_count: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    return onnxruntime.InferenceSession(path_or_bytes, options)


def fit_lightgbm_surrogate(model: mtl.Model, thread_count: int) -> ArrayPredictor:
    """Fit LightGBM with its defaults (100 trees of 31 leaves) to the predictions of `model`."""
    import lightgbm

    x = generate_features(2000, len(model.features))
    dataset = lightgbm.Dataset(x, model.predict_array(x, model.units[0])[:, 0])
    booster = lightgbm.train({"verbose": -1, "num_threads": thread_count}, dataset)
    return lambda x: booster.predict(x, num_threads=thread_count)


VARIANT_BUILDERS = {
    "jax": build_jax_variants,
    "torch": build_torch_variants,
    "onnx": build_onnx_variants,
}
