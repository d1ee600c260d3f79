"""What a callback is told, and the one that writes checkpoints."""

import dataclasses
import os
from collections.abc import Callable

from jboost.boosting.fit import Fit
from jboost.model.model import Model


@dataclasses.dataclass(frozen=True)
class Report:
    """What a callback gets after a round. It stops training by returning True."""

    round: int  # the number of rounds so far, those of `init_model` included
    metrics: dict[str, dict[str, float]]  # like `Model.history`, for this round
    _fit: Fit = dataclasses.field(repr=False)
    _n_new: int = dataclasses.field(repr=False)

    @property
    def model(self) -> Model:
        """The model after this round. Its arrays are read-only, and shared with the models of other rounds."""
        return self._fit.get_model_view(self._n_new)


Callback = Callable[[Report], object]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A callback that saves the model every few rounds.

    To resume, repeat the call with `init_model=jboost.load(path)` and the rounds that remain. The
    result has the bits that an unbroken run would have had, and early stopping carries on.
    """

    path: str | os.PathLike[str]
    every: int = 10

    def __post_init__(self) -> None:
        if not isinstance(self.every, int) or self.every < 1:
            raise ValueError(f"every is {self.every!r}. Pass a whole number of rounds from 1.")

    def __call__(self, report: Report) -> None:
        report._fit.make_checkpoint().save(self.path)
