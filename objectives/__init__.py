"""The built-in losses. They are plain functions: a copy of one in your own code trains just as well."""

from jboost.objectives.classification import exponential, focal, hinge, logistic, multilabel, ordinal, softmax
from jboost.objectives.distributions import (
    dirichlet,
    log_normal,
    multivariate_normal,
    negative_binomial,
    normal,
    student_t,
    zero_inflated_poisson,
)
from jboost.objectives.ranking import lambdamart_map, lambdamart_ndcg, listwise_softmax, pairwise
from jboost.objectives.regression import (
    absolute_error,
    expectile,
    gamma,
    huber,
    poisson,
    pseudo_huber,
    quantile,
    squared_error,
    squared_log_error,
    tweedie,
)
from jboost.objectives.survival import aft, cox

from jboost.loss.objective import CATALOGUE, objective

__all__ = [
    "absolute_error",
    "aft",
    "cox",
    "dirichlet",
    "expectile",
    "exponential",
    "focal",
    "gamma",
    "hinge",
    "huber",
    "lambdamart_map",
    "lambdamart_ndcg",
    "listwise_softmax",
    "log_normal",
    "logistic",
    "multilabel",
    "multivariate_normal",
    "negative_binomial",
    "normal",
    "ordinal",
    "pairwise",
    "poisson",
    "pseudo_huber",
    "quantile",
    "softmax",
    "squared_error",
    "squared_log_error",
    "student_t",
    "tweedie",
    "zero_inflated_poisson",
]

XGBOOST_NAMES = {
    "reg:squarederror": squared_error,
    "reg:squaredlogerror": squared_log_error,
    "reg:absoluteerror": absolute_error,
    "reg:pseudohubererror": pseudo_huber,
    "reg:quantileerror": quantile,
    "reg:expectileerror": expectile,
    "reg:gamma": gamma,
    "reg:tweedie": tweedie,
    "count:poisson": poisson,
    "binary:logistic": logistic,
    "reg:logistic": logistic,
    "binary:logitraw": objective(logistic.function, check_labels=logistic.check_labels),
    "binary:hinge": hinge,
    "multi:softprob": softmax,
    "multi:softmax": objective(softmax.function, link="argmax", n_outputs=softmax.n_outputs, check_labels=softmax.check_labels),
    "rank:pairwise": pairwise,
    "rank:ndcg": lambdamart_ndcg,
    "rank:map": lambdamart_map,
    "survival:cox": cox,
    "survival:aft": aft,
}
CATALOGUE.update({name: globals()[name] for name in __all__} | XGBOOST_NAMES)
