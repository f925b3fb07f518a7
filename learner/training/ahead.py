"""Makes the passes without gradient that come ahead of a step's training passes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from counterturn.credit.combine import CreditPipeline
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.model.policy import Policy
from counterturn.learner.training.distributed import gather
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.training.logprobs import score_sequences
from counterturn.learner.training.micro_batch import Member, MicroBatch, Minibatch
from counterturn.learner.training.routes import without_routes
from counterturn.learner.tree.passes import FILLER, Pass
from counterturn.learner.tree.prefix_tree import TokenSequence


@dataclass(frozen=True)
class PassesAhead:
    """Gives groups what their training pass cannot: other models' scores, and credit that is needed before it.

    Each method is a collective, so every rank must call it, even with no groups.
    """

    policy: Policy
    methods: CreditPipeline
    budget: int
    temperature: float
    reference: Callable[[Pass, float], Scores] | None
    teacher: Policy | None

    def score_reference(self, batches: Sequence[GroupBatch]) -> None:
        """Gives each group the reference model's log-probabilities, if the loss has a KL term.

        The reference model chooses its own experts, so that the KL term sees a drift of the routers too.
        """
        if self.reference:
            sequences = [without_routes(sequence) for batch in batches for sequence in batch.sequences]
            scores = iter(score_sequences(self.policy, sequences, self.budget, self.temperature, self.reference))
            for batch in batches:
                batch.reference_logprobs = [each.logprobs for each in islice(scores, len(batch.sequences))]

    def score_teacher(self, batches: Sequence[GroupBatch]) -> None:
        """Gives each group the teacher's log-probabilities, if a method has one."""
        if self.teacher:
            sequences = [without_routes(sequence) for batch in batches for sequence in batch.sequences]
            scores = iter(score_sequences(self.teacher, sequences, self.budget))
            self.teacher.release()
            for batch in batches:
                batch.teacher_logprobs = [each.untempered for each in islice(scores, len(batch.sequences))]

    def assign_credit(self, first: list[GroupBatch], later: list[GroupBatch], sums: Counter[str]) -> None:
        """Assigns credit to the groups that cannot get it in their training pass, with an extra pass where needed.

        Credit and old log-probabilities come from the step's starting weights, which only the `first` mini-batch is
        trained with. A group that exceeds the budget needs its credit before its first pass, and needs scores for that
        only if it `needs_logprobs` or a method has a head. Under `scored_batch`, every group is treated so.
        """
        every = bool(self.methods.requiring("scored_batch"))
        early = [batch for batch in first if every or batch.size > self.budget]
        scored = [batch for batch in early if batch.needs_logprobs or self.methods.heads] + later
        scores = iter(self._score([each for batch in scored for each in batch.sequences + batch.probes], sums))
        for batch in scored:
            batch.take_scores(list(islice(scores, len(batch.sequences))), list(islice(scores, len(batch.probes))))
        for batch in early:
            if not batch.scored:
                batch.take_scores([], [])
        self._assign_credit_together(early + later)

    def assign_trial_credit(self, batches: Sequence[GroupBatch]) -> None:
        """Assigns credit to groups that are not being trained on, with no reading of any head."""
        needed = [batch.sequences + batch.probes if batch.probes else [] for batch in batches]
        scores = iter(score_sequences(self.policy, list(chain(*needed)), self.budget))
        for batch, sequences in zip(batches, needed, strict=True):
            logprobs = [next(scores).untempered for _ in sequences]
            batch.take_logprobs(logprobs[: len(batch.sequences)], logprobs[len(batch.sequences) :])
        self._assign_credit_together(batches)

    def score_split_sequences(self, minibatch: Minibatch, sums: Counter[str]) -> None:
        """Computes GSPO's ratio for each episode or turn that may span micro-batches, since the first one needs it."""
        members = [member for each in minibatch.micro_batches if each.visit for member in each.members]
        members = [member for member in members if not member.is_observed]
        incomplete = {batch: set(batch.ratios.incomplete()) for batch in {member.batch for member in members}}
        split = (member for member in members if not member.is_whole or member.sequence in incomplete[member.batch])
        parts = dict.fromkeys(member[:2] for member in split)
        scores = self._score([batch.sequences[index] for batch, index in parts], sums)
        MicroBatch([Member(*part) for part in parts]).add_log_ratios(scores)

    def _assign_credit_together(self, batches: Sequence[GroupBatch]) -> None:
        """Assigns credit to scored groups, which are all of this rank's if a method requires `scored_batch`."""
        every = bool(self.methods.requiring("scored_batch"))
        ranks = gather(self.methods.measure_scored(batch.scored for batch in batches)) if every else []
        for batch in batches:
            batch.assign_credit(ranks)

    def _score(self, sequences: Sequence[TokenSequence], sums: Counter[str]) -> list[Scores]:
        """Scores sequences without gradient, and adds the tokens that this computes to `sums`."""

        def counted(layout: Pass, temperature: float) -> Scores:
            sums["computed_tokens"] += len(layout.tokens) * (layout.sequences[0] is not FILLER)
            scores: Scores = self.policy(layout, temperature)
            return scores

        return score_sequences(self.policy, sequences, self.budget, self.temperature, counted)
