"""Models and results as a versioned ZIP of JSON and .npy members. Loading runs no stored code."""

import json
import math
import zipfile
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

import gpukm
from gpukm.analysis.atomic import FilePath, refuse_overwriting, replacing
from gpukm.analysis.redaction import remove_rows
from gpukm.analysis.result import Result
from gpukm.analysis.validation import validate_field_types, validate_result

# Format 2 added fields whose defaults give the behavior of format 1, so both are read alike.
FORMAT_VERSION = 2
_MANIFEST = "gpukm.json"

# Files hold these names, so classes may move between modules but must keep them.
_ESTIMATORS = [name for name in gpukm.__all__ if name[0].isupper() and not name.endswith("Error")]
_RECORDS = ["Biplot", "Column", "Fit", "Overview", "Profile", "Result", "TreeTop"]
_HOMES = (
    dict.fromkeys(_ESTIMATORS, "gpukm")
    | dict.fromkeys(_RECORDS, "gpukm.analysis.records")
    | {"Result": "gpukm.analysis.result"}
)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def save(model: Any, path: FilePath, *, include_rows: bool = False) -> None:
    """Write a gpukm estimator, or a result of `gpukm.cluster`, to `path`, atomically.

    A result is saved without the rows of its table, unless `include_rows` is set. It needs them
    for the points of its biplot and, if it assigns by the nearest clustered row, for `assign`.
    """
    if not _is_ours(model):
        raise TypeError(
            f"save takes a gpukm estimator or a result of gpukm.cluster. Got {type(model)}."
        )
    if isinstance(model, Result):
        refuse_overwriting(model.input_path, path)
        model = model if include_rows else remove_rows(model)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        content = _Writer(archive).encode(model, type(model).__name__)
        manifest = {"format": FORMAT_VERSION, "gpukm": gpukm.__version__, "model": content}
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, allow_nan=False))


def load(path: FilePath) -> Any:
    """Read what `save` wrote. A damaged, foreign or newer file raises ValueError."""
    with Path(path).expanduser().open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                reader = _Reader(archive, Path(file.name).stat().st_size)
                manifest = json.loads(archive.read(_MANIFEST))
                if manifest["format"] <= FORMAT_VERSION:
                    model = reader.decode(manifest["model"])
                    if isinstance(model, Result):
                        validate_result(model)
                    elif type(model).__name__ not in _ESTIMATORS:
                        raise ValueError("it holds no model")
                    return model
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # a stray byte can surface as nearly any kind
            raise ValueError(f"{path} is damaged, or is not a gpukm file: {error}") from error
    raise ValueError(
        f"{path} has format {manifest['format']}, from a newer gpukm ({manifest.get('gpukm')}). "
        f"This one reads formats up to {FORMAT_VERSION}: upgrade gpukm."
    )


def _class_named(name: str) -> Any:
    if name not in _HOMES:
        raise ValueError(f"it names the unknown class {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def _is_ours(value: Any) -> bool:
    name = type(value).__name__
    return name in _HOMES and type(value) is _class_named(name)


class _Writer:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive

    def encode(self, value: Any, place: str) -> Any:
        """JSON for `value`. Every JSON object has one key, which says what kind it stands for."""
        if isinstance(value, np.str_):
            return str(value)
        if isinstance(value, np.generic):
            return {"scalar": [value.dtype.name, self.encode(value.item(), place)]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, list | tuple):
            items = [self.encode(item, place) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {"dict": {key: self.encode(value[key], f"{place}.{key}") for key in value}}
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if isinstance(value, np.random.RandomState):
            return {"random_state": self.encode(value.get_state(legacy=False), place)}
        if isinstance(value, np.random.Generator):
            return {"generator": self.encode(dict(value.bit_generator.state), place)}
        if _is_ours(value):
            state = vars(value)
            if is_dataclass(value):
                state = {field.name: state[field.name] for field in fields(value) if field.init}
            elif "_metadata_request" in state:
                state = state | {"_metadata_request": _get_metadata_requests(value)}
            return {"object": [type(value).__name__, self.encode(state, place)]}
        if hasattr(value, "__array__"):
            return self._encode_array(np.asarray(value), place)
        raise TypeError(
            f"Cannot save {place}, a {type(value).__name__}: the format holds data and no code. "
            "If it is a parameter, replace it with set_params first; the fit is kept."
        )

    def _encode_array(self, array: np.ndarray, place: str) -> Any:
        if array.dtype == object:
            return {"objects": self.encode(array.tolist(), place)}
        name = f"arrays/{len(self.archive.filelist)}.npy"
        with self.archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
            np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)
        return {"array": name}


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, file_size: int) -> None:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.filelist):
            raise ValueError("its members are compressed")
        self.archive, self.bytes_left = archive, file_size

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        [(kind, content)] = node.items()
        match kind:
            case "scalar":
                return _parse_dtype(content[0]).type(self.decode(content[1]))
            case "float":
                return float(content)
            case "tuple":
                return tuple(self.decode(content))
            case "dict":
                return {key: self.decode(value) for key, value in content.items()}
            case "dtype":
                return _parse_dtype(content)
            case "random_state":
                return np.random.RandomState(_bit_generator(self.decode(content)))
            case "generator":
                return np.random.Generator(_bit_generator(self.decode(content)))
            case "objects":
                return np.array(self.decode(content), dtype=object)
            case "array":
                return self._read_array(content)
            case "object":
                return _rebuild(content[0], self.decode(content[1]))
        raise ValueError(f"it holds the unknown kind {kind!r}")

    def _read_array(self, name: str) -> np.ndarray:
        with self.archive.open(name) as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            if dtype.kind not in "biufU" or not dtype.itemsize or not dtype.isnative:
                raise ValueError(f"{name} has the unsupported dtype {dtype}")
            size = math.prod(shape) * dtype.itemsize
            self.bytes_left -= size
            # The checksum is only verified by a read that reaches the member's end.
            if member.tell() + size != self.archive.getinfo(name).file_size or self.bytes_left < 0:
                raise ValueError(f"{name} does not have the size that it states")
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)


def _parse_dtype(name: str) -> np.dtype:
    """Only a number's dtype: a subarray or string dtype can state any item size."""
    if (dtype := np.dtype(name)).kind not in "biuf":
        raise ValueError(f"it names the unsupported dtype {name!r}")
    return dtype


def _get_metadata_requests(estimator: Any) -> dict[str, dict[str, Any]]:
    """Return what scikit-learn's `set_fit_request` and the like have set, by method."""
    routing = vars(estimator.get_metadata_routing())
    return {name: item.requests for name, item in routing.items() if getattr(item, "requests", {})}


def _set_metadata_requests(estimator: Any, requests: dict[str, dict[str, Any]]) -> None:
    from sklearn import config_context

    with config_context(enable_metadata_routing=True):
        for method, aliases in requests.items():
            getattr(estimator, f"set_{method}_request")(**aliases)


def _bit_generator(state: dict[str, Any]) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError(f"it names the unknown generator {state['bit_generator']!r}")
    # NumPy indexes its buffers with these positions unchecked.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("its random generator has a buffer position out of range")
    generator = getattr(np.random, state["bit_generator"])()
    generator.state = state
    return generator


def _rebuild(name: str, state: dict[str, Any]) -> Any:
    kind = _class_named(name)
    if name in _RECORDS:
        record = kind(**state)
        validate_field_types(record)
        return record
    if shadowed := [attribute for attribute in state if hasattr(kind, attribute)]:
        raise ValueError(f"it overrides {name}.{shadowed[0]}")
    estimator = kind()  # a parameter newer than the file keeps its default
    _set_metadata_requests(estimator, state.pop("_metadata_request", {}))
    vars(estimator).update(state)
    estimator.validate_fitted_state()
    return estimator
