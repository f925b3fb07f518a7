"""An episode that a reply breaks is scored as a loss, and every reported success counts all episodes."""

import asyncio
import json
import re
import sys
from pathlib import Path

import aiohttp
import httpx
import pytest

from counterturn.actors.rollout.episode import play_episode
from counterturn.actors.rollout.forfeits import lower_forfeits
from counterturn.actors.rollout.ranking import rank_episodes
from counterturn.actors.rollout.stats import RolloutStats
from counterturn.actors.rpc.actor import ActorDied
from counterturn.actors.rpc.callers import call_directly
from counterturn.actors.sandbox.actor import Sandbox, SandboxOptions
from counterturn.actors.sandbox.env_instance import EpisodeContext
from counterturn.cluster.evaluation.held_out import evaluation_line, summarize
from counterturn.cluster.experiments.load_runs import read_history
from counterturn.cluster.rollout.failure_causes import Forfeits
from counterturn.cluster.store.checkpoints import best_step
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.viewer.listing import Filter, page
from counterturn.envs import Episode, Group, RunError, Turn
from counterturn.envs.core.faults import is_infrastructure
from counterturn.envs.data.store import read_episodes
from counterturn.envs.hosting.plugins import Plugin
from counterturn.envs.hosting.tracebacks import cause_of, kind_of

from support import crashes
from support.commands import groups, metrics, train

CRASHES = Path(crashes.__file__)


def play(*scripts, kind="Obedient", python="", deadline=300, **keys):
    """Plays a group in a real sandbox, with one episode for each script of replies that commas separate."""

    async def run():
        await (sandbox := Sandbox()).start(SandboxOptions({"": Plugin(f"{CRASHES}:{kind}", keys, python)}, deadline))

        def ask(call):
            return call_directly(sandbox.run, call)

        def player_of(script):
            async def player(episode):
                return Turn(message={"role": "assistant", "content": script.split(",")[len(episode.turns)]})

            return player

        episodes = [await play_episode("", 0, 0, EpisodeContext(), player_of(own), ask, 9) for own in scripts]
        if kind == "Judged":
            await rank_episodes("", 0, 0, EpisodeContext(), ask, episodes)
        await sandbox.close()
        return episodes

    lower_forfeits(episodes := asyncio.run(run()))
    return episodes


def tally_of(episodes, part="", size=1):
    total = RolloutStats()
    for start in range(0, len(episodes), size):
        total += RolloutStats.of(Group(episodes=episodes[start : start + size], id=start, task=start)).of_part(part)
    return total


FORFEITS = {
    "crash": "KeyError: 'tool'",
    "stop": "StopIteration",
    "exit": "SystemExit",
    "generator": "GeneratorExit",
    "cancel": "CancelledError",
    "timeout": "the query took too long",
    "surrogate": r"half of \ud83d",
    "verbose": "ValueError: xxx",
    "unusable": "llm.user said nothing.",
    "rejected": "HTTP Error 400",
    "flood": "larger than 16,777,216 characters",
}
OUTAGES = {"down": "refused", "limited": "HTTP Error 429", "helper": "llm.user is down", "marked": "database is down"}


@pytest.mark.parametrize(
    ("kind", "python"), [("Obedient", ""), ("AsyncObedient", ""), ("Obedient", sys.executable)], ids=repr
)
def test_what_a_reply_causes_gets_the_lowest_reward_and_an_outage_is_left_out(kind, python):
    *episodes, last = play(*FORFEITS, *OUTAGES, "win", kind=kind, python=python, lowest=-2)
    for episode, (reply, words) in zip(episodes, (FORFEITS | OUTAGES).items(), strict=True):
        assert (episode.end, episode.reward) == (("forfeited", -2) if reply in FORFEITS else ("failed", 0)), reply
        assert words in episode.cause
        assert len(episode.cause.encode()) < 21_000
    assert 'crashes.py", line' in episodes[0].cause
    assert (last.end, last.reward) == ("finished", 1)


def test_a_process_that_exits_forfeits_and_one_that_is_killed_fails():
    assert [own.end for own in play("die", "kill", python=sys.executable)] == ["forfeited", "failed"]


def test_a_step_that_never_returns_is_forfeited():
    (episode,) = play("hang", kind="AsyncObedient", deadline=0.3, lowest=-1)
    assert (episode.end, episode.reward) == ("forfeited", -1)
    assert "rollout.step_deadline" in episode.cause


def test_a_failed_reset_is_not_the_policys_fault():
    assert play("win", kind="Unready")[0].end == "failed"


@pytest.mark.parametrize(
    ("scripts", "keys", "rewards"),
    [
        (["win", "lose", "crash"], {}, [1, 0, 0]),
        (["win", "resign"], {"lowest": -3}, [1, -3]),
        (["on,on,lose", "crash", "on,crash", "resign"], {"cost": 1}, [-3, -3, -3, -3]),
        (["lose", "on,on,on,crash"], {"cost": 1}, [-1, -3]),
        (["on,on,win", "crash"], {"cost": 1}, [-2, -4]),
        (["win", "crash"], {"cost": 1}, [0, -1]),
        (["on,on,marked", "lose", "crash"], {"cost": 1}, [-2, -1, -1]),
    ],
)
def test_a_forfeit_never_beats_a_loss_or_ties_with_a_win(scripts, keys, rewards):
    episodes = play(*scripts, **keys)
    assert [own.reward for own in episodes] == rewards
    assert [own.success for own in episodes] == [own.endswith("win") for own in scripts]


def test_only_the_episode_that_breaks_the_judge_is_forfeited_and_the_others_are_ranked_together():
    episodes = play("lose", "judge unusable,lose", "lose", "crash", "lose", kind="Judged")
    assert [own.end for own in episodes] == ["finished", "forfeited", "finished", "forfeited", "finished"]
    assert [own.reward for own in episodes] == [2, 0, 2, 0, 2]
    assert [own.end for own in play("lose", "judge helper,lose", kind="Judged")] == ["failed", "failed"]


@pytest.mark.parametrize(("trouble", "reward"), [("crash", 0.5), ("marked", 1)])
def test_four_wins_and_four_broken_episodes_are_a_success_of_one_half(trouble, reward):
    total = tally_of(play(*["win", trouble] * 4), "part", size=2)
    result, line = summarize(total, 2), evaluation_line(total, 2)
    assert (result["success"], result["part/success"], line["eval_success"]) == (0.5, 0.5, 0.5)
    assert (result["pass^2"], result["pass@2"], result["reward"]) == (0, 1, reward)
    assert sum(result["intervals"]["success"]) / 2 == pytest.approx(0.5)
    assert result["failed"] + result["forfeited"] == 4


def test_an_evaluation_gives_a_forfeit_the_worst_reward_of_its_own_environment():
    total = tally_of([*play("on,on,lose", cost=1), *play("crash", cost=1)], "costly")
    total += tally_of([*play("win"), *play("crash")], "free")
    line = evaluation_line(total, 1)
    assert (line["eval_costly/reward"], line["eval_free/reward"], line["eval_reward"]) == (-3, 0.5, -1.25)


def test_the_best_checkpoint_counts_failed_episodes_once():
    def line(step, success, failed, **more):
        counts = {"eval_episodes": 10, "eval_failed_episodes": failed}
        return {"step": step, "eval_success": success, "eval_reward": 0} | counts | more

    stored, plain = line(1, 0.8, 5), line(2, 0.45, 0, eval_forfeited_episodes=0)
    assert best_step([1, 2], [stored, plain]) == 2
    assert best_step([2, 3], [plain, line(3, 0.5, 5, eval_forfeited_episodes=0)]) == 3


def test_each_kind_of_cause_is_counted_and_its_traceback_shown_once(capsys):
    forfeits, total = Forfeits(0.9, set()), tally_of(play("crash", "crash", "stop", "win"))
    forfeits.review(total)
    first = capsys.readouterr().err
    assert "3 of 4 episodes were forfeited" in first
    assert first.index("2 × Traceback") < first.index("KeyError") < first.index("1 × Traceback")
    forfeits.review(total)
    again = capsys.readouterr().err
    assert "2 × KeyError: 'tool'" in again
    assert "Traceback" not in again


def test_one_exception_in_nearly_all_recent_episodes_stops_the_run_and_an_unlucky_batch_does_not():
    win, crash, stop = play("win", "crash", "stop")
    forfeits = Forfeits(0.9, set())
    for batch in [[crash, stop] * 32, [win, crash] * 32, *[[crash] * 8] * 6]:
        forfeits.review(tally_of(batch))
    with pytest.raises(RunError, match=r"(?s)64 of 64 episodes.*KeyError"):
        forfeits.review(tally_of([crash] * 16))


def test_a_broken_part_of_a_mixture_stops_the_run():
    win, crash = play("win", "crash")
    total = tally_of([win] * 48, "good")
    total += tally_of([crash] * 16, "bad")
    with pytest.raises(RunError, match="16 of 16 episodes of the part bad"):
        Forfeits(0.9, set()).review(total)


def test_a_run_reports_success_over_every_episode(tmp_path):
    keys = [f"env.name={CRASHES}:Halves", "steps=1", "rollout.groups=4", "rollout.group_size=2"]
    summary = train(tmp_path, *keys).json()
    line = metrics(tmp_path)[1]
    assert (line["success"], line["eval_success"], summary["eval_success"]) == (0.5, 0.5, 0.5)
    assert line["reward"] == pytest.approx(2 / 3)
    assert (line["failed_episodes"], line["forfeited_episodes"], summary["forfeited_episodes"]) == (2, 2, 2)
    assert read_history(tmp_path, "eval_success").values.tolist() == [0.5, 0.5]
    listed = page(RunFolder(tmp_path), Filter(outcome="forfeited"))["rows"]
    assert [(row["end"], row["reward"]) for row in listed] == [("forfeited", 0)] * 2


@pytest.mark.slow
def test_forfeits_and_their_branches_are_trained_below_losses_and_odd_values_are_stored(tmp_path):
    keys = [f"env.name={CRASHES}:Moody", "steps=1", "eval.every=0", "rollout.groups=2", "rollout.group_size=6"]
    result = train(tmp_path / "fork", *keys, "credit.method=fork")
    assert "branches were forfeited" in result.err, result.err
    for group in groups(tmp_path / "fork"):
        played = [own for episode in group.episodes for own in (episode, *episode.branches)]
        assert {(own.end, own.reward) for own in played} == {("finished", -2), ("forfeited", -2)}

    train(tmp_path / "short", *keys, "credit.method=length_penalty").json()
    ((group, credits), _) = read_episodes(*RunFolder(tmp_path / "short").episode_files())
    advantages = {"finished": [], "forfeited": []}
    for episode, credit in zip(group.episodes, credits, strict=True):
        advantages[episode.end].append(credit[-1]["advantage"])
    assert max(advantages["forfeited"]) <= min(advantages["finished"])
    turn = next(own for own in group.episodes if own.end == "finished").turns[0]
    assert json.dumps(turn.info) == f'{{"id": {2**80}, "gap": NaN}}'
    assert turn.observation[0]["content"] == "Go on \ufffd"


def test_a_bug_that_ends_every_episode_stops_the_run_with_its_traceback(tmp_path):
    result = train(tmp_path, f"env.name={CRASHES}:Moody", "env.always=true", "eval.every=0")
    assert result.code == 1
    assert "12 of 12 episodes ended in the same exception" in result.err
    advice = "rollout.max_forfeited_share=1"
    assert result.err.index('crashes.py", line') < result.err.index(advice)
    again = train(tmp_path, f"env.name={CRASHES}:Moody", "env.always=true", "eval.every=0", "steps=1", advice)
    assert again.json()["forfeited_episodes"] == 12


def test_a_reply_that_kills_its_sandbox_is_forfeited_and_its_task_is_kept(tmp_path, monkeypatch):
    """The sandbox is this process, so its deaths are simulated. Those of the episodes' own processes are real."""
    run = Sandbox.run

    async def dying(self, calls):
        shared = any(call.context and not call.context.isolated for call in calls)
        return [ActorDied()] * len(calls) if shared else await run(self, calls)

    monkeypatch.setattr(Sandbox, "run", dying)
    keys = [f"env.name={CRASHES}:Fragile", "steps=1", "eval.every=0", "rollout.groups=1", "rollout.group_size=3"]
    result = train(tmp_path / "run", *keys, f"env.deadly={tmp_path}/deadly").json()
    assert (result["set_aside"], result["failed_episodes"]) == ({}, 0)
    (group,) = groups(tmp_path / "run")
    assert {(own.end, own.reward) for own in group.episodes} == {("finished", 1), ("forfeited", 0)}


def test_an_outage_of_an_api_that_the_environment_calls_itself_is_no_forfeit():
    openai, request = pytest.importorskip("openai"), httpx.Request("POST", "http://127.0.0.1")

    def refusal(kind, status):
        return kind("", response=httpx.Response(status, request=request), body=None)

    outages = [refusal(openai.InternalServerError, 500), refusal(openai.AuthenticationError, 401)]
    outages += [openai.APITimeoutError(request), httpx.ConnectTimeout(""), aiohttp.ServerDisconnectedError()]
    tool = httpx.HTTPStatusError("", request=request, response=httpx.Response(500))
    assert all(map(is_infrastructure, outages))
    assert not any(map(is_infrastructure, [refusal(openai.BadRequestError, 400), httpx.ReadTimeout(""), tool]))


def test_the_kind_of_a_grouped_exception_is_its_line_and_type_whatever_its_message():
    def kind(message):
        with pytest.raises(ValueError) as caught:
            crashes.throw(ValueError(message))
        return kind_of(cause_of(ExceptionGroup("tools", [caught.value])))

    assert kind(json.dumps(dict.fromkeys(range(99)), indent=2)) == kind("Bad call:\nsearch")
    assert re.fullmatch(r'".*crashes.py", line \d+ ValueError', kind(""))


def test_an_observation_that_cannot_be_rendered_ends_its_episode_and_not_the_run(tmp_path):
    keys = [f"env.name={CRASHES}:Unprintable", "steps=1", "eval.every=0", "rollout.groups=2", "rollout.group_size=2"]
    result = train(tmp_path, *keys)
    assert result.json()["forfeited_episodes"] == 2
    assert "could not be rendered" in result.err


def test_a_group_with_a_lone_surrogate_in_a_reply_can_be_packed():
    group = Group(episodes=[Episode(prompt=[], turns=[Turn(message={"content": "\ud83d"}, info={"id": -(2**80)})])])
    (turn,) = Group.unpack(group.pack()).episodes[0].turns
    assert (turn.message, turn.info) == ({"content": "?"}, {"id": -(2**80)})
