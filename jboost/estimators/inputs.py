"""From the arguments of `fit` to data sets. Where scikit-learn's checks ask for certain words in an error, they are here."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import check_array

from jboost.data.dataset import Dataset, naming
from jboost.data.frames import check_index_alignment
from jboost.data.table import Table

Arguments = dict[str, Any]  # of `Dataset`


def read_table(X: Any) -> Table:
    try:
        table = Table.of(X)
    except ValueError:
        check_array(X, accept_sparse=True, dtype=None, ensure_all_finite=False)
        raise
    if table.matrix is not None and table.matrix.dtype.kind == "c":
        raise ValueError("Complex data not supported. Give X columns for the real and the imaginary parts.")
    return table


@contextlib.contextmanager
def explaining_values() -> Iterator[None]:
    """The values of X are read only when they are binned."""
    try:
        yield
    except TypeError as error:
        if " of X holds a " in str(error):
            error.args = (f"{error} Each value in that argument must be a string, a number or a date.",)
        raise


def training_arguments(X: Any, y: Any, sample_weight: Any, **others: Any) -> Arguments:
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None.")
    if sample_weight is not None and not np.asarray(sample_weight, float).any():
        raise ValueError("Every sample_weight is zero. Give some rows a positive weight.")
    arguments = {"X": X, "y": y, "sample_weight": sample_weight, **others}
    check_index_alignment(**arguments)  # before labels and queries are converted, which drops their indexes
    return arguments


def eval_arguments(eval_set: Any, **lists: tuple[str, Any]) -> dict[str, Arguments | Dataset]:
    """Sets are named as in XGBoost, unless a dict names them. `lists` maps a keyword of `Dataset` to `fit`'s name and value."""
    if not isinstance(eval_set, Mapping):
        is_several = isinstance(eval_set, list | tuple) and all(isinstance(one, Dataset | tuple | list) for one in eval_set)
        sets = eval_set if is_several else [] if eval_set is None else [eval_set]
        eval_set = {f"validation_{number}": one for number, one in enumerate(sets)}
    given = {keyword: values for keyword, (_, values) in lists.items() if values is not None}
    for keyword, values in given.items():
        if not isinstance(values, list | tuple) or len(values) != len(eval_set):
            raise ValueError(f"{lists[keyword][0]} must be a list with an entry for each of the {len(eval_set)} in eval_set.")

    def read(number: int, one: Any) -> Arguments | Dataset:
        own = {keyword: values[number] for keyword, values in given.items() if values[number] is not None}
        if isinstance(one, Dataset):
            if own:
                raise ValueError(f"eval_set holds a Dataset, so {lists[min(own)][0]} cannot add to it. Pass that to the Dataset.")
            return one
        if not isinstance(one, tuple | list) or len(one) != 2:
            raise TypeError(f"eval_set holds a {type(one).__name__}. Pass a list of pairs, such as [(X_valid, y_valid)].")
        with naming(f"eval_set {list(eval_set)[number]!r}"):
            check_index_alignment(X=one[0], y=one[1], **own)
        return {"X": one[0], "y": one[1], **own}

    return {name: read(number, one) for number, (name, one) in enumerate(eval_set.items())}


def to_dataset(given: Arguments | Dataset, missing: Any, encode: Callable[[Any], Any] | None = None) -> Dataset:
    if isinstance(given, Dataset):
        return given if encode is None else given.replace(y=encode(given.y))
    # scikit-learn splits a frame of extras along with X, where it would pass a dict whole.
    extras = nw.from_native(given.get("extras"), pass_through=True)
    if isinstance(extras, nw.DataFrame):
        extras = {series.name: series.to_native() for series in extras.iter_columns()}
    table, labels = read_table(given["X"]), given["y"] if encode is None else encode(given["y"])
    read: Arguments = {"X": table, "y": labels, "extras": extras}
    return Dataset(**given | read, missing=missing)


def for_each_set(convert: Callable[[Any], Any], sets: Mapping[str, Any]) -> dict[str, Any]:
    converted = {}
    for name, one in sets.items():
        with naming(f"eval_set {name!r}"):
            converted[name] = convert(one)
    return converted
