"""The `AdaptiveRates` learning-rate scheduler."""

import pytest

import mtl

torch = pytest.importorskip("torch")

from surgery.models import MultiHeadModel, flatten_tensors  # noqa: E402

from mtl.torch import AdaptiveRates, Surgery  # noqa: E402


class Trainer:
    def __init__(self, **scheduler_options):
        self.model = MultiHeadModel(task_count=2)
        modules = [self.model.trunk, *self.model.heads]
        parameter_groups = [{"params": module.parameters()} for module in modules]
        self.optimizer = torch.optim.SGD(parameter_groups, lr=0.1)
        self.surgery = Surgery("jgda", self.model.trunk)
        self.scheduler = AdaptiveRates(self.optimizer, self.surgery, **scheduler_options)

    @property
    def learning_rates(self):
        return [group["lr"] for group in self.optimizer.param_groups]

    def run_step(self, losses):
        self.optimizer.zero_grad()
        self.surgery.backward(losses)
        self.optimizer.step()


def test_rates_match_published_formulas():
    trainer = Trainer(change=0.1)
    bias = trainer.model.trunk[0].bias
    assert trainer.learning_rates == [0.1, 0.1, 0.1]
    for first_loss, second_loss in ([2.0, 2.0], [1.0, 3.0]):
        # `delta` is zero with a unit derivative. The gradients have norms 3 and 5, and cosine −0.6.
        delta = bias - bias.detach()
        trainer.run_step([first_loss + 3 * delta[0], second_loss - 3 * delta[0] + 4 * delta[1]])
        trainer.scheduler.step()
    assert trainer.learning_rates == pytest.approx([0.1 * 0.2 / (3 + 5 + 1), 0.11, 0.09])
    trainer.scheduler.step(torch.tensor([5.0, 0.5]))
    assert trainer.learning_rates[1:] == pytest.approx([0.099, 0.099])


def test_unlabelled_and_overflowing_batches_do_not_change_task_rates():
    trainer = Trainer()
    for _ in range(2):
        trainer.run_step(trainer.model.compute_losses())
        trainer.scheduler.step()
    expected_task_rates = trainer.learning_rates[1:]

    first_loss, second_loss = trainer.model.compute_losses()
    step = trainer.surgery.backward([first_loss * torch.inf, second_loss], retain_graph=True)
    assert step.overflowed
    trainer.run_step([0 * first_loss, None])
    trainer.scheduler.step()

    shared_rate, *task_rates = trainer.learning_rates
    assert task_rates == expected_task_rates
    assert 0 < shared_rate < 0.1


def test_resuming_in_middle_of_epoch_reproduces_run(tmp_path):
    def run_steps(trainer, step_indices):
        for step_index in step_indices:
            trainer.run_step(trainer.model.compute_losses(seed=step_index))
            if step_index % 3 == 2:
                trainer.scheduler.step()

    original, resumed = Trainer(), Trainer()
    run_steps(original, range(7))
    names = ("model", "optimizer", "surgery", "scheduler")
    checkpoint_path = tmp_path / "checkpoint.pt"
    torch.save({name: getattr(original, name).state_dict() for name in names}, checkpoint_path)
    for name, state in torch.load(checkpoint_path, weights_only=True).items():
        getattr(resumed, name).load_state_dict(state)

    run_steps(original, range(7, 14))
    run_steps(resumed, range(7, 14))
    assert resumed.learning_rates == original.learning_rates != [0.1] * 3
    expected_parameters = flatten_tensors(original.model.parameters())
    assert flatten_tensors(resumed.model.parameters()).equal(expected_parameters)


def test_groups_maps_parameter_groups_to_tasks():
    trainer = Trainer(groups=[None, 1, 0], change=0.5)
    trainer.run_step(trainer.model.compute_losses())
    trainer.scheduler.step([1, 1])
    trainer.scheduler.step([0, 2])
    assert trainer.learning_rates[1:] == pytest.approx([0.05, 0.15])


def test_optimizer_without_task_groups_is_rejected():
    model = MultiHeadModel()
    message = r"got \[None\].*a group for the trunk and one for each task"
    with pytest.raises(mtl.MtlError, match=message):
        AdaptiveRates(torch.optim.SGD(model.parameters()), Surgery("jgda", model.trunk))


def test_out_of_range_change_is_rejected():
    with pytest.raises(mtl.MtlError, match=r"change must be at least 0 and below 1, got 1\.5"):
        Trainer(change=1.5)


def test_wrong_loss_count_is_rejected():
    trainer = Trainer()
    with pytest.raises(mtl.MtlError, match="losses has length 1, expected 2"):
        trainer.run_step(trainer.model.compute_losses()[:1])


def test_wrong_error_count_is_rejected():
    with pytest.raises(mtl.MtlError, match="errors has length 3, expected 2"):
        Trainer().scheduler.step([1, 2, 3])


def test_malformed_state_is_rejected():
    with pytest.raises(mtl.MtlError, match="not a valid AdaptiveRates state"):
        Trainer().scheduler.load_state_dict({})
