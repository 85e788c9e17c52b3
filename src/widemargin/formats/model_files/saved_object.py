"""An estimator or a record as decoded from a model file, before its class is instantiated."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class SavedObject:
    """The values are plain data, arrays, other `SavedObject` instances, or containers of these."""

    class_name: str
    fields: dict[str, Any]  # a record's fields, or an estimator's fitted attributes
    parameters: dict[str, Any] | None = None  # an estimator's parameters; None for a record
