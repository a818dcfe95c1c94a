"""Train one peer library for race.py, which sends a request as JSON on stdin. It runs in the peers' environment.

The timer starts with the process, and is paused while the policy is evaluated.
"""

import json
import sys
import time

import gymnasium
import numpy as np

EVALUATION_COUNT = 40
HOPPER_EPISODE_COUNT = 48
MIN_HOPPER_TRAINING_RETURN = 800
"""Below this training return, the hopper cannot reach its target, so its slow evaluation is skipped."""
PENDULUM_HORIZON = 200
ENV_IDS = {"pendulum": "Pendulum-v1", "hopper": "Hopper-v5"}


class RandomizedEnv(gymnasium.Wrapper):
    """Samples a task from the ranges of Feeler's family at each reset."""

    def __init__(self, family):
        super().__init__(gymnasium.make(ENV_IDS[family]))
        self._family = family
        if family == "hopper":
            self._nominal_mass = self.unwrapped.model.body_mass.copy()
            self._nominal_inertia = self.unwrapped.model.body_inertia.copy()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            super().reset(seed=seed)
        if self._family == "hopper":
            self._randomize_hopper()
        else:
            self.unwrapped.l = self.np_random.uniform(0.5, 6)
        return super().reset()

    def _randomize_hopper(self):
        import mujoco

        model = self.unwrapped.model
        factors = self.np_random.uniform(0.5, 2.5, model.nbody)
        model.body_mass[:] = self._nominal_mass * factors
        model.body_inertia[:] = self._nominal_inertia * factors[:, None]
        model.geom("foot_geom").friction[0] = self.np_random.uniform(1.4, 2.6)
        model.dof_damping[3:] = self.np_random.uniform(0.7, 1.9, 3)
        mujoco.mj_setConst(model, self.unwrapped.data)


class HistoryWrapper(gymnasium.Wrapper):
    """Applies `append_history` to the pendulum's observation."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (7,))

    def reset(self, **options):
        self._observation, info = super().reset(**options)
        return append_history(np, self._observation, self._observation, np.zeros(1)), info

    def step(self, action):
        previous_observation = self._observation
        self._observation, *other_outputs = super().step(action)
        return append_history(np, self._observation, previous_observation, action), *other_outputs


def append_history(xp, observation, previous_observation, action):
    """Concatenate `observation`, its change and the last `action`, in the array namespace `xp`."""
    return xp.concatenate([observation, observation - previous_observation, action], axis=-1)


def step_pendulum(xp, angle, speed, torque, length):
    """Return the next angle, the next speed and the reward of Pendulum-v1."""
    reward = -(((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2)
    speed = xp.clip(speed + 0.05 * (15 / length * xp.sin(angle) + 3 / length**2 * torque), -8, 8)
    return angle + 0.05 * speed, speed, reward


def observe_pendulum(xp, angle, speed):
    """Return the observation of Pendulum-v1."""
    return xp.stack([xp.cos(angle), xp.sin(angle), speed], axis=-1)


def evaluate_pendulum(policy, trials, use_history):
    """Return the normalized score of `policy` on the `trials` of one split."""
    angle, speed = np.array(trials["initial_states"]).T
    lengths = np.array(trials["lengths"])
    mean_return = 0
    policy_state = None
    previous_observation = observe_pendulum(np, angle, speed)
    action = np.zeros((len(angle), 1))
    for _ in range(PENDULUM_HORIZON):
        observation = observe_pendulum(np, angle, speed)
        features = append_history(np, observation, previous_observation, action) if use_history else observation
        action, policy_state = policy(features, policy_state)
        action = np.clip(action, -2, 2)
        previous_observation = observation
        angle, speed, reward = step_pendulum(np, angle, speed, action[:, 0], lengths)
        mean_return += reward.mean()
    return (mean_return - trials["idle"]) / (trials["optimum"] - trials["idle"])


def evaluate_hopper(policy):
    """Return the mean return of `policy` on `HOPPER_EPISODE_COUNT` tasks."""
    envs = [RandomizedEnv("hopper") for _ in range(HOPPER_EPISODE_COUNT)]
    observations = np.array([env.reset(seed=10**6 + index)[0] for index, env in enumerate(envs)])
    total_reward = 0
    policy_state = None
    active_indices = set(range(len(envs)))
    while active_indices:
        actions, policy_state = policy(observations, policy_state)
        for index in list(active_indices):
            observations[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            total_reward += reward
            if terminated or truncated:
                active_indices.remove(index)
    return total_reward / len(envs)


class EvaluationTimer:
    """Measures the training time, and evaluates the policy at regular intervals of it."""

    def __init__(self, request):
        self._request = request
        self._start_time = request["start_time"]
        self._next_evaluation_fraction = 0

    @property
    def elapsed_fraction(self):
        """The training time, as a fraction of the timeout."""
        return (time.time() - self._start_time) / self._request["timeout"]

    def evaluate_if_due(self, policy, step_count, can_pass=True):
        """If `policy` reaches the targets, or the timeout has expired, print the result and exit the process."""
        pause_time = time.time()
        fraction = self.elapsed_fraction
        if fraction < 1 and (fraction < self._next_evaluation_fraction or not can_pass):
            return
        scores = self._evaluate_policy(policy)
        passed = all(scores[split] >= target for split, target in self._request["targets"].items())
        if passed or fraction >= 1:
            seconds = pause_time - self._start_time
            print(json.dumps({"seconds": seconds, "steps": step_count, "passed": passed, "scores": scores}))
            sys.exit()
        self._start_time += time.time() - pause_time
        self._next_evaluation_fraction = fraction + 1 / EVALUATION_COUNT

    def _evaluate_policy(self, policy):
        if self._request["family"] == "hopper":
            return {"test": evaluate_hopper(policy)}
        use_history = self._request["use_history"]
        trials_by_split = self._request["trials"]
        return {split: evaluate_pendulum(policy, trials, use_history) for split, trials in trials_by_split.items()}


def create_stable_baselines_model(request, env, timer):
    """Create the PPO of SBX, SB3 or RecurrentPPO, with Feeler's learner settings."""
    learner = request["learner"]
    action_scale = 2 if request["family"] == "pendulum" else 1  # The peers' std is in the system's units.
    policy_options = {"net_arch": learner["hidden"], "log_std_init": learner["log_spread"] + np.log(action_scale)}
    policy_name = "MlpPolicy"
    if request["peer"] == "SBX":
        import flax.linen
        import sbx

        model_type = sbx.PPO
        policy_options["activation_fn"] = getattr(flax.linen, learner["activation"])
    else:
        import sb3_contrib
        import stable_baselines3
        import torch

        model_type = stable_baselines3.PPO
        policy_options["activation_fn"] = {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}[learner["activation"]]
        if request["peer"] == "RecurrentPPO":
            model_type = sb3_contrib.RecurrentPPO
            policy_name = "MlpLstmPolicy"
            policy_options["lstm_hidden_size"] = 64
    return model_type(
        policy_name,
        env,
        lambda _: learner["learning_rate"] * max(0, 1 - timer.elapsed_fraction),
        n_steps=learner["rollout_steps"],
        batch_size=learner["minibatch"],
        n_epochs=learner["epochs"],
        gamma=learner["discount"],
        gae_lambda=learner["gae_lambda"],
        ent_coef=learner["entropy"],
        seed=request["seed"],
        policy_kwargs=policy_options,
    )


def train_stable_baselines(request, timer):
    """Train SBX, SB3 or RecurrentPPO until `timer` exits the process."""
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    learner = request["learner"]
    wrapper = HistoryWrapper if request["use_history"] else None
    env = make_vec_env(
        lambda: RandomizedEnv(request["family"]), learner["envs"], request["seed"], wrapper_class=wrapper
    )
    env = VecNormalize(env, gamma=learner["discount"])
    model = create_stable_baselines_model(request, env, timer)

    def predict_action(observation, policy_state):
        return model.predict(env.normalize_obs(observation).astype(np.float32), policy_state, deterministic=True)

    class EvaluationCallback(BaseCallback):
        def _on_rollout_start(self):
            training_return = np.mean([episode["r"] for episode in model.ep_info_buffer] or [0])
            can_pass = request["family"] == "pendulum" or training_return > MIN_HOPPER_TRAINING_RETURN
            timer.evaluate_if_due(predict_action, model.num_timesteps, can_pass)

        def _on_step(self):
            return True

    model.learn(10**10, EvaluationCallback())


def create_gymnax_pendulum(use_history):
    """Create a Gymnax pendulum that samples its length at each reset."""
    import jax
    import jax.numpy as jnp
    from flax import struct
    from gymnax.environments import spaces
    from gymnax.environments.classic_control.pendulum import EnvState, Pendulum

    @struct.dataclass
    class RandomizedState(EnvState):
        length: jax.Array

    def get_observation(state, previous_state):
        observation = observe_pendulum(jnp, state.theta, state.theta_dot)
        if not use_history:
            return observation
        previous_observation = observe_pendulum(jnp, previous_state.theta, previous_state.theta_dot)
        return append_history(jnp, observation, previous_observation, state.last_u[None])

    class RandomizedPendulum(Pendulum):
        def reset_env(self, key, params):
            low, high = jnp.array([[-np.pi, -1, 0.5], [np.pi, 1, 6]])
            angle, speed, length = jax.random.uniform(key, (3,), minval=low, maxval=high)
            state = RandomizedState(time=0, theta=angle, theta_dot=speed, last_u=jnp.zeros(()), length=length)
            return get_observation(state, state), state

        def step_env(self, key, state, action, params):
            torque = jnp.clip(action, -2, 2).reshape()
            angle, speed, reward = step_pendulum(jnp, state.theta, state.theta_dot, torque, state.length)
            next_state = state.replace(theta=angle, theta_dot=speed, last_u=torque, time=state.time + 1)
            return get_observation(next_state, state), next_state, reward, next_state.time >= PENDULUM_HORIZON, {}

        def observation_space(self, params):
            return spaces.Box(-np.inf, np.inf, (7 if use_history else 3,))

    return RandomizedPendulum()


def train_rejax(request, timer):
    """Train Rejax's PPO on the pendulum until `timer` exits the process."""
    import jax
    from rejax import PPO

    learner = request["learner"]
    algorithm = PPO.create(
        env=create_gymnax_pendulum(request["use_history"]),
        num_envs=learner["envs"],
        num_steps=learner["rollout_steps"],
        num_minibatches=learner["envs"] * learner["rollout_steps"] // learner["minibatch"],
        num_epochs=learner["epochs"],
        learning_rate=learner["learning_rate"] / 2,  # Rejax has no schedule, so this is the mean of a linear decay.
        ent_coef=learner["entropy"],
        max_grad_norm=learner["max_grad_norm"],
        normalize_observations=True,
        normalize_rewards=True,
        agent_kwargs={"activation": learner["activation"], "hidden_layer_sizes": learner["hidden"]},
    )

    @jax.jit
    def compute_mean_action(state, observation):
        observation = algorithm.normalize_obs(state.obs_rms_state, observation)
        return algorithm.actor.apply(state.actor_ts.params, observation, method="_action_dist").mean()

    @jax.jit
    def run_iterations(state):
        return jax.lax.fori_loop(0, 8, lambda _, carry: algorithm.train_iteration(carry), state)

    def predict_action(observation, policy_state):
        return np.asarray(compute_mean_action(state, observation)), None

    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(request["seed"]))
    # With weakly typed initial values, `run_iterations` would compile twice.
    state = state.replace(rew_rms_state=jax.tree.map(np.float32, state.rew_rms_state))
    state = jax.tree.map(np.asarray, state)
    while True:
        state = jax.block_until_ready(run_iterations(state))
        timer.evaluate_if_due(predict_action, int(state.global_step))


def main():
    request = json.load(sys.stdin)
    train_peer = train_rejax if request["peer"] == "Rejax" else train_stable_baselines
    train_peer(request, EvaluationTimer(request))


if __name__ == "__main__":
    main()
