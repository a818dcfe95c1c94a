"""A setting that a run would ignore is rejected."""

from pathlib import Path

import pytest

import feeler
from feeler.commands.settings_resolution import read_overrides
from feeler.methods.registry import METHODS
from feeler.methods.settings import check_settings_used, create_default_settings, list_used_settings
from feeler.selectors.registry import SELECTORS


@pytest.mark.parametrize(
    ("method", "overrides", "advice"),
    [
        ("lstm", {"gp.kappa": 9}, "--selector gp-lcb"),
        ("lstm", {"policy.selector": "gp-progress", "gp.kappa": 9}, "--selector gp-lcb"),
        ("adapt", {"predictor.updates": 9}, "--method al-epi"),
        ("blind", {"probe.action_high": 1}, "--method adapt"),
        ("adapt", {"probe.reset": False, "probe.action_high": 1}, "no probe"),
        ("osi", {"encoder.size": 3}, "rma"),
        ("posec", {"policy.episodes": 2}, "posec does not read it"),
        ("blind", {"learner.cg_steps": 3}, "learner.algorithm=trpo"),
        ("blind", {"learner.algorithm": "trpo", "learner.clip": 0.1}, "learner.algorithm=ppo"),
    ],
)
def test_unused_setting_is_rejected(method, overrides, advice):
    with pytest.raises(feeler.InputError, match=f"has no effect.*{advice}"):
        check_settings_used(overrides, method, create_default_settings().apply_overrides(overrides))


def test_train_rejects_unused_setting_before_writing(tmp_path):
    with pytest.raises(feeler.InputError, match="has no effect"):
        feeler.train("pendulum", method="lstm", settings={"gp.kappa": 9}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_every_setting_is_read_by_some_run():
    defaults = create_default_settings()
    variants = [{"policy.selector": name} for name in SELECTORS] + [{"learner.algorithm": "trpo"}]
    used_names = set()
    for variant in variants:
        for method in METHODS:
            used_names |= list_used_settings(method, defaults.apply_overrides(variant))
    assert set(defaults) == used_names


def test_posec_paper_config_has_only_used_settings():
    overrides = read_overrides(Path(__file__).parents[1] / "configs/posec-paper.toml", None, {})
    check_settings_used(overrides, "posec", create_default_settings().apply_overrides(overrides))
    assert overrides
