"""The `wind` preset: hourly power of four turbines at La Haute Borne, in 2014 and 2015."""

from importlib import resources

import polars as pl

from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.presets.preset import Preset

# The pitch and vane angles are excluded: they respond to the turbine's state, so they would mask
# its faults.
_FEATURES = ("wind_speed", "wind_direction", "temperature")


def load_preset(data: PathLike | None) -> Preset:
    """Prepare the preset from the bundled file. `data` must be None."""
    if data is not None:
        raise MtlError(f'--data must be omitted for the bundled preset "wind", got {data}')
    resource = resources.files("mtl.presets") / "data" / "la-haute-borne-hourly.parquet"
    rows = pl.read_parquet(resource.read_bytes(), columns=["turbine", "time", *_FEATURES, "power"])
    year = pl.col("time").dt.year()
    return Preset(
        name="wind",
        train=rows.filter(year == 2014),
        test=rows.filter(year == 2015),
        fit={
            "target": "power",
            "by": "turbine",
            "features": list(_FEATURES),
            "circular": {"wind_direction": 360},
            "time": "time",
            "objective": "normal",
        },
        # The JGDA paper does not use this farm, so these are its settings for `wind-dswe`.
        descent={"specific_rules": 7, "shared_rules": 2, "epochs": 100},
        credit="ENGIE, La Haute Borne wind farm, Open Licence 2.0, updated 9 October 2019",
    )
