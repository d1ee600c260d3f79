import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jboost.loss.calculus import gradient_and_curvature

WEIGHTS = np.random.default_rng(0).random(12).astype(np.float32)


@pytest.mark.parametrize(
    ("function", "coupling"),
    [
        (lambda x: (jnp.exp(x) * WEIGHTS).sum(), "none"),
        (lambda x: optax.softmax_cross_entropy_with_integer_labels(x, jnp.array(3)), "low_rank"),
        (lambda x: -jax.nn.log_softmax(x)[2], "low_rank"),
        (lambda x: jnp.sin(((x - x.mean()) ** 3 * WEIGHTS).sum()), "low_rank"),
        (lambda x: (x * x[::-1] ** 2).sum(), "dense"),
        (lambda x: (jnp.cumsum(x) ** 4).sum(), "dense"),
        (lambda x: jnp.tanh(x[:, None] - 2 * x[None]).sum(), "dense"),
    ],
)
def test_the_diagonal_is_exact_whatever_the_structure(function, coupling):
    x = jnp.asarray(np.random.default_rng(1).normal(size=12), jnp.float32)
    gradient, diagonal, found = gradient_and_curvature(function, x)
    assert found == coupling
    np.testing.assert_allclose(gradient, jax.grad(function)(x), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(diagonal, jnp.diag(jax.hessian(function)(x)), rtol=1e-3, atol=1e-4)
