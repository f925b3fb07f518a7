"""`credit`, `play` and `sft`."""

import io
import json
import sys

import pytest
import torch
from transformers import AutoTokenizer

from counterturn.cluster.intervals import mean_interval, share_interval

from support.commands import GAMES, apart, here, metrics
from support.learning import assistant, user
from support.models import plain_model, write_model
from support.templates import FORGETFUL, NEWLINES
from support.warm import CLI, warm

LINES = [
    {
        "group": "a",
        "reward": 1,
        "messages": [user("Guess."), assistant("Is the pet cat?"), user("Yes."), assistant("P1")],
    },
    {"group": "b", "reward": 0, "messages": [user("Hello"), assistant("Hi")]},
    {
        "group": "a",
        "reward": 0,
        "messages": [
            *(user("Guess."), assistant("<think>hm</think>Is it red?"), user("No."), user("Hurry up!")),
            *(assistant("Is it 青?"), user("No information found."), assistant("Answer: P2"), user("Wrong.")),
        ],
    },
]


@pytest.fixture
def transcripts(tmp_path):
    (tmp_path / "t.jsonl").write_text("".join(json.dumps(line) + "\n" for line in LINES))
    return tmp_path / "t.jsonl"


@torch.no_grad()
def plain_gains(model, tokenizer, messages):
    def mean_logprob(history, content):
        context = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False)
        action = tokenizer.encode(content + tokenizer.eos_token, add_special_tokens=False)
        logprobs = model(torch.tensor([context + action])).logits[0, len(context) - 1 : -1].log_softmax(-1)
        return logprobs[range(len(action)), action].mean().item()

    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for turn, following in zip(turns, turns[1:], strict=False):  # noqa: RUF007
        masked = messages[: turn + 1] + [
            message | {"content": "No information found."} for message in messages[turn + 1 : following]
        ]
        content = messages[following]["content"]
        yield mean_logprob(messages[:following], content) - mean_logprob(masked, content)


def assert_plain_gains(transcripts, path):
    lines = here("credit", transcripts, f"model.path={path}", "credit.method=infopo", "--json").lines()
    model, tokenizer = plain_model(path), AutoTokenizer.from_pretrained(path)
    for line, given in zip(lines, LINES, strict=True):
        *gains, last = (turn["parts"].get("gain") for turn in line["turns"])
        assert last is None
        assert gains == pytest.approx(list(plain_gains(model, tokenizer, given["messages"])), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "template", "settings"),
    [
        ("llama", NEWLINES, {}),
        ("qwen3", FORGETFUL, {}),
        ("gpt2", None, {}),
        ("mistral", NEWLINES, {"sliding_window": 4}),
    ],
    ids=["llama", "qwen3", "gpt2", "mistral"],
)
def test_gains_equal_plain_transformers_for_any_chat_model(transcripts, tmp_path, architecture, template, settings):
    assert_plain_gains(transcripts, write_model(tmp_path / "model", architecture, template=template, **settings))


@pytest.mark.hub
def test_gains_equal_plain_transformers_for_a_real_model(transcripts):
    assert_plain_gains(transcripts, "HuggingFaceTB/SmolLM2-135M-Instruct")


def test_parts_and_tool_calls_as_a_log_holds_them_get_the_credit_of_their_plain_form(tmp_path):
    def credit(opening, arguments, content):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": arguments}}
        answers = [{"role": "tool", "tool_call_id": "1", "content": "cat"}, user("Hurry up!"), user("Now!")]
        messages = [user(opening), {"role": "assistant", "content": content, "tool_calls": [call]}, *answers]
        (tmp_path / "t.jsonl").write_text(json.dumps(LINES[0] | {"messages": [*messages, assistant("P1")]}))
        return here("credit", tmp_path / "t.jsonl", f"model.path={model}", "credit.method=infopo", "--json").json()

    model = write_model(tmp_path / "model", template=NEWLINES)
    plain = credit("Guess.", {"at": 3}, "")
    assert credit([{"type": "text", "text": "Guess."}], '{"at": 3}', None) == plain != credit("Guess.", {"at": 4}, "")


@pytest.mark.slow
def test_credit_needs_no_ray(transcripts, tiny):
    script = "import sys; sys.modules['ray'] = None; from counterturn.cluster.cli.main import main; main()"
    arguments = ("credit", transcripts, f"model.path={tiny}", "credit.method=infopo", "--json")
    assert len(apart(*arguments, command=[sys.executable, "-c", script]).lines()) == 3


def test_grpo_needs_no_model_and_keeps_the_files_order(transcripts):
    found = [[turn["advantage"] for turn in line["turns"]] for line in here("credit", transcripts, "--json").lines()]
    assert found == [pytest.approx([0.7071] * 2, abs=1e-4), [0], pytest.approx([-0.7071] * 3, abs=1e-4)]
    assert "turn 3: advantage -0.7071" in here("credit", transcripts).out
    assert "Set model.path" in here("credit", transcripts, "credit.method=infopo").err
    assert "Set model.path" in here("credit", transcripts, f"credit.method={GAMES}:TurnCounter").err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"group": "a", ', "not valid JSON"),
        (json.dumps(LINES[1] | {"messages": [user("~" * 3000), assistant("")]}), "2048 positions"),
    ],
    ids=["broken", "long"],
)
def test_a_bad_line_is_named_before_anything_is_printed(transcripts, tiny, line, cause):
    transcripts.write_text(transcripts.read_text() + line)
    result = here("credit", transcripts, f"model.path={tiny}", "credit.method=infopo", "--json")
    assert (result.code, result.out) == (2, "")
    assert "line 4" in result.err and cause in result.err


def test_play_from_a_file_of_actions(adult, tmp_path):
    def play(*actions):
        (tmp_path / "a.json").write_text(json.dumps(actions))
        return here(
            "play", "akinator", f"env.data={adult}", "--task", 0, "--actions", tmp_path / "a.json", "--json"
        ).json()

    games = [play("Is age over 40?", "Is sex Female?", f"Answer: P{number}") for number in range(1, 5)]
    (won,) = (game for game in games if game["success"])
    assert (won["reward"], won["turns"], won["end"]) == (1, 3, "finished")
    assert [message["content"] for message in won["messages"][3:6:2]] == ["Yes.", "No."]
    assert f"P{games.index(won) + 1} | 45 | Self-emp-not-inc" in won["messages"][1]["content"]
    assert play("Is age over 40?")["end"] == "truncated"
    assert play()["end"] == "truncated"
    assert "There is no task 5000" in here("play", "akinator", f"env.data={adult}", "--task", 5000).err


def test_a_terminal_without_a_character_gets_its_escape(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(["Is it 青?"]))
    in_ascii = warm("-c", f"import sys; sys.stdout.reconfigure(encoding='ascii'); {CLI[-1]}")
    result = apart("play", "demo", "--actions", tmp_path / "a.json", command=in_ascii)
    assert result.code == 0 and r"Is it \u9752?" in result.out


def test_play_by_hand(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Is the pet cat?\nAnswer: P9\n"))
    result = here("play", "demo")
    assert "P4 | " in result.err and "No success: reward 0, turns 2, finished." in result.out


def test_sft_from_scratch_on_demonstrations_and_then_on_transcripts(transcripts, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    small = ["steps=15", "learner.warmup=0", "learner.lr=0.01", "rollout.groups=2", "rollout.group_size=2"]
    here("sft", "starter", *small, "sft.scratch.width=32", "sft.scratch.layers=1", "--out", first, "--json").json()
    here(
        "sft", "demo", *small, f"model.path={first / 'model'}", f"sft.data={transcripts}", "--out", second, "--json"
    ).json()
    for out in (first, second):
        assert metrics(out)[-1]["loss"] < 0.8 * metrics(out)[0]["loss"]
        assert plain_model(out / "model").config.hidden_size == 32
    assert "already holds a model" in here("sft", "starter", "--out", first).err


def test_sft_says_when_there_is_nothing_to_imitate(tmp_path):
    result = here("sft", "demo", f"env.name={GAMES}:Chatter", "--out", tmp_path / "run")
    assert result.code == 2 and "Chatter has no demonstrator" in result.err
    assert not (tmp_path / "run").exists()


def test_intervals_count_tasks_and_not_their_replays():
    assert share_interval([0, 1] * 50, range(100)) == pytest.approx([0.4038, 0.5962], abs=1e-4)
    assert share_interval([0] * 10, range(10)) == pytest.approx([0, 0.2775], abs=1e-4)
    assert mean_interval([1, 2, 3], range(3)) == pytest.approx([0.8684, 3.1316], abs=1e-4)
    once = [1] + [0] * 7
    for interval in (share_interval, mean_interval):
        assert interval(once * 64, [*range(8)] * 64) == pytest.approx(interval(once, range(8)))
