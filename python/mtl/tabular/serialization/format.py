"""Conversion between a model and its JSON header and named arrays."""

from collections import Counter
from dataclasses import replace
from typing import Any

import msgspec

from mtl import _native
from mtl.errors import MtlError
from mtl.model_file import Arrays
from mtl.tabular.preprocessing import has_valid_time_config
from mtl.tabular.schema import TRAINERS, FittedModel, Schema, TimeState, TrainingMetadata
from mtl.tabular.serialization.migration import migrate_version_1

FORMAT_VERSION = 2


class _TrainerTag(msgspec.Struct):
    trainer: str


class _TabularHeader(_TrainerTag):
    schema: Schema = msgspec.field(name="layout")
    training: TrainingMetadata


def to_header(model: FittedModel) -> dict[str, Any]:
    """Return the state of `model`, except for its arrays, as JSON-serializable values."""
    header = _TabularHeader(model.training.method.trainer, model.schema, model.training)
    fields = dict(msgspec.to_builtins(header))
    fields["training"]["method"] = msgspec.to_builtins(model.training.method.to_dict())
    return fields


def from_header(header_json: str, arrays: Arrays, version: int) -> FittedModel:
    """Validate an untrusted header and arrays of format `version`, and return their model."""
    state_arrays = {name: array for name, array in arrays.items() if name.startswith("past.")}
    core_arrays = {name: array for name, array in arrays.items() if name not in state_arrays}
    core = _native.NativeModel(core_arrays if version > 1 else migrate_version_1(core_arrays))
    header = _parse_header(header_json)
    schema, training = header.schema, header.training
    if version == 1 and training.method.has_fleet:
        training = replace(training, objective="normal")
    _check_consistency(schema, training, core)
    time_state = None
    if state_arrays or schema.clock is not None:
        time_state = TimeState.from_arrays(state_arrays, len(schema.units), schema.time_config)
    return FittedModel(schema, core, training, time_state)


def _parse_header(header_json: str) -> _TabularHeader:
    try:
        config_class = TRAINERS[msgspec.json.decode(header_json, type=_TrainerTag).trainer]
        # msgspec cannot decode `TrainerConfig`, because the `trainer` key selects its subclass.
        return msgspec.json.decode(
            header_json,
            type=_TabularHeader,
            dec_hook=lambda _, settings: msgspec.convert(settings, config_class),
        )
    except (KeyError, msgspec.DecodeError) as error:
        raise MtlError(f"its header is malformed ({error})") from error


def _check_consistency(
    schema: Schema, training: TrainingMetadata, core: _native.NativeModel
) -> None:
    if not has_valid_time_config(schema):
        raise MtlError(
            f'the "timing" key of its header is {schema.time_config}, expected time features that '
            f"match its {len(schema.features)} features and time columns {list(schema.time)}"
        )
    if not core.matches_schema(schema, training.method.has_fleet):
        raise MtlError(
            f'the "layout" key of its header has {len(schema.features)} features, '
            f"{len(schema.units)} units and {len(schema.targets)} targets, expected the features, "
            "units and targets of its arrays"
        )
    target_count, unit_count = len(schema.targets), len(schema.units)
    for key, length, expected_length in [
        ("bounds", len(schema.bounds), target_count),
        ("rows", len(training.rows), target_count * unit_count),
        ("units", unit_count, 1 if schema.by is None else unit_count),
    ]:
        if length != expected_length:
            raise MtlError(
                f'the "{key}" key of its header has {length} entries, expected {expected_length}'
            )
    column_names = [*schema.roles.input_columns, *schema.targets]
    for description, names in [
        ('the "layout" key of its header has the column', column_names),
        ('the "units" key of its header has the unit', schema.units),
        *(
            (f'the "levels" key of feature {feature.name!r} has the level', feature.levels or ())
            for feature in schema.features
        ),
    ]:
        if len(set(names)) != len(names):
            duplicate, count = Counter(names).most_common(1)[0]
            raise MtlError(f"{description} {duplicate!r} {count} times, expected once")
