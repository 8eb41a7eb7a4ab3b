"""`mtl.compare` and `mtl compare`."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import signal, stats
from support.cli_runner import run_cli
from support.datasets import FARM_ROLES, make_farm, replace_values
from support.model_fixtures import fit_farm

import mtl
from mtl.report.comparison import draw_comparison
from mtl.tabular.model_selection.paired_tests import run_paired_test
from mtl.tabular.schema import METHODS, resolve_method

COMPARE_OPTIONS = {"descent": {"epochs": 10}, "methods": ["single", "jgda"], "seeds": 3}
ROLE_FLAGS = ("--target", "power", "--by", "turbine", "--time", "time")
PLOT_FILE_NAMES = {"predictions.png", "errors.png", "losses.png", "rates.png", "conflicts.png"}
TRAIN_ROWS_PER_UNIT = 160


def compare_methods(frame, target="power", **overrides):
    return mtl.compare(frame, target, **FARM_ROLES | COMPARE_OPTIONS | overrides)


def join_deterministic_results(comparison):
    """Return the summary without its timings, joined with the paired tests."""
    summary = comparison.summary().drop("seconds", "seconds_sd")
    keys = ["method", "unit", "target"]
    return summary.join(comparison.tests(), on=keys, how="left", maintain_order="left")


def compute_reference_errors(method_name):
    """Return the errors of unit B from separate fits, as a (seeds, rows) array for each subset."""
    frame = make_farm()
    train = frame.group_by("turbine").head(TRAIN_ROWS_PER_UNIT)
    unit_frame = frame.filter(turbine="B")
    method = resolve_method(method_name, epochs=10)
    models = (fit_farm(train, method=method, seed=seed) for seed in range(3))
    predictions = np.array([model.predict(unit_frame)["power_pred"] for model in models])
    errors = predictions - unit_frame["power"].to_numpy()
    return {"train": errors[:, :TRAIN_ROWS_PER_UNIT], "test": errors[:, TRAIN_ROWS_PER_UNIT:]}


@pytest.fixture(scope="module")
def comparison():
    return compare_methods(make_farm())


@pytest.fixture
def farm_path(tmp_path):
    make_farm().write_csv(path := tmp_path / "farm.csv")
    return path


def test_summary_matches_separate_fits(comparison):
    row = comparison.summary().filter(method="jgda", unit="B").row(0, named=True)
    assert row["rows"] == 40
    assert row["seconds"] > 0
    for subset, errors in compute_reference_errors("jgda").items():
        metrics = {"rmse": np.sqrt((errors**2).mean(axis=1)), "mae": np.abs(errors).mean(axis=1)}
        for metric, seed_values in metrics.items():
            assert row[f"{subset}_{metric}"] == pytest.approx(seed_values.mean())
            assert row[f"{subset}_{metric}_sd"] == pytest.approx(seed_values.std(ddof=1))


def test_t_test_pairs_absolute_errors_with_single_task_baseline(comparison):
    single_errors = np.abs(compute_reference_errors("single")["test"]).mean(axis=0)
    jgda_errors = np.abs(compute_reference_errors("jgda")["test"]).mean(axis=0)
    expected = stats.ttest_rel(single_errors, jgda_errors)
    row = comparison.tests().filter(unit="B").row(0, named=True)
    assert (row["t"], row["p"], row["df"]) == pytest.approx((*expected, 39))
    assert row["gain"] == pytest.approx((single_errors - jgda_errors).mean())
    assert row["low"] < row["gain"] < row["high"]


def test_interval_keeps_coverage_under_autocorrelation_unlike_t_test():
    innovations = np.random.default_rng(0).normal(size=(200, 1, 480))
    results = [run_paired_test(gains) for gains in signal.lfilter([1], [1, -0.8], innovations)]
    assert np.mean([result.low < 0 < result.high for result in results]) > 0.88
    assert np.mean([result.p > 0.05 for result in results]) < 0.6


def test_interval_matches_normal_interval_on_independent_rows():
    result = run_paired_test(np.random.default_rng(0).normal(1, 5, size=(1, 10_000)))
    assert result.high - result.low == pytest.approx(2 * 1.96 * 5 / 100, rel=0.15)


def test_interval_includes_variance_between_seeds():
    gains = np.random.default_rng(0).normal([[5], [-0.1], [-0.1]], 0.1, size=(3, 400))
    result = run_paired_test(gains)
    assert result.p < 1e-9
    assert result.low < 0


def test_identical_methods_have_zero_gain():
    tests = compare_methods(make_farm(), methods={"single": "single", "copy": "single"}).tests()
    assert tests.select("gain", "low", "high", "p").unique().rows() == [(0, 0, 0, None)]


def test_results_are_invariant_to_row_order_and_explicit_test_table(comparison):
    frame = make_farm().sample(fraction=1, shuffle=True, seed=0)
    is_test_row = pl.col("time").rank().over("turbine") > TRAIN_ROWS_PER_UNIT
    automatic_split = compare_methods(frame)
    explicit_split = compare_methods(frame.filter(~is_test_row), test=frame.filter(is_test_row))
    expected = join_deterministic_results(comparison)
    assert_frame_equal(join_deterministic_results(automatic_split), expected, rel_tol=1e-12)
    assert_frame_equal(join_deterministic_results(explicit_split), expected, rel_tol=1e-12)


def test_tasks_with_null_targets_or_no_test_rows_are_listed(tmp_path):
    frame = pl.concat([make_farm(), make_farm(1, ["C"])]).with_columns(heat=pl.col("speed") ** 2)
    frame = replace_values(frame, "heat", range(190, 200), None)
    with pytest.warns(mtl.MtlWarning, match="not scored"):
        comparison = compare_methods(frame, ["power", "heat"], seeds=1)
    assert comparison.summary().filter(method="jgda")["rows"].to_list() == [40, 30, 40, 40, 0, 0]
    assert comparison.tests()["df"].to_list() == [39, 29, 39, 39, 0, 0]
    assert comparison.summary()["test_rmse_sd"].is_null().all()
    assert {path.name for path in draw_comparison(comparison, tmp_path)} == PLOT_FILE_NAMES


def test_auto_needs_no_unit_or_time_and_has_no_training_curves(tmp_path):
    # The target's name is invalid as Matplotlib math text.
    frame = make_farm(units=["A"]).select("speed", pl.col("power").alias("$x^$"))
    progress_fractions = []
    methods = {"small": mtl.Auto(rules=4)}
    comparison = mtl.compare(
        frame, "$x^$", methods=methods, seeds=2, progress=progress_fractions.append
    )
    assert comparison.summary()["test_rmse"].item() < 40
    assert progress_fractions == sorted(progress_fractions)
    assert 0.5 in progress_fractions
    assert progress_fractions[-1] == 1
    plot_paths = draw_comparison(comparison, tmp_path)
    assert [path.stem for path in plot_paths] == ["predictions", "errors"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"methods": []}, "at least one"),
        ({"methods": ["jdga"]}, "unknown method"),
        ({"methods": [mtl.Auto()]}, "label"),
        ({"descent": {"epoch": 3}}, "no setting 'epoch'"),
        ({"seeds": 0}, "seeds"),
        ({"test": make_farm().clear()}, "no held-out rows"),
        ({"test": make_farm().drop("speed")}, "speed"),
        ({"test": make_farm(units=["Z"])}, "no held-out row can be scored"),
    ],
)
def test_compare_rejects_invalid_arguments(overrides, message):
    with pytest.raises(mtl.MtlError, match=message):
        compare_methods(make_farm(), **overrides)


def test_compare_command_prints_tables_and_writes_plots(farm_path, comparison):
    plot_directory = farm_path.parent / "new" / "plots"
    flags = ("--methods", "single,jgda", "--seeds", 3, "--epochs", 10, "--plots", plot_directory)
    result = run_cli("compare", farm_path, *ROLE_FLAGS, *flags)
    metrics = ["train_rmse", "train_mae", "test_rmse", "test_mae"]
    columns = [metric + suffix for metric in metrics for suffix in ("", "_sd")]
    expected = comparison.summary().select(columns).row(0)
    unit, _, method, *cells = result.stdout.splitlines()[1].replace("±", "").split()
    assert (result.exit_code, unit, method) == (0, "A", "single")
    assert [float(cell) for cell in cells[:8]] == pytest.approx(expected, abs=0.05)
    assert "against single" in result.stdout
    assert "verdict" in result.stdout
    assert {path.name for path in plot_directory.iterdir()} == PLOT_FILE_NAMES
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in plot_directory.iterdir())


def test_json_output_has_every_default_method(farm_path):
    flags = ("--seeds", 1, "--epochs", 4, "--json")
    output = run_cli("compare", farm_path, *ROLE_FLAGS, *flags).parse_json()
    assert tuple(output["methods"]) == METHODS
    assert len(output["tasks"]) == 2 * len(METHODS) == len(output["tests"]) + 2
    assert [len(trial["epochs"]) for trial in output["trials"]] == [0, *[4] * 6]


def test_preset_supplies_split_and_rule_counts():
    flags = ("--methods", "single,mgda", "--seeds", 1, "--epochs", 1, "--json")
    output = run_cli("compare", "--task", "wind", *flags).parse_json()
    assert output["methods"]["single"]["specific_rules"] == 9
    assert output["methods"]["mgda"]["surgery"] == "mgda"
    assert sum(task["rows"] for task in output["tasks"]) == 2 * len(mtl.presets.load("wind").test)


def test_compare_command_suggests_missing_baseline(farm_path):
    flags = ("--methods", "jgda,sum", "--seeds", 1, "--epochs", 1)
    result = run_cli("compare", farm_path, *ROLE_FLAGS, *flags)
    assert result.exit_code == 0
    assert "Add single" in result.stderr


def test_compare_command_validates_flags_before_training(farm_path):
    # With this epoch count, the test would hang if training started.
    command = ("compare", farm_path, *ROLE_FLAGS, "--epochs", 10**6)
    assert "upgrad" in run_cli(*command, "--methods", "jgda,nope").get_error_message()
    assert "it is a file" in run_cli(*command, "--plots", farm_path).get_error_message()
    assert "--seeds" in run_cli(*command, "--seeds", 0).get_error_message()
