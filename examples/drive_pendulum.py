"""Control Gymnasium's Pendulum-v1, with lengths that are unknown to the agent.

python examples/drive_pendulum.py RUN
"""

import sys

import gymnasium

import feeler

agent = feeler.load(sys.argv[1])
for length in (0.8, 3.1, 5.5):
    env = gymnasium.make("Pendulum-v1")
    env.unwrapped.l = length
    observation = agent.probe(env, seed=0)
    episode_return = 0.0
    for _ in range(200):
        observation, reward, *_ = env.step(agent.act(observation))
        episode_return += reward
    low, high = agent.estimate()["parameters"]["length"]["interval"]
    print(f"Length {length} m, estimated at {low:.2f} to {high:.2f} m: return {episode_return:.0f}")
