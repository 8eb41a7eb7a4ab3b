"""The type that `mtl.presets.load` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl


@dataclass(frozen=True, eq=False)
class Preset:
    """A prepared data set with its split and its fit arguments.

    Attributes:
        name: The name of the preset.
        train: The training rows.
        test: The test rows.
        fit: Keyword arguments for `mtl.fit`, including `target`, `by`, `features` and `time`.
        descent: Keyword arguments for `mtl.Descent`: the rule and epoch counts of the JGDA paper.
        credit: The attribution of the data.
        published: The paper's test RMSE by method and unit, measured on different test rows.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> mtl.fit(wind.train[::50], **wind.fit, method=mtl.Auto(rules=4)).targets
        ('power',)
    """

    name: str
    train: pl.DataFrame = field(repr=False)
    test: pl.DataFrame = field(repr=False)
    fit: Mapping[str, Any]
    descent: Mapping[str, Any]
    credit: str
    published: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
