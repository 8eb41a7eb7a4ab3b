"""Named data sets, each with its preprocessing and its split into training and test rows."""

from mtl.atomic_write import PathLike
from mtl.errors import MtlError
from mtl.presets import air, dswe, ship, wind
from mtl.presets.preset import Preset

__all__ = ["NAMES", "Preset", "load"]

_LOADERS = {
    "wind": wind.load_preset,
    "wind-dswe": dswe.load_preset,
    "ship": ship.load_preset,
    "air": air.load_preset,
}
NAMES = tuple(_LOADERS)


def load(name: str, data: PathLike | None = None) -> Preset:
    """Load and prepare a named data set.

    Args:
        name: `"wind"`, `"wind-dswe"`, `"ship"` or `"air"`.
        data: The publisher's zip file, or its unpacked directory. It is required for every preset
            except `"wind"`, which is bundled.

    Returns:
        The training and test rows, with the arguments to fit them.

    Raises:
        MtlError: If `name` is unknown, `data` is missing or is passed for `"wind"`, or the download
            lacks a required table or column, or has too few rows.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> wind.train.columns
        ['turbine', 'time', 'wind_speed', 'wind_direction', 'temperature', 'power']
    """
    if name not in _LOADERS:
        raise MtlError(f'unknown preset "{name}", expected one of {", ".join(NAMES)}')
    return _LOADERS[name](data)
