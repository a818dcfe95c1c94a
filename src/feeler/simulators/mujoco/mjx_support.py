"""Rejects models that MJX accepts but simulates differently from MuJoCo."""

import contextlib
import copy
import io
from collections.abc import Mapping, Sequence

import jax
import mujoco
import numpy as np
from jaxtyping import Array

from feeler.simulators.mujoco.log import suppressed_log
from feeler.simulators.mujoco.objective_evaluator import STATE_FIELDS
from feeler.simulators.mujoco.parameter_index import ParameterIndex, get_model_field
from feeler.simulators.mujoco.servos import JOINT_TRANSMISSIONS
from feeler.utils.errors import InputError
from feeler.utils.jit import use_float32

with contextlib.redirect_stdout(io.StringIO()):  # it prints that Warp, which Feeler does not use, is missing
    from mujoco import mjx

__all__ = [
    "CPU_BACKEND_ADVICE",
    "convert_model",
    "get_data_field",
    "mjx",
    "require_parity",
    "require_supported_features",
]

type _DataFields = dict[str, np.ndarray]

CPU_BACKEND_ADVICE = "Or omit mujoco.backend."
_IGNORED_FEATURES = {
    "actuator_delay": "an actuator's delay (use the parameter action.delay)",
    "sensor_delay": "a sensor's delay",
    "sensor_interval": "a sensor's interval",
    "actuator_damping": "an actuator's damping (set it on the joint)",
    "actuator_armature": "an actuator's armature (set it on the joint)",
    "actuator_dampingpoly": "an actuator's polynomial damping",
    "dof_dampingpoly": "a joint's polynomial damping",
    "tendon_dampingpoly": "a tendon's polynomial damping",
    "jnt_stiffnesspoly": "a joint's polynomial stiffness",
    "tendon_stiffnesspoly": "a tendon's polynomial stiffness",
    "geom_fluid": 'a geom\'s fluidshape="ellipsoid"',
    "geom_surfacevel": "a geom's surfacevel",
    "geom_adhesion": "a geom's adhesion",
    "pair_adhesion": "a contact pair's adhesion",
    "opt.noslip_iterations": "the option noslip_iterations",
}
"""The MJCF feature that a nonzero value stands for, by model field."""
_STEP_COUNT = 8
_RELATIVE_TOLERANCE = 0.01
_ABSOLUTE_TOLERANCE = 1e-4
_PARITY_COMPILER_OPTIONS = {"xla_backend_optimization_level": 0}
"""The parity check runs only `_STEP_COUNT` steps, so compilation dominates its time."""


def require_supported_features(model: mujoco.MjModel) -> None:
    """Check `model` for the features that MJX is known to ignore or to integrate differently.

    Raises:
        InputError: If `model` uses one of them.
    """
    if features := [feature for field, feature in _IGNORED_FEATURES.items() if get_model_field(model, field).any()]:
        raise InputError(f"MJX ignores {', and '.join(features)}. Remove that from the model. {CPU_BACKEND_ADVICE}")
    if model.opt.integrator != mujoco.mjtIntegrator.mjINT_IMPLICITFAST:
        return
    # MJX applies the implicit damping even while the force is clamped. The parity check may sample no such state.
    for actuator in range(model.nactuator):
        if _depends_on_velocity(model, actuator) and _has_force_limit(model, actuator):
            label = ParameterIndex(model).get_label("actuator", actuator)
            raise InputError(
                f'With integrator="implicitfast", MJX damps the actuator {label} even while its force is at its limit '
                '(forcerange or actuatorfrcrange), and MuJoCo does not. Set integrator="Euler" in <option>, with a '
                f"smaller timestep if necessary, or replace kv with damping on the joint. {CPU_BACKEND_ADVICE}"
            )


def _depends_on_velocity(model: mujoco.MjModel, actuator: int) -> bool:
    has_affine_bias = model.actuator_biastype[actuator] == int(mujoco.mjtBias.mjBIAS_AFFINE)
    has_affine_gain = model.actuator_gaintype[actuator] == int(mujoco.mjtGain.mjGAIN_AFFINE)
    return bool(
        (has_affine_bias and model.actuator_biasprm[actuator, 2])
        or (has_affine_gain and model.actuator_gainprm[actuator, 2])
    )


def _has_force_limit(model: mujoco.MjModel, actuator: int) -> bool:
    """Test whether `actuator` or its transmission has a force limit. A tendon or a site may load any joint."""
    transmission = model.actuator_trntype[actuator]
    target = model.actuator_trnid[actuator, 0]
    if model.actuator_forcelimited[actuator]:
        return True
    if transmission in JOINT_TRANSMISSIONS:
        return bool(model.jnt_actfrclimited[target])
    if transmission == int(mujoco.mjtTrn.mjTRN_TENDON) and model.tendon_actfrclimited[target]:
        return True
    return bool(model.jnt_actfrclimited.any())


def convert_model(model: mujoco.MjModel) -> tuple[mjx.Model, mjx.Data]:
    """Return the MJX model and default data of `model`, in float32.

    Raises:
        InputError: If MJX rejects `model`.
    """
    try:
        with use_float32():
            return mjx.put_model(model, impl="jax"), mjx.make_data(model, impl="jax")
    except NotImplementedError as error:
        raise InputError(f"MJX cannot run this model: {error} Change that. {CPU_BACKEND_ADVICE}") from None


def get_data_field(data: mjx.Data, field: str) -> Array:
    """Return MJX's value of the `MjData` field `field`.

    Raises:
        AttributeError: If MJX has no such field.
    """
    value = (vars(data._impl) | vars(data)).get(field)
    if value is None:
        raise AttributeError(f"MJX has no world.{field}.")
    return value


def require_parity(model: mujoco.MjModel, fields: Sequence[str]) -> None:
    """Compare single steps of MJX and MuJoCo from the same random states.

    Constraints are disabled, because the two are known to differ numerically in their contacts. Euler replaces RK4,
    which evaluates the same forces four times and would multiply the compilation time.

    Args:
        model: The model to simulate.
        fields: The `MjData` fields that the objective reads. Those outside the state are compared too.

    Raises:
        InputError: If the change of `qvel` or `act`, or one of `fields`, differs by more than the tolerance.
    """
    model = copy.copy(model)
    model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT) | int(mujoco.mjtDisableBit.mjDSBL_CONTACT)
    if model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4:
        model.opt.integrator = mujoco.mjtIntegrator.mjINT_EULER
    compared_fields = ["qvel", "act", *(field for field in fields if field not in STATE_FIELDS)]
    states, mujoco_results = _run_mujoco(model, compared_fields)
    mjx_results = _run_mjx(model, states, compared_fields)
    for field in compared_fields:
        expected = np.array([result[field] for result in mujoco_results])
        actual = np.reshape([result[field] for result in mjx_results], expected.shape)
        initial = np.array([state[field] for state in states]) if field in states[0] else 0
        error = np.abs(actual - expected).max(initial=0)
        scale = np.abs(expected - initial).max(initial=0)
        # This is false where MuJoCo itself has diverged, which `check` reports.
        if error > _RELATIVE_TOLERANCE * scale + _ABSOLUTE_TOLERANCE:
            raise InputError(
                f"MJX and MuJoCo disagree on this model: after one step, {field} differs by {error:.3g}, on a scale "
                f"of {scale:.3g}. Remove the feature of the model that MJX does not implement. {CPU_BACKEND_ADVICE}"
            )


def _run_mujoco(model: mujoco.MjModel, fields: Sequence[str]) -> tuple[list[_DataFields], list[_DataFields]]:
    """Return the state before each of `_STEP_COUNT` steps, and `fields` after it."""
    rng = np.random.default_rng(0)
    data = mujoco.MjData(model)
    states = []
    results = []
    for _ in range(_STEP_COUNT):
        data.qpos[:] = model.qpos0
        mujoco.mj_integratePos(model, data.qpos, rng.uniform(-1, 1, model.nv), 0.1)
        data.qvel[:] = rng.uniform(-1, 1, model.nv)
        data.ctrl[:] = rng.uniform(*model.actuator_ctrlrange.T)
        states.append({field: np.array(getattr(data, field)) for field in ("time", "qpos", "qvel", "act", "ctrl")})
        with suppressed_log:
            mujoco.mj_step(model, data)
        results.append({field: np.array(getattr(data, field), float) for field in fields})
    return states, results


def _run_mjx(model: mujoco.MjModel, states: list[_DataFields], fields: Sequence[str]) -> list[_DataFields]:
    """Return `fields` after one step from each of `states`. A loop compiles faster than `jax.vmap`."""
    mjx_model, mjx_data = convert_model(model)

    def compute_step(state: Mapping[str, Array]) -> dict[str, Array]:
        data = mjx.step(mjx_model, mjx_data.replace(**state))
        return {field: get_data_field(data, field) for field in fields}

    compiled_step = jax.jit(compute_step, compiler_options=_PARITY_COMPILER_OPTIONS)
    # The default precision of a matrix product on a GPU is too low for the tolerance.
    with use_float32(), jax.default_matmul_precision("highest"):
        return [jax.device_get(compiled_step(state)) for state in states]
