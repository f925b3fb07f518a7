"""Rolls out the arms of the turns that were drawn, and writes their mean outcomes into the turns' scores."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from counterturn.credit.core.branch import Branch
from counterturn.credit.core.examiner import Examiner
from counterturn.credit.methods.cvt.interventions import KEPT
from counterturn.credit.methods.cvt.outcome import report_calibration
from counterturn.envs.core.episode import Episode, Group

Place = tuple[int, int]
"""The index of an episode, and of one of its turns."""
Arms = dict[Place, list[Branch]]
Judge = Callable[[Group], list[float]]
"""A function that returns the outcome of each episode."""


async def replay(group: Group, examiner: Examiner, drawn: Arms, judge: Judge, *, times: int, paired: bool) -> None:
    """Rolls out each drawn arm `times` times, and writes its mean outcome into the turn's score `y_ARM`.

    A turn gets none if every replay of one of its arms failed.
    """
    asked = [
        (place, replace(branch, seed=number * times + again))
        for number, (place, arms) in enumerate(drawn.items())
        for again in range(times)
        for branch in arms
    ]
    outcomes: dict[Place, dict[str, list[float]]] = {place: defaultdict(list) for place in drawn}
    played = [
        _from_its_start(group.episodes[branch.episode], branch, rollout)
        for (_, branch), rollout in zip(asked, await examiner.play([request for _, request in asked]), strict=True)
    ]
    # Under another id, a noisy detector does not repeat the mistakes that it made in the group.
    found = judge(replace(group, episodes=played, id=-1 - group.id))
    for (place, branch), rollout, outcome in zip(asked, played, found, strict=True):
        outcomes[place][branch.label] += [outcome] * (rollout.end != "failed")
    whole = {place: arms for place, arms in outcomes.items() if all(arms.values())}
    calibration = []
    for (index, number), arms in whole.items():
        scores = group.episodes[index].turns[number].scores
        means = ({KEPT: scores["y"]} if paired else {}) | {arm: fmean(values) for arm, values in arms.items()}
        scores |= {f"y_{arm}": mean for arm, mean in means.items()}
        calibration += [(scores[f"m_{arm}"], mean) for arm, mean in means.items()]
    report_calibration(examiner, calibration)
    if len(whole) < len(drawn):
        _note_survival(group.episodes, len(whole) / len(drawn))


def _from_its_start(episode: Episode, branch: Branch, played: Episode) -> Episode:
    """Returns a branch as a whole episode, with the prompt and the turns that came before it."""
    return replace(played, prompt=episode.prompt, turns=episode.turns[: branch.turn] + played.turns)


def _note_survival(episodes: Sequence[Episode], share: float) -> None:
    """Writes the share of the drawn turns whose replays did not fail.

    Where every replay failed, nothing is left to correct the outcome model with, so no turn keeps an estimate.
    """
    for scores in (turn.scores for episode in episodes for turn in episode.turns if "q" in turn.scores):
        if share:
            scores["survival"] = share
        else:
            del scores["q"]
