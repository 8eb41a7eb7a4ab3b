"""Draw the README's figure: a wind farm's rules, its largest stop, and the losses per turbine.

python examples/wind_farm.py docs/overview.png

The model is fitted on the 2014 rows of the bundled wind farm, and all plotted data is from 2015.
"""

import argparse
import warnings
from datetime import timedelta

import polars as pl
from matplotlib.axes import Axes
from matplotlib.dates import DateFormatter, DayLocator

import mtl
from mtl import figures

BLUE, AMBER, RED = figures.PALETTE[0], figures.PALETTE[1], "#c8401f"


def draw_rules(axes: Axes, model: mtl.Model, table: pl.DataFrame) -> None:
    """Draw the power curve of the model's summary, and the rule with the highest coverage."""
    summary, sample = model.summary(), table.gather_every(5)
    axes.scatter(
        sample["wind_speed"], sample["power"], s=3, color=figures.FAINT_COLOUR, linewidths=0
    )
    grid = pl.DataFrame({"wind_speed": pl.linear_space(0, 14, 200, eager=True)}).with_columns(
        turbine=pl.lit(model.units[0]), wind_direction=180, temperature=10
    )
    axes.plot(grid["wind_speed"], summary.predict(grid)["power_pred"], color=BLUE, linewidth=2)
    rule = summary.rules.top_k(1, by="coverage").row(0, named=True)
    rule_text = f"IF {rule['condition']}\nTHEN {rule['conclusion']}".replace(") ", ")\n           ")
    axes.text(0.02, 0.98, rule_text, transform=axes.transAxes, va="top", color=BLUE)
    axes.set(xlim=(0, 14), ylim=(-80, 2700), xlabel="wind speed, m/s", ylabel="power, kW")
    axes.set_title(f"The whole fleet in {summary.rules.height} readable rules")


def draw_stop(axes: Axes, model: mtl.Model, table: pl.DataFrame, events: pl.DataFrame) -> None:
    """Draw the expected and actual power around the stop with the largest shortfall."""
    stop = events.filter(kind="stopped").top_k(1, by="shortfall").row(0, named=True)
    timestamp, margin = pl.col("time"), timedelta(hours=36)
    window = table.filter(
        timestamp.is_between(stop["start"] - margin, stop["end"] + margin), turbine=stop["unit"]
    ).with_columns(model.expr(), is_stopped=timestamp.is_between(stop["start"], stop["end"]))
    timestamps, expected, actual = window["time"].to_numpy(), window["power_pred"], window["power"]
    loss_label = f"stopped: {stop['shortfall'] / 1000:.0f} MWh lost"
    axes.plot(timestamps, expected, color=BLUE, label="expected")
    axes.plot(timestamps, actual, color=figures.TEXT_COLOUR, linewidth=1, label="actual")
    axes.fill_between(
        timestamps, actual, expected, window["is_stopped"], color=RED, alpha=0.4, label=loss_label
    )
    axes.xaxis.set(major_locator=DayLocator(interval=2), major_formatter=DateFormatter("%d %b"))
    axes.set(ylim=(-80, 2700), xlabel=f"turbine {stop['unit']}", ylabel="power, kW")
    axes.legend(loc="upper right")
    axes.set_title("What each unit should have produced")


def draw_losses(axes: Axes, events: pl.DataFrame) -> None:
    """Draw each unit's total shortfall as a bar, stacked by event kind."""
    colours_by_kind = {"stopped": RED, "low": AMBER, "no data": figures.FAINT_COLOUR}
    losses = events.group_by("unit").agg(
        (pl.col("shortfall").filter(kind=kind).sum() / 1000).alias(kind) for kind in colours_by_kind
    )
    losses = losses.sort("stopped")
    bar_offsets = pl.zeros(losses.height, eager=True)
    for kind, colour in colours_by_kind.items():
        axes.barh(losses["unit"], losses[kind], 0.6, left=bar_offsets, color=colour, label=kind)
        bar_offsets += losses[kind]
    axes.set(xlabel="MWh in 2015", ylim=(-0.5, losses.height + 0.2))
    axes.grid(axis="y", visible=False)
    axes.legend(loc="upper left", ncols=3, columnspacing=1, handlelength=1)
    axes.set_title("What each unit lost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", help="a .png, .svg or .pdf file")
    output_path = parser.parse_args().output_path
    warnings.simplefilter("ignore", mtl.MtlWarning)

    wind = mtl.presets.load("wind")
    model = mtl.fit(wind.train, **wind.fit)
    events = model.events(wind.test, per="1h")
    with figures.use_style():
        figure = figures.create_figure(11, 2.9)
        rule_axes, stop_axes, loss_axes = figure.subplots(1, 3, width_ratios=(1.1, 1.1, 0.9))
        draw_rules(rule_axes, model, wind.test)
        draw_stop(stop_axes, model, wind.test, events)
        draw_losses(loss_axes, events)
        figures.save_figure(figure, output_path)


if __name__ == "__main__":
    main()
