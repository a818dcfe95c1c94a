"""The starting point of the selectors that expand their distribution."""

import numpy as np

from feeler.families.family import Family


def compute_nominal_point(family: Family) -> np.ndarray:
    """Return the point of the unit cube that is nearest to the nominal task of `family`."""
    return family.parameter_space.to_unit_cube(family.get_single_task_space({}).low).clip(0, 1)
