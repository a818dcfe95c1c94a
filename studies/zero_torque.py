"""Evaluate zero torque on the `test` split of each robot arm family.

python studies/zero_torque.py
"""

import numpy as np

import feeler
from feeler.reports.tables import format_number, print_table

if __name__ == "__main__":
    rows = []
    for family in ("pusher", "striker", "striker-epi", "thrower"):
        metrics = feeler.eval(lambda observation: np.zeros(7), family=family, split="test")["splits"]["test"]
        rows.append([family, format_number(metrics["mean"]), format_number(metrics["measures"]["distance"])])
    print_table(["family", "mean return", "final distance"], rows)
