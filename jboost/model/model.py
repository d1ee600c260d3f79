"""`Model`: the result of training."""

import dataclasses
import functools
import os
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from jboost.data.row_values import OffsetOutput
from jboost.data.table import Schema
from jboost.kernels.forking import check_not_forked
from jboost.loss.links import Link, squeeze_outputs
from jboost.model.slicing import drop_last_round_entries, restore_round
from jboost.support import AnyArray
from jboost.tree.arrays import Trees, pack_categories
from jboost.tree.category_sets import CategorySets
from jboost.tree.importance import feature_importance
from jboost.tree.pruning import prune_trees


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """All that is static in a model."""

    schema: Schema
    link: Link | None  # None if the model was loaded without a link that a file cannot hold
    trees_per_round: int
    needs_offset: bool
    link_options: tuple[tuple[str, Any], ...] = ()  # the `loss_params` that are not numbers
    compacted_from: CategorySets | None = None  # if set, the trees split on its `compact_codes`
    offset_output: OffsetOutput = "all"  # the output that an offset vector is added to


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Boosted trees. A model is immutable, and a pytree.

    Attributes:
        start: The raw score before the first round.
        loss_params: The loss's numeric keywords, as they were given or learned.
        history: By data set and figure, a value for each round.
    """

    trees: Trees
    start: Float[AnyArray, " outputs"]
    scales: Float[AnyArray, "features 2"]  # the units of a soft split's temperature
    loss_params: dict[str, Any]
    history: dict[str, dict[str, Float[AnyArray, " rounds"]]]
    carry: dict[str, Any]  # what prediction does not read: state for continuing and slicing, and class labels
    blueprint: Blueprint
    given_thresholds: Float[AnyArray, "trees nodes"] | None = None  # those of `trees` as floats, which carry a derivative

    @property
    def n_estimators(self) -> int:
        """The number of rounds."""
        return len(self.trees.left) // self.blueprint.trees_per_round

    @property
    def n_trees(self) -> int:
        """Over all rounds."""
        return len(self.trees.left)

    @property
    def n_nodes(self) -> int:
        """Splits and leaves, in all trees."""
        return self.n_trees + 2 * int(np.count_nonzero(self.trees.left))

    @property
    def n_outputs(self) -> int:
        """The length of a row's raw score."""
        return len(self.start)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """None after training on an array."""
        return self.blueprint.schema.names

    @property
    def n_features(self) -> int:
        """The number of columns."""
        return len(self.blueprint.schema.levels)

    @property
    def leaves(self) -> Float[Array, "trees nodes width"]:
        """What each node adds to the raw score, at the index that `apply` gives; 0 where a node is no leaf."""
        return self.trees.value

    @property
    def thresholds(self) -> Float[Array, "trees nodes"]:
        """The value from which a row goes right; 0 where a node has no numeric split."""
        if self.given_thresholds is not None:
            return self.given_thresholds
        check_not_forked()
        with prediction.precision_for(self):
            return soft.thresholds_of(
                self.trees, self.blueprint.schema.is_categorical, jax.dtypes.canonicalize_dtype(self.start.dtype)
            )

    @property
    def coefficients(self) -> Float[Array, " features *outputs"]:
        """Those of a linear model."""
        if not self.trees.linear.shape[1]:
            raise AttributeError("Only a model from booster='gblinear' has coefficients.")
        return squeeze_outputs(self.trees.linear.sum(axis=0))

    def replace(
        self, *, leaves: Float[Array, "trees nodes width"] | None = None, thresholds: Float[Array, "trees nodes"] | None = None
    ) -> "Model":
        """A copy with other leaf values, or other thresholds."""
        for name, new, shape in (("leaves", leaves, self.leaves.shape), ("thresholds", thresholds, self.leaves.shape[:2])):
            if new is not None and np.shape(new) != shape:
                raise ValueError(f"{name} has shape {np.shape(new)}. Give it the shape of model.{name}, {shape}.")
        leaves, thresholds = (array.copy() if isinstance(array, np.ndarray) else array for array in (leaves, thresholds))
        trees = self.trees if leaves is None else self.trees._replace(value=leaves)
        if thresholds is None:
            return dataclasses.replace(self, trees=trees)
        check_not_forked()
        with prediction.precision_for(self):
            return dataclasses.replace(
                self,
                trees=soft.with_thresholds(trees, self.thresholds, jax.numpy.asarray(thresholds)),
                given_thresholds=thresholds,
            )

    def prune(self, gamma: float) -> "Model":
        """A copy without the splits whose gain is below `gamma`, unless a stronger one lies under them.

        Where a merged leaf's value depends on the training data, this raises `ValueError`: use `refresh(..., gamma=)`.
        """
        check_not_forked()
        with prediction.precision_for(self):
            trees = prune_trees(self.trees, gamma)
        is_unknown = (trees.left != np.asarray(self.trees.left)).any(axis=1) & (trees.reg_lambda < 0)
        if is_unknown.any():
            raise ValueError(
                f"gamma={gamma} merges leaves in {is_unknown.sum():,} trees, such as tree {is_unknown.argmax()}, whose merged "
                "values need the training data: they came from a line search, reg_alpha, max_delta_step, a monotone constraint "
                "or outputs with different Hessians. To prune and fit the leaves again, call "
                f"jboost.refresh(model, loss, data, leaves=True, gamma={gamma}) with the fit's learning_rate and penalties."
            )
        carry = drop_last_round_entries(self.carry)
        return dataclasses.replace(self, trees=trees, history={}, carry=carry, given_thresholds=None)

    def feature_importance(self, kind: str = "gain") -> np.ndarray:
        """For each feature, its splits' mean "gain" or "cover", their "total_gain" or "total_cover", or their "count"."""
        return feature_importance(self.trees, self.n_features, kind)

    @property
    def _link(self) -> Link:
        if self.blueprint.link is None:
            raise ValueError(
                "This model's link is a function, which its file could not hold. "
                "Open it with jboost.load(path, objective=your_loss), or call predict_raw."
            )
        return self.blueprint.link

    @property
    def _compact(self) -> "Model":
        """This model over the compact category codes, if it has many categories."""
        return self._compacted if isinstance(self.trees.categories, CategorySets) else self

    @property
    def _dense(self) -> "Model":
        """`_compact` with a bitset at every node, for code that maps over whole trees."""
        model = self._compact
        return (
            self
            if model is self
            else dataclasses.replace(model, trees=model.trees._replace(categories=np.asarray(model.trees.categories)))
        )

    @functools.cached_property
    def _compacted(self) -> "Model":
        sets = self.trees.categories
        compacted = dataclasses.replace(
            self,
            trees=self.trees._replace(categories=sets.compacted),
            blueprint=dataclasses.replace(self.blueprint, compacted_from=sets),
        )
        vars(compacted)["_prepared"] = vars(self).setdefault("_prepared", {})  # one cache of prediction operands per model
        return compacted

    def predict(self, X: Any, *, offset: Any = None, n_jobs: int | None = None) -> Any:
        """Predictions, after the link. Host data gives NumPy arrays; a JAX array gives JAX arrays, and can be traced."""
        return prediction.predict(self._compact, X, offset, self._link, n_jobs)

    def predict_soft(self, X: Any, temperature: Any = 0.1, *, offset: Any = None) -> Any:
        """Like `predict`, with each numeric split a sigmoid whose width is `temperature` times the feature's spread."""
        return soft.predict_soft(self._dense, X, temperature, offset, self._link)

    def predict_soft_raw(self, X: Any, temperature: Any = 0.1, *, offset: Any = None) -> Any:
        """`predict_soft` before the link."""
        return soft.predict_soft(self._dense, X, temperature, offset, None)

    def predict_raw(self, X: Any, *, offset: Any = None, n_jobs: int | None = None) -> Any:
        """Raw scores, before the link: `(rows,)` for one output and `(rows, outputs)` for several."""
        return prediction.predict(self._compact, X, offset, None, n_jobs)

    def apply(self, X: Any) -> Any:
        """The node at which each row ends in each tree, as `(rows, trees)`."""
        return prediction.apply(self._compact, X)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file. A crash leaves the old file in place."""
        file.save(self, path)

    def shap_values(self, X: Any, *, offset: Any = None, n_jobs: int | None = None) -> np.ndarray:
        """Exact TreeSHAP values, as `(rows, features + 1[, outputs])`. With the base value, last, they sum to `predict_raw`."""
        return shapley.shap_values(self._compact, X, offset, n_jobs, pairs=False)

    def shap_interaction_values(self, X: Any, *, offset: Any = None, n_jobs: int | None = None) -> np.ndarray:
        """A symmetric matrix for each row, `(rows, features + 1, features + 1[, outputs])`, whose lines sum to `shap_values`."""
        return shapley.shap_values(self._compact, X, offset, n_jobs, pairs=True)

    def shap_explanation(self, X: Any, *, offset: Any = None, n_jobs: int | None = None) -> Any:
        """`shap_values` as a `shap.Explanation`, with names and feature values, for that package's plots."""
        return shapley.shap_explanation(self, X, offset, n_jobs)

    def to_xgboost(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        raw: bool = False,
        sparse: bool | None = None,
        codes: bool = False,
        round_thresholds: bool = False,
    ) -> Any:
        """Write a ".json" or ".ubj" file that XGBoost loads; or, with no path, give an `xgboost.Booster`.

        Args:
            path: Where to write. A crash leaves the old file in place. Writing does not need XGBoost.
            raw: Export a model that predicts the raw scores, as is needed for a link that XGBoost lacks.
            sparse: Export a model for sparse input, whose absent entries are 0 to jboost and missing to
                XGBoost. It takes NaN for 0 as well. A model trained on sparse data must say which.
            codes: Export a model that takes categories as codes and holds no names for them, as Treelite needs.
                A code is a level's place in `model.blueprint.schema.levels`; whole numbers from 0 are their own.
            round_thresholds: Export even if a split lies between values that float32 cannot tell apart.
        """
        return writing.to_xgboost(self, path, raw=raw, sparse=sparse, codes=codes, round_thresholds=round_thresholds)

    def partial_dependence(self, X: Any, feature: Any, *, grid: Any = None, offset: Any = None) -> "dependence.Dependence":
        """Each row's prediction, and their mean, as one feature, given by name or position, moves along a grid."""
        return dependence.partial_dependence(self, X, feature, grid, offset)

    def to_table(self) -> dict[str, np.ndarray]:
        """A line for each node of each tree, as columns that any frame library takes."""
        return description.to_table(self)

    def to_text(self, tree: int | None = None) -> str:
        """One tree, or all, as indented rules."""
        return description.to_text(self, tree)

    def _repr_html_(self) -> str:
        return description.to_html(self)

    def __getitem__(self, rounds: slice) -> "Model":
        """`model[:k]` is the model after its first `k` rounds."""
        if not isinstance(rounds, slice) or rounds.start not in (None, 0) or rounds.step not in (None, 1):
            raise TypeError("A model can be cut only to its first rounds. Write model[:k].")
        return restore_round(self, len(range(self.n_estimators)[rounds]))

    def __repr__(self) -> str:
        return f"Model(n_estimators={self.n_estimators}, n_features={self.n_features}, n_outputs={self.n_outputs})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what prediction has cached."""
        trees = pack_categories(self.trees) if self.trees.left.ndim == 2 else self.trees
        return Model, (trees, *(getattr(self, field.name) for field in dataclasses.fields(self)[1:]))


_DYNAMIC_FIELDS = [field.name for field in dataclasses.fields(Model) if field.name != "blueprint"]


def _flatten_model(model: Model) -> tuple[list[tuple[Any, Any]], Any]:
    """`CategorySets` is no array, so it is static like the blueprint."""
    children = {name: getattr(model, name) for name in _DYNAMIC_FIELDS}
    sets = getattr(model.trees, "categories", None)
    if isinstance(sets, CategorySets):
        children["trees"] = model.trees._replace(categories=None)
    else:
        sets = None
    return [(jax.tree_util.GetAttrKey(name), child) for name, child in children.items()], (model.blueprint, sets)


def _unflatten_model(static: Any, children: Any) -> Model:
    blueprint, sets = static
    fields = dict(zip(_DYNAMIC_FIELDS, children, strict=True))
    if sets is not None:
        fields["trees"] = fields["trees"]._replace(categories=sets)
    return Model(**fields, blueprint=blueprint)


jax.tree_util.register_pytree_with_keys(Model, _flatten_model, _unflatten_model)


# These work on models, and `Model` only hands over to them.
from jboost.model import dependence, description, file, prediction, shapley, soft  # noqa: E402
from jboost.model.exchange import writing  # noqa: E402
