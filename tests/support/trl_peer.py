"""Lets TRL's `GRPOTrainer` play one of our environments, with its own generation and its own tool-calling loop.

That loop goes on only after a tool call. So the response parser reads each reply as a call of the one tool `say`, which
steps the environment, and the chat template shows that tool's result as the user's message that it is on our side.
"""

import gc
import tempfile
import time
from functools import partial
from itertools import groupby

from datasets import Dataset
from transformers import AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from counterturn.cluster.planning.task_sampler import training_requests
from counterturn.envs import Episode, Group, Turn

from support.models import plain_model

GENERATION = ["generate", "static", "continuous"]
"""How TRL can generate on a CPU: transformers' `generate`, that with a static cache, and continuous batching."""
PAGE_TOKENS = 16
OBSERVATION_TOKENS = 24
"""No observation of our workloads is longer, with its markup."""
TOOLS_AS_USER = """{% set all = namespace(shown=[]) %}{% for m in messages %}
{% set text = m.content ~ (m.tool_calls | tojson if m.tool_calls else "") %}
{% set all.shown = all.shown + [{"role": "user" if m.role == "tool" else m.role, "content": text}] %}
{% endfor %}{% set messages = all.shown %}"""
"""Goes before a model's own template. TRL renders tool calls only to check it, and keeps the ids that were sampled."""


def generation_settings(plan, generation):
    if generation != "continuous":
        return {"cache_implementation": "static" if generation == "static" else None}
    rollout, turn = plan.recipe.rollout, plan.recipe.sampling.max_tokens + OBSERVATION_TOKENS
    tokens = rollout.groups * (plan.prompt_tokens + rollout.group_size * (rollout.max_turns * turn + PAGE_TOKENS))
    # With small pages and few tokens in a pass, one episode computes a group's prompt and the others reuse it. Each
    # turn allocates the cache anew, so it is only as large as it must be.
    config = {"page_size": PAGE_TOKENS, "max_batch_tokens": 256, "num_blocks": int(1.25 * tokens / PAGE_TOKENS)}
    return {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": config}


class Game:
    """One episode of our environment, in the form of TRL's `environment_factory`."""

    def __init__(self, make_env):
        self._env = make_env()

    def reset(self, task, seed, **_):
        self._env.reset(task, seed)
        self.steps = []

    def say(self, text: str) -> str:
        """Takes a turn.

        Args:
            text: The reply.
        """
        self.steps.append(self._env.step({"role": "assistant", "content": text}))
        return "".join(message["content"] for message in self.steps[-1].observation)


def outcome(environments, completions, **_):
    """Plays each episode's last reply, which TRL's loop leaves out. No group ties, so that no gradient is zero."""
    for game, messages in zip(environments, completions, strict=True):
        game.say(messages[-1]["content"])
        assert not any(step.done for step in game.steps[:-1]), "TRL played on after the end of an episode."
    return [sum(step.reward for step in game.steps) + index % 2 for index, game in enumerate(environments)]


def calling_tokenizer(path, is_last):
    """The model's tokenizer, for which every reply is a call of `say` unless `is_last` holds for its text."""
    tokenizer = AutoTokenizer.from_pretrained(path)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def parse(ids, **_):
        text = tokenizer.decode(ids, skip_special_tokens=True)
        call = {"type": "function", "function": {"name": "say", "arguments": {"text": text}}}
        return {"role": "assistant", "content": text} | ({} if is_last(text) else {"tool_calls": [call]})

    tokenizer.chat_template = TOOLS_AS_USER + tokenizer.chat_template
    tokenizer.response_template, tokenizer.parse_response = {}, parse
    return tokenizer


class Timed(GRPOTrainer):
    """Notes what each step played, and how long that took. It changes nothing that TRL computes."""

    def _generate(self, prompts):
        began = time.perf_counter()
        result = super()._generate(prompts)
        self.lines[-1]["rollout_seconds"] = time.perf_counter() - began
        self.lines[-1]["played"] = list(zip(prompts, *result[:3], self.environments, strict=True))
        return result

    def _calculate_rewards(self, *arguments):
        rewards = super()._calculate_rewards(*arguments)
        line = self.lines[-1]
        line["played"] = [(*own[:-1], own[-1].steps, *reward) for own, reward in zip(line["played"], rewards.tolist())]  # noqa: B905
        return rewards


class Clock(TrainerCallback):
    """Times each step. The first only warms up: it has two turns, and its learning rate is 0."""

    def __init__(self, trainer, turns):
        self.trainer, self.turns = trainer, turns

    def on_step_begin(self, *_, **__):
        self.trainer.max_tool_calling_iterations = self.turns - 1 if self.trainer.lines else min(1, self.turns - 1)
        self.trainer.lines.append({})
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.trainer.lines[-1]["seconds"] = time.perf_counter() - self.began


def as_episode(chat, prompt, prompt_ids, completion_ids, sampled, steps, reward):
    """Our record of an episode of TRL's, with its very tokens. They must be those that our renderer gives.

    The one difference is the token that closes a reply which reached its limit, which TRL leaves out.
    """
    episode, suffix, held = Episode(prompt=prompt, reward=reward), prompt_ids, []
    for is_action, pairs in groupby(zip(completion_ids, sampled, strict=True), key=lambda pair: pair[1]):
        ids = [token for token, _ in pairs]
        if not is_action:
            suffix = ids
            continue
        ours = chat.next_context(episode, held)[len(held) :]
        is_cut = bool(held) and held[-1] not in chat.stops
        assert ours[is_cut:] == suffix, f"Before turn {len(episode.turns)} we show {ours}, and TRL {suffix}."
        # TRL keeps no log-probabilities. With these and a cap of 1, every importance weight is 1, as its own are.
        turn = Turn(message=chat.message(ids), kept=len(held), suffix=suffix, action=ids, logprobs=[-50.0] * len(ids))
        turn.observation = steps[len(episode.turns)].observation
        episode.turns.append(turn)
        held = held + suffix + ids
    return episode


def trl_steps(plan, chat, make_env, is_last, generation, micro_batch):
    """Trains on the plan's tasks, and gives a line for each step from the second on, with the `groups` that it played.

    The weights are still the model's own when the first of these lines gets its `grad_norm`.
    """
    recipe, env = plan.recipe, make_env()
    size, episodes = recipe.rollout.group_size, recipe.rollout.groups * recipe.rollout.group_size
    micro_batch = min(micro_batch, episodes)
    rows = [
        {"prompt": env.reset(request.task, request.seed).messages, "task": request.task, "seed": request.seed}
        for step in range(1, recipe.steps + 1)
        for request in training_requests(recipe, plan.train_tasks, step)
    ]
    with tempfile.TemporaryDirectory() as out:
        settings = GRPOConfig(
            out,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            loss_type="dapo",  # The mean over all action tokens, as ours is.
            learning_rate=recipe.learner.lr,
            lr_scheduler_type="constant_with_warmup",
            warmup_steps=1,
            num_generations=size,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=episodes // micro_batch,
            max_steps=recipe.steps,
            max_completion_length=plan.max_context,
            generation_kwargs={"max_new_tokens": recipe.sampling.max_tokens},
            shuffle_dataset=False,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **generation_settings(plan, generation),
        )
        trainer = Timed(
            plain_model(recipe.model.path),
            reward_funcs=outcome,
            args=settings,
            train_dataset=Dataset.from_list(rows),
            processing_class=calling_tokenizer(recipe.model.path, is_last),
            environment_factory=partial(Game, make_env),
        )
        trainer.lines = []
        trainer.add_callback(Clock(trainer, recipe.rollout.max_turns))
        trainer.remove_callback(PrinterCallback)
        gc.freeze()  # Continuous batching collects garbage in every turn, and should not pay for what we imported.
        trainer.train()
        gc.unfreeze()
    for line, logged in zip(trainer.lines, trainer.state.log_history, strict=False):
        played = [as_episode(chat, *own) for own in line.pop("played")]
        turns = [turn for episode in played for turn in episode.turns]
        line["groups"] = [Group(episodes=played[at : at + size], id=at) for at in range(0, episodes, size)]
        line["sampled_tokens"] = sum(len(turn.action) for turn in turns)
        line |= {"turns": len(turns) / episodes, "grad_norm": logged["grad_norm"]}
    return trainer.lines[1:]
