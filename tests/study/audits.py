"""Audits each setting's warm start with its arms, the other methods and the remedies that were tried for InfoPO."""

import json

from study.settings import ARMS, SETTINGS, TUNING_SEED, measured
from support.commands import here

GROUPS, FORKS = 24, 3
REMEDIES = {
    "infopo_by_turn": ["credit.method=infopo", "credit.infopo.baseline=turn"],
    "infopo_last_zero": ["credit.method=infopo", "credit.infopo.last_turn=zero"],
}
TRAINED_ONLY = ("self_guide", "cvt")
"""These are not audited, since each would need separate episodes and forks."""


def audit(folder, name):
    """Returns the audit's row for each of a setting's methods, and caches the result in `folder`."""
    setting = SETTINGS[name]
    out = folder / "audits" / name
    if (kept := out.with_suffix(".json")).exists():
        return json.loads(kept.read_text())
    rows = {arm: ARMS[arm] for arm in setting.arms if arm not in TRAINED_ONLY}
    rows |= REMEDIES if "infopo_priced" in setting.arms else {}
    rows |= {method: measured(method) for method in setting.audited}
    common = [*setting.common(folder / "starts"), f"seed={TUNING_SEED}"]
    scores = {}
    for label, keys in rows.items():
        method = keys[0].partition("=")[2]
        groups = GROUPS * (4 if name == "hard" else 1)  # Its episodes are short, and few are worth anything.
        flags = ["--methods", method, "--groups", groups, "--forks", FORKS, "--out", out, "--debug", "--json"]
        result = here("audit", setting.recipe, *common, *keys, *flags).json()
        scores[label] = result["methods"].pop(method)
        scores = scores | {control: row for control, row in result["methods"].items() if control not in scores}
    kept.write_text(json.dumps(scores))
    return scores
