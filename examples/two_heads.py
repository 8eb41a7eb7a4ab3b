"""Train a two-head network, in which one loss dominates the other, with and without surgery.

python examples/two_heads.py

The inputs are ten simulated sensors. One head predicts a noisy power in kilowatts, and the other
classifies faults. The squared error of the power is thousands of times larger than the
cross-entropy of the faults, so with a plain sum the trunk is trained almost only on the power.
"""

import argparse
import statistics
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from mtl.torch import Surgery

SENSOR_COUNT = 10
BATCH_SIZE = 128
LEARNING_RATES = (0.003, 0.01, 0.03)


class SensorDataset(NamedTuple):
    sensors: Tensor
    power: Tensor
    fault: Tensor


class Scores(NamedTuple):
    power_rmse: float
    fault_error_rate: float


class Variant(NamedTuple):
    method: str
    task_weights: list[float] | None = None


VARIANTS = {
    "sum": Variant("sum"),
    # This baseline divides the power loss by its variance, so it requires the scales to be known.
    "sum, rescaled": Variant("sum", task_weights=[1 / 100**2, 1]),
    "pcgrad": Variant("pcgrad"),
    "config": Variant("config"),
}


class TwoHeadNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            nn.Linear(SENSOR_COUNT, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU()
        )
        self.power_head = nn.Linear(16, 1)
        self.fault_head = nn.Linear(16, 1)

    def forward(self, sensors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the predicted power and the fault logits."""
        features = self.trunk(sensors)
        return 100 * self.power_head(features)[:, 0], self.fault_head(features)[:, 0]


def generate_dataset(row_count: int) -> SensorDataset:
    x = torch.randn(row_count, SENSOR_COUNT)
    power = 100 * (torch.tanh(x[:, 0] + x[:, 1]) + 0.5 * x[:, 2] + 0.2 * torch.randn(row_count))
    fault = (x[:, 3] * x[:, 4] + 0.3 * x[:, 0] > 0).float()
    return SensorDataset(x, power, fault)


def train_model(
    variant: Variant, dataset: SensorDataset, learning_rate: float, step_count: int, seed: int
) -> TwoHeadNetwork:
    torch.manual_seed(seed)
    model = TwoHeadNetwork()
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, step_count)
    surgery = Surgery(
        variant.method, shared=model.trunk.parameters(), task_weights=variant.task_weights
    )
    for row_indices in torch.randint(len(dataset.sensors), (step_count, BATCH_SIZE)):
        predicted_power, fault_logits = model(dataset.sensors[row_indices])
        power_loss = mse_loss(predicted_power, dataset.power[row_indices])
        fault_loss = binary_cross_entropy_with_logits(fault_logits, dataset.fault[row_indices])
        optimizer.zero_grad()
        surgery.backward([power_loss, fault_loss])
        optimizer.step()
        scheduler.step()
    return model


@torch.no_grad()
def evaluate_model(model: TwoHeadNetwork, dataset: SensorDataset) -> Scores:
    predicted_power, fault_logits = model(dataset.sensors)
    return Scores(
        power_rmse=mse_loss(predicted_power, dataset.power).sqrt().item(),
        fault_error_rate=((fault_logits > 0) != dataset.fault).float().mean().item(),
    )


def run_trial(variant: Variant, step_count: int, seed: int) -> Scores:
    """Return the test scores at the learning rate with the lowest validation error."""
    torch.manual_seed(seed)
    train_set, validation_set, test_set = map(generate_dataset, (8000, 2000, 10000))
    models = [train_model(variant, train_set, rate, step_count, seed) for rate in LEARNING_RATES]
    best_model = min(
        models, key=lambda model: statistics.geometric_mean(evaluate_model(model, validation_set))
    )
    return evaluate_model(best_model, test_set)


def format_mean_and_std(values: Tensor) -> str:
    return f"{values.mean():.1f} ± {values.std(correction=0):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", dest="seed_count", type=int, default=5)
    parser.add_argument("--steps", dest="step_count", type=int, default=500)
    args = parser.parse_args()

    torch.set_num_threads(1)
    print(f"{'':14} {'power RMSE, kW':>15} {'fault errors, %':>16}")
    for name, variant in VARIANTS.items():
        scores = [run_trial(variant, args.step_count, seed) for seed in range(args.seed_count)]
        power_rmses, fault_error_rates = torch.tensor(scores).T
        power_cell = format_mean_and_std(power_rmses)
        fault_cell = format_mean_and_std(100 * fault_error_rates)
        print(f"{name:14} {power_cell:>15} {fault_cell:>16}", flush=True)


if __name__ == "__main__":
    main()
