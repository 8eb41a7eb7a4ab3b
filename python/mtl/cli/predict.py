"""The `mtl predict` and `mtl forecast` commands."""

from copy import replace
from dataclasses import asdict
from pathlib import Path

from mtl.cli import terminal
from mtl.cli.group_expansion import expand_option_groups
from mtl.cli.inputs import ModelInputGroup
from mtl.cli.option_groups import PredictOptionGroup, UncertaintyOptionGroup
from mtl.cli.option_types import JsonOption, OutputTableOption
from mtl.errors import MtlError
from mtl.formatting import format_count


@expand_option_groups
def run_predict(
    inputs: ModelInputGroup,
    predict_options: PredictOptionGroup,
    uncertainty: UncertaintyOptionGroup,
    out: OutputTableOption = None,
    json: JsonOption = False,
) -> None:
    """Append predictions to the input rows and columns. Write to --out, or print CSV."""
    _write_predictions(inputs, predict_options, uncertainty, out, json, forecast=False)


@expand_option_groups
def run_forecast(
    inputs: ModelInputGroup,
    predict_options: PredictOptionGroup,
    uncertainty: UncertaintyOptionGroup,
    out: OutputTableOption = None,
    json: JsonOption = False,
) -> None:
    """Like predict, for rows after the training period, corrected by the model's recent errors."""
    _write_predictions(inputs, predict_options, uncertainty, out, json, forecast=True)


def _write_predictions(
    inputs: ModelInputGroup,
    predict_options: PredictOptionGroup,
    uncertainty: UncertaintyOptionGroup,
    output_path: Path | None,
    json: bool,
    *,
    forecast: bool,
) -> None:
    from mtl.tabular.io import FileTable, check_output, is_text_output, write_result, write_table
    from mtl.tabular.prediction import DiagnosticLog, Predictor

    if json and output_path is None:
        raise MtlError(
            "--json requires --out, because it prints only counts. Pass --out FILE for the "
            "predictions"
        )
    check_output(output_path, inputs=inputs.list_input_paths())
    model, table = inputs.load_model_and_table()
    options = predict_options.to_keyword_arguments()
    options["quantiles"] = uncertainty.parse_quantiles()
    predictor = Predictor.from_options(model, uncertainty.interval, options, forecast=forecast)
    log = DiagnosticLog(model.schema.roles)
    predictor = replace(predictor, log=log)
    # Cells of delimited text are copied verbatim, which adds no formula that needs escaping.
    is_delimited_text = isinstance(table, FileTable) and table.is_delimited_text
    write_output = write_table if is_delimited_text else write_result
    input_table = table.to_verbatim() if is_text_output(output_path) else table
    write_output(predictor.append_predictions(input_table), output_path)
    for warning in log.format_warnings():
        terminal.print_notice(warning)
    if output_path is not None:
        terminal.print_notice(f"Wrote {format_count(log.row_count, 'row')} to {output_path}.")
    if json:
        terminal.print_json(
            {
                "rows": log.row_count,
                "null": log.null_count,
                "inferred": log.imputed_count,
                "causes": list(map(asdict, log.null_causes)),
                "out": output_path,
            }
        )
