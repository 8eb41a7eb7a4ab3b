import pytest
from support.datasets import INTERLEAVED_ROLES, make_interleaved_fleet

import mtl


@pytest.fixture(scope="session")
def frame():
    return make_interleaved_fleet(300)


@pytest.fixture(scope="session")
def model(frame):
    return mtl.fit(frame, "power", method=mtl.Auto(rules=6), **INTERLEAVED_ROLES)


@pytest.fixture(scope="session")
def two_target_model(frame):
    return mtl.fit(frame, ["power", "heat"], method=mtl.Auto(rules=19), **INTERLEAVED_ROLES)


@pytest.fixture(scope="session")
def descent_model(frame):
    """A model with a different number of task-specific rules for each unit."""
    method = mtl.Descent(specific_rules=[2, 5, 3, 4], epochs=3)
    return mtl.fit(frame, ["power", "heat"], method=method, **INTERLEAVED_ROLES)


@pytest.fixture(params=["model", "two_target_model", "descent_model"])
def any_model(request):
    return request.getfixturevalue(request.param)
