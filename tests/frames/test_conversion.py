"""Conversion of pandas, Arrow and dict inputs to a `Table`."""

import subprocess
import sys
from datetime import timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.datasets import make_farm
from support.model_fixtures import fit_farm

from mtl.tabular.frames import as_table


def test_pandas_conversion_does_not_require_pyarrow():
    script = """
import sys
sys.modules["pyarrow"] = None
import pandas as pd
from mtl.tabular.frames import as_table
frame = pd.DataFrame({
    "text": ["A", None], "count": pd.array([1, None]), "kind": pd.Categorical([None, "x"]),
    "time": pd.to_datetime(["2024-01-31 14:30", None]).tz_localize("Europe/Paris"),
})
print(as_table(frame).collect().write_csv(datetime_format="%F %R%z"), end="")
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines[1:] == ["A,1,,2024-01-31 14:30+0100", ",,x,"]


def test_pandas_categorical_of_integers_is_categorical_feature():
    frame = make_farm().to_pandas().assign(mode=pd.Categorical([3, 10] * 200))
    assert fit_farm(frame, features=["speed", "mode"]).schema.features[1].levels == ("3", "10")


@pytest.mark.parametrize("constructor", [dict, pd.DataFrame])
def test_mixed_type_column_converts_numbers_to_text_and_nan_to_null(constructor):
    values = as_table(constructor({"x": ["A", np.nan, 9.554, 1.0]})).collect()["x"]
    assert values.to_list() == ["A", None, "9.554", "1"]


def test_fixed_utc_offset_preserves_local_time():
    time_zone = timezone(timedelta(hours=5.5))
    frame = pd.DataFrame({"t": pd.to_datetime(["2024-01-31 14:30"]).tz_localize(time_zone)})
    for source in (frame, pa.Table.from_pandas(frame)):
        assert as_table(source).collect().item().isoformat() == "2024-01-31T14:30:00+05:30"
