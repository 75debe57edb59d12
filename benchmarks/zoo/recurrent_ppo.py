"""The update of a recurrent policy by PPO, with its advantages, in Linen."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen

BATCH, DTYPE = 256, "float32"
STEPS, WIDTH, ACTIONS = 128, 128, 6


class Memory(linen.Module):
    @partial(linen.scan, variable_broadcast="params", split_rngs={"params": False})
    @linen.compact
    def __call__(self, h, inputs):
        x, is_done = inputs
        return linen.GRUCell(WIDTH)(jnp.where(is_done[:, None], 0, h), x)


class ActorCritic(linen.Module):
    @linen.compact
    def __call__(self, observations, are_done):
        x = linen.relu(linen.Dense(WIDTH)(observations))
        _, x = Memory()(jnp.zeros(x.shape[1:]), (x, are_done))
        actor, critic = (linen.Dense(n)(linen.relu(linen.Dense(WIDTH)(x))) for n in (ACTIONS, 1))
        return linen.log_softmax(actor), critic[..., 0]


def advantages(rewards, values, are_done):
    def step(carry, transition):
        (advantage, next_value), (reward, value, is_done) = carry, transition
        discount = 0.99 * (1 - is_done)
        advantage = reward + discount * next_value - value + 0.95 * discount * advantage
        return (advantage, value), advantage

    start = jnp.zeros_like(values[0]), values[-1]
    return jax.lax.scan(step, start, (rewards, values, are_done), reverse=True)[1]


def setup(key, batch):
    keys, shape = jax.random.split(key, 4), (STEPS, batch)
    seen = jax.random.normal(keys[0], (*shape, 64)), jax.random.bernoulli(keys[1], 0.02, shape)
    actions = jax.random.randint(keys[2], shape, 0, ACTIONS)
    rewards, values = jax.random.normal(keys[3], (2, *shape))
    return ActorCritic().init(key, *(x[:2] for x in seen)), (seen, actions, rewards, values)


def loss(parameters, inputs):
    seen, actions, rewards, old_values = inputs
    policy, values = ActorCritic().apply(parameters, *seen)
    gains = advantages(rewards, old_values, seen[1])
    ratio = ACTIONS * jnp.exp(jnp.take_along_axis(policy, actions[..., None], -1)[..., 0])
    surrogate = jnp.minimum(ratio * gains, jnp.clip(ratio, 0.8, 1.2) * gains)
    return (jnp.square(values - old_values - gains) / 2 - surrogate).mean(), None
