"""Tests `env.name=prompts`: how reward functions are called, what their faults lead to, and whole runs."""

import json
from contextlib import closing
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from counterturn.cluster.config.parse import load_recipe
from counterturn.cluster.jobs.packaging import RECIPE, package_job
from counterturn.envs import InputError, RunError
from counterturn.envs.core.faults import EnvironmentCrash, is_infrastructure
from counterturn.envs.hosting.build import build_environment

from support.commands import SIZES, SMALL, groups, here, metrics, train

FUNCTIONS = """
import asyncio, functools, os, signal, threading

def compute_score(data_source, solution_str, ground_truth, extra_info, bonus=0):
    seen = [data_source, solution_str, ground_truth, extra_info]
    return {"score": len(solution_str) % 3 + bonus, "held": extra_info["split"] == "test", "seen": seen}

def batched(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": -1, "reward": 9, "acc": said == truth} for said, truth in zip(solution_strs, ground_truths)]

def short(solution_str, ground_truth, right=1.0):
    return right * (solution_str == ground_truth)

doubled = functools.partial(short, right=2.0)

def spy(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns):
    log_extra("seen", [[prompt, said, columns] for prompt, said in zip(prompts, completions)])
    log_extra("ids", completion_ids)
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    return [0.0] * len(prompts)

def longest(completions, **kwargs):
    return [said == max(completions, key=len) for said in completions]

def digits_only(completions, **kwargs):
    return [float(said) if said.isdigit() else None for said in completions]

def think_format(completions, **kwargs):
    return [1.0] * len(completions)

class Judge:
    async def __call__(self, completions, Level):
        return [await asyncio.sleep(0, level) for level in Level]

judge = Judge()
BOTH = asyncio.Barrier(2)

async def together(solution_str, **kwargs):
    await BOTH.wait()
    return 1

def alarmed(solution_str, **kwargs):
    def ring(*_):
        raise TimeoutError
    try:
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        threading.Event().wait()
    except TimeoutError:
        return 1.0
    except Exception:
        return 0.0

def fragile(solution_str, **kwargs):
    if solution_str == "hang":
        threading.Event().wait()
    if solution_str == "exit":
        os._exit(3)
    if solution_str == "down":
        raise ConnectionError("The judge is down.")
    return {"none": None, "nan": float("nan")}[solution_str] if solution_str.isalpha() else 1

def picky(solution_str, ground_truth):
    return {"a": 1}[solution_str]

def odd_ids(completion_ids, **kwargs):
    return [2 / (sum(ids) % 2) for ids in completion_ids]

def spy_on_ids(completion_ids, **kwargs):
    return [None for ids in completion_ids if len(ids)]

def one_for_all(completions, **kwargs): return 1.0
def too_few(completions, **kwargs): return []
def of_messages(completions, **kwargs): return [len(said[0]["content"]) for said in completions]
def misspelt(completions, levle): ...
def unknown(text): ...
"""
ROWS = [
    {"prompt": "Say 7.", "answer": "7", "level": 3, "completion": None},
    {"prompt": "Say 8.", "answer": "8", "level": 4},
]


def verl_rows(split, numbers):
    return [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"Say {number}."}],
            "reward_model": {"style": "rule", "ground_truth": str(number)},
            "extra_info": {"split": split, "index": number},
        }
        for number in numbers
    ]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(FUNCTIONS)
    Path("rows.json").write_text(json.dumps(ROWS))
    Path("verl").mkdir()
    for split, numbers in (("train", range(7, 13)), ("test", range(20, 24))):
        pq.write_table(pa.Table.from_pylist(verl_rows(split, numbers)), f"verl/{split}.parquet")


def keys_for(functions, *keys):
    names = ",".join(name if ":" in name else f"mine.py:{name}" for name in functions.split())
    return ["env.name=prompts", "env.data=rows.json", f"env.reward={names}", *keys]


def opened(functions, *keys):
    return closing(build_environment(load_recipe("demo", keys_for(functions, *keys)).env))


def ranked(environment, *texts):
    start = environment.reset(0, 0)
    return environment.rank(0, 0, [[*start.messages, {"role": "assistant", "content": text}] for text in texts])


def scored(functions, texts, *keys):
    with opened(functions, *keys) as environment:
        return ranked(environment, *texts)


def test_a_function_of_verl_gets_its_row_and_its_keywords():
    with opened("compute_score", "env.data=verl", "env.reward_kwargs.bonus=10") as environment:
        (step,) = ranked(environment, "four")
        assert environment.gold_answer() == "7"
    extra = {"split": "train", "index": 7, "num_turns": 2, "rollout_reward_scores": {}}
    assert step.info == {"seen": ["sums", "four", "7", extra]}
    assert (step.reward, step.metrics) == (11, {"compute_score": 11, "held": 0})


def test_functions_of_every_form_are_weighted_and_logged_and_the_first_decides_success():
    functions = "batched mine:short doubled longest digits_only judge together alarmed"
    right, wrong = scored(functions, ["7", "seven"], "env.reward_weights=1,1,1,1,0.5,0,1,1")
    common = {"batched": -1, "batched_own_reward": 9, "judge": 3, "together": 1, "alarmed": 1}
    assert right.metrics == common | {"batched_acc": 1, "short": 1, "doubled": 2, "longest": 0, "digits_only": 7}
    assert wrong.metrics == common | {"batched_acc": 0, "short": 0, "doubled": 0, "longest": 1}
    assert [(step.reward, step.success) for step in (right, wrong)] == [(7.5, True), (2, False)]


def test_a_check_of_the_format_decides_success_only_if_it_is_alone():
    assert [step.success for step in scored("think_format digits_only", ["7", "0", "none"])] == [True, False, False]
    assert scored("think_format", ["0"])[0].success


def test_a_function_of_trl_gets_text_or_messages_as_the_prompt_is_and_every_other_column():
    columns = {"answer": ["7"], "level": [3], "completion": [None]}
    assert scored("spy", ["a"])[0].info["seen"] == ["Say 7.", "a", columns]
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "7"}]
    (step,) = scored("spy", ["a"], "env.prompt=answer", "env.system=Be brief.")
    assert step.info["seen"] == [prompt, [{"role": "assistant", "content": "a"}], columns]


def test_a_reply_to_which_no_function_applies_has_no_advantage_and_a_whole_group_of_them_fails():
    with opened("digits_only") as environment:
        assert [step.reward for step in ranked(environment, "2", "x", "6")] == [2, 4, 6]
        with pytest.raises(RunError, match="No reward function applies"):
            ranked(environment, "x", "y")


@pytest.mark.parametrize(
    ("function", "text", "message"),
    [
        ("fragile", "other", r"(?s)mine.py.*KeyError: 'other'"),
        ("fragile", "none", "must return a finite number"),
        ("fragile", "nan", "must return a finite number"),
        ("fragile", "exit", "ended during"),
        ("one_for_all", "a", "must return a list"),
        ("too_few", "a", "a reward for each of 1"),
        ("of_messages", "a", "env.conversational=true"),
    ],
)
def test_a_fault_of_a_function_is_blamed_on_the_reply(function, text, message):
    with pytest.raises(EnvironmentCrash, match=message) as caught:
        scored(function, [text])
    assert not is_infrastructure(caught.value)


def test_no_reply_is_blamed_for_an_outage_or_a_broken_file_and_no_process_is_left():
    before = psutil.Process().children()
    with opened("fragile", "env.forfeit=-1") as environment:
        with pytest.raises(EnvironmentCrash):
            ranked(environment, "exit")
        assert (ranked(environment, "1")[0].reward, environment.lowest_reward()) == (1, -1)
        with pytest.raises(RunError, match="judge is down") as outage:
            ranked(environment, "down")
    with opened("fragile", "env.reward_timeout=0.05") as environment:
        with pytest.raises(EnvironmentCrash, match=r"more than env.reward_timeout=0.05 s"):
            ranked(environment, "hang")
        Path("mine.py").write_text("def half_saved(")
        with pytest.raises(RunError, match="cannot be loaded") as broken:
            ranked(environment, "1")
    assert is_infrastructure(outage.value)
    assert is_infrastructure(broken.value)
    assert set(psutil.Process().children()) <= set(before)


def test_conformance_has_the_functions_score_nonsense():
    def check(functions):
        return here("check", "demo", *SMALL, *keys_for(functions, "env.data=verl"), "--conformance", "--json")

    assert check("spy_on_ids").json()["conformance"]["nonsense"] == "passed"
    assert "KeyError" in check("picky").err


@pytest.mark.parametrize(
    ("function", "keys", "message"),
    [
        ("shrot", [], "Did you mean short"),
        ("gone.py:short", [], "no such file"),
        ("misspelt", [], "needs the argument levle.*Did you mean level"),
        ("unknown", [], "no reward function's signature"),
        ("short", ["env.reward_kwargs.rihgt=2"], "No function takes env.reward_kwargs.rihgt"),
        ("short", ["env.reward_weights=1,2"], "2 weights for 1"),
        ("short", ["env.prompt=question"], "has no question.*env.prompt names"),
        ("short", ["env.answer=truth"], "No row.*has env.answer=truth"),
        ("__main__:short", [], "Move it to a file"),
    ],
)
def test_a_mistake_in_the_recipe_is_found_at_the_start(function, keys, message):
    with pytest.raises(InputError, match=message), opened(function, *keys) as environment:
        environment.reset(0, 0)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a"}, "needs a ground truth"),
        ({"prompt": 3}, "must be text, or a list"),
        ({"prompt": "[{'role': 'user', 'content': 'a'}]"}, "not valid JSON"),
        ({"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, "ends with an assis"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "text only"),
        ({"prompt": "What is <image>?", "images": [{"path": "a.png"}]}, "text only"),
    ],
)
def test_a_row_that_cannot_be_posed_as_it_is_meant_is_refused(row, message):
    Path("rows.json").write_text(json.dumps([row]))
    with pytest.raises(InputError, match=message):
        scored("short", ["a"])


def test_a_data_set_of_verl_trains_with_its_compute_score_and_is_evaluated_on_its_test_file(tmp_path):
    keys = ["env.name=prompts", "env.data=verl", "env.reward=mine.py", "credit.method=igpo"]
    out = tmp_path / "run"
    assert train(out, *keys).json()["failed_episodes"] == 0
    first, *_, last = metrics(out)
    assert (first["eval_env_held"], last["eval_env_held"], last["env_held"]) == (1, 1, 0)
    assert last["env_compute_score"] == last["reward"]
    assert last["grad_norm"] > 0
    for episode in (episode for group in groups(out) for episode in group.episodes):
        assert episode.reward == len(episode.turns[0].message["content"]) % 3
        assert episode.prompt[0]["content"] == f"Say {episode.gold_answer}."


@pytest.mark.slow
def test_a_run_gives_the_sampled_ids_and_its_progress(tmp_path):
    keys = keys_for("spy", "env.data=verl", "eval.every=0", "env.reward_processes=1")
    train(out := tmp_path / "run", *keys).json()
    assert [line["env_progress"] for line in metrics(out)] == [0, 0.5]
    turns = [episode.turns[0] for group in groups(out) for episode in group.episodes]
    assert [turn.info["ids"] for turn in turns] == [turn.action for turn in turns]


@pytest.mark.slow
def test_a_reply_that_makes_a_function_raise_is_forfeited_and_only_nearly_all_stop_the_run(tmp_path):
    keys = ["env.data=verl", "eval.every=0", "env.reward_processes=1", "env.forfeit=-1", "steps=1"]
    result = train(out := tmp_path / "run", *keys_for("odd_ids", *keys))
    episodes = [episode for group in groups(out) for episode in group.episodes]
    odd = [sum(episode.turns[0].action) % 2 for episode in episodes]
    assert 0 < result.json()["forfeited_episodes"] == odd.count(0) < len(odd)
    assert [episode.reward for episode in episodes] == [2 if is_odd else -1 for is_odd in odd]
    assert "ZeroDivisionError" in result.err

    stopped = train(tmp_path / "other", *keys_for("too_few", *keys))
    assert stopped.code == 1
    assert "rollout.max_forfeited_share" in stopped.err


@pytest.mark.slow
def test_what_new_writes_is_played_trained_and_sent_as_a_job(tmp_path):
    assert here("new", "prompts", "task").code == 0
    Path("actions.json").write_text('["Answer: P1"]')
    played = here("play", "task/prompts.toml", "--actions", "actions.json", "--json").json()
    assert (played["reward"], played["success"]) == (1.2, True)
    (job := tmp_path / "job").mkdir()
    package_job("task/prompts.toml", [], job)
    Path("task").rename("gone")
    result = here("train", job / RECIPE, *SIZES, "steps=1", "--out", "run", "--debug", "--json")
    assert (result.json()["failed_episodes"], "Warning" in result.err) == (0, False)
    assert {"env_correct", "env_well_formed", "env_well_formed_characters"} <= metrics(tmp_path / "run")[-1].keys()
