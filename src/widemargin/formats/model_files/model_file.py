"""Model files: a ZIP archive of one JSON document and plain arrays. See docs/models.md.

Loading runs no code from the file: it can only name the classes listed here.
"""

import dataclasses
import datetime
import json
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin import public
from widemargin.engine.runtime.arrays import Array
from widemargin.estimators.base import Estimator
from widemargin.formats.atomic import open_atomic
from widemargin.formats.model_files.migrations import FORMAT_VERSION, migrate_model
from widemargin.formats.model_files.saved_object import SavedObject

FORMAT_NAME, DOCUMENT_NAME = "widemargin", "model.json"
MAX_DOCUMENT_BYTES = 256 << 20  # bounds the memory that parsing an untrusted file can take
_TIME_PARSERS = {
    "date": datetime.date.fromisoformat,
    "timestamp": pd.Timestamp,
    "duration": pd.Timedelta,
}


class ModelFileError(ValueError):
    """The file is not a model that this version can open."""


def save(
    model: Estimator,
    path: str | os.PathLike[str],
    *,
    compact: bool = False,
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Write a fitted model. An existing file is replaced only once the new one is complete.

    With `compact`, a model with a linear kernel keeps only its weights and intercepts, not its
    support vectors. `notes` are any JSON values to keep with the model; `load_with_notes` returns
    them.
    """
    if not isinstance(model, Estimator):
        raise TypeError(f"{type(model).__name__} is not a widemargin estimator; see from_sklearn.")
    from widemargin.formats.inner_estimator import compact_linear_kernel

    arrays: list[Array] = []
    document = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "written_by": public.__version__,
        "model": _encode_value(compact_linear_kernel(model) if compact else model, arrays),
        "notes": dict(notes or {}),
    }
    # ZipInfo's fixed date makes the bytes depend on the model alone.
    with open_atomic(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(zipfile.ZipInfo(DOCUMENT_NAME), json.dumps(document, allow_nan=False))
        for index, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model that `save` or the command wrote."""
    return load_with_notes(path)[0]


def load_with_notes(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Any]]:
    """Return the model and its notes."""
    with open(path, "rb") as stream:  # noqa: PTH123
        try:
            with zipfile.ZipFile(stream) as archive:
                document = _read_document(archive, os.fstat(stream.fileno()).st_size)
                saved = _decode_node(document["model"], archive)
            if not isinstance(saved, SavedObject) or saved.parameters is None:
                raise ValueError("it holds no estimator")
            migrate_model(saved, document["version"])
            return _instantiate_objects(saved), dict(document["notes"])
        except ModelFileError as error:
            raise ModelFileError(f"{path} {error}") from None
        except _CORRUPT_FILE_ERRORS as error:
            raise ModelFileError(
                f"{path} is not a widemargin model, or is truncated or damaged ({error})."
            ) from error


_CORRUPT_FILE_ERRORS = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError),
    *(EOFError, OSError, SyntaxError, zipfile.BadZipFile, zlib.error),
)


def _read_document(archive: zipfile.ZipFile, file_size: int) -> dict[str, Any]:
    uncompressed_size = sum(member.file_size for member in archive.infolist())
    if (
        uncompressed_size > file_size
        or archive.getinfo(DOCUMENT_NAME).file_size > MAX_DOCUMENT_BYTES
    ):
        raise ModelFileError(
            f"is oversized: its {file_size:,} bytes unpack to {uncompressed_size:,}."
        )
    document = json.loads(archive.read(DOCUMENT_NAME))
    if document["format"] != FORMAT_NAME:
        raise ValueError(f"its format is {document['format']!r}")
    if document["version"] > FORMAT_VERSION:
        raise ModelFileError(
            f"has format version {document['version']}, and this widemargin reads up to version "
            f"{FORMAT_VERSION}. Upgrade widemargin to open it."
        )
    return document


def trusted_types() -> list[str]:
    """The types that fitted models are made of, for skops's `trusted` and MLflow's
    `skops_trusted_types`. Like a model file, they hold only data."""
    classes = (
        *filter(None, map(_import_estimator_class, public.MODULES_BY_NAME)),
        *_import_record_classes().values(),
    )
    classes += sparse.csr_array, sparse.csr_matrix
    return [f"{cls.__module__}.{cls.__name__}" for cls in classes]


def _import_record_classes() -> dict[str, type]:
    """The import is deferred, because a plain estimator loads without the `automatic` package."""
    from widemargin.automatic.records import RECORD_CLASSES

    return {record.__name__: record for record in RECORD_CLASSES}


def _import_estimator_class(name: str) -> type[Estimator] | None:
    """Import only the module of the public estimator `name`; return None if there is none."""
    candidate = public.import_public_object(name) if name in public.MODULES_BY_NAME else None
    return candidate if isinstance(candidate, type) and issubclass(candidate, Estimator) else None


def _encode_value(value: Any, arrays: list[Array]) -> Any:
    """Return `value` as JSON data, and append its arrays to `arrays`.

    JSON scalars and lists keep their form. Any other value becomes an object with a "type".
    """

    def encode_mapping(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _encode_value(item, arrays) for name, item in values.items()}

    match value:
        case np.generic() if value.dtype.char in "Mmg":  # no Python type is precise enough
            return {"type": "scalar", "array": _encode_value(np.array(value), arrays)}
        case datetime.date():
            type_name = "timestamp" if isinstance(value, datetime.datetime) else "date"
            return {"type": type_name, "value": value.isoformat()}
        case datetime.timedelta():
            return {"type": "duration", "value": pd.Timedelta(value).isoformat()}
        case np.generic():
            return _encode_value(value.item(), arrays)
        case float() if not math.isfinite(value):
            return {"type": "float", "value": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [_encode_value(item, arrays) for item in value]
        case tuple():
            return {"type": "tuple", "items": _encode_value(list(value), arrays)}
        case dict():
            return {"type": "dict", "items": _encode_value(list(map(list, value.items())), arrays)}
        case np.ndarray() if value.dtype.kind in "OT" and value.ndim == 1:
            return {"type": "objects", "items": _encode_value(value.tolist(), arrays)}
        case np.ndarray():
            arrays.append(value)
            return {"type": "array", "file": f"{len(arrays) - 1}.npy"}
        case sparse.csr_matrix() | sparse.csr_array():
            csr_arrays = {name: getattr(value, name) for name in ("data", "indices", "indptr")}
            return {
                "type": "csr",
                "shape": list(map(int, value.shape)),
                **encode_mapping(csr_arrays),
            }
        case np.random.RandomState():
            return {"type": "random_state", "state": _encode_value(value.get_state(), arrays)}
        case _ if type(value) in _import_record_classes().values():
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return {
                "type": "record",
                "class": type(value).__name__,
                "fields": encode_mapping(fields),
            }
        case range() | set() | pd.Series() | pd.Index():
            return _encode_value(list(value), arrays)
        case Estimator() if type(value) is _import_estimator_class(type(value).__name__):
            fitted, parameters = value.get_fitted_state(), value.get_params(deep=False)
            # A search's `cv` and `scoring` may be code, and prediction does not need them.
            parameters = {
                name: parameter
                for name, parameter in parameters.items()
                if name not in ("cv", "scoring") or isinstance(parameter, int | str)
            }
            if "device" in parameters:
                parameters["device"] = str(parameters["device"])
            contents = {"parameters": encode_mapping(parameters), "fitted": encode_mapping(fitted)}
            return {"type": "estimator", "class": type(value).__name__, **contents}
    raise TypeError(
        f"{value!r} cannot be saved: a model file holds widemargin's own estimators and plain "
        "data, never code. Instead of a callable kernel, use kernel='precomputed'."
    )


def _decode_node(node: Any, archive: zipfile.ZipFile) -> Any:
    def decode_mapping(nodes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _decode_node(item, archive) for name, item in nodes.items()}

    match node:
        case list():
            return [_decode_node(item, archive) for item in node]
        case {"type": "float", "value": text}:
            return float(text)
        case {"type": "scalar", "array": array}:
            return _decode_node(array, archive)[()]
        case {"type": "date" | "timestamp" | "duration" as type_name, "value": text}:
            return _TIME_PARSERS[type_name](text)
        case {"type": "tuple", "items": items}:
            return tuple(_decode_node(items, archive))
        case {"type": "dict", "items": items}:
            return dict(_decode_node(items, archive))
        case {"type": "objects", "items": items}:
            return np.fromiter(_decode_node(items, archive), object)
        case {"type": "array", "file": name}:
            return _read_array(archive, name)
        case {"type": "csr", "shape": shape}:
            csr_arrays = tuple(
                _decode_node(node[name], archive) for name in ("data", "indices", "indptr")
            )
            matrix = sparse.csr_matrix(csr_arrays, tuple(shape))
            matrix.check_format(full_check=True)
            return matrix
        case {"type": "random_state", "state": state}:
            generator = np.random.RandomState()
            generator.set_state(_decode_node(state, archive))
            return generator
        case {"type": "record", "class": name, "fields": fields}:
            return SavedObject(name, decode_mapping(fields))
        case {"type": "estimator", "class": name, "parameters": parameters, "fitted": fitted}:
            return SavedObject(name, decode_mapping(fitted), decode_mapping(parameters))
        case dict():
            raise ValueError(f"it holds an unknown item of type {node.get('type')!r}")
    return node


def _instantiate_objects(value: Any) -> Any:
    """Return `value` with each `SavedObject` replaced by an estimator or a record."""
    if type(value) in (list, tuple):
        return type(value)(map(_instantiate_objects, value))
    if isinstance(value, dict):
        return {key: _instantiate_objects(item) for key, item in value.items()}
    if not isinstance(value, SavedObject):
        return value
    if value.parameters is None:
        return _import_record_classes()[value.class_name](**_instantiate_objects(value.fields))
    if (estimator_class := _import_estimator_class(value.class_name)) is None:
        raise ValueError(f"it holds an unknown estimator, {value.class_name!r}")
    estimator = estimator_class(**value.parameters)
    estimator.restore_fitted_state(_instantiate_objects(value.fields))
    return estimator


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if member.tell() + math.prod(shape) * dtype.itemsize != archive.getinfo(name).file_size:
            raise ValueError(f"the size of {name} does not match its shape")
        member.seek(0)
        array = np.lib.format.read_array(member, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
