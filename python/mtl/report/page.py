"""The self-contained HTML report of a model's losses and accuracy on a table."""

import base64
import math
import warnings
from copy import replace
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import jinja2
import polars as pl
from matplotlib.figure import Figure

from mtl.atomic_write import PathLike, check_writable, replace_atomically
from mtl.errors import MtlError, MtlWarning, emit_warning
from mtl.figures import PALETTE, render_svg, use_style
from mtl.report import charts, response_plots
from mtl.report.colours import NEUTRAL_COLOUR, UnitColours, assign_unit_colours
from mtl.report.losses import CATEGORY_STYLES, LossSummary, TargetLosses
from mtl.report.plot_sample import PlotSample
from mtl.report.timeline import MAX_TIMELINE_UNITS, plot_timeline
from mtl.tabular.frames import Table, as_table
from mtl.tabular.inspection import RuleBase, describe_model, format_number
from mtl.tabular.metrics import evaluate_table
from mtl.tabular.model import Model
from mtl.tabular.prediction import PredictOptions

_MAX_CHARTED_TARGETS = 8
_MAX_LISTED_TASKS = 1000
_MAX_MEMBERSHIP_PANELS = 3
_REJECTED_SUFFIXES = (".pdf", ".png", ".svg", ".docx", ".xlsx", ".csv")
_DURATION_UNITS = {"days": timedelta(days=1), "h": timedelta(hours=1), "min": timedelta(minutes=1)}


class _OverallScores(NamedTuple):
    """The scores of one target over all units."""

    row_count: int
    unit_count: int
    rmse: float | None
    mae: float | None
    median_r2: float | None


@dataclass(frozen=True, kw_only=True)
class _TargetSection:
    """The values that the templates display for one target."""

    target: str
    overall_scores: _OverallScores
    losses: LossSummary | None
    is_nonnegative: bool = False
    is_normalized: bool = False
    """Whether the curves are fractions of each unit's mean prediction."""
    figure_uris: dict[str, str] = field(default_factory=dict)
    units_below_fleet: list[dict[str, Any]] = field(default_factory=list)
    units_above_fleet: list[dict[str, Any]] = field(default_factory=list)
    unit_colours: UnitColours = field(default_factory=dict)
    rule_colours: dict[int, str] = field(default_factory=dict)


def write(
    model: Model,
    frame: Any,
    path: PathLike,
    *,
    per: str | timedelta | None = None,
    measure: str | None = None,
    **options: Unpack[PredictOptions],
) -> None:
    """Write the report of `html` to a file, atomically.

    Args:
        model: A fitted model.
        frame: A table with the model's features and targets.
        path: The HTML file to write.
        per: The period that the target is a rate of, as in `Model.events`. With `"1h"`, kW sum
            to kWh.
        measure: The unit of measure of the sums, such as `"kWh"`.
        **options: The options of `Model.predict`.

    Raises:
        MtlError: If `path` is not writable or has the extension of another format, such as
            `.pdf`, or if `html` raises. An existing file is then left unchanged.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> model = mtl.fit(wind.train[::50], **wind.fit, method=mtl.Auto(rules=4))
        >>> mtl.report.write(model, wind.test[:2000], "report.html", per="1h", measure="kWh")
    """
    if Path(path).suffix.lower() in _REJECTED_SUFFIXES:
        raise MtlError(
            f"the path of a report must end in .html, got {path}. To get a PDF, print the report "
            "from a browser"
        )
    check_writable(path)
    document = html(model, frame, per=per, measure=measure, **options)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(document, encoding="utf-8", errors="replace")


def html(
    model: Model,
    frame: Any,
    *,
    per: str | timedelta | None = None,
    measure: str | None = None,
    **options: Unpack[PredictOptions],
) -> str:
    """Return a report of each unit's losses in `frame`, and of the model's accuracy and rules.

    Losses and scores use all rows, and the charts of the model use a sample of a large table. If
    `Model.events` is not applicable to the model or the table, the report gives the reason instead
    of the losses.

    Args:
        model: A fitted model.
        frame: A table with the model's features and targets. A LazyFrame is read in batches.
        per: The period that the target is a rate of, as in `Model.events`. With `"1h"`, kW sum
            to kWh.
        measure: The unit of measure of the sums, such as `"kWh"`.
        **options: The options of `Model.predict`.

    Returns:
        An HTML document without scripts or external resources.

    Raises:
        MtlError: If an option is invalid, or `Model.evaluate` cannot score `frame`.

    Example:
        >>> import mtl
        >>> wind = mtl.presets.load("wind")
        >>> model = mtl.fit(wind.train[::50], **wind.fit, method=mtl.Auto(rules=4))
        >>> "<title>Losses: power by turbine</title>" in mtl.report.html(model, wind.test[:2000])
        True
    """
    table, rule_base = as_table(frame), model.rule_base()
    scores = evaluate_table(model.get_predictor(**options), table, per=per, include_sums=True)
    scores = scores.filter(pl.col("rows") > 0)
    events, events_error = None, None
    try:
        events = _detect_events(model, table, per, options)
    except MtlError as error:
        events_error = str(error)
    if events is None and (per or measure):
        emit_warning(f"the report shows no losses: {events_error}")
    sample = PlotSample.from_table(model, table, scores, options)
    scored_targets = set(scores["target"])
    targets = [target for target in model.targets if target in scored_targets]
    time_range = sample.compute_time_range()
    sections = []
    with use_style():
        sweeps = response_plots.build_sweeps(sample)
        for target in targets[:_MAX_CHARTED_TARGETS]:
            target_scores = scores.filter(target=target)
            losses = None
            if events is not None:
                losses = TargetLosses(events.filter(target=target), target_scores)
            section = _build_section(rule_base, sample, sweeps, target, target_scores, losses)
            if losses is not None and losses.events.height:
                timeline = plot_timeline(losses, time_range, measure or target)
                section.figure_uris["timeline"] = _encode_data_uri(timeline)
            sections.append(section)
    return _load_template().render(
        model=model,
        model_description=describe_model(rule_base, model.training, model.period),
        table_name=table.origin,
        sample=sample,
        targets=targets,
        sections=sections,
        events_error=events_error,
        per=per,
        measure=measure,
        category_styles=CATEGORY_STYLES,
        max_timeline_units=MAX_TIMELINE_UNITS,
        time_range=time_range,
        scores=scores.head(_MAX_LISTED_TASKS).to_dicts(),
        has_unlisted_scores=scores.height > _MAX_LISTED_TASKS,
        rule_sets=model.summary().rule_sets,
        neutral_colour=NEUTRAL_COLOUR,
    )


def _detect_events(
    model: Model, table: Table, per: str | timedelta | None, options: PredictOptions
) -> pl.DataFrame:
    # Scoring has already warned about rows with missing data, and the report shows the rest.
    with warnings.catch_warnings(action="ignore", category=MtlWarning):
        return model.events(table, per, **options)


def _build_section(
    rule_base: RuleBase,
    sample: PlotSample,
    sweeps: list[response_plots.FeatureSweep],
    target: str,
    scores: pl.DataFrame,
    losses: TargetLosses | None,
) -> _TargetSection:
    """Return the section of `target`, with every figure except the timeline."""
    residuals, grades = sample.compute_residuals(target, scores), sample.compute_grades(target)
    section = _TargetSection(
        target=target,
        overall_scores=_aggregate_scores(scores),
        losses=losses.build_summary() if losses else None,
    )
    if not residuals.rows.height:
        return section
    ranking, unit_scales = residuals.ranking, residuals.unit_scales
    unit_colours = assign_unit_colours(ranking, losses.list_units_with_events() if losses else ())
    rule_colours = _assign_rule_colours(rule_base, target)

    figures = {
        "actual_vs_predicted": charts.plot_actual_vs_predicted(residuals, target, unit_colours)
    }
    if ranking.height > 1:
        figures["unit_ranking"] = charts.plot_unit_ranking(residuals, target)
    if len(residuals.period_edges):
        figures["residuals"] = charts.plot_residuals_over_time(
            residuals, sample.time_label, unit_colours
        )
    if top_sweeps := response_plots.select_top_sweeps(rule_base, sample, sweeps, target):
        figures["responses"] = response_plots.plot_responses(
            rule_base, sample, sweeps, top_sweeps, target, unit_colours, unit_scales
        )
        figures["memberships"] = response_plots.plot_memberships(
            rule_base, top_sweeps[:_MAX_MEMBERSHIP_PANELS], rule_colours
        )
    if grades is not None:
        figures["grades"] = charts.plot_grades(grades, unit_colours)
    return replace(
        section,
        is_nonnegative=residuals.is_nonnegative,
        is_normalized=unit_scales is not None,
        figure_uris={name: _encode_data_uri(figure) for name, figure in figures.items()},
        units_below_fleet=ranking.filter("below").to_dicts(),
        units_above_fleet=ranking.filter("above").reverse().to_dicts(),
        unit_colours=unit_colours,
        rule_colours=rule_colours,
    )


def _assign_rule_colours(rule_base: RuleBase, target: str) -> dict[int, str]:
    """Return a colour by rule index for the rules of `target` that cover the most rows."""
    rule_indices = rule_base.get_active_rules(rule_base.schema.targets.index(target))
    order = (-rule_base.coverage[rule_indices]).argsort(kind="stable")
    return dict(zip(rule_indices[order].tolist(), PALETTE, strict=False))


def _aggregate_scores(scores: pl.DataFrame) -> _OverallScores:
    row_counts = pl.col("rows")
    aggregates = scores.select(
        row_count=row_counts.sum(),
        unit_count=pl.len(),
        rmse=((row_counts * pl.col("rmse") ** 2).sum() / row_counts.sum()).sqrt(),
        mae=(row_counts * pl.col("mae")).sum() / row_counts.sum(),
        median_r2=pl.median("r2"),
    )
    return _OverallScores(**aggregates.row(0, named=True))


def _encode_data_uri(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(render_svg(figure).encode()).decode()


def _format_optional_number(
    value: float | None, reference: float | None = None, signed: bool = False
) -> str:
    """Format `value` to the third significant digit of `reference`, which defaults to `value`."""
    if value is None or not math.isfinite(value):
        return "–"
    return format_number(value, abs(reference or value) / 100, signed=signed, padded=True)


def _format_duration(duration: timedelta) -> str:
    """Format `duration` in the largest unit of which it has at least 2: 40 min, 5.5 h, 12 days."""
    symbol = next((symbol for symbol, size in _DURATION_UNITS.items() if duration >= 2 * size), "s")
    value = duration / _DURATION_UNITS.get(symbol, timedelta(seconds=1))
    return f"{format_number(value, min(value / 10, 1))} {symbol}"


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mtl.report", ""),
        autoescape=True,
        # Type checking does not cover the templates, so a misspelled attribute must raise.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_number": _format_optional_number,
        "format_integer": "{:,}".format,
        "format_duration": _format_duration,
    }
    stylesheet_path = resources.files("mtl.report") / "page.css"
    environment.globals["stylesheet"] = stylesheet_path.read_text(encoding="utf-8")
    return environment.get_template("page.html")
