"""What a metric is, and how one is found by name."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jboost.loss.links import keywords_of
from jboost.support import reduce_decorated, suggest


@dataclasses.dataclass(eq=False, repr=False)
class Metric:
    """A function `(prediction, y, weight)` of all rows, after the link. Calling the metric calls it."""

    function: Callable[..., Any]
    higher_is_better: bool | None
    name: str

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<metric {self.name}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_decorated(self) or super().__reduce_ex__(protocol)


def metric(function: Callable[..., Any] | None = None, /, *, higher_is_better: bool, name: str | None = None) -> Any:
    """Declare a metric's direction, as a decorator or as `metric(function, ...)`.

    The function takes `(prediction, y, weight)` and is traced by JAX. It also gets any of `group`, the
    data's `extras` and the `loss_params` that it names as keywords.
    """

    def declare(function: Callable[..., Any]) -> Metric:
        return Metric(function, higher_is_better, name or _name_of(function))

    return declare if function is None else declare(function)


CATALOGUE: dict[str, Metric] = {}  # filled by `jboost.metrics`
_AFTER_AT = {"k", "threshold", "power", "delta"}  # the keywords that a number after "@" can set


def _name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _as_metric(given: Any) -> Metric:
    if isinstance(given, str):
        name, _, number = given.partition("@")
        if name not in CATALOGUE:
            raise ValueError(
                f"There is no metric named {name!r}.{suggest(name, CATALOGUE)} Pass a function, or a name from jboost.metrics."
            )
        found = CATALOGUE[name]
        keyword = min(_AFTER_AT & keywords_of(found.function, 3).keys(), default=None)
        if number and (keyword is None or not number.replace(".", "", 1).isdigit()):
            raise ValueError(
                f"The metric {name!r} cannot take '@{number}'." + (f" Give {keyword} as a number." if keyword else "")
            )
        keywords = {keyword or "": int(number) if number.isdigit() else float(number)} if number else {}
        return Metric(functools.partial(found.function, **keywords), found.higher_is_better, given)
    if isinstance(given, functools.partial) and isinstance(given.func, Metric):
        return dataclasses.replace(given.func, function=functools.partial(given.func.function, *given.args, **given.keywords))
    if not callable(given):
        raise TypeError(f"metrics holds a {type(given).__name__}. Pass names, or functions of (prediction, y, weight).")
    return given if isinstance(given, Metric) else Metric(given, None, _name_of(given))


def as_metrics(given: Any) -> list[Metric]:
    """From one metric, a list, or a dict that names them."""
    if isinstance(given, Mapping):
        metrics = [dataclasses.replace(_as_metric(one), name=name) for name, one in given.items()]
    else:
        metrics = [_as_metric(one) for one in (given if isinstance(given, list | tuple) else [] if given is None else [given])]
    names = ["loss", *(one.name for one in metrics)]
    if len(set(names)) < len(names):
        raise ValueError(f"The names {names} are not distinct. Pass metrics as a dict, to name them.")
    return metrics
