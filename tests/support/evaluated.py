"""Run folders with evaluations that are written by hand."""

from statistics import fmean

from counterturn.cluster.evaluation.keeping import keeping
from counterturn.envs import Group

from support.viewing import episode, new_run, turn


def add_evaluation(run, step, *groups, **line):
    """Each group is a list of episodes. The group at position n has task 10 + n."""
    with keeping(run, step) as keep:
        for number, episodes in enumerate(groups):
            part = run.recipe()["env"].get("parts") and ["maze", "quiz"][number % 2]
            keep(Group(episodes=episodes, id=number, task=10 + number, seed=2**60 + number, part=part or "").pack())
    played = [own for episodes in groups for own in episodes]
    scores = {"eval_success": fmean(own.success for own in played), "eval_episodes": len(played)}
    run.record({"step": step} | scores | line)


def game(guess, success=False, reward=None, task="a cat", **fields):
    turns = (turn("Is it alive?", "Yes."), turn(f"I think it is {guess}, then."))
    reward = float(success) if reward is None else reward
    return episode(*turns, prompt=f"Play a game.\nHint: {task}", success=success, reward=reward, **fields)


def evaluated_run(path):
    """From step 0 to step 4, task 10 is won, 11 is lost, 12 gains reward, 13 stays and 14 meets a fault."""
    run = new_run(path, parts=("maze", "quiz"))
    same = [game("a fox", True, task="a fox")]
    first = ([game("a dog")], [game("an owl", True, task="an owl")], [game("a bee", reward=0.25)], same, [game("no")])
    add_evaluation(run, 0, *first)
    add_evaluation(run, 2, *first)
    broken = episode(end="failed", cause="The sandbox died")
    add_evaluation(
        run, 4, [game("a cat", True)], [game("a bat", task="an owl")], [game("a fly", reward=0.5)], same, [broken]
    )
    return run
