"""Measures how often `compare` reports a difference where there is none, and how often it finds a real one."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.made_up_runs import alarms

SEEDS, STUDIES = (2, 3, 5, 10), 20_000
CASES = {
    "2 groups": {},
    "2 groups, skewed": {"skewed": True},
    "2 groups, shared seed effect": {"shared": 2},
    "4 groups": {"groups": 4},
    "4 groups, skewed, shared seed effect": {"groups": 4, "skewed": True, "shared": 2},
    "3 strata": {"strata": 3, "shared": 2},
    "unpaired": {"paired": False},
    "unpaired, skewed": {"paired": False, "skewed": True},
    "power at 2 deviations": {"effect": 2},
    "power at 4 deviations": {"effect": 4},
}


def percentile_alarms(seeds, studies):
    """Returns the false-alarm rate of a plain percentile bootstrap, for contrast."""
    rng = np.random.default_rng(1)
    values, weights = (
        rng.normal(size=(2, seeds, studies)),
        rng.multinomial(seeds, [1 / seeds] * seeds, (2, 2000)) / seeds,
    )
    low, high = np.quantile(weights[0] @ values[0] - weights[1] @ values[1], (0.025, 0.975), axis=0)
    return float(np.mean((low > 0) | (high < 0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    studies = 10 if parser.parse_args().toy else STUDIES
    shares = {name: {n: alarms(n, studies=studies, **case) for n in SEEDS} for name, case in CASES.items()}
    shares["percentile bootstrap, 2 groups"] = {n: percentile_alarms(n, studies // 5) for n in SEEDS}
    for name, row in shares.items():
        print(f"{name:<38}", *(f"{share:7.1%}" for share in row.values()))
    print(json.dumps(shares))
