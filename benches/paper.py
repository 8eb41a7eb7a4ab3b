"""Print the table of docs/reference/papers.md: `mtl.compare` results beside the published ones.

python benches/paper.py RAW_DATA_DIRECTORY [METHOD...]
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mtl
from mtl.tabular.schema import METHODS

PRESET_ARCHIVES = {"wind-dswe": "dswe-wind.zip", "air": "beijing-air.zip"}
SEED_COUNT = 10

PUBLISHED_METHODS = ("single", "jgda-fixed", "jgda", "pcgrad", "gradvac", "gradnorm")
# Test RMSE by unit from tables 1 and 3 of the paper, in the order of PUBLISHED_METHODS.
PUBLISHED_RMSE = {
    "WT1": (11.959, 7.859, 7.246, 9.361, 9.199, 9.646),
    "WT2": (10.34, 6.757, 6.753, 9.679, 9.194, 8.191),
    "Tiantan": (22.838, 20.629, 20.571, 22.953, 19.712, 23.313),
    "Huairou": (19.791, 19.689, 17.827, 18.639, 21.32, 19.599),
    "Changping": (16.51, 17.072, 16.852, 18.135, 17.09, 16.924),
}


class ResultCell(NamedTuple):
    row_title: str
    unit: str
    text: str


def format_cells(results: dict[str, Any]) -> Iterator[ResultCell]:
    """Yield the table cells for `results`, the output of `Comparison.to_dict`."""
    for task in results["tasks"]:
        unit, method = task["unit"], task["method"]
        text = "{test_rmse:.2f} ± {test_rmse_sd:.2f}".format(**task)
        if method in PUBLISHED_METHODS:
            text += f" ({PUBLISHED_RMSE[unit][PUBLISHED_METHODS.index(method)]:.2f})"
        yield ResultCell(f"`{method}`", unit, text)
    for test in results["tests"]:
        if test["method"] == "jgda":
            text = "{gain:.2f} ({low:.2f} to {high:.2f})".format(**test)
            yield ResultCell("Gain of `jgda`", test["unit"], text)


def main() -> None:
    data_directory, *methods = sys.argv[1:]
    rows: dict[str, dict[str, str]] = {}
    for preset_name, archive in PRESET_ARCHIVES.items():
        preset = mtl.presets.load(preset_name, Path(data_directory, archive))
        comparison = mtl.compare(
            preset.train,
            **preset.fit,
            test=preset.test,
            methods=methods or METHODS,
            descent=preset.descent,
            seeds=SEED_COUNT,
        )
        for cell in format_cells(comparison.to_dict()):
            rows.setdefault(cell.row_title, {})[cell.unit] = cell.text
    print(f"| Method | {' | '.join(PUBLISHED_RMSE)} |\n|---|{'--:|' * len(PUBLISHED_RMSE)}")
    for title, row in rows.items():
        print(f"| {title} | {' | '.join(row[unit] for unit in PUBLISHED_RMSE)} |")


if __name__ == "__main__":
    main()
