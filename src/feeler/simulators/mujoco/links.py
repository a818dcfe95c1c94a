"""The definition of `body.NAME.length`: the two ends of a link, and the elements that follow its length."""

from typing import NamedTuple

import mujoco
import numpy as np

from feeler.simulators.builtin.arm_models import GEOM_MEASURED_LINKS
from feeler.simulators.mujoco.geometry import BOX, CAPSULE, CYLINDER, compute_rotation_matrix

_LENGTH_AXES = {CAPSULE: {1: 2}, CYLINDER: {1: 2}, BOX: {0: 0, 1: 1, 2: 2}}
"""For each geom type, the `geom_size` indices that are half-lengths, and their axes in the geom frame."""
_POSITION_TOLERANCE = 1e-4
"""The distance in meters below which two points coincide."""
_END_TOLERANCE = 0.1
"""The fraction of its length by which geoms may extend past the end of a link."""
_MIN_ALIGNMENT_COSINE = np.cos(np.radians(45))
"""The minimum cosine between a link and a geom that stretches with it."""
_BRANCH_COSINE = np.cos(np.radians(15))
"""The cosine between the directions to two points below which they are on different branches."""


class UndefinedLengthError(ValueError):
    """A body has no unambiguous length. The message gives the cause and a fix."""


class Segment(NamedTuple):
    """One axis of a capsule, cylinder or box, in the body frame."""

    geom: int
    size_index: int
    center: np.ndarray
    direction: np.ndarray
    half_length: float

    @property
    def endpoints(self) -> np.ndarray:
        return self.center + np.outer([-1, 1], self.half_length * self.direction)


class Link(NamedTuple):
    """The line from `root` along the unit vector `axis`, in the body frame. `root` is fixed as `length` changes."""

    length: float
    root: np.ndarray
    axis: np.ndarray
    segments: list[Segment]
    """The geoms that stretch with the link."""
    distal_elements: dict[str, list[int]]
    """The child bodies, other geoms and sites on the far half, by position field. They move with the far end."""

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return the positions of `points` along the link, with 0 at the root and 1 at the far end."""
        return (points - self.root) @ self.axis / self.length


def find_link(model: mujoco.MjModel, body: int) -> Link:
    """Find the link from the joint of `body` to its child or end site, or else along the geom that spans it.

    Args:
        model: The compiled model.
        body: The body's index.

    Returns:
        The link.

    Raises:
        UndefinedLengthError: If the body has no capsule, cylinder or box, or its far end is ambiguous.
    """
    geoms = np.flatnonzero(model.geom_bodyid == body).tolist()
    segments = [segment for geom in geoms for segment in _list_segments(model, geom)]
    if not segments:
        raise UndefinedLengthError("the body has no capsule, cylinder or box to lengthen. Name the body that has it.")
    children = np.flatnonzero(model.body_parentid == body).tolist()
    positions = {
        "body_pos": {child: _get_child_anchor(model, child) for child in children},
        "geom_pos": {geom: model.geom_pos[geom] for geom in geoms},
        "site_pos": {int(site): model.site_pos[site] for site in np.flatnonzero(model.site_bodyid == body)},
    }
    root, tip = _find_ends(model, body, max(segments, key=lambda segment: segment.half_length), positions)
    length = float(np.linalg.norm(tip - root))
    link = Link(length, root, (tip - root) / length, [], {})
    stretched = {segment.geom: segment for segment in _select_stretched_segments(model, link, segments)}
    positions["geom_pos"] = {geom: model.geom_pos[geom] for geom in geoms if geom not in stretched}
    distal_elements = {
        field: [index for index, position in elements.items() if link.project_points(position) > 0.5 + 1e-6]
        for field, elements in positions.items()
    }
    return link._replace(segments=list(stretched.values()), distal_elements=distal_elements)


def _find_ends(
    model: mujoco.MjModel, body: int, longest: Segment, positions: dict[str, dict[int, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the root and the far end of the link."""
    pivot = _get_anchor(model, body, -1)
    anchors = positions["body_pos"]
    children = {
        child: anchor for child, anchor in anchors.items() if np.linalg.norm(anchor - pivot) > _POSITION_TOLERANCE
    }
    labels = {child: f"body {model.body(child).name or child}" for child in children}
    jointed_points = {labels[child]: anchor for child, anchor in children.items() if _has_joint(model, child)}
    points = {labels[child]: anchor for child, anchor in children.items()}
    points |= {f"site {model.site(site).name or site}": point for site, point in positions["site_pos"].items()}
    geom_ends = _orient_segment(longest, pivot, list(anchors.values()))
    advice = f"For the geom alone, vary geom.{model.geom(longest.geom).name or longest.geom}.size.{longest.size_index}."

    model_name = model.names.partition(b"\0")[0].decode()
    if (model_name, model.body(body).name) in GEOM_MEASURED_LINKS:
        return geom_ends
    # A floating base, or a welded body centered on its geom, has no joint to measure from.
    is_centered = np.linalg.norm(longest.center - pivot) < _POSITION_TOLERANCE
    is_unanchored = _is_floating_base(model, body) or (is_centered and not model.body_jntnum[body])
    if is_unanchored and all(_is_at_endpoint(longest, point) for point in jointed_points.values()):
        tip = None
    elif jointed_points:
        tip = _get_common_point(jointed_points, advice)
    else:
        tip = _find_end_marker(model, body, pivot, points, advice)

    if tip is None:
        if not _spans_body(model, body, longest, geom_ends, None if is_unanchored else pivot):
            raise UndefinedLengthError(
                f"the body has no child or site at its far end, and its longest geom ({2 * longest.half_length:g} m) "
                f"does not span it from its joint. Add a <site> at the far end. {advice}"
            )
        return geom_ends
    length = np.linalg.norm(tip - pivot)
    if 2 * longest.half_length > length and abs(longest.direction @ (tip - pivot)) < _MIN_ALIGNMENT_COSINE * length:
        raise UndefinedLengthError(
            f"the length is ambiguous: the child or end site is {length:g} m from the joint, "
            f"but a geom of {2 * longest.half_length:g} m lies in another direction. {advice}"
        )
    return pivot, tip


def _get_common_point(points: dict[str, np.ndarray], advice: str) -> np.ndarray:
    first = next(iter(points.values()))
    if any(np.linalg.norm(point - first) > _POSITION_TOLERANCE for point in points.values()):
        raise UndefinedLengthError(f"the length is ambiguous: the link could end at {' or '.join(points)}. {advice}")
    return first


def _find_end_marker(
    model: mujoco.MjModel, body: int, pivot: np.ndarray, points: dict[str, np.ndarray], advice: str
) -> np.ndarray | None:
    """Return the site or welded child at the far end of the body's geoms, or None if there is none."""
    geom_radius = np.linalg.norm(_list_geom_extremes(model, body) - pivot, axis=1).max()
    distances = {label: float(np.linalg.norm(point - pivot)) for label, point in points.items()}
    length = max(distances.values(), default=0.0)
    if length < _POSITION_TOLERANCE:
        return None
    axis = (points[max(distances, key=distances.__getitem__)] - pivot) / length
    extent = ((_list_geom_extremes(model, body) - pivot) @ axis).max()
    if extent > (1 + _END_TOLERANCE) * length or geom_radius > 2 * length:
        return None

    def is_candidate(label: str) -> bool:
        is_on_other_branch = (points[label] - pivot) @ axis < _BRANCH_COSINE * distances[label]
        return distances[label] > length - _POSITION_TOLERANCE or (is_on_other_branch and distances[label] > length / 2)

    return _get_common_point({label: point for label, point in points.items() if is_candidate(label)}, advice)


def _spans_body(
    model: mujoco.MjModel, body: int, segment: Segment, ends: tuple[np.ndarray, np.ndarray], pivot: np.ndarray | None
) -> bool:
    """Test whether `segment` contains `pivot`, if given, and reaches as far as the body's other geoms."""
    root, tip = ends
    length = 2 * segment.half_length
    axis = (tip - root) / length
    if ((_list_geom_extremes(model, body) - root) @ axis).max() > (1 + _END_TOLERANCE) * length:
        return False
    return pivot is None or bool((root - pivot) @ axis < _END_TOLERANCE * length)


def _select_stretched_segments(model: mujoco.MjModel, link: Link, segments: list[Segment]) -> list[Segment]:
    """Return the segments that lie along the link, in ascending order of their overlap with it."""
    overlaps = []
    for segment in segments:
        fractions = link.project_points(segment.endpoints)
        overlap = np.ptp(fractions.clip(0, 1))
        is_elongated = segment.half_length >= model.geom_size[segment.geom].max() or (
            model.geom_type[segment.geom] == CAPSULE
        )
        is_along_link = overlap >= 0.5 or (is_elongated and overlap > 0.6 * np.ptp(fractions))
        if is_along_link and abs(segment.direction @ link.axis) > _MIN_ALIGNMENT_COSINE:
            overlaps.append((overlap, segment))
    return [segment for _, segment in sorted(overlaps, key=lambda pair: pair[0])]


def _orient_segment(segment: Segment, pivot: np.ndarray, anchors: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the endpoints, nearest to `pivot` first. If they are equally near, nearest to `anchors` last."""
    outward = (segment.center - pivot) @ segment.direction
    if abs(outward) < 1e-6 * segment.half_length:
        outward = sum((anchor - segment.center) @ segment.direction for anchor in anchors)
    start, end = segment.endpoints
    return (end, start) if outward < 0 else (start, end)


def _is_at_endpoint(segment: Segment, point: np.ndarray) -> bool:
    return bool(np.linalg.norm(segment.endpoints - point, axis=1).min() < 2 * _END_TOLERANCE * segment.half_length)


def _list_segments(model: mujoco.MjModel, geom: int) -> list[Segment]:
    axes = compute_rotation_matrix(model.geom_quat[geom])
    return [
        Segment(geom, size_index, model.geom_pos[geom], axes[:, axis], float(model.geom_size[geom, size_index]))
        for size_index, axis in _LENGTH_AXES.get(int(model.geom_type[geom]), {}).items()
    ]


def _list_geom_extremes(model: mujoco.MjModel, body: int) -> np.ndarray:
    """Return the endpoints of the center line of each geom. Both endpoints of a sphere are at its center."""
    extremes = []
    for geom in np.flatnonzero(model.geom_bodyid == body):
        axes = compute_rotation_matrix(model.geom_quat[geom])
        offset, half_sizes = model.geom_aabb[geom].reshape(2, 3)
        center = model.geom_pos[geom] + axes @ offset
        half_line = np.ptp(half_sizes) * axes[:, half_sizes.argmax()]
        extremes += [center - half_line, center + half_line]
    return np.array(extremes)


def _get_anchor(model: mujoco.MjModel, body: int, index: int) -> np.ndarray:
    """Return the position of the body's non-slide joint number `index`, or the origin if it has no such joints."""
    anchors = model.jnt_pos[(model.jnt_bodyid == body) & (model.jnt_type != mujoco.mjtJoint.mjJNT_SLIDE)]
    return anchors[index] if len(anchors) else np.zeros(3)


def _get_child_anchor(model: mujoco.MjModel, child: int) -> np.ndarray:
    return model.body_pos[child] + compute_rotation_matrix(model.body_quat[child]) @ _get_anchor(model, child, 0)


def _has_joint(model: mujoco.MjModel, body: int) -> bool:
    """Test whether `body` or one of its descendants has a joint."""
    children = np.flatnonzero(model.body_parentid == body).tolist()
    return bool(model.body_jntnum[body]) or any(_has_joint(model, child) for child in children)


def _is_floating_base(model: mujoco.MjModel, body: int) -> bool:
    """Test whether the body has a free joint, or its equivalent in a planar model: two slide joints to the world."""
    joint_types = model.jnt_type[model.jnt_bodyid == body]
    planar = model.body_parentid[body] == 0 and (joint_types == mujoco.mjtJoint.mjJNT_SLIDE).sum() >= 2
    return bool(planar or (joint_types == mujoco.mjtJoint.mjJNT_FREE).any())
