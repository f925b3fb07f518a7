"""CVT-RL and scorers in whole runs."""

import asyncio
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from counterturn.actors.scorer.actor import ScorerHost
from counterturn.actors.scorer.cross_encoder import CrossEncoder, LearnedCrossEncoder
from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.planning.plan import make_plan
from counterturn.cluster.runtime.clients import RemoteScorer
from counterturn.cluster.runtime.in_process import InProcessHost
from counterturn.cluster.runtime.learner_group import LearnerLost
from counterturn.cluster.runtime.pools import ActorPools
from counterturn.cluster.runtime.runtime import Runtime
from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.training import step_metrics
from counterturn.credit import Scorer
from counterturn.envs.benchmarks.longqa.game import LongQA

from support.commands import GAMES, SMALL, apart, forked, groups, here, metrics, train, untimed, weights
from support.encoders import write_encoder
from support.flat import turn_logprobs
from support.models import plain_model
from support.warm import warm

pytestmark = pytest.mark.slow

LOCKS, ENCODERS = GAMES.with_name("locks.py"), GAMES.with_name("encoders.py")
LOOGLE = Path(__file__).parents[4] / "shared" / "data" / "loogle" / "shortdep_qa.jsonl"
NO_MODELS = ["credit.cvt.nli=", "credit.cvt.pccc.outcome_model=", "credit.cvt.pccc.selection_model="]


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("nli"))


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bare"), labels=())


@pytest.fixture(scope="module")
def lock(tiny):
    return [f"model.path={tiny}", f"env.name={LOCKS}:Replayed", "sampling.max_tokens=3", "eval.every=0"]


@pytest.fixture(scope="module")
def learning(lock, nli, bare):
    pccc = [f"outcome_model={bare}", f"selection_model={nli}", "lr=0.002", "budget=2"]
    keys = ["credit.method=cvt", "credit.cvt.nli=", *(f"credit.cvt.pccc.{own}" for own in pccc)]
    return [*lock, *keys, "steps=3", "checkpoint.every=1", "checkpoint.keep=3", "rollout.frozen_every=2"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, learning):
    train(out := tmp_path_factory.mktemp("whole"), *learning).json()
    return out


def scorers(out, step):
    return {path.name: load_file(path) for path in RunFolder(out).checkpoints.folder(step).glob("scorers/*")}


def scores(groups, key):
    return [
        turn.scores[key] for own in groups for episode in own.episodes for turn in episode.turns if key in turn.scores
    ]


def rewound(out, copy, *lost):
    shutil.copytree(out, copy)
    for folder in (copy / "model", *map(RunFolder(copy).checkpoints.folder, lost)):
        shutil.rmtree(folder)
    return copy


def assert_same_run(one, other, step=3):
    assert untimed(one) == untimed(other) and groups(one) == groups(other)
    assert scorers(one, step).keys() == {"cvt.outcome.safetensors", "cvt.selection.safetensors"}
    torch.testing.assert_close(
        (weights(one), scorers(one, step)), (weights(other), scorers(other, step)), rtol=0, atol=0
    )


def test_the_models_learn_only_from_groups_that_they_have_scored(whole):
    played = groups(whole)
    assert set(scores(played[:3], "m_kept")) == {0.5} and 0.5 not in scores(played[3:], "m_kept")
    line, q = metrics(whole)[-1], scores(played[-3:], "q")
    assert [line[f"credit_q{own}"] for own in ("", "_std", "_min")] == pytest.approx([np.mean(q), np.std(q), min(q)])
    errors = [
        turn.scores[f"m_{arm}"] - turn.scores[f"y_{arm}"]
        for group in played[-3:]
        for episode in group.episodes
        for turn in episode.turns
        for arm in ("kept", "deletion")
        if "y_deletion" in turn.scores
    ]
    assert line["credit_outcome_brier"] == pytest.approx(np.mean(np.square(errors)))
    assert (line["credit_gate_passed"], line["credit_replayed_turns"]) == (36, len(errors) / 2)


def test_the_models_survive_a_resume(tmp_path, whole, learning):
    train(resumed := rewound(whole, tmp_path / "resumed", 2, 3), *learning).json()
    assert_same_run(whole, resumed)


def test_the_models_forget_the_steps_that_are_played_again_after_the_learners_death(tmp_path, whole, learning):
    line, deaths = step_metrics.step_row, [LearnerLost("Gone.")]

    def dying(step, *arguments):
        if step == 2 and deaths:
            raise deaths.pop()
        return line(step, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_metrics, "step_row", dying)
        assert train(tmp_path, *learning).json()["restarts"]["learner"] == 1
    assert_same_run(whole, tmp_path)


def test_the_models_survive_their_actors_death(tmp_path, whole, learning):
    out, command = tmp_path / "run", warm("-m", "support.encoders")
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "RUN": str(out)}
    result = apart("train", "demo", *SMALL, *learning, "--out", out, "--json", command=command, env=env).json()
    assert {pool: count for pool, count in result["restarts"].items() if count} == {"learned_scorers": 1}
    for key in ("m_kept", "q"):
        assert scores(groups(out), key) == pytest.approx(scores(groups(whole), key), abs=1e-4)


def test_an_actor_whose_checkpoint_is_pruned_while_it_starts_takes_the_newer_one(tmp_path, whole, learning):
    plan, runtime = make_plan(load_recipe("demo", learning), training=True), Runtime(InProcessHost(), None, tmp_path)

    async def restart():
        checkpoints = [tmp_path / "pruned"]
        pools, actor = (
            ActorPools(plan, runtime, lambda: checkpoints[-1]),
            RemoteScorer(runtime.host.spawn(ScorerHost, None)),
        )
        starting = asyncio.create_task(pools.scorers["learned_scorers"].start(actor))
        await asyncio.sleep(0)
        checkpoints.append(RunFolder(whole).checkpoints.folder(3))
        await starting
        await actor.save(tmp_path)
        await actor.close()

    asyncio.run(restart())
    saved = {path.name: load_file(path) for path in tmp_path.glob("scorers/*")}
    torch.testing.assert_close(saved, scorers(whole, 3), rtol=0, atol=0)


def test_a_scorers_folder_is_relative_to_its_recipe(tmp_path):
    (tmp_path / "encoder").mkdir()
    keys = ['nli = "encoder"', 'pccc.outcome_model = "on/the-hub"', 'pccc.selection_model = ""']
    (path := tmp_path / "own.toml").write_text("\n".join(["[credit]", 'method = "cvt"', "[credit.cvt]", *keys]))
    found = {name: own.model for name, own in load_recipe(str(path)).credit_pipeline.scorers.items()}
    assert found == {"cvt.nli": str(tmp_path / "encoder"), "cvt.outcome": "on/the-hub"}


def test_credit_of_a_run_is_computed_again_from_its_scores(whole):
    def advantages(*keys):
        return np.array(
            [turn["advantage"] for own in here("credit", whole, *keys, "--json").lines() for turn in own["turns"]]
        )

    effects = [turn["parts"]["pccc"] for own in here("credit", whole, "--json").lines() for turn in own["turns"]]
    difference = advantages("credit.cvt.pccc.weight=2") - advantages("credit.cvt.pccc.weight=0")
    assert difference == pytest.approx(2 * np.array(effects)) and np.ptp(effects) > 1
    assert "paired must be what it was" in here("credit", whole, "credit.cvt.pccc.paired=false").err


def test_the_continuation_ratio_is_the_frozen_policys_over_the_samplers(tmp_path, tiny, lock):
    keys = ["credit.method=cvt,self_guide", "credit.self_guide.cue=Well?", "credit.cvt.pccc.paired=false"]
    keys += ["learner.lr=0.003", "loss.entropy_bonus=0.1", "rollout.groups=1", "credit.cvt.pccc.max_ratio=1.2"]
    train(tmp_path, *lock, *NO_MODELS, *keys).json()
    first, second = groups(tmp_path)
    assert scores([first], "rho") == pytest.approx([1] * 12, abs=1e-4)
    ratios, frozen = [], plain_model(tiny)
    for episode in second.episodes:
        pairs = zip(turn_logprobs(frozen, episode), episode.turns, strict=True)
        logs = [own.sum().item() - sum(turn.logprobs) for own, turn in pairs]
        ratios += [min(1.2, np.exp(sum(logs[number + 1 :]))) for number in range(3)]
    assert scores([second], "rho") == pytest.approx(ratios, rel=1e-3) and np.ptp(ratios) > 0.1
    assert metrics(tmp_path)[-1]["credit_rho_min"] == pytest.approx(min(ratios), rel=1e-3)


def test_at_the_default_budget_a_real_policys_branches_sample_fewer_tokens_than_its_episodes(tmp_path):
    keys = ["model.path=builtin:starter", "eval.every=0", "rollout.groups=8", "steps=1"]
    train(tmp_path, "credit.method=cvt", *NO_MODELS, *keys).json()
    (line,) = metrics(tmp_path)
    assert 0.3 * line["sampled_tokens"] < line["branch_tokens"] <= line["sampled_tokens"]


def test_a_users_method_gets_its_scorers_answers(tmp_path, lock, nli):
    keys = [*lock, f"credit.method={ENCODERS}:Judged", f"credit.judged.model={nli}", "steps=1"]
    assert train(tmp_path / "run", *keys).json()["restarts"].keys() >= {"scorers"}
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(nli), AutoTokenizer.from_pretrained(nli)
    expected = [
        model(**tokenizer("Is it good?", turn.message["content"], split_special_tokens=True, return_tensors="pt"))
        .logits.softmax(-1)[0, 2]
        .item()
        for group in groups(tmp_path / "run")
        for episode in group.episodes
        for turn in episode.turns
    ]
    assert scores(groups(tmp_path / "run"), "judge") == pytest.approx(expected, abs=1e-5) and np.ptp(expected) > 0.01
    assert metrics(tmp_path / "run")[0]["credit_opinion_max"] == pytest.approx(max(expected), abs=1e-5)
    assert "which scorer_models() does not name" in train(tmp_path / "other", *keys, "credit.judged.asks=jury").err


def test_a_scorer_reads_a_pair_once_and_one_that_learns_comes_to_answer_the_mean(nli, bare):
    fixed, pairs = (
        CrossEncoder(Scorer(model=nli, label="entailment"), "cpu"),
        [("cat", "Yes."), ("\ud800", "P1" * 10**6)],
    )
    answers, read = fixed.score(pairs * 2), fixed.tokens
    assert fixed.score(pairs[::-1]) == answers[1:3] and fixed.tokens == read < 2 * 512

    learned = LearnedCrossEncoder(Scorer(model=bare, lr=2e-4, max_lessons=1000), "cpu")
    pairs = [("Is the pet cat?", "Yes."), ("Is the pet cat?", "No information found.")]
    assert learned.score(pairs) == [0.5, 0.5]
    for step in range(4):
        learned.learn([(pairs[0], 1.0), (pairs[1], 0.0)] * 400 + [(pairs[0], 0.0), (pairs[1], 1.0)] * 100, step)
    assert learned.score(pairs) == pytest.approx([0.8, 0.2], abs=0.08)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["credit.cvt.nli={bare}"], "has no class 'entailment'. Its classes are: a, b."),
        (["credit.cvt.pccc.outcome_model=/no/such/folder"], "Cannot load the model /no/such/folder"),
        (["credit.cvt.pccc.interventions=delete"], "credit.cvt.pccc.interventions"),
        (["credit.cvt.pccc.min_q=0"], "min_q and threshold must be above 0"),
        (["credit.cvt.pccc.selection_model={bare}", "credit.cvt.pccc.max_tokens=1"], "max_tokens from 8"),
        (["credit.method=cvt,constraints"], "each cost would be charged twice"),
        ([f"env.name={LOCKS}:Lock"], "needs an environment that can fork"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(lock, bare, keys, message):
    result = here("check", "demo", *lock, "credit.method=cvt", *NO_MODELS, *(own.format(bare=bare) for own in keys))
    assert result.code == 2 and message in " ".join(result.err.split())


def write_reader(folder):
    """A tiny policy that searches, reads, verifies and cites, so that the NLI model has claims to judge."""
    game, draws, lines = LongQA(data=LOOGLE, passage_size=200, results=1), random.Random(0), []
    for task in game.tasks("train"):
        messages, claim = list(game.reset(task, 0).messages), f"{draws.choice(['Spain', 'Peru'])} | P1"
        for action in ["SEARCH born", "READ P1", *[f"VERIFY {claim}"] * draws.randrange(2), f"FINAL {claim}"]:
            messages += [said := {"role": "assistant", "content": action}, *game.step(said).observation]
        lines.append(json.dumps({"messages": messages}))
    (data := folder / "transcripts.jsonl").write_text("\n".join(lines))
    keys = [f"sft.data={data}", "steps=150", "sft.scratch.layers=1", "rollout.groups=2", "rollout.group_size=1"]
    here("sft", "longqa-starter", *keys, "--out", folder / "reader", "--json").json()
    return folder / "reader" / "model"


@pytest.mark.hub
def test_every_part_trains_through_ray_on_a_real_file_and_resumes(tmp_path):
    if not LOOGLE.exists():
        pytest.skip(f"The real file is not at {LOOGLE}")
    small, out = "cross-encoder/ms-marco-MiniLM-L6-v2", tmp_path / "run"
    pccc = [f"outcome_model={small}", f"selection_model={small}", "max_tokens=48", "budget=2"]
    keys = ["longqa", f"model.path={write_reader(tmp_path)}", f"env.data={LOOGLE}", "env.passage_size=200"]
    keys += ["env.results=1", "env.budget=3", "credit.method=cvt", *(f"credit.cvt.pccc.{own}" for own in pccc)]
    keys += ["credit.cvt.nli=cross-encoder/nli-deberta-v3-xsmall"]
    keys += ["loss.name=top_m", "rollout.group_size=3", "eval.every=0", "checkpoint.every=1", "checkpoint.keep=2"]
    forked("train", *keys, "steps=2", "--out", out, "--json").json()

    (first, second), played = metrics(out), groups(out)
    assert all(own["grad_norm"] > 0 and own["credit_belief_kl"] > 0 and own["branches"] for own in (first, second))
    assert first["failed_branches"] == second["failed_branches"] == 0 and second["credit_q_std"] > 0
    assert all(scores(played, f"y_{arm}") for arm in ("kept", "deletion", "paraphrase", "evidence", "perturbation"))
    assert len(set(scores(played, "entailment"))) > 1 and 0.5 not in scores(played[2:], "m_kept")
    assert 0 < first["credit_lambda_unsupported_claim"] < second["credit_lambda_unsupported_claim"]

    forked("train", *keys, "steps=2", "--out", resumed := rewound(out, tmp_path / "resumed", 2), "--json").json()
    assert untimed(resumed)[1] == pytest.approx(untimed(out)[1], abs=1e-4)
    assert scores(groups(resumed), "m_kept") == pytest.approx(scores(played, "m_kept"), abs=1e-6)
    torch.testing.assert_close(scorers(resumed, 2), scorers(out, 2))
