"""States that version 0.2.0 saved, each with the result of its next step in that version."""

import pickle

import pytest
from numpy.testing import assert_allclose

import mtl
from mtl.surgery import Combiner

GRADIENTS = [[1.0, 0.0], [-1.0, 2.0]]

# The "memory" of each method after two steps on GRADIENTS.
TASK_STATES = {
    "pcgrad": [],
    "gradvac": [[0.0, -0.008899550550449165], [-0.008899550550449165, 0.0]],
    "gradnorm": [[1.012263413628805, 2.0], [0.9877365863711952, 1.0]],
    "famo": [
        [-0.024999997533696774, 0.010136627661037442, 1.0275122033850955e-05, 1.0, 1.00000001],
        [0.024999997533696774, -0.010136627661037442, 1.0275122033850955e-05, 1.0, 0.75000001],
    ],
    "uncertainty": [
        [0.0412869371950847, -0.043765496563454326, 0.00024990240497958983, 2.0],
        [-0.010270084583054086, 0.01281120057893587, 1.641268718038079e-05, 2.0],
    ],
}
EXPECTED_UPDATES = {
    "pcgrad": [0.8, 2.4],
    "gradvac": [0.7857601551960209, 2.3928800775980106],
    "gradnorm": [0.024526827257609685, 1.9754731727423904],
    "famo": [-0.04938556509693165, 1.0493855650969317],
    "uncertainty": [-0.025384622063314377, 1.0103230029051247],
}

COMBINER_PICKLE = (
    b"ccopy_reg\n_reconstructor\np0\n(cmtl.surgery\nCombiner\np1\nc__builtin__\nobject\np2\nNtp3\n"
    b"Rp4\n(dp5\nVmethod\np6\nVgradnorm\np7\nsVseed\np8\nI7\nsVsteps\np9\nI1\nsVmemory\np10\n"
    b"(lp11\n(lp12\nF1.0100586476995521\naF2.0\naa(lp13\nF0.9899413523004478\naF1.0\naas"
    b"Vtask_weights\np14\n(lp15\nF1.0\naF2.0\nasb."
)

# Saved one step into the third epoch.
SCHEDULER_STATE = {
    "_groups": [None, 0, 1],
    "_rates": (
        0.06524758424985279,
        [1.05, 0.95],
        [1.0, 3.0],
        [1.0, 5.0],
        [1.0, 5.0],
        -0.4472135954999579,
        1,
    ),
    "_losses": [[0.5, 4.0], [1.0, 1.0]],
    "base_lrs": [0.1, 0.1, 0.1],
    "last_epoch": 2,
    "_step_count": 3,
    "_is_initial": False,
    "_get_lr_called_within_step": False,
    "_last_lr": [0.006524758424985279, 0.10500000000000001, 0.095],
}


@pytest.mark.parametrize("method", TASK_STATES)
def test_combiner_loads_saved_state(method):
    state = {"method": method, "seed": 7, "steps": 2, "memory": TASK_STATES[method]}
    combiner = Combiner(method)
    combiner.load_state_dict(state)
    assert combiner.state_dict() == state
    assert_allclose(combiner(GRADIENTS, [0.5, 0.5]), EXPECTED_UPDATES[method], rtol=1e-12)


def test_combiner_loads_from_saved_pickle():
    combiner = pickle.loads(COMBINER_PICKLE)
    assert repr(combiner) == "Combiner('gradnorm', seed=7, task_weights=[1.0, 2.0])"
    expected = [-0.9698240569013434, 3.959765409201791]
    assert_allclose(combiner(GRADIENTS, [1.0, 0.75]), expected, rtol=1e-12)


def test_surgery_loads_saved_gradient_averages():
    torch = pytest.importorskip("torch")
    averages = {
        "0.0": torch.tensor([0.09999999899999999, 0.0], dtype=torch.float64),
        "0.1": torch.tensor([-0.09999999899999999, 0.19999999799999998], dtype=torch.float64),
    }
    state = {"method": "db-mtl", "seed": 0, "steps": 1, "memory": [], "averages": averages}
    weight = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    surgery = mtl.torch.Surgery("db-mtl", [weight])
    surgery.load_state_dict(state)
    assert surgery.state_dict().keys() == state.keys()

    surgery.backward(torch.tensor(GRADIENTS).double() @ weight + 2)
    assert_allclose(weight.grad.tolist(), [0.17304951369799723, 0.2799999949], rtol=1e-12)


def test_scheduler_loads_saved_state():
    torch = pytest.importorskip("torch")
    parameters = [torch.zeros(2, requires_grad=True) for _ in range(3)]
    optimizer = torch.optim.SGD([{"params": [parameter]} for parameter in parameters], lr=0.1)
    scheduler = mtl.torch.AdaptiveRates(optimizer, mtl.torch.Surgery("jgda", parameters[:1]))
    scheduler.load_state_dict(SCHEDULER_STATE)
    assert scheduler.state_dict() == SCHEDULER_STATE

    scheduler.step()
    expected = [0.0065410703210477435, 0.11025000000000001, 0.09025]
    assert_allclose(scheduler.get_last_lr(), expected, rtol=1e-12)
