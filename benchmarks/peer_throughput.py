"""Print the steps per second of one peer library's PPO. It runs in the peers' environment.

python peer_throughput.py sbx|sbx-subprocess|recurrent|rejax ENV_ID ENV_COUNT SECONDS
"""

import sys
import time
from functools import partial

ROLLOUT_SIZE = 8192
MINIBATCH_SIZE = 1024
EPOCH_COUNT = 4


def measure_call_rate(function, seconds):
    """Call `function` repeatedly for at least `seconds`, and return the calls per second."""
    start_time = time.perf_counter()
    call_count = 0
    while time.perf_counter() - start_time < seconds:
        function()
        call_count += 1
    return call_count / (time.perf_counter() - start_time)


def measure_model(model_type, policy_name, env, policy_options, seconds):
    """Return the steps per second of a model with the interface of Stable-Baselines3, after one warm-up rollout."""
    sizes = {"n_steps": ROLLOUT_SIZE // env.num_envs, "batch_size": MINIBATCH_SIZE, "n_epochs": EPOCH_COUNT}
    model = model_type(policy_name, env, **sizes, policy_kwargs={"net_arch": [64, 64], **policy_options})
    model.learn(ROLLOUT_SIZE)
    rollout_rate = measure_call_rate(lambda: model.learn(ROLLOUT_SIZE, reset_num_timesteps=False), seconds)
    env.close()
    return ROLLOUT_SIZE * rollout_rate


def measure_sbx(env_id, env_count, seconds, use_subprocesses=False):
    """Return the steps per second of SBX."""
    import flax.linen
    from sbx import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    env = make_vec_env(env_id, env_count, seed=0, vec_env_cls=SubprocVecEnv if use_subprocesses else DummyVecEnv)
    return measure_model(PPO, "MlpPolicy", env, {"activation_fn": flax.linen.tanh}, seconds)


def measure_recurrent_ppo(env_id, env_count, seconds):
    """Return the steps per second of RecurrentPPO."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env(env_id, env_count, seed=0)
    policy_options = {"lstm_hidden_size": 64, "enable_critic_lstm": False}
    return measure_model(RecurrentPPO, "MlpLstmPolicy", env, policy_options, seconds)


def measure_rejax(env_id, env_count, seconds):
    """Return the steps per second of Rejax."""
    import jax
    from rejax import PPO

    step_count = 32 * ROLLOUT_SIZE
    algorithm = PPO.create(
        env=env_id,
        num_envs=env_count,
        num_steps=ROLLOUT_SIZE // env_count,
        num_minibatches=ROLLOUT_SIZE // MINIBATCH_SIZE,
        num_epochs=EPOCH_COUNT,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        total_timesteps=step_count,
        eval_freq=step_count,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: 0)
    train = jax.jit(algorithm.train).lower(jax.random.PRNGKey(0)).compile()
    return step_count * measure_call_rate(lambda: jax.block_until_ready(train(jax.random.PRNGKey(0))), seconds)


PEERS = {
    "sbx": measure_sbx,
    "sbx-subprocess": partial(measure_sbx, use_subprocesses=True),
    "recurrent": measure_recurrent_ppo,
    "rejax": measure_rejax,
}

if __name__ == "__main__":
    peer, env_id, env_count, seconds = sys.argv[1:]
    print(PEERS[peer](env_id, int(env_count), float(seconds)))
