"""The option groups that select the input of a command, and open it: files, a preset or a model."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, override

from typer import Argument, Option

import mtl
from mtl.cli import terminal
from mtl.cli.option_groups import ReadOptionGroup
from mtl.cli.option_parsing import (
    parse_bounds,
    parse_circular_features,
    parse_column_names,
    split_comma_lists,
)
from mtl.cli.option_types import ModelFileArgument, create_names_option
from mtl.cli.optional_value import CALENDAR_FLAG
from mtl.errors import MtlError
from mtl.formatting import quote_shell_argument

if TYPE_CHECKING:
    from mtl.presets import Preset
    from mtl.tabular.frames import Table
    from mtl.tabular.io import ReadOptions
    from mtl.tabular.model import Model
    from mtl.tabular.model_selection import Split
    from mtl.tabular.preprocessing import TrainingSet

_FILES_HELP = (
    "CSV, text, Parquet, Arrow or Excel files, optionally compressed; a directory; or a glob."
)


@dataclass(frozen=True, kw_only=True)
class TrainingInput:
    """The validated training data of a command."""

    table: Table
    training_set: TrainingSet
    """All rows, before any split."""
    preset: Preset | None
    create_split: Callable[[], Split]
    """Returns the split of the preset, or else holds out the last 20% of each unit's rows."""
    has_default_features: bool = False
    find_time_candidates: Callable[[], list[list[str]]] = list
    """Returns the columns, or groups of columns, that appear to hold timestamps."""

    def print_summary(self) -> None:
        """Print the features, and the columns and rows that were excluded with their causes."""
        if self.preset is not None:
            terminal.print_notice(f"Data: {self.preset.credit}.")
        features = ", ".join(self.training_set.roles.features) or "only the calendar"
        terminal.print_notice(f"Features: {features}")
        for warning in self.training_set.format_warnings():
            terminal.print_notice(warning)

    def print_hints(self) -> None:
        """Print the defaults that the fit assumes, and the flags that override them."""
        from mtl.tabular.preprocessing import DATE_REASON

        roles = self.training_set.roles
        if self.has_default_features and roles.features:
            terminal.print_notice(
                "A feature that is an effect of the target, rather than a cause, hides faults and "
                "inflates the scores. To choose the features, pass --features."
            )
        if not roles.time:
            terminal.print_notice("Using file order as time order.")
            for names in map(",".join, self.find_time_candidates()):
                flag = f"--time {quote_shell_argument(names)}"
                terminal.print_notice(f'"{names}" {DATE_REASON}. To order by it, pass {flag}')


@dataclass(frozen=True, kw_only=True)
class _DataSourceGroup:
    """Either files or a preset."""

    files: Annotated[list[Path] | None, Argument(metavar="DATA", help=_FILES_HELP)] = None
    task: Annotated[
        str | None, Option(metavar="PRESET", help="Instead of DATA: wind, wind-dswe, ship or air.")
    ] = None
    data: Annotated[
        Path | None, Option(metavar="PATH", help="The preset's download: a zip or a directory.")
    ] = None

    def __post_init__(self) -> None:
        if self.task is not None and self.files:
            raise MtlError(
                f"expected DATA or --task, not both, got {self.files[0]} and --task {self.task}. "
                "Pass a preset's download as --data"
            )
        if self.task is None and self.data is not None:
            raise MtlError(
                f"--data requires --task, got only --data {self.data}. Pass other files as DATA, "
                "without a flag"
            )
        if self.task is None and not self.files:
            raise MtlError(
                "expected DATA or --task, got neither. Pass a table, or --task wind for the "
                "bundled wind farm"
            )

    def list_input_paths(self) -> list[Path]:
        """Return the files that the command reads, which its output must not overwrite."""
        from mtl.tabular.io import expand_paths

        paths = [*(self.files or ()), *([self.data] if self.data else ())]
        return expand_paths(paths) if paths else []


# Fields are ordered by base class, so a separate base puts MODEL before DATA.
@dataclass(frozen=True, kw_only=True)
class _ModelFileGroup:
    model_file: ModelFileArgument


@dataclass(frozen=True, kw_only=True)
class ModelInputGroup(_DataSourceGroup, _ModelFileGroup):
    """A saved model, and the files or the preset's test rows to apply it to."""

    read_options: ReadOptionGroup

    @override
    def list_input_paths(self) -> list[Path]:
        return [self.model_file, *self.list_data_paths()]

    def list_data_paths(self) -> list[Path]:
        """Return the input paths without the model file."""
        return super().list_input_paths()

    def load_model_and_table(self) -> tuple[Model, Table]:
        """Return the model with the read options applied, and the table."""
        from mtl.tabular.frames import Table
        from mtl.tabular.model import load

        files = self.files or []
        if self.model_file.suffix != ".mtl" and files and files[-1].suffix == ".mtl":
            raise MtlError(
                f"MODEL must precede DATA, got {self.model_file} first. Pass {files[-1]} before it"
            )
        model = load(self.model_file)
        if self.task is None:
            table: Table = model.schema.roles.open_files(files, self.read_options.to_read_options())
        else:
            table = Table(mtl.presets.load(self.task, self.data).test.lazy(), f"preset {self.task}")
        return model.reading(**self.read_options.to_column_arguments(table, model)), table


@dataclass(frozen=True, kw_only=True)
class TrainingInputGroup(_DataSourceGroup):
    """Files with the roles of their columns, or a preset."""

    target: Annotated[list[str] | None, create_names_option("The columns to predict.")] = None
    by: Annotated[str | None, Option(metavar="NAME", help="The column of unit labels.")] = None
    features: Annotated[
        list[str] | None,
        create_names_option("The columns to predict from. Default: numeric and Boolean columns."),
    ] = None
    circular: Annotated[
        list[str] | None,
        create_names_option("Periodic features. The period is 360, or set as in hour=24."),
    ] = None
    categorical: Annotated[
        list[str] | None, create_names_option("Numeric features whose values are labels.")
    ] = None
    bounds: Annotated[
        list[str] | None,
        Option(metavar="[TARGET=]LOW,HIGH", help="Known limits. An empty end is unbounded."),
    ] = None
    objective: Annotated[
        Literal["mean", "normal"] | None,
        Option(help="Predict the mean (the default), or fault-free operation."),
    ] = None
    weight: Annotated[str | None, Option(metavar="NAME", help="A column of row weights.")] = None
    memory: Annotated[
        bool, Option("--memory", help="Add moving averages (EWMAs) of the features.")
    ] = False
    calendar: Annotated[
        str | None,
        Option(
            CALENDAR_FLAG,
            metavar="[COUNTRY]",
            help="Add the time of day, week and year as features. A country, such as US or DE-BY, "
            "also adds its holidays.",
        ),
    ] = None
    read_options: ReadOptionGroup

    @override
    def __post_init__(self) -> None:
        if self.calendar and not (self.files or self.task) and Path(self.calendar).exists():
            raise MtlError(
                f"{CALENDAR_FLAG} must be followed by a country code, got the path "
                f'"{self.calendar}". Pass DATA before {CALENDAR_FLAG}'
            )
        super().__post_init__()

    def load_training_input(self) -> TrainingInput:
        """Read and validate the files or the preset."""
        return self._load_files() if self.task is None else self._load_preset(self.task)

    def _get_time_feature_arguments(self) -> dict[str, Any]:
        # `--calendar` without a country is the empty string, which corresponds to `calendar=True`.
        return {"memory": self.memory, "calendar": self.calendar or self.calendar is not None}

    def _load_files(self) -> TrainingInput:
        from mtl.tabular.io import open_files
        from mtl.tabular.model_selection import split_by_time
        from mtl.tabular.preprocessing import find_time_candidates, prepare_training_set

        by = self.read_options.file_column if self.by is None else self.by
        categorical = self.categorical or []
        text_columns = [
            *categorical,
            *split_comma_lists(categorical),
            *([] if by is None else [by]),
        ]
        read_options: ReadOptions = {"text": text_columns, **self.read_options.to_read_options()}
        table = open_files(self.files or [], split_comma_lists(self.target), **read_options)
        if not self.target:
            raise MtlError(
                "expected the column to predict as --target. Columns: " + ", ".join(table.dtypes)
            )
        training_set = prepare_training_set(
            table,
            parse_column_names(self.target, table),
            by=by,
            features=None if self.features is None else parse_column_names(self.features, table),
            circular=parse_circular_features(self.circular, table),
            categorical=parse_column_names(categorical, table),
            bounds=parse_bounds(self.bounds),
            objective=self.objective or "mean",
            weight=self.weight,
            **self._get_time_feature_arguments(),
            **self.read_options.to_column_arguments(table),
        )
        cached_rows = table.cache_query(training_set.table.frame, training_set.total_row_count)
        training_set = training_set.with_rows(cached_rows)
        return TrainingInput(
            table=table,
            training_set=training_set,
            preset=None,
            create_split=partial(split_by_time, training_set),
            has_default_features=self.features is None,
            find_time_candidates=partial(find_time_candidates, table),
        )

    def _load_preset(self, name: str) -> TrainingInput:
        from mtl.tabular.frames import Table
        from mtl.tabular.model_selection import split_from_tables

        column_options = {
            "target": self.target,
            "by": self.by,
            "features": self.features,
            "circular": self.circular,
            "categorical": self.categorical,
            "weight": self.weight,
        }
        for option_name, value in (column_options | asdict(self.read_options)).items():
            if value not in (None, [], ()):
                flag = "--" + option_name.replace("_", "-")
                raise MtlError(
                    f"{flag} cannot be combined with --task {name}, because a preset defines its "
                    f"columns. Omit {flag}"
                )
        preset = mtl.presets.load(name, self.data)
        fit_arguments = {**preset.fit, **({"objective": self.objective} if self.objective else {})}
        table = Table(preset.train.vstack(preset.test).lazy(), f"preset {name}")
        split = split_from_tables(
            preset.train,
            preset.test,
            bounds=parse_bounds(self.bounds),
            **self._get_time_feature_arguments(),
            **fit_arguments,
        )
        return TrainingInput(
            table=table, training_set=split.full, preset=preset, create_split=lambda: split
        )
