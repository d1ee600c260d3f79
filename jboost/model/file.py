"""The model file: a safetensors file, with JSON in its header for all that is not an array."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

import jboost.model.model as models
from jboost.data.schema import Schema
from jboost.kernels.forking import check_not_forked
from jboost.loss.links import NAMED, as_link
from jboost.loss.objective import as_objective
from jboost.loss.recorded_link import record_link
from jboost.model import file_validation as validation
from jboost.model.prediction import precision_for
from jboost.support import write_atomically
from jboost.tree.arrays import Trees, pack_categories, trimmed
from jboost.tree.category_sets import MAX_DENSE_WORDS, CategorySets
from jboost.tree.invariants import find_fault

# Version 2 adds column types, sparse category sets, samples of a user's link, and the logs that slices read.
FORMAT_VERSION = 2

_FORMAT_ERRORS = (
    safetensors.SafetensorError,
    ValueError,
    KeyError,
    TypeError,
    IndexError,
    AttributeError,
    OverflowError,
    RecursionError,
)


def _describe(tree: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """A tree of dicts, lists and tuples as JSON, whose arrays move to `arrays`."""
    if isinstance(tree, np.ndarray | np.generic | jax.Array):
        arrays[key := f"{name}.{len(arrays)}"] = np.asarray(tree)
        return {"array": key}
    if isinstance(tree, dict):
        return {"dict": [[key, _describe(value, name, arrays)] for key, value in tree.items()]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [_describe(value, name, arrays) for value in tree]}
    if tree is None or isinstance(tree, str | bool | int | float):
        return {"value": tree}
    raise TypeError(f"{name} holds a {type(tree).__name__}, which a model file cannot. Use dicts, lists and tuples of arrays.")


def _rebuild(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
    ((kind, content),) = description.items()
    if kind == "dict":
        return {key: _rebuild(value, arrays) for key, value in content}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_rebuild(value, arrays) for value in content)
    if kind not in ("array", "value"):
        raise ValueError(f"the header has an entry of the unknown kind {kind!r}")
    return arrays[content] if kind == "array" else content


def _checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _splits_categories(trees: Trees, schema: Schema) -> np.ndarray:
    return (trees.left > 0) & schema.is_categorical.take(trees.feature, mode="clip")


def _sample_link(model: "models.Model") -> np.ndarray:
    """Return the link's outputs at a few raw scores, by which `load` recognizes a link that a file cannot hold."""
    check_not_forked()
    steps = np.linspace(-2, 2, 5)[:, None] * np.linspace(1, 0.5, model.n_outputs)[None]
    with precision_for(model), jax.core.eval_context():
        scores = jnp.asarray((np.asarray(model.start)[None] + steps).astype(model.start.dtype))
        outputs = model._link(scores, model.loss_params | dict(model.blueprint.link_options))
    return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(outputs)])


def _widen_floats(leaf: Any) -> Any:
    """A file holds no float narrower than float32."""
    if not isinstance(leaf, np.ndarray | np.generic | jax.Array):
        return leaf
    is_narrow = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.itemsize < 4
    return np.asarray(leaf, np.float32 if is_narrow else None)


def _encode_trees(trees: Trees, schema: Schema) -> dict[str, Any]:
    """Category sets are stored only for the nodes that split on a category."""
    arrays = pack_categories(trees)._asdict()
    categories = arrays.pop("categories")
    mask = _splits_categories(trees, schema)
    if not isinstance(categories, CategorySets):
        return arrays | {"categories": np.asarray(categories)[mask]}
    categories = categories.keep_nodes(mask)
    return arrays | {"category_counts": categories.counts[mask], "category_boundaries": categories.boundaries}


def _decode_trees(header: dict[str, Any], arrays: dict[str, np.ndarray], schema: Schema) -> Trees:
    left = arrays["left"]
    validation.validate_array("left", left, (np.int32,), (None, None))
    validation.validate_array("feature", arrays["feature"], (np.int32,), left.shape)
    trees = Trees(*(None if name == "categories" else arrays[name] for name in Trees._fields))
    mask = _splits_categories(trees, schema)
    split_count = int(mask.sum())
    if "categories" not in arrays:
        word_count = header["category_words"]
        validation.validate_word_count(word_count, schema)
        validation.validate_boundaries(arrays["category_counts"], arrays["category_boundaries"], split_count, word_count)
        counts = np.zeros(left.shape, np.int32)
        counts[mask] = arrays["category_counts"]
        return trees._replace(categories=CategorySets(counts, arrays["category_boundaries"], word_count))
    bitsets = arrays["categories"]
    validation.validate_array("categories", bitsets, (np.uint32,), (split_count, None))
    validation.validate_word_count(bitsets.shape[1], schema)
    if bitsets.shape[1] > MAX_DENSE_WORDS:  # version 1
        return trees._replace(categories=CategorySets.from_bitsets(bitsets, mask))
    categories = np.zeros((*left.shape, bitsets.shape[1]), np.uint32)
    categories[mask] = bitsets
    return trees._replace(categories=categories)


def save(model: "models.Model", path: str | os.PathLike[str]) -> None:
    model = jax.tree.map(_widen_floats, model)
    blueprint = model.blueprint
    arrays = {"start": model.start, "scales": model.scales, **_encode_trees(model.trees, blueprint.schema)}
    if blueprint.link is not None and blueprint.link.name is None:
        arrays["link_samples"] = _sample_link(model)
    header = blueprint.schema.to_header() | {
        "category_words": model.trees.categories.shape[-1],
        "link": blueprint.link and blueprint.link.name,
        "trees_per_round": blueprint.trees_per_round,
        "needs_offset": blueprint.needs_offset,
        "offset_output": blueprint.offset_output,
        "link_options": _describe(blueprint.link_options, "loss_params", arrays),
        "loss_params": _describe(model.loss_params, "loss_params", arrays),
        "carry": _describe(model.carry, "carry", arrays),
        "history": _describe(model.history, "history", arrays),
    }
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(header)
    metadata = {"format": "jboost", "version": str(FORMAT_VERSION), "model": text, "sha256": _checksum(text, arrays)}
    write_atomically(Path(path), safetensors.numpy.save(arrays, metadata))


def _assemble(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> "models.Model":
    schema = Schema.from_header(header)
    trees = _decode_trees(header, arrays, schema)
    validation.validate_header(header, len(trees.left))
    if fault := find_fault(trees, schema, arrays["start"], header["trees_per_round"]):
        raise ValueError(fault)
    if not len(trees.left):  # prediction would allocate the node axis, which no data backs
        trees = trimmed(trees, 0)
    link = None if header["link"] is None else NAMED[header["link"]]
    link_options = _rebuild(header["link_options"], arrays)
    blueprint = models.Blueprint(
        schema,
        link,
        header["trees_per_round"],
        header["needs_offset"],
        link_options,
        offset_output=header.get("offset_output", "all"),
    )
    loss_params, history, carry = (_rebuild(header[name], arrays) for name in ("loss_params", "history", "carry"))
    model = models.Model(trees, arrays["start"], arrays["scales"], loss_params, history, carry, blueprint)
    validation.validate_metadata(model)
    return model


def _read_arrays(file: Any, file_size: int) -> dict[str, np.ndarray]:
    names = file.keys()
    for name in names:
        tensor = file.get_slice(name)
        validation.validate_tensor(name, tensor.get_dtype(), tensor.get_shape(), file_size)
    return {name: file.get_tensor(name) for name in names}


def _attach_link(model: "models.Model", link: Any, saved_samples: np.ndarray | None) -> "models.Model":
    with precision_for(model):
        link = record_link(as_link(link), model.n_outputs, model.loss_params, dict(model.blueprint.link_options))
    model = dataclasses.replace(model, blueprint=dataclasses.replace(model.blueprint, link=link))
    if saved_samples is None:
        return model
    samples = _sample_link(model)
    tolerance = 1e-6 * np.abs(saved_samples).max(where=np.isfinite(saved_samples), initial=0)
    if samples.shape != saved_samples.shape or not np.allclose(samples, saved_samples, 1e-4, tolerance, equal_nan=True):
        raise ValueError(
            f"The link of objective returns {samples[:3].tolist()} where the saved model's link returned "
            f"{saved_samples[:3].tolist()}. Pass the same link, and give the variables that it reads their values from the fit."
        )
    return model


def load(path: str | os.PathLike[str], *, objective: Any = None) -> "models.Model":
    """Read a model that `Model.save` wrote. `objective` restores a link that is your own function, and must match the fit's."""
    link = None if objective is None else as_objective(objective).link
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "jboost":
                raise ValueError("it has no jboost header")
            if (version := int(metadata["version"])) < 1:
                raise ValueError(f"there is no format version {version}")
            if version <= FORMAT_VERSION:
                arrays = _read_arrays(file, os.path.getsize(path))
                model = _assemble(json.loads(metadata["model"]), arrays)
                if metadata["sha256"] != _checksum(metadata["model"], arrays):
                    raise ValueError("its checksum does not match")
    except _FORMAT_ERRORS as error:
        raise ValueError(f"{path} is damaged, or is not a jboost model: {error}. Restore it from a copy.") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than this jboost reads ({FORMAT_VERSION}). Upgrade jboost."
        )
    return model if link is None else _attach_link(model, link, arrays.get("link_samples"))
