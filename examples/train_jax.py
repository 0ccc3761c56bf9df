"""Learning 4-bit weights and their scales in JAX, against LiteRT's arithmetic."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import samebits as sb

pixels, y = load_digits(return_X_y=True)
x = jnp.asarray(pixels / 16)


def logits(weights, grid):
    return x @ sb.fake_quantize(weights, grid, "litert", learnable=True, grad_factor=1e-3)


def loss(state):
    return -jax.nn.log_softmax(logits(*state))[jnp.arange(len(y)), y].mean()


@jax.jit
def step(state):
    return jax.tree.map(lambda value, slope: value - slope, state, jax.grad(loss)(state))


state = jnp.zeros((64, 10)), sb.Affine(jnp.full(10, 0.3), 0, "int4", axis=1)
for _ in range(200):
    state = step(state)
print(f"accuracy {(logits(*state).argmax(1) == y).mean():.2f}")
