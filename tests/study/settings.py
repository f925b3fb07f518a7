"""Defines the study's settings, and the arms (a credit method with its keys) that are compared in each."""

from dataclasses import dataclass

TUNING_SEED = 100
"""Every arm tries every rate of its setting on this seed, which no reported success comes from."""
SEEDS = (1, 2, 3)
BASELINE = "grpo"

PRICED = ["credit.method=infopo", "credit.infopo.price=0.5", "credit.infopo.beta=1"]
GUIDANCE = {"cue": "Progress?", "then": "Act."}
"""Self-Guide's prompts, kept short since the starter policy's tokenizer spells out every unknown word."""
CVT = ["credit.cvt.nli=", "credit.cvt.pccc.outcome_model=", "credit.cvt.pccc.selection_model="]
FORMS = {
    "gigpo": ["standardize=outcome"],
    "igpo": ["form=joint"],
    "self_guide": ["bounded=false"],
    "ica": ["keep=0.1", "skip_common=false", "idle_relief=true"],
    "cvt": ["pccc.thin=true", "rewards.scale=1", "detector.speech=true"],
}
"""The forms that docs/results/study.md has figures of, which are not the defaults."""


def measured(method):
    """Returns the keys that choose a method in the form that the study measures."""
    return [f"credit.method={method}", *(f"credit.{method}.{key}" for key in FORMS.get(method, ()))]


ARMS = {
    "grpo": ["credit.method=grpo"],
    "infopo": ["credit.method=infopo"],
    "infopo_priced": PRICED,
    "gigpo": measured("gigpo"),
    "self_guide": [*measured("self_guide"), *(f"credit.self_guide.{key}={text}" for key, text in GUIDANCE.items())],
    "ica": measured("ica"),
    "cvt": [*measured("cvt"), *CVT],
}


@dataclass(frozen=True)
class Setting:
    """A task with its warm start, and the arms that are trained and audited on it."""

    recipe: str
    start: str
    """The name of its warm start."""
    keys: tuple[str, ...]
    arms: tuple[str, ...]
    audited: tuple[str, ...]
    """The methods that are audited in addition to the arms."""
    rates: tuple[float, ...] = (3e-4, 6e-4)

    def common(self, starts):
        """Returns the overrides that all of the setting's runs share."""
        return [f"model.path={starts / self.start / 'model'}", "eval.episodes=200", "checkpoint.every=0", *self.keys]


SETTINGS = {
    "akinator": Setting(
        "akinator",
        "guided",
        ("env.question_cost=0.02", "steps=20", "rollout.groups=8", "rollout.group_size=8", "eval.every=5"),
        ("grpo", "infopo", "infopo_priced", "gigpo", "self_guide"),
        ("dr_grpo", "rloo", "igpo", "fork"),
        (1.5e-4, 3e-4, 6e-4),
    ),
    "hard": Setting(
        "akinator",
        "hasty",
        ("env.lucky_guesses=false", "steps=24", "rollout.groups=16", "rollout.group_size=4", "eval.every=4"),
        ("grpo", "infopo", "infopo_priced"),
        ("gigpo", "igpo"),
    ),
    "longqa": Setting(
        "longqa",
        "reader",
        ("steps=12", "rollout.groups=8", "rollout.group_size=8", "eval.every=4"),
        ("grpo", "ica", "cvt"),
        ("gigpo", "infopo", "igpo"),
    ),
}
