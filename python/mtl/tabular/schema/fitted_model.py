"""The state of a fitted model."""

from dataclasses import dataclass
from functools import cached_property

from mtl import _native
from mtl.tabular.schema.model_schema import Schema
from mtl.tabular.schema.native_adapter import NativeAdapter
from mtl.tabular.schema.time_config import TimeState
from mtl.tabular.schema.training_metadata import TrainingMetadata


@dataclass(frozen=True, eq=False, repr=False)
class FittedModel:
    """The complete state of a model. The subclass `Model` adds the public methods."""

    schema: Schema
    core: _native.NativeModel
    training: TrainingMetadata
    time_state: TimeState | None = None
    """None if the schema has no clock."""

    @cached_property
    def adapter(self) -> NativeAdapter:
        """The adapter that converts columns to batches for `core`."""
        return NativeAdapter(self.schema)
