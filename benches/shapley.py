"""Time explanations by feature against shap's model-agnostic explainers, in interleaved rounds.

    python benches/shapley.py

Both use the same 100 background rows, and shap calls `predict_array`, the fastest prediction
interface. The error is the relative RMS difference from the exact Shapley values. The time for shap
is that of its cheapest explainer whose error is no greater than mtl's.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import polars as pl
import shap
from inference_cases import build_table, fit_synthetic_model, generate_features
from timer import time_interleaved

import mtl

type Explainer = Callable[[np.ndarray], shap.Explanation]

ROW_COUNT = 2000
SHAP_ROW_COUNT = 20
BACKGROUND_ROW_COUNT = 100


def build_explainers(model: mtl.Model, background: np.ndarray) -> Iterator[tuple[str, Explainer]]:
    """Yield named shap explainers in order of increasing cost, ending with the exact one."""

    def predict_first_unit(x: np.ndarray) -> np.ndarray:
        return model.predict_array(x, model.units[0])[:, 0]

    masker = shap.maskers.Independent(background, BACKGROUND_ROW_COUNT)
    feature_count = background.shape[1]
    for permutation_count in (1, 2, 4, 8, 16, 32, 64):
        evaluation_count = permutation_count * (2 * feature_count + 1)
        if evaluation_count < 2**feature_count:
            explainer = shap.PermutationExplainer(predict_first_unit, masker, seed=0)
            yield (
                f"permutation, {permutation_count}",
                partial(explainer, max_evals=evaluation_count, silent=True),
            )
    yield "exact", partial(shap.ExactExplainer(predict_first_unit, masker), silent=True)


def compare_explainers(name: str, model: mtl.Model, table: pl.DataFrame) -> None:
    """Print a Markdown row with the throughput and the error of mtl and of shap."""
    rows, background = table.head(ROW_COUNT), table.tail(BACKGROUND_ROW_COUNT)
    x = rows[model.features].to_numpy().astype(float)[:SHAP_ROW_COUNT]
    explainers = dict(build_explainers(model, background[model.features].to_numpy().astype(float)))
    exact_values = explainers["exact"](x).values

    def compute_relative_error(values: np.ndarray) -> float:
        return float(np.sqrt(((values - exact_values) ** 2).sum() / (exact_values**2).sum()))

    explain_rows = partial(model.explain, rows, by="feature", background=background)
    mtl_error = compute_relative_error(explain_rows()[model.features].to_numpy()[:SHAP_ROW_COUNT])
    explainer_name, shap_error = next(
        (candidate_name, error)
        for candidate_name, explainer in explainers.items()
        if (error := compute_relative_error(explainer(x).values)) <= mtl_error
    )
    durations = time_interleaved(
        {"mtl": explain_rows, "shap": partial(explainers[explainer_name], x)}, round_count=3
    )
    mtl_throughput = ROW_COUNT / durations["mtl"]
    shap_throughput = SHAP_ROW_COUNT / durations["shap"]
    print(
        f"| {name} | {mtl_throughput:,.0f} | {mtl_error:.2%} | {shap_throughput:,.0f} "
        f"| {shap_error:.2%} ({explainer_name}) | {mtl_throughput / shap_throughput:.0f} |",
        flush=True,
    )


def main() -> None:
    print(f"{mtl.threads()} threads, {mtl._native.get_instruction_set()}\n")
    print("| Model | mtl, rows per second | Error | shap | Error | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    row_count = ROW_COUNT + BACKGROUND_ROW_COUNT
    wind = mtl.presets.load("wind")
    table = wind.test.filter(turbine="R80711").sample(row_count, seed=0, shuffle=True)
    compare_explainers("`wind`", mtl.fit(wind.train, **wind.fit), table)
    for feature_count in (4, 8, 12):
        table = build_table(generate_features(row_count, feature_count), np.zeros(row_count, int))
        model = fit_synthetic_model(feature_count, rule_count=16, unit_count=1)
        compare_explainers(f"{feature_count} features, 16 rules", model, table)


if __name__ == "__main__":
    main()
