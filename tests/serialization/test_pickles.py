"""Pickles that earlier releases wrote load, predict the same values and can be refitted.

Each stored pickle has two fitted `FuzzyRegressor`s, with their `mtl.Model` and their `mtl.Auto` or
`mtl.Descent`, and the predictions of the release that wrote it.
"""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from support.model_fixtures import SAVED_MODEL_DIRECTORY

import mtl

EXPECTED_CONFIGS = {
    "auto": mtl.Auto(rules=3),
    "descent": mtl.Descent(specific_rules=2, shared_rules=1, epochs=3),
}

pytestmark = [
    pytest.mark.parametrize("version", [1, 2]),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
]


def load_stored_pickle(version):
    return pickle.loads((SAVED_MODEL_DIRECTORY / f"regressors-{version}.pickle").read_bytes())


@pytest.mark.parametrize("method", EXPECTED_CONFIGS)
def test_stored_regressor_predicts_as_in_its_release(version, method):
    stored = load_stored_pickle(version)
    for regressor in (stored[method], pickle.loads(pickle.dumps(stored[method]))):
        assert regressor.method == regressor.model_.method == EXPECTED_CONFIGS[method]
        assert_allclose(regressor.predict(stored["X"]), stored["predictions"][method], atol=1e-4)


def test_stored_regressor_refits_with_the_objective_of_its_release(version):
    regressor = clone(load_stored_pickle(version)["auto"])
    X = np.column_stack([np.arange(300) % 2, np.linspace(0, 6, 300)])
    y = X.sum(axis=1) + np.random.default_rng(0).uniform(-0.1, 0.1, 300)
    assert regressor.fit(X, y).score(X, y) > 0.99
    assert regressor.model_.training.objective == {1: "normal", 2: "mean"}[version]
