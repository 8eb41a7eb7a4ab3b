"""The annotated types of the arguments and options that several commands share.

These are plain assignments, because Typer ignores the metadata behind a `type` alias.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

ModelFileArgument = Annotated[Path, Argument(metavar="MODEL", help="A file from `mtl fit --out`.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object.")]
SeedOption = Annotated[
    int, Option(metavar="N", help="The same data, settings and seed give the same model.")
]
RuleCountOption = Annotated[
    int | None, Option(metavar="N", help="For auto: use this many rules, without a search.")
]
OutputTableOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="Write a .parquet, .arrow, .csv or .tsv file instead of printing."),
]
BaselineOption = Annotated[
    Literal["unit", "fleet"], Option(help="Predict each unit itself, or a typical unit.")
]
RatePeriodOption = Annotated[
    str | None,
    Option(metavar="LENGTH", help="Treat the target as a rate: with 1h, kW sum to kWh."),
]
MissingOption = Annotated[
    str,
    Option(
        metavar="null|infer|NAMES",
        help="For a missing or out-of-range feature: leave the prediction empty, impute the "
        "feature, or impute only the named features.",
    ),
]
WeightOverrideOption = Annotated[
    str | None,
    Option(metavar="NAME", help="A column of row weights. Default: the one used for fitting."),
]


def create_names_option(help_text: str) -> Any:
    """Return the declaration of an option that takes comma-separated column names."""
    return Option(metavar="NAMES", help=help_text)
