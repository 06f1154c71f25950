"""What an estimator's file holds beside its model. docs/file-format.md describes the format."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jrbm import files
from jrbm.mcmc.annealing.diagnostics import Estimate
from jrbm.model.rbm import RBM

_RECORD_KEY = "jrbm_estimator"
_ESTIMATE_PREFIX = "estimate_"
# JSON would bring each of these back as a list.
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_BIT_GENERATORS = {
    "MT19937": np.random.MT19937,
    "PCG64": np.random.PCG64,
    "PCG64DXSM": np.random.PCG64DXSM,
    "Philox": np.random.Philox,
    "SFC64": np.random.SFC64,
}


class Record(NamedTuple):
    """All of a fitted estimator that does not follow from its model.

    Attributes:
        options: The arguments of its constructor, by name.
        log_z: The model's log Z.
        estimate: The `Estimate` that `log_z` comes from, or None if that is exact.
        num_features: The number of columns in the training table.
        feature_names: Their names, if they are all text.
        output: The kind of table that `set_output` chose, or None.
        weight_requests: For `fit` and `score`, what `set_fit_request` and `set_score_request` were
            told of `sample_weight`.
    """

    options: dict[str, Any]
    log_z: float
    estimate: Estimate | None
    num_features: int
    feature_names: np.ndarray | None
    output: str | None
    weight_requests: dict[str, bool | str | None]


def write(path: files.FilePath, params: RBM, record: Record) -> None:
    """Writes a model file that also holds the record."""
    contents = files.contents_of(params)
    names = record.feature_names
    description = _describe_options(record.options) | {
        "log_z": record.log_z,
        "num_features": record.num_features,
        "feature_names": None if names is None else names.tolist(),
        "output": record.output,
        "weight_requests": record.weight_requests,
    }
    contents.metadata[_RECORD_KEY] = json.dumps(description)
    if record.estimate is not None:
        for field in dataclasses.fields(Estimate):
            value = getattr(record.estimate, field.name)
            contents.tensors[_ESTIMATE_PREFIX + field.name] = np.asarray(value)
    contents.write(path)


def read(file: files.ModelFile) -> Record | None:
    """Returns the file's record, or None if it holds only a model."""
    if _RECORD_KEY not in file.metadata:
        return None
    estimate = _read_estimate(file)
    try:
        description = json.loads(file.metadata[_RECORD_KEY])
        names = description["feature_names"]
        return Record(
            options=_options_from(description),
            log_z=float(description["log_z"]),
            estimate=estimate,
            num_features=int(description["num_features"]),
            feature_names=None if names is None else np.array(names, object),
            output=description.get("output"),
            weight_requests=dict(description.get("weight_requests", {})),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"its {_RECORD_KEY} cannot be read ({error!r}). Upgrade jrbm, or use jrbm.load."
        ) from None


def _read_estimate(file: files.ModelFile) -> Estimate | None:
    if f"{_ESTIMATE_PREFIX}log_z" not in file.tensor_names:
        return None
    names = [field.name for field in dataclasses.fields(Estimate)]
    return Estimate(**{name: file.read_tensor(_ESTIMATE_PREFIX + name) for name in names})


def _describe_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options as JSON can hold them, and beside them what that form leaves out."""
    plain: dict[str, object] = {}
    collections = {}
    random_states = {}
    for name, value in options.items():
        if isinstance(value, np.random.RandomState):
            plain[name] = None
            random_states[name] = _describe_random_state(value)
        else:
            plain[name] = _as_json(value, name)
        if type(value) in _COLLECTIONS.values():
            collections[name] = type(value).__name__
    return {"options": plain, "collections": collections, "random_states": random_states}


def _options_from(description: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `_describe_options`."""
    options = dict(description["options"])
    for name, value in options.items():
        if isinstance(value, list):
            options[name] = list(map(_as_column_name, value))
    for name, kind in description.get("collections", {}).items():
        options[name] = _COLLECTIONS[kind](options[name])
    for name, state in description.get("random_states", {}).items():
        options[name] = np.random.RandomState(_BIT_GENERATORS[state["bit_generator"]]())
        options[name].set_state(state)
    return options


def _as_json(value: Any, option: str) -> object:
    """Returns the value of an option, or a part of one, in numbers, texts and lists."""
    if hasattr(value, "tolist"):  # An array, or one of NumPy's scalars.
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [_as_json(entry, option) for entry in value]
    raise ValueError(
        f"{option} holds {value!r}, which a file cannot hold. Give it numbers or text with "
        "set_params, or pickle the estimator."
    )


def _as_column_name(entry: object) -> object:
    """A name is hashable, so one that JSON holds as a list was a tuple."""
    return tuple(map(_as_column_name, entry)) if isinstance(entry, list) else entry


def _describe_random_state(random: np.random.RandomState) -> object:
    """Returns the state of the generator, with its arrays as lists."""
    return json.loads(json.dumps(random.get_state(legacy=False), default=np.ndarray.tolist))
