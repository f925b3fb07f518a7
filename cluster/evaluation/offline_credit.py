"""Assigns credit to recorded episodes, from a transcript file or a run. It needs no Ray."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from counterturn.cluster.config.loader import with_overrides
from counterturn.cluster.config.parse import parse_recipe
from counterturn.cluster.config.schema import Recipe
from counterturn.cluster.evaluation.gradient_sample import GradientSample
from counterturn.cluster.planning.placement import choose_device
from counterturn.cluster.store.run_folder import RunFolder, is_run
from counterturn.credit.combine import CreditPipeline, ScoredByMethod, Sums
from counterturn.credit.core.records import Credit
from counterturn.credit.core.stored import by_episode
from counterturn.credit.core.trained import trained_group, with_trained_branches
from counterturn.envs.core.episode import Episode, Group
from counterturn.envs.core.errors import InputError, require
from counterturn.envs.core.window import Window
from counterturn.envs.data.store import TurnCredit, read_episodes
from counterturn.envs.data.transcripts import Transcript, read_transcripts
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.model.families import context_length
from counterturn.learner.model.loading import (
    is_quantised,
    load_config,
    load_model,
    load_plain_model,
    load_tokenizer,
    whole_config,
)
from counterturn.learner.model.policy import Policy
from counterturn.learner.options.learner import LearnerOptions, PolicyOptions
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.training.logprobs import score_one_by_one, score_sequences
from counterturn.learner.training.teacher import require_teacher
from counterturn.learner.tree.prefix_tree import TokenSequence, count_nodes

REWARD_ONLY_METHODS = {"dr_grpo", "grpo", "ragen", "rloo"}
"""The methods that read only rewards, and so need no tokenizer. Any other method may read the tokens."""


def tokenize_transcripts(transcripts: Sequence[Transcript], chat: Chat, config: Any, window: Window) -> None:
    """Adds token ids to each transcript's episode in place. An `InputError` says which transcript failed."""
    limit = context_length(config)
    for transcript in transcripts:
        try:
            chat.tokenize(transcript.episode, limit, window)
        except InputError as error:
            raise InputError(f"{transcript.where}: {error}") from error


class LogprobModel:
    """Computes log-probabilities under the recipe's model, which is loaded only when a method first needs them."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @cached_property
    def chat(self) -> Chat:
        """Returns the model's chat renderer."""
        return Chat.load(self._recipe.model)

    def score(self, texts: list[TokenSequence]) -> list[Tensor]:
        """Returns the log-probabilities of each sequence's scored tokens at temperature 1, as [scored tokens]."""
        if isinstance(self._model, Policy):
            return [score.untempered for score in score_sequences(self._model, texts, self._budget)]
        return score_one_by_one(self._model, texts)

    def gradient_sample(self) -> GradientSample | None:
        """Returns a way to take the model's policy gradients, or None for a quantised model, which has none."""
        if not isinstance(self._model, Policy):
            return None
        return GradientSample(self._model, self._budget, self._recipe.sampling.temperature)

    @property
    def _budget(self) -> int:
        return self._recipe.learner.token_budget or LearnerOptions.token_budget

    @cached_property
    def _model(self) -> Any:
        options = self._recipe.model
        device = choose_device(self._recipe, "scoring")
        dtype = torch.bfloat16 if options.dtype == "bfloat16" else torch.float32
        if is_quantised(whole_config(options.path)):
            return load_plain_model(options.path, dtype).to(device)
        recomputes = self._recipe.learner.activation_checkpointing
        memory = PolicyOptions(activation_checkpointing=device == "cuda" if recomputes is None else recomputes)
        return Policy(load_model(options.path, dtype), device, dtype, memory)


def needs_training(methods: CreditPipeline) -> str:
    """Returns why these methods can give credit only inside a training run, or "" if they can outside one."""
    if not methods.valuing:
        return ""
    return (
        f"The method {methods.valuing} needs its value head, which exists only in a training run. "
        "`counterturn credit RUN`, with no keys, prints what such a run stored."
    )


class OfflineCredit:
    """Runs a recipe's credit methods over recorded groups, as the learner would but without training.

    Call `begin` with each batch, and then `credit` with each of its groups.
    """

    def __init__(self, recipe: Recipe, reader: LogprobModel | None = None) -> None:
        self._recipe = recipe
        self._methods = CreditPipeline.build(recipe.methods)
        require(not (reason := needs_training(self._methods)), reason)
        self.reader = reader or LogprobModel(recipe)
        self._teacher: LogprobModel | None = None
        self._scored: dict[int, ScoredByMethod] = {}
        """By id, the groups that a method needs to be scored before any gets its credit."""
        self._sums: list[Sums] = []
        self.probe_tokens = 0
        """The number of tokens that the methods' probes have added to the groups' prefix trees, and a teacher read."""
        if teacher := self._methods.teacher:
            require_teacher(teacher, recipe.model.path)
            self._teacher = LogprobModel(replace(recipe, model=replace(recipe.model, path=teacher)))

    def begin(self, batch: Iterable[Group], step: int = 1) -> None:
        """Gives the methods the step and the statistics of its batch, in which no two groups have the same id."""
        self._methods.begin(step, self._recipe.schedule_length(step))
        groups = [(group, seen) for group in batch if (seen := trained_group(with_trained_branches(group))).episodes]
        self._methods.on_batch([self._methods.measure(seen for _, seen in groups)])
        if self._methods.requiring("scored_batch"):
            kept = [(group, seen) for group, seen in groups if not self._methods.left_out(seen)]
            self._scored = {group.id: self._score(group, seen) for group, seen in kept}
            self._sums = [self._methods.measure_scored(self._scored.values())]

    def credit(self, group: Group) -> list[list[TurnCredit]]:
        """Returns the credit of each turn of each episode, for a group of the batch last given to `begin`."""
        has_turns = trained_group(with_trained_branches(group)).episodes
        return by_episode(group, self.summed_credit(group) if has_turns else None)

    def summed_credit(self, group: Group) -> Credit:
        """Returns what the learner would train on, for such a group that has an episode to score."""
        seen = trained_group(with_trained_branches(group))
        if empty := self._methods.left_out(seen):
            return empty
        return self._methods.credit_of(self._scored.get(group.id) or self._score(group, seen), self._sums)

    def _score(self, group: Group, seen: Group) -> ScoredByMethod:
        """Returns the methods' input for a recorded group, which they see as `seen`."""
        probes = self._methods.probes(seen)
        if not (any(probes.values()) or self._teacher):
            return self._methods.scored(seen, probes, (), ())
        batch = GroupBatch(group, self.reader.chat, self._methods)
        trained = count_nodes(batch.sequences)
        self.probe_tokens += count_nodes(batch.sequences + batch.probes) - trained
        if self._teacher:
            self.probe_tokens += trained
            batch.teacher_logprobs = self._teacher.score(batch.sequences)
        scores = self.reader.score(batch.sequences + batch.probes)
        batch.take_logprobs(scores[: len(batch.sequences)], scores[len(batch.sequences) :])
        return batch.scored

    def require_record(self, episodes: Sequence[Episode], source: Path | str) -> None:
        """Raises `InputError` if the episodes lack something that a method can only record during the rollout.

        That is its branches, a gold answer, the environment's evidence, or the policy's guidance.
        """
        asked = {branch.origin["method"] for episode in episodes for branch in episode.branches if branch.origin}
        turns = [turn for episode in episodes for turn in episode.turns]
        if any(turn.scores for turn in turns):  # A method's `examine` may have chosen no turn to branch from.
            asked.update(self._methods.examining)
        for name in self._methods.requiring("fork"):
            require(name in asked, f"The method {name} needs its branches, and {source} holds none.")
        for name in self._methods.requiring("gold_answer"):
            has_answer = any(episode.gold_answer for episode in episodes)
            require(has_answer, f'The method {name} needs a "gold_answer" in {source}.')
        for name in self._methods.requiring("evidence"):
            reported = any(turn.uses_tool or "budget_used" in turn.info for turn in turns)
            require(
                reported, f"The method {name} needs the evidence that an environment reports, and {source} holds none."
            )
        require(
            not self._methods.guidance or any(episode.cue for episode in episodes),
            f"credit.method needs the guidance that the policy writes before it acts, and {source} holds none.",
        )


def credit_lines(source: Path, overrides: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Returns the credit of each episode in a transcript file or a run's folder, in the source's order."""
    require(not source.is_dir() or is_run(source), f"{source} is neither a transcript file nor a run's folder.")
    return _of_run(RunFolder(source), overrides) if source.is_dir() else _of_transcripts(source, overrides)


def _of_transcripts(path: Path, overrides: Sequence[str]) -> Iterator[dict[str, Any]]:
    recipe = parse_recipe(with_overrides({}, overrides))
    transcripts = read_transcripts(path, scored=True)
    scorer = OfflineCredit(recipe)
    scorer.require_record([transcript.episode for transcript in transcripts], path)
    if recipe.model.path or not {method.name for method in recipe.methods.values()} <= REWARD_ONLY_METHODS:
        tokenize_transcripts(transcripts, scorer.reader.chat, load_config(recipe.model.path), recipe.rollout.window)
    groups: dict[str, Group] = {}
    for transcript in transcripts:
        groups.setdefault(transcript.group, Group(episodes=[], id=len(groups))).episodes.append(transcript.episode)
    scorer.begin(groups.values())
    credits: dict[str, Iterator[list[TurnCredit]]] = {}
    for transcript in transcripts:
        if transcript.group not in credits:
            credits[transcript.group] = iter(scorer.credit(groups[transcript.group]))
        yield {"group": transcript.group, "reward": transcript.episode.reward, "turns": next(credits[transcript.group])}


def _of_run(run: RunFolder, overrides: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields the credit that the run stored or, with overrides, the credit that they would have given."""
    stored = run.recipe()
    files = run.episode_files()
    require(files, f"{run.path} holds no episodes.")
    scorer = None
    if overrides:
        stored = run.usable(stored)
        del stored["env"]  # Credit does not need it, and a user's class may be gone.
        recipe = parse_recipe(with_overrides(stored, overrides))
        run_model = str(run.model) if run.model.exists() else parse_recipe(stored).model.path
        scorer = OfflineCredit(recipe)
        require(
            scorer.reader.chat.tokenizer.get_vocab() == load_tokenizer(run_model).get_vocab(),
            f"The run's episodes hold token ids, and {recipe.model.path} has another tokenizer than the run's model.",
        )
        sample = [episode for group, _ in read_episodes(files[0], False) for episode in group.episodes]
        scorer.require_record(sample, run.path)
    for step, paths in itertools.groupby(files, run.step_of):
        batch = sorted((row for path in paths for row in read_episodes(path, bool(scorer))), key=lambda row: row[0].id)
        if scorer:
            scorer.begin((group for group, _ in batch), step)
        for group, credits in batch:
            for episode, turns in zip(group.episodes, scorer.credit(group) if scorer else credits, strict=True):
                yield {"step": step, "group": group.id, "reward": episode.reward, "end": episode.end, "turns": turns}
