"""Measure time and peak memory on large synthetic Parquet files, against LightGBM.

    python benches/scale.py DIRECTORY [CASE ...]

Each case runs in a new process (Linux only), and its time includes reading the files. DIRECTORY
stores the data (4 GB, plus 4 GB for predictions) and the results, so cases can be run separately.
The report shows the median over all runs of a case that are stored in DIRECTORY.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import scale_dataset
from memory import read_peak_mib
from numpy.typing import ArrayLike
from scale_dataset import FEATURES

# The key is the name of the metric under which the predictor's test RMSE is reported.
type Predictors = dict[str, Callable[[pl.DataFrame], ArrayLike]]

MILLION = 1_000_000
MEMORY_LIMIT_MIB = 2048
ROLE_FLAGS = ["--target", "power", "--by", "turbine", "--time", "time"]
MODEL_FILE_NAME = "fleet.mtl"
PREDICTIONS_FILE_NAME = "predictions.parquet"
# On a smaller dataset, these gave a lower error for the same time than the default of 31 leaves.
LIGHTGBM_PARAMETERS = {"learning_rate": 0.1, "num_leaves": 127, "verbose": -1}
TREE_COUNT = 250


class ScaleCase(NamedTuple):
    run: Callable[[list[Path], Path], Predictors]
    """Takes the Parquet paths and the output directory."""
    row_count: int
    unit_count: int


class RatioGoal(NamedTuple):
    metric: str
    case_name: str
    baseline_name: str
    max_ratio: float


def fit_and_save_model(fit_function: Callable[..., Any], table: Any, path: Path) -> Predictors:
    import mtl

    model = fit_function(table, "power", method=mtl.Auto(rules=16), **scale_dataset.COLUMN_ROLES)
    model.save(path)
    return {"rmse": lambda rows: model.predict(rows)["power_pred"].to_numpy()}


def fit_locally(paths: list[Path], directory: Path) -> Predictors:
    import mtl

    return fit_and_save_model(mtl.fit, pl.scan_parquet(paths), directory / MODEL_FILE_NAME)


def fit_on_ray(paths: list[Path], directory: Path) -> Predictors:
    """Start a local Ray cluster and fit on it.

    The time includes the cluster start-up. CPU seconds and memory cover only the driver process.
    """
    import ray

    import mtl

    mtl.ray.init(address="local")
    # Given a list of files, Ray 2.61 fails intermittently from a race condition in an import, so
    # the files are linked into one directory.
    with tempfile.TemporaryDirectory(dir=directory) as input_directory:
        for path in paths:
            Path(input_directory, path.name).hardlink_to(path)
        dataset = ray.data.read_parquet(input_directory)
        return fit_and_save_model(mtl.ray.fit, dataset, directory / "ray.mtl")


def run_command(*arguments: object) -> Predictors:
    from mtl.cli import app

    app([str(argument) for argument in arguments], standalone_mode=False)
    return {}


def run_predict_command(paths: list[Path], directory: Path) -> Predictors:
    output_path = directory / PREDICTIONS_FILE_NAME
    return run_command("predict", directory / MODEL_FILE_NAME, *paths, "--out", output_path)


def run_evaluate_command(paths: list[Path], directory: Path) -> Predictors:
    return run_command("evaluate", directory / MODEL_FILE_NAME, *paths, "--json")


def run_relate_command(paths: list[Path], directory: Path) -> Predictors:
    return run_command("relate", *paths, *ROLE_FLAGS, "--json")


def run_fit_command(paths: list[Path], directory: Path) -> Predictors:
    return run_command("fit", *paths, *ROLE_FLAGS, "--rules", 16, "--json")


def fit_lightgbm(paths: list[Path], directory: Path) -> Predictors:
    """Fit one model with a categorical unit feature, on a float32 matrix filled file by file."""
    import lightgbm

    def build_feature_matrix(rows: pl.DataFrame) -> np.ndarray:
        unit_index = pl.col("turbine").str.slice(1).cast(pl.Float32)
        return rows.select(*FEATURES, unit_index).to_numpy(order="c")

    x = np.empty((len(paths), scale_dataset.ROWS_PER_FILE, len(FEATURES) + 1), np.float32)
    y = np.empty(x.shape[:2], np.float32)
    for file_index, path in enumerate(paths):
        table = pl.read_parquet(path, columns=[*FEATURES, "turbine", "power"])
        x[file_index], y[file_index] = build_feature_matrix(table), table["power"]
    dataset = lightgbm.Dataset(
        x.reshape(y.size, -1),
        y.ravel(),
        categorical_feature=[len(FEATURES)],
        params=LIGHTGBM_PARAMETERS,
    ).construct()
    del x, table
    booster = lightgbm.train(LIGHTGBM_PARAMETERS, dataset, TREE_COUNT)
    return {
        "rmse": lambda rows: booster.predict(build_feature_matrix(rows)),
        "rmse at half the trees": lambda rows: booster.predict(
            build_feature_matrix(rows), num_iteration=TREE_COUNT // 2
        ),
    }


# A case that loads a model must come after the fit that saves it.
CASES = {
    "fit-10M": ScaleCase(fit_locally, 10 * MILLION, 1000),
    "fit-10M-100-units": ScaleCase(fit_locally, 10 * MILLION, 100),
    "fit-100M": ScaleCase(fit_locally, 100 * MILLION, 1000),
    "predict-10M": ScaleCase(run_predict_command, 10 * MILLION, 1000),
    "predict-100M": ScaleCase(run_predict_command, 100 * MILLION, 1000),
    "evaluate-10M": ScaleCase(run_evaluate_command, 10 * MILLION, 1000),
    "relate-10M": ScaleCase(run_relate_command, 10 * MILLION, 1000),
    "fit-command-10M": ScaleCase(run_fit_command, 10 * MILLION, 1000),
    "fit-ray-10M": ScaleCase(fit_on_ray, 10 * MILLION, 1000),
    "lightgbm-10M": ScaleCase(fit_lightgbm, 10 * MILLION, 1000),
}
GOALS = [
    RatioGoal("seconds", "fit-100M", "fit-10M", max_ratio=11),
    RatioGoal("seconds", "predict-100M", "predict-10M", max_ratio=11),
    RatioGoal("seconds", "fit-10M", "fit-10M-100-units", max_ratio=2),
    RatioGoal("seconds", "fit-10M", "lightgbm-10M", max_ratio=1 / 3),
    RatioGoal("MiB", "fit-10M", "lightgbm-10M", max_ratio=1 / 2),
    RatioGoal("rmse", "fit-10M", "lightgbm-10M", max_ratio=1),
]


def measure_case(case_name: str, directory: Path) -> None:
    """Run one case in this process, and append its metrics to its results file in `directory`."""
    case = CASES[case_name]
    paths = scale_dataset.write_files(directory, case.row_count, case.unit_count)
    output_directory = paths[0].parent
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    predictors = case.run(paths, output_directory)
    metrics = {
        "seconds": time.perf_counter() - start_time,
        "CPU seconds": time.process_time() - start_cpu_time,
        "MiB": read_peak_mib(),
    }
    if predictors:
        test = scale_dataset.generate_rows(1000 * MILLION, 100_000, case.unit_count)
        for metric, predictor in (predictors | {"noise": lambda rows: rows["truth"]}).items():
            errors = np.asarray(predictor(test)) - test["power"].to_numpy()
            metrics[metric] = float(np.sqrt(np.mean(errors**2)))
    with (directory / f"{case_name}.json").open("a") as results_file:
        print(json.dumps(metrics), file=results_file)
    (output_directory / PREDICTIONS_FILE_NAME).unlink(missing_ok=True)


def print_report(directory: Path) -> None:
    paths = {name: directory / f"{name}.json" for name in CASES}
    runs = {name: pl.read_ndjson(path) for name, path in paths.items() if path.exists()}
    medians = {name: table.median().row(0, named=True) for name, table in runs.items()}
    for name, metrics in medians.items():
        exceeds_limit = metrics["MiB"] >= MEMORY_LIMIT_MIB and "lightgbm" not in name
        suffix = "  MISSED" if exceeds_limit else ""
        metrics_text = ", ".join(f"{value:.2f} {metric}" for metric, value in metrics.items())
        print(f"{name:18} median of {runs[name].height}: {metrics_text}{suffix}")
    for goal in GOALS:
        if goal.case_name in medians and goal.baseline_name in medians:
            ratio = medians[goal.case_name][goal.metric] / medians[goal.baseline_name][goal.metric]
            status = "met" if ratio <= goal.max_ratio else "MISSED"
            print(
                f"{goal.metric}, {goal.case_name} / {goal.baseline_name}: {ratio:.3f} "
                f"(at most {goal.max_ratio:.3g}: {status})"
            )


def main(directory: Path, case_names: list[str]) -> None:
    for case_name in case_names or CASES:
        case = CASES[case_name]
        scale_dataset.write_files(directory, case.row_count, case.unit_count)
        command = [sys.executable, __file__, directory, "--child", case_name]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print_report(directory)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= {*CASES, "--child"}:
        sys.exit(f"{__doc__}\nCases: {', '.join(CASES)}")
    if sys.argv[2:3] == ["--child"]:
        measure_case(sys.argv[3], Path(sys.argv[1]))
    else:
        main(Path(sys.argv[1]), sys.argv[2:])
