"""Optional facts about a loss, and the names of the built-in ones."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, get_args

from jboost.data.row_values import OffsetOutput
from jboost.loss.links import as_link
from jboost.support import reduce_decorated, suggest

Scope = Literal["row", "group", "batch"]


@dataclasses.dataclass(eq=False, repr=False)
class Objective:
    """A loss with the facts that `objective` attached. Calling it calls the loss."""

    function: Callable[..., Any]
    link: str | Callable[..., Any] | None = None
    n_outputs: int | Callable[..., int] | None = None
    scope: Scope = "row"
    check_labels: Callable[[Any], tuple[Any, str]] | None = None
    offset_output: OffsetOutput = None

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def bound_keywords(self) -> dict[str, Any]:
        """Those that `functools.partial` has set."""
        return getattr(self.function, "keywords", {})

    @property
    def name(self) -> str:
        function = self.function.func if isinstance(self.function, functools.partial) else self.function
        return getattr(function, "__name__", type(function).__name__)

    def __repr__(self) -> str:
        return f"<objective {self.name}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_decorated(self) or super().__reduce_ex__(protocol)


def objective(
    function: Callable[..., Any] | None = None,
    /,
    *,
    link: str | Callable[..., Any] | None = None,
    n_outputs: int | Callable[..., int] | None = None,
    scope: Scope = "row",
    check_labels: Callable[[Any], tuple[Any, str]] | None = None,
    offset_output: OffsetOutput = None,
) -> Any:
    """Attach facts to a loss, as a decorator or as `objective(loss, ...)`.

    Args:
        link: Maps one row's raw score, and any `loss_params` that it names, to a prediction.
        n_outputs: The length of a row's raw score, or a function of all labels, and of any
            keywords of the loss that it names, that gives it.
        scope: What the loss sees at once: a `"row"`, a padded `"group"` with its `mask`, or the whole `"batch"`.
        check_labels: Takes all labels as NumPy arrays. Returns which of them are valid, and a
            phrase that completes "labels must be".
        offset_output: With several outputs, the index of the one that an offset vector is added to, or `"all"`.
            By default the offset must have a column for each output.
    """
    if scope not in get_args(Scope):
        raise ValueError(f"scope is {scope!r}. Pass 'row', 'group' or 'batch'.")
    if offset_output not in (None, "all") and not (isinstance(offset_output, int) and offset_output >= 0):
        raise ValueError(f"offset_output is {offset_output!r}. Pass the index of an output, or 'all'.")
    as_link(link)

    def attach(function: Callable[..., Any]) -> Objective:
        return Objective(function, link, n_outputs, scope, check_labels, offset_output)

    return attach if function is None else attach(function)


CATALOGUE: dict[str, Callable[..., Any]] = {}  # filled by `jboost.objectives`


def as_objective(loss: Any) -> Objective:
    if isinstance(loss, str):
        if loss not in CATALOGUE:
            raise ValueError(
                f"There is no loss named {loss!r}.{suggest(loss, CATALOGUE)} Pass a function, or a name from jboost.objectives."
            )
        loss = CATALOGUE[loss]
    if isinstance(loss, functools.partial) and isinstance(loss.func, Objective):
        return dataclasses.replace(loss.func, function=functools.partial(loss.func.function, *loss.args, **loss.keywords))
    if not callable(loss):
        raise TypeError(f"loss is a {type(loss).__name__}. Pass a function loss(pred, y), or the name of one, before the data.")
    return loss if isinstance(loss, Objective) else Objective(loss)
