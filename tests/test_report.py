"""The HTML report: `mtl.report` and `mtl report`."""

import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from support.cli_runner import run_cli
from support.datasets import make_farm, make_mixed_fleet, replace_values
from support.event_datasets import is_in_period, make_plant, scale_target
from support.model_fixtures import fit_farm, get_mixed_model, get_plant_model

import mtl

CHART_TITLES = [
    "Units against the fleet",
    "Prediction against truth",
    "Response curves",
    "Residuals over time",
    "Membership functions",
    "Grey relational grades",
]


class ReportPage(HTMLParser):
    """A parsed report. Parsing asserts that the page references no external resource."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.chart_text_by_alt = {}
        self.feed(html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert "href" not in attributes
        assert ("src" in attributes) == (tag == "img")
        if tag == "img":
            svg = base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"))
            chart_text = "".join(ElementTree.fromstring(svg).itertext())
            self.chart_text_by_alt[attributes["alt"]] = chart_text

    def handle_data(self, data):
        self.text += f" {data}"

    @property
    def chart_titles(self):
        return [alt.partition(", for ")[0] for alt in self.chart_text_by_alt]

    @property
    def underperforming_units(self):
        """The formatted deviation of each unit that is listed as below the fleet."""
        pattern = r"Running below the fleet: (.*?) (?:Running above|Units against)"
        return dict(re.findall(r"(\S+) \((\S+?)\)", " ".join(re.findall(pattern, self.text))))


def render_report(model, frame, **options):
    return ReportPage(mtl.report.html(model, frame, **options))


def scale_power(frame, unit, factor):
    return frame.with_columns(pl.col("power") * pl.when(turbine=unit).then(factor).otherwise(1))


def test_report_command_writes_all_sections_and_escapes_names(tmp_path):
    unit, target, feature = "<script>$x^$\x01&", "$\\frac$ 风 <b>", "^$a_$"
    frame = make_farm(100, (unit, "_B")).rename({"power": target, "speed": feature})
    model = fit_farm(frame, target, features=[feature, "temperature"])
    model.save(model_path := tmp_path / "model.mtl")
    frame.write_csv(table_path := tmp_path / "table.csv")
    report_path = tmp_path / "report.html"
    result = run_cli("report", model_path, table_path, "--out", report_path)
    assert (result.exit_code, result.stderr) == (0, f"Wrote {report_path}.\n")

    page = ReportPage(report_path.read_text(encoding="utf-8"))
    assert page.chart_titles == CHART_TITLES
    assert "script" not in page.tags
    assert unit in page.text
    assert "<script>$x^$ &" in page.chart_text_by_alt[f"{CHART_TITLES[0]}, for {target}"]
    assert feature in page.chart_text_by_alt[f"{CHART_TITLES[2]}, for {target}"]
    assert model.summary().rules["conclusion"][0] in page.text
    assert f"{model.evaluate(frame)['r2'][0]:.3f}" in page.text

    result = run_cli("report", model_path, table_path, "--out", model_path)
    assert "it is an input" in result.get_error_message()


@pytest.mark.parametrize(("training_factor", "baseline"), [(1, "unit"), (0.9, "fleet")])
def test_unit_ranking_matches_evaluate(training_factor, baseline):
    train = scale_power(make_farm(400, "ABCD"), "C", training_factor)
    test = scale_power(make_farm(400, "ABCD", seed=1), "C", 0.9)
    model = fit_farm(train, method=mtl.Auto(rules=6))
    relative = model.evaluate(test, per="1h", baseline=baseline)["relative"][2]
    page = render_report(model, test, baseline=baseline)
    assert relative == pytest.approx(0.9, abs=0.01)
    assert page.underperforming_units == {"C": f"−{1 - relative:.1%}"}
    assert "shows no losses: events need a model" in page.text


def test_report_starts_with_losses_per_unit(tmp_path):
    is_stopped = is_in_period("C", 10, 14)
    frame = scale_target(make_plant(), is_stopped, 0)
    frame = scale_target(frame, is_in_period("A", 50, 51), 0.5).filter(pl.col("unit") != "D")
    get_plant_model().save(model_path := tmp_path / "model.mtl")
    frame.write_csv(table_path := tmp_path / "table.csv")
    report_path = tmp_path / "report.html"
    flags = ("--per", "1h", "--measure", "<b>kWh", "--out", report_path)
    assert run_cli("report", model_path, table_path, *flags).exit_code == 0
    page = ReportPage(report_path.read_text(encoding="utf-8"))
    assert page.chart_titles == ["When it was lost", *CHART_TITLES]

    true_loss = frame.filter(is_stopped)["truth"].sum()
    match = re.search(r"C lost the most: ([0-9,]+) <b>kWh.*? D has \S+ <b>kWh without", page.text)
    assert float(match[1].replace(",", "")) == pytest.approx(true_loss, rel=0.03)
    assert "Stopped 2024-01-11 4 days" in page.text
    assert page.text.index("Largest events") < page.text.index("RMSE")


@pytest.mark.parametrize(("plant_kind", "units"), [("solar", "A"), ("temperature", "ABCD")])
@pytest.mark.filterwarnings("ignore:.*outliers:mtl.MtlWarning")
def test_report_renders_other_plant_kinds_with_and_without_events(plant_kind, units):
    model = get_plant_model(plant_kind, units)
    frame = make_plant(plant_kind, units, day_count=20)
    assert "No unit stopped" in render_report(model, frame).text
    page = render_report(model, frame.filter(~is_in_period("A", 5, 7)))
    assert "No data 2024-01-06 2 days" in page.text


def test_large_fleet_report_samples_plots_and_scores_all_rows():
    units = [f"T{unit_index}" for unit_index in range(200)]
    frame = scale_power(make_farm(1200, units), "T77", 0.9)
    html = mtl.report.html(fit_farm(frame.gather_every(40)), frame.lazy(), baseline="fleet")
    page = ReportPage(html)
    assert len(html) < 1_500_000
    assert page.chart_titles == CHART_TITLES
    assert "240,000 rows scored" in page.text
    assert "drawn at random" in page.text
    assert list(page.underperforming_units) == ["T77"]


def test_report_has_charts_for_each_target():
    with pytest.warns(mtl.MtlWarning, match='"heat" is missing'):
        page = render_report(get_mixed_model("descent"), make_mixed_fleet(300, seed=1))
    expected = [f"{title}, for {target}" for target in ("flow", "heat") for title in CHART_TITLES]
    assert list(page.chart_text_by_alt) == expected
    assert "boost" in page.chart_text_by_alt["Response curves, for heat"]


def test_report_handles_missing_values_unknown_units_and_null_column(farm_model):
    frame = replace_values(make_farm(40, "ABZ"), "speed", [1, 2], np.inf).drop("time")
    frame = replace_values(frame, "power", [5], np.nan).with_columns(temperature=None)
    with (
        pytest.warns(mtl.MtlWarning, match='"temperature".* 118 rows'),
        pytest.warns(mtl.MtlWarning, match="not scored"),
    ):
        page = render_report(farm_model, frame, unknown="fleet", missing="infer")
    assert page.chart_titles == CHART_TITLES[:-1]
    assert "117 rows scored" in page.text


def test_report_handles_single_row_of_single_unit():
    page = render_report(fit_farm(make_farm(units="A"), by=None), make_farm(1, "A"))
    assert page.chart_titles == [CHART_TITLES[1], CHART_TITLES[5]]
    assert "below the fleet" not in page.text


def test_failed_write_preserves_existing_file(farm_model, tmp_path):
    (report_path := tmp_path / "report.html").write_text("old")
    with pytest.raises(mtl.MtlError, match='column "power" not found'):
        mtl.report.write(farm_model, make_farm().drop("power"), report_path)
    assert report_path.read_text() == "old"


def test_report_names_unit_above_expectation():
    frame = scale_target(make_plant(), is_in_period("B", 20, 60), 1.4)
    page = render_report(get_plant_model(), frame)
    assert "above expectation than below it, and B had the most" in page.text
    assert "Running above the fleet: B (+" in page.text


def test_response_curves_normalise_unit_scales_and_keep_long_category_labels():
    weekday = pl.col("time").dt.to_string("%A")
    frame = scale_power(make_farm(400).with_columns(pl.col("power") + 100, day=weekday), "B", 50)
    page = render_report(fit_farm(frame, features=["speed", "day"]), frame)
    chart_text = page.chart_text_by_alt["Response curves, for power"]
    assert "as a fraction of the unit's mean" in page.text
    assert "100%" in chart_text
    assert "Wednesday" in chart_text


def test_write_rejects_non_html_extension(farm_model, tmp_path):
    with pytest.raises(mtl.MtlError, match=r"must end in \.html, got .*report\.pdf"):
        mtl.report.write(farm_model, make_farm(), tmp_path / "report.pdf")
