"""Walks rows down a model's trees, on the host in blocks or inside a user's JAX code."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jboost import kernels
from jboost.compiling import MAX_SMALL_PROGRAMS, compiled
from jboost.data.frames import check_index_alignment
from jboost.data.row_values import offset_for_outputs, read_offset
from jboost.data.table import Features, Table, array_bits
from jboost.data.upload import upload_blocks
from jboost.kernels.backend import Backend, find_device
from jboost.kernels.forking import check_not_forked, runs_on_calling_thread
from jboost.kernels.head_start import plan_head_start
from jboost.kernels.keys import float_bits, to_keys
from jboost.kernels.layout import KeyRules, Keys, Scores
from jboost.loss.links import Link, squeeze_outputs
from jboost.model.linear import add_linear
from jboost.support import default_device, is_traced, is_x64, round_up
from jboost.transforms import held_fixed, with_slope_of
from jboost.tree.arrays import Trees, resized
from jboost.tree.category_sets import CategorySets

if TYPE_CHECKING:
    from jboost.model.model import Model

_ROWS_WORTH_A_HEAD_START = 4096
_FLOATS = {np.dtype(np.float32), np.dtype(np.float64)}
_FEWEST = 128  # trees, and nodes, so that small models share compiled code


def _leaf_sums(scores: Scores, values: Array, keys: Keys, rules: KeyRules) -> Scores:
    """What `add_leaf_values` computes, in a form that has a derivative."""
    n_turns = scores.shape[1] // values.shape[2]

    def add_turn(scores: Scores, trees: tuple[Array, KeyRules]) -> tuple[Scores, None]:
        leaves = held_fixed(kernels.find_leaves)(keys, trees[1]._replace(categories=rules.categories))
        return scores + trees[0][jnp.arange(n_turns)[None], leaves].reshape(scores.shape), None

    by_tree = values, rules._replace(categories=None)
    by_turn = jax.tree.map(lambda field: field.reshape(len(field) // n_turns, n_turns, *field.shape[1:]), by_tree)
    return lax.scan(jax.checkpoint(add_turn), scores, by_turn)[0]


def add_trees(
    scores: Scores, keys: Keys, rules: KeyRules, values: Float[Array, "trees nodes width"], n_trees: Any, head_start: Any = None
) -> Scores:
    """Trees past the first `n_trees` must be blank."""
    values = values.astype(scores.dtype)
    return with_slope_of(
        held_fixed(kernels.add_leaf_values)(scores, keys, rules, values, n_trees, head_start),
        _leaf_sums,
        scores,
        values,
        keys,
        rules,
    )


@compiled(max_programs=MAX_SMALL_PROGRAMS)
def _predict_block(
    bits: Array, offset: Any, operands: Any, head_start: Any, *, link: Link | None, options: Any, backend: Backend
) -> Any:
    rules, values, n_trees, linear, start, loss_params = operands
    with backend.activate():
        scores = jnp.broadcast_to(start[None], (len(bits), len(start))) + (0 if offset is None else offset.astype(start.dtype))
        scores = add_linear(add_trees(scores, to_keys(bits), rules, values, n_trees, head_start), to_keys(bits), linear)
    return squeeze_outputs(scores) if link is None else link(scores, loss_params | dict(options))


@compiled(max_programs=MAX_SMALL_PROGRAMS)
def _apply_block(bits: Array, rules: KeyRules, *, backend: Backend) -> Array:
    with backend.activate():
        return held_fixed(kernels.find_leaves)(to_keys(bits), rules)


@compiled(max_programs=MAX_SMALL_PROGRAMS)
def _rules_of(
    trees: Trees, is_categorical: Array, sets: tuple[Array, Array] | None, *, key_words: int, backend: Backend
) -> KeyRules:
    rules = trees.rules(is_categorical, key_words)
    rules = rules if sets is None else rules.with_sets(*sets)
    return kernels.safe_to_walk(rules, np.empty((0, len(is_categorical), key_words)))


def _list_category_sets(trees: Trees, is_categorical: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the bitsets of the categorical splits alone, and for nodes padded to `shape` their rows in it."""
    splits = np.nonzero((np.asarray(trees.left) > 0) & is_categorical.take(np.asarray(trees.feature), mode="clip"))
    split_count = len(splits[0])
    set_index = np.zeros(shape, np.uint32)
    set_index[splits] = np.arange(split_count)
    return np.pad(trees.categories[splits], ((0, round_up(max(split_count, _FEWEST)) - split_count), (0, 0))), set_index


def _remembered(model: "Model", make: Callable[[], Any], *key: Any) -> Any:
    cache, key = vars(model).setdefault("_prepared", {}), (*key, is_x64(), default_device())
    if key not in cache:
        with jax.core.eval_context():
            cache[key] = make()
    return cache[key]


def _operands(model: "Model", key_words: int, backend: Backend) -> tuple[Any, ...]:
    """The model as `_predict_block` reads it. A concrete one is padded, and put on the device once."""
    trees, (n_trees, n_nodes), per_round = model.trees, model.trees.left.shape, model.blueprint.trees_per_round
    is_categorical, rest = model.blueprint.schema.is_categorical, (model.start, model.loss_params)
    rules_of = functools.partial(_rules_of, key_words=key_words, backend=Backend(backend.family, 1))
    if is_traced(model):
        trees = trees if n_trees else jax.tree.map(lambda field: jnp.zeros((per_round, *field.shape[1:]), field.dtype), trees)
        return (
            rules_of(trees._replace(categories=jnp.asarray(trees.categories)), is_categorical, None),
            trees.value,
            np.int32(n_trees),
            trees.linear,
            *rest,
        )

    def make() -> tuple[Any, ...]:
        room = per_round * round_up(max(model.n_estimators, _FEWEST // per_round), steps=2)
        is_sparse = isinstance(trees.categories, CategorySets)
        categories = np.zeros((n_trees, n_nodes, 0), np.uint32) if is_sparse else trees.categories
        padded = resized(trees._replace(linear=trees.linear[:, :0], categories=categories), room, round_up(max(n_nodes, _FEWEST)))
        sets = _list_category_sets(trees, is_categorical, padded.left.shape) if is_sparse else None
        linear = np.asarray(trees.linear).sum(axis=0, keepdims=True)
        return rules_of(padded, is_categorical, sets), *jax.device_put((padded.value, np.int32(n_trees), linear, *rest))

    return _remembered(model, make, "operands", key_words)


def _head_start(model: "Model", bits: Any, rules: KeyRules, backend: Backend) -> Any:
    if backend.family != "cpu" or len(bits) < _ROWS_WORTH_A_HEAD_START or is_traced(model):
        return None
    return _remembered(model, lambda: jax.device_put(plan_head_start(rules)), "head start", bits.shape[-1])


def _backend_for(model: "Model", X: Any, offset: Any = None, n_jobs: int | None = None) -> Backend:
    if is_traced((X if isinstance(X, jax.Array) else None, offset, model.start, model.leaves)):
        return Backend.choose(n_jobs)
    return Backend.choose(n_jobs, next(iter(X.devices())) if isinstance(X, jax.Array) else find_device(None))


def encode_features(model: "Model", X: Any) -> Features:
    """Return `X` with the category codes that the trees of `model` split on."""
    schema = model.blueprint.schema
    features = Table.of(X).read_as(schema)
    if (sets := model.blueprint.compacted_from) is None:
        return features
    columns = [
        column if levels is None else sets.compact_codes[column]
        for column, levels in zip(features.columns, schema.levels, strict=True)
    ]
    return dataclasses.replace(features, columns=columns)


def over_blocks(model: "Model", X: Any, offset: Any, run: Callable[[Array, Any], Any], backend: Backend | None = None) -> Any:
    """Join `run(bits, offset)` over the rows of `X`. Only host data with a concrete model gives NumPy arrays."""
    schema = model.blueprint.schema
    if isinstance(X, jax.Array) and not schema.is_categorical.any():
        return run(array_bits(X, schema), offset)
    if isinstance(X, jax.core.Tracer):
        raise TypeError("This model has categorical features, which a traced array cannot hold. Pass a frame.")
    features, parts = encode_features(model, X), []
    blocks = features.blocks()
    if backend is not None and backend.family is not None and backend.is_accelerator:
        blocks = upload_blocks(features.blocks(is_large=True), backend.threads)
    for start, stop, bits in blocks:
        pad: Any = jnp.pad if is_traced(offset) else np.pad
        part = run(bits, None if offset is None else pad(offset[start:stop], ((0, len(bits) - (stop - start)), (0, 0))))
        parts.append(jax.tree.map(lambda block: (block if is_traced(block) else np.asarray(block))[: stop - start], part))  # noqa: B023
    join: Any = jnp.concatenate if is_traced(parts) or isinstance(X, jax.Array) else np.concatenate
    return jax.tree.map(lambda *blocks: join(blocks), *parts)


def read_model_offset(model: "Model", X: Any, offset: Any) -> Any:
    if offset is None:
        if model.blueprint.needs_offset:
            raise ValueError("This model was trained with an offset. Pass offset= for these rows; offset=0 predicts without one.")
        return None
    check_index_alignment(X=X, offset=offset)
    offset = read_offset(offset, X.shape[0] if hasattr(X, "shape") else len(X))
    return offset_for_outputs(offset, model.n_outputs, model.blueprint.offset_output)


def precision_for(model: "Model", *others: Any) -> Any:
    """A float64 model predicts in float64, unless the caller's own JAX code has set the precision."""
    is_own = (
        model.start.dtype == np.float64
        and not is_traced((model, others))
        and not any(isinstance(other, jax.Array) for other in others)
    )
    return jax.enable_x64(is_own or is_x64())


def _for_one_row(model: "Model", dtype: np.dtype, link: Link | None) -> Callable[[np.ndarray], Any] | None:
    """All that `predict` decides, decided once, since it would take longer than the trees do."""
    schema, backend = model.blueprint.schema, Backend.choose(1, find_device(None))
    if (
        model.blueprint.needs_offset
        or not schema.is_numeric
        or is_traced(model)
        or (model.start.dtype == np.float64 and not is_x64())
    ):
        return None
    bits = float_bits(np.zeros((1, model.n_features), dtype))
    operands, fixed = _operands(model, bits.shape[-1], backend), {"link": link, "options": model.blueprint.link_options}
    run = _predict_block.prepared(bits, None, operands, None, backend=backend, **fixed)  # type: ignore[attr-defined]
    if not isinstance(run, jax.stages.Compiled):  # only that runs at once inside a caller's `jit`
        return None
    is_fork_safe = backend.family == "cpu" and runs_on_calling_thread(run)

    def quick(X: np.ndarray) -> Any:
        if not is_fork_safe:
            check_not_forked()
        result = run(float_bits(schema.with_gaps(X)), None, operands, None)
        return np.asarray(result).copy() if hasattr(result, "dtype") else jax.device_get(result)

    return quick


def predict(model: "Model", X: Any, offset: Any, link: Link | None, n_jobs: int | None) -> Any:
    is_one_row = type(X) is np.ndarray and X.shape == (1, model.n_features) and X.dtype in _FLOATS
    if is_one_row and offset is None and (quick := _remembered(model, lambda: _for_one_row(model, X.dtype, link), X.dtype, link)):
        return quick(X)
    offset, options = read_model_offset(model, X, offset), model.blueprint.link_options
    backend = _backend_for(model, X, offset, n_jobs)

    def run(bits: Array, offset: Any) -> Any:
        operands = _operands(model, bits.shape[-1], backend)
        head_start = _head_start(model, bits, operands[0], backend)
        return _predict_block(bits, offset, operands, head_start, link=link, options=options, backend=backend)

    with precision_for(model, X if isinstance(X, jax.Array) else None, offset if is_traced(offset) else None):
        return over_blocks(model, X, offset, run, backend)


def apply(model: "Model", X: Any) -> Any:
    backend = _backend_for(model, X)
    leaves = over_blocks(
        model, X, None, lambda bits, _: _apply_block(bits, _operands(model, bits.shape[-1], backend)[0], backend=backend)
    )
    return leaves[:, : len(model.trees.left)]
