"""Defines the study's tasks, and the arms (a credit method with its keys) that are compared on each."""

from dataclasses import dataclass

from study.starts import GUIDANCE

TUNING_SEEDS = (100, 101)
"""Every arm tries every rate of its task on these seeds, which no reported figure comes from."""
SEEDS = (1, 2, 3, 4, 5)
BASELINE = "grpo"
RECOMMENDED = "belief_2"


def method(name, *keys):
    """Returns the overrides that choose a method, with these keys of its own."""
    return [f"credit.method={name}", *(f"credit.{name}.{key}" for key in keys)]


GUIDED = [f"{key}={text}" for key, text in GUIDANCE.items()]
ARMS = {
    "grpo": method("grpo"),
    "belief_2": method("belief", "weight=2", "given=Answer:"),
    "belief": method("belief"),
    "belief_paper": method("belief", "form=paper", "given=Answer:"),
    "gigpo_td": method("gigpo", "form=td"),
    "gigpo": method("gigpo", "form=paper"),
    "igpo": method("igpo", "form=separate"),
    "infopo": method("infopo", "placeholder=unknown", "pad_placeholder=true", "spread=true"),
    # Two roots with three forks each are as many leaves as GRPO has episodes.
    "tree": [*method("tree", "forks=3"), "rollout.group_size=2"],
    "gae": method("gae", "warmup=4"),
    "ragen": method("ragen"),
    "observation": [*method("grpo"), "loss.observation=0.1"],
    "distill": method("distill"),
    "self_guide": method("self_guide", *GUIDED, "bounded=false"),
    "guidance_alone": method("self_guide", *GUIDED, "reward=0"),
    "ica": [
        *method("ica", "keep=0.1", "skip_common=false", "idle_relief=true"),
        *("loss.name=gspo", "loss.ratio=turn", "loss.tool_weight=0.5", "loss.answer_weight=0.5"),
    ],
    "cvt": [*method("cvt", "nli=", "pccc.outcome_model=", "pccc.selection_model="), "loss.name=top_m"],
}
NOT_AUDITED = ("tree", "gae", "observation", "self_guide", "guidance_alone", "cvt")
"""These need forks of their own, a trained head or a second loss."""


@dataclass(frozen=True)
class Task:
    """A recipe with the arms that are trained on it, and the learning rates that all of them try."""

    recipe: str
    arms: tuple[str, ...]
    rates: tuple[float, ...]
    baseline_rates: tuple[float, ...]
    """GRPO tries these rates as well, so that no arm wins by where the others happen to lie."""
    baseline_seeds: tuple[int, ...] = ()
    """GRPO is tuned on these seeds as well, where two cannot tell its rates apart."""
    screened: tuple[str, ...] = ()
    """The arms that are only audited."""
    keys: tuple[str, ...] = ()
    start: str = ""
    """The function in `starts.py` that builds its warm start, unless the recipe has a built-in one."""

    def common(self, folder):
        """Returns the overrides that all of the task's runs share."""
        start = [f"model.path={folder / 'starts' / self.start / 'model'}"] if self.start else []
        return [*start, "checkpoint.every=0", *self.keys]


TASKS = {
    "twenty-questions": Task(
        "twenty-questions-grpo",
        ("grpo", "belief_2", "belief", "belief_paper", "infopo", "igpo", "tree", "gae"),
        rates=(5e-4, 1e-3, 2e-3),
        baseline_rates=(7e-4, 1.4e-3),
        baseline_seeds=(102, 103),
        screened=("gigpo", "gigpo_td", "distill"),
    ),
    "returns": Task(
        "returns",
        ("grpo", "gigpo_td", "gigpo", "ragen", "observation", "self_guide", "guidance_alone"),
        rates=(1e-3, 2e-3, 4e-3),
        baseline_rates=(7e-4, 1.4e-3),
        screened=("infopo", "distill"),
    ),
    "longqa": Task(
        "longqa",
        ("grpo", "gigpo_td", "ica", "cvt"),
        rates=(2.5e-4, 5e-4, 1e-3),
        baseline_rates=(2e-3,),
        screened=("gigpo", "infopo"),
        keys=(
            *("env.hops=3", "steps=16", "rollout.groups=6", "rollout.group_size=8"),
            *("learner.warmup=2", "learner.schedule=linear", "eval.every=4", "eval.episodes=192"),
        ),
        start="longqa",
    ),
}
