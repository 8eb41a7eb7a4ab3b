"""A short run of examples/two_heads.py."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "two_heads.py"


def test_config_improves_dominated_task_at_small_cost_to_dominant_task():
    example = runpy.run_path(str(EXAMPLE_PATH))
    torch.manual_seed(0)
    train_set, test_set = example["generate_dataset"](4000), example["generate_dataset"](2000)

    def score_variant(name):
        variant = example["VARIANTS"][name]
        model = example["train_model"](variant, train_set, 0.03, step_count=300, seed=0)
        return example["evaluate_model"](model, test_set)

    sum_scores, config_scores = score_variant("sum"), score_variant("config")
    assert config_scores.fault_error_rate < sum_scores.fault_error_rate / 3
    assert config_scores.power_rmse < 1.15 * sum_scores.power_rmse
