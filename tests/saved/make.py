"""Writes small runs in the current format, with their agents' actions. Run it once for each new format."""

import json
import shutil
from pathlib import Path

import numpy as np

import feeler
from feeler.serialization.documents import FORMAT_VERSION

LEARNER_SETTINGS = {"learner.hidden": 4, "learner.envs": 8, "learner.rollout_steps": 4}
ADAPT_SETTINGS = {"steps": 256, "belief.hidden": 4, "belief.size": 2, "probe.length": 2}
EPI_SETTINGS = {
    **{"pretrain.steps": 0, "probe.steps": 100, "policy.steps": 256, "probe.length": 2, "probe.hidden": 2},
    **{"encoder.hidden": 4, "encoder.size": 2, "predictor.hidden": 4, "predictor.buffer": 2},
}
POSEC_SETTINGS = {
    **{"pretrain.steps": 0, "base.steps": 256, "weights.steps": 400, "calibration.steps": 600},
    **{"base.policies": 2, "probe.length": 2, "search.generation": 4},
}
RMA_SETTINGS = {"policy.steps": 128, "student.steps": 64, "student.hidden": 4, "student.window": 2, "encoder.size": 2}
RUNS = {
    "adapt": ("puck", "adapt", ADAPT_SETTINGS | {"probe.action_high": 3}),
    "identifier": ("puck", "adapt", ADAPT_SETTINGS | {"steps": 8192, "belief.steps": 4096, "learner.envs": 64}),
    "hopper": ({"base": "hopper", "horizon": 20}, "adapt", ADAPT_SETTINGS),
    "history": ("cartpole", "history", {"steps": 128}),
    "rma": ("puck", "rma", RMA_SETTINGS),
    "al-epi": ("pendulum", "al-epi", EPI_SETTINGS),
    "posec": ("puck", "posec", POSEC_SETTINGS),
    "lstm": ("cartpole", "lstm", {"steps": 128, "lstm.size": 2, "policy.selector": "doraemon"}),
    "oracle": ("puck", "oracle", {"steps": 128, "policy.selector": "adr"}),
}


def record_actions(run):
    """Return the agent's actions on a fixed series of observations, with a reset where it requests one."""
    spec = run.spec
    agent = feeler.load(run, task={parameter.name: parameter.low for parameter in spec.true_parameters} or None)
    agent.forget()
    actions = []
    for step in range(8):
        observation = np.sin(step + np.arange(spec.observations.size))
        actions.append(np.asarray(agent.act(observation)).squeeze().tolist())
        if agent.wants_reset:
            agent.reset()
    return actions


def delete_unneeded_files(run):
    """Keep the first checkpoint, and the one that resuming needs."""
    (run.path / ".lock").unlink(missing_ok=True)
    shutil.rmtree(run.path / "tensorboard", ignore_errors=True)
    phase_ends = [feeler.Run.open(f"{run}@{phase}").step for phase in run.ledger]
    for step in set(run.checkpoints) - {*phase_ends[-2:-1], run.checkpoints[0]}:
        shutil.rmtree(run.path / "checkpoints" / str(step))


if __name__ == "__main__":
    directory = Path(__file__).parent / f"format-{FORMAT_VERSION}"
    for name, (family, method, settings) in RUNS.items():
        options = {"out": directory / name, "progress": False, "report": False}
        run = feeler.train(family, method=method, settings=LEARNER_SETTINGS | settings, **options)
        delete_unneeded_files(run)
        (run.path / "actions.json").write_text(json.dumps(record_actions(run)) + "\n")
