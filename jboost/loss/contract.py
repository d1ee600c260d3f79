"""Traces a user's loss against a data set, and says what is wrong with it if it breaks the contract."""

import contextlib
import functools
import inspect
import numbers
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jboost.data.dataset import Dataset
from jboost.data.row_values import refuse_rows
from jboost.loss.calculus import Inputs, Loss, arguments, gradient_and_curvature, scale_rows
from jboost.loss.frozen import Frozen, abstract, freeze
from jboost.loss.hessian import Coupling
from jboost.loss.links import keywords_of, squeeze_outputs
from jboost.loss.objective import Objective
from jboost.loss.rows import Rows, engine_dtype, read_rows
from jboost.support import is_traced, suggest

_LABEL_NAME = re.compile(r"y|ys|(y_?)?(true|obs|observed|actual|target|label|truth)s?(_?y)?|true_\w+", re.IGNORECASE)
_SCORE_NAME = re.compile(r".*(pred|hat|logit|score|margin|raw|output|estimate).*|p|f|mu", re.IGNORECASE)
_MASK_NAMES, _WEIGHT_NAME = ("mask", "where"), "sample_weight"


def read_loss_params(objective: Objective, loss_params: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Numbers, as arrays to be traced; and options, which stay as they are: strings, flags, and keywords annotated `int`."""

    def is_number(leaf: Any) -> bool:
        return isinstance(leaf, np.ndarray | jax.Array | numbers.Real) and not isinstance(leaf, bool)

    def as_array(leaf: Any) -> Any:
        leaf = leaf if is_traced(leaf) else np.asarray(leaf)
        return leaf.astype(engine_dtype(leaf.dtype))

    traced, options = {}, {}
    counts = {name for name, parameter in keywords_of(objective.function, 2).items() if parameter.annotation in (int, "int")}
    for name, value in (loss_params or {}).items():
        if isinstance(value, list | tuple) and value and all(isinstance(entry, numbers.Real) for entry in value):
            value = np.array(value)
        if name not in counts and (leaves := jax.tree.leaves(value)) and all(map(is_number, leaves)):
            traced[name] = jax.tree.map(as_array, value)
        else:
            options[name] = value
    return traced, options


def check_signature(objective: Objective, data: Dataset, shared: set[str]) -> None:
    parameters = inspect.signature(objective.function).parameters
    first, second, *_ = [*parameters, "", ""]
    if _LABEL_NAME.fullmatch(first) and not _LABEL_NAME.fullmatch(second) and _SCORE_NAME.fullmatch(second):
        raise TypeError(
            f"The loss takes ({first}, {second}), but jboost passes the prediction first, as optax does. "
            f"Write it as {objective.name}({second}, {first})."
        )
    keywords, given = keywords_of(objective.function, 2), {*data.extras, *shared}
    if twice := sorted(shared & set(data.extras)):
        raise ValueError(f"{twice[0]!r} is in both extras and loss_params. Keep one: extras for a value in each row.")
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    for_link = keywords_of(objective.link) if callable(objective.link) else {}
    if not takes_any and (unknown := sorted(given - {*keywords, *for_link})):
        source = "loss_params" if unknown[0] in shared else "extras"
        raise TypeError(f"{source} has {unknown[0]!r}, but the loss takes no such keyword.{suggest(unknown[0], keywords)}")
    supplied = given if objective.scope == "row" else {*given, *_MASK_NAMES, _WEIGHT_NAME}
    if lacking := [name for name, parameter in keywords.items() if parameter.default is parameter.empty and name not in supplied]:
        raise TypeError(
            f"The loss needs {lacking[0]!r}. Pass loss_params={{{lacking[0]!r}: ...}} for one shared value, "
            f"or Dataset(X, y, extras={{{lacking[0]!r}: ...}}) for a value in each row."
        )
    if objective.scope == "group" and not set(_MASK_NAMES) & set(keywords):
        raise TypeError(
            "A loss with scope='group' sees padded groups. Give it a keyword `mask`, and leave out rows where that is false."
        )


def check_labels(objective: Objective, data: Dataset) -> None:
    if objective.check_labels is not None and not is_traced((data.y, data.sample_weight)):
        y = jax.tree.map(np.asarray, data.y)
        is_valid, domain = objective.check_labels(y)
        is_bad = (~np.asarray(is_valid).T & (True if data.sample_weight is None else np.asarray(data.sample_weight) > 0)).T
        shown = y if isinstance(y, np.ndarray) else np.column_stack(jax.tree.leaves(y))
        refuse_rows(is_bad, shown, "y", f"For {objective.name}, labels must be {domain}.")


def _check_weights(objective: Objective, data: Dataset) -> None:
    """One number for several rows can be scaled as a whole, but not row by row."""
    if data.sample_weight is None or (objective.scope == "group" and is_traced(data.sample_weight)):
        return
    if not is_traced(data.sample_weight):
        weights = np.asarray(data.sample_weight)
        groups = np.asarray(data.group if objective.scope == "group" else np.zeros(len(data), int))[weights > 0]
        of_group = np.zeros(len(data))
        of_group[groups] = weights[weights > 0]
        if (of_group[groups] == weights[weights > 0]).all():
            return
    raise ValueError(
        f"sample_weight varies within a {objective.scope}, but the loss returns one number for all its rows. "
        f"Use one weight for the {objective.scope}, return a loss for each row, or take a keyword `{_WEIGHT_NAME}`."
    )


@contextlib.contextmanager
def _explained(objective: Objective, n_outputs: int) -> Iterator[None]:
    """Turn what JAX raises inside the loss into advice."""
    try:
        yield
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            "The loss hands its arguments to NumPy, which cannot differentiate. Use jax.numpy: jnp.log for np.log."
        ) from error
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(
            "The loss branches on a value with `if`, `and`, `or`, `max` or `min`, which JAX cannot trace. "
            "Write jnp.where(condition, a, b), jnp.maximum or jnp.minimum."
        ) from error
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(
            "The loss needs a Python number where it has a traced array. Use jax.numpy in place of `math` and `float`. "
            "loss_params are traced, so annotate a keyword that sets a size as `int`."
        ) from error
    except (IndexError, TypeError, ValueError) as error:
        sees = {"row": "one row at a time", "group": "one group at a time", "batch": "all rows"}[objective.scope]
        shape = "a scalar; for several outputs, pass n_outputs=" if n_outputs == 1 else f"a vector of {n_outputs}"
        raise TypeError(
            f"The loss failed on jboost's arguments: {error}\nIt sees {sees}, and a row's pred is {shape}. "
            "For one row, write pred[0] in place of pred[:, 0]."
        ) from error


def _caller(objective: Objective, options: Mapping[str, Any]) -> Callable[[Any, Inputs, dict[str, Any]], Any]:
    keywords = keywords_of(objective.function, 2)
    only_for_link = set(keywords_of(objective.link) if callable(objective.link) else ()) - set(keywords)

    def call(scores: Any, inputs: Inputs, params: dict[str, Any]) -> Any:
        named = {name: value for name, value in {**options, **params, **inputs.extras}.items() if name not in only_for_link}
        if inputs.weight is not None:
            offered = {**dict.fromkeys(_MASK_NAMES, inputs.weight > 0), _WEIGHT_NAME: inputs.weight}
            named = {name: value for name, value in offered.items() if name in keywords} | named
        try:
            return objective.function(squeeze_outputs(scores), inputs.y, **named)
        except (TypeError, ValueError, IndexError):
            if getattr(inputs.y, "dtype", None) != np.bool_:
                raise
            return objective.function(squeeze_outputs(scores), inputs.y.astype(int), **named)

    return call


def count_outputs(objective: Objective, data: Dataset, params: dict[str, Any], options: Mapping[str, Any]) -> int:
    """What the objective declares; or else one for each column of `y`, if the loss treats them alike."""
    if callable(objective.n_outputs):
        defaults = {name: parameter.default for name, parameter in keywords_of(objective.function, 2).items()}
        named = {name: {**defaults, **options, **params}[name] for name in keywords_of(objective.n_outputs)}
        y = data.y
        if data.sample_weight is not None and not is_traced((y, data.sample_weight)):
            y = jax.tree.map(lambda values: values[np.asarray(data.sample_weight) > 0], y)
        try:
            return int(objective.n_outputs(y, **named))
        except jax.errors.JAXTypeError as error:
            raise TypeError(f"The outputs of {objective.name} cannot be counted from traced labels. Pass n_outputs=.") from error
    if objective.n_outputs is not None or getattr(data.y, "ndim", 0) != 2:
        return objective.n_outputs or 1

    rows = read_rows(data, objective.scope)

    def result_rank(n_outputs: int) -> int | None:
        with contextlib.suppress(IndexError, TypeError, ValueError, AttributeError):
            return jax.eval_shape(_caller(objective, options), *arguments(rows, params, n_outputs)[0]).ndim
        return None

    as_scalar, as_vector = result_rank(1), result_rank(data.y.shape[1])
    return 1 if as_vector is None or (as_scalar is not None and as_scalar < as_vector) else data.y.shape[1]


def _differentiate(frozen: Frozen, scores: Any, *others: Any) -> Any:
    """Every derivative that a fit may take. A `Learnable`, or `grad` around `train`, adds those by the other arguments."""
    leaves, structure = jax.tree.flatten((frozen, scores, *others))

    def evaluate(*leaves: Any) -> Any:
        return Frozen.__call__(*jax.tree.unflatten(structure, leaves))

    gradients = []
    for index, leaf in enumerate(leaves):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            with contextlib.suppress(Exception):  # a loss need not be differentiable by its labels or parameters
                gradients.append(jax.grad(evaluate, index)(*leaves))
    return frozen(scores, *others), gradient_and_curvature(lambda own: frozen(own, *others), scores)[:2], gradients


@functools.lru_cache(64)
def _coupling_of(structure: Any, *shapes: Any) -> Coupling:
    found: list[Coupling] = []

    def note(frozen: Frozen, scores: Any, *others: Any) -> None:
        found.append(gradient_and_curvature(lambda own: frozen(own, *others), scores)[2])

    jax.eval_shape(note, *jax.tree.unflatten(structure, shapes))
    return found[0]


def trace_loss(
    objective: Objective, data: Dataset, rows: Rows, params: dict[str, Any], options: Mapping[str, Any], n_outputs: int
) -> Loss:
    call, per_row = _caller(objective, options), list[bool]()
    takes_weights = _WEIGHT_NAME in keywords_of(objective.function, 2)

    def unit(scores: Any, inputs: Inputs, params: dict[str, Any]) -> Any:
        with _explained(objective, n_outputs):
            result = call(scores, inputs, params)
        if not isinstance(result, jax.Array | numbers.Real):
            raise TypeError(
                f"The loss returns a {type(result).__name__}. Return the loss itself: jboost works out its derivatives."
            )
        result = jnp.asarray(result, scores.dtype)
        per_row.append(inputs.weight is None or result.shape[:1] == inputs.weight.shape)
        if inputs.weight is not None and per_row[-1]:
            result = scale_rows(result, (inputs.weight > 0).astype(result.dtype) if takes_weights else inputs.weight)
        return result.sum()

    examples = arguments(rows, params, n_outputs)
    programs = tuple(freeze(unit, *example, use=_differentiate) for example in examples)
    if not all(per_row) and not takes_weights:
        _check_weights(objective, data)
    leaves, structure = jax.tree.flatten(abstract((programs[0], *examples[0])))
    coupling = _coupling_of(structure, *leaves) if objective.scope == "row" and n_outputs > 1 else "none"
    return Loss(programs, params, objective.scope, coupling, all(per_row))
