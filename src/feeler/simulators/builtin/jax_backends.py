"""The built-in JAX simulators, by the value of a family file's `jax` key."""

from feeler.simulators.builtin.cartpole import CartPole
from feeler.simulators.builtin.pendulum import Pendulum
from feeler.simulators.builtin.pendulum_optimum import PendulumOptimum
from feeler.simulators.builtin.puck import Puck, PuckOptimum
from feeler.simulators.jax.backend import JaxBackend
from feeler.utils.errors import UnknownNameError

JAX_BACKENDS = {
    "cartpole": JaxBackend(CartPole()),
    "pendulum": JaxBackend(Pendulum(), PendulumOptimum()),
    "puck": JaxBackend(Puck(), PuckOptimum()),
}


def get_jax_backend(name: str) -> JaxBackend:
    """Return the entry `name` of `JAX_BACKENDS`. Raises `UnknownNameError` if there is none."""
    if name not in JAX_BACKENDS:
        raise UnknownNameError("JAX simulator", name, JAX_BACKENDS)
    return JAX_BACKENDS[name]
