"""Turns the scores of one micro-batch into its part of the mini-batch's loss, and into metrics."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from counterturn.credit.core.records import Head
from counterturn.learner.losses.aggregation import summed_loss, weigh_turn_kinds
from counterturn.learner.losses.policy import Tokens, TopTokens, importance_mask, policy_loss, token_kl
from counterturn.learner.model.aux_heads import head_losses
from counterturn.learner.model.lm_head import Scores
from counterturn.learner.options.loss import LossOptions
from counterturn.learner.training.micro_batch import MicroBatch, Minibatch


@dataclass(frozen=True)
class Objective:
    """The loss of a run: the policy loss, the observation loss and the losses of any auxiliary heads."""

    loss: LossOptions
    heads: Mapping[str, Head]
    device: torch.device

    def __call__(
        self,
        micro_batch: MicroBatch,
        scores: Scores,
        by_member: Sequence[Scores],
        minibatch: Minibatch,
        updated: bool,
        version: int,
    ) -> tuple[Tensor, dict[str, float]]:
        """Returns the scalar to call `backward` on, and the metrics as sums over the micro-batch's tokens.

        `by_member` holds `scores` for each member, detached. `updated` says whether the step has changed the weights
        yet, and the tokens that `version` sampled are on-policy. The members' groups must have their credit.
        """
        # With no members it only joins the other ranks' collectives, or hands gradients on.
        total = (scores.logprobs.sum() + scores.heads.sum()) * 0
        metrics: dict[str, float] = {}
        if any(observed := [member.is_observed for member in micro_batch.members]):
            lengths = torch.tensor([len(each.logprobs) for each in by_member])
            rows = torch.tensor(observed).repeat_interleave(lengths).to(self.device)
            cross_entropy = -scores.logprobs[rows].sum()
            total = total + self.loss.observation * cross_entropy / minibatch.counts["observed"]
            metrics = {"observation_loss": cross_entropy.item(), "observation_tokens": int(rows.sum())}

            acting = [not flag for flag in observed]
            micro_batch = replace(micro_batch, members=list(compress(micro_batch.members, acting)))
            scores, by_member = Scores(*(values[~rows] for values in scores)), list(compress(by_member, acting))

        if micro_batch.members:
            if updated and self.loss.ratio:
                micro_batch.add_log_ratios(by_member)
            tokens = self._loss_inputs(micro_batch, scores, updated)
            per_token, clipped = policy_loss(self.loss, tokens)
            metrics |= self._metrics(micro_batch, tokens, per_token, clipped, version)

            uses_tool = micro_batch.collect(lambda batch: batch.tokens.uses_tool, self.device)
            summed = summed_loss(self.loss, weigh_turn_kinds(self.loss, per_token, uses_tool, minibatch.counts), tokens)
            total = total + summed / minibatch.counts["all"]
            if self.heads:
                total = total + self._head_loss(micro_batch, scores, minibatch.counts)
        return total * minibatch.ranks, metrics  # FSDP averages gradients over the ranks, where the sum is wanted.

    def _metrics(
        self, micro_batch: MicroBatch, tokens: Tokens, losses: Tensor, clipped: Tensor, version: int
    ) -> dict[str, float]:
        fresh = micro_batch.collect(lambda batch: batch.tokens.versions, self.device) == version
        kl = token_kl(tokens.old, tokens.sampler)
        per_token = {
            "loss": losses,
            "entropy": tokens.entropy,
            "clipped": clipped,
            "fresh_tokens": fresh,
            "fresh_kl": kl * fresh,
            "stale_kl": kl * ~fresh,
            "masked": importance_mask(self.loss, tokens),
        }
        return {name: values.sum().item() for name, values in per_token.items()} | {"tokens": len(losses)}

    def _loss_inputs(self, micro_batch: MicroBatch, scores: Scores, updated: bool) -> Tokens:
        device, logprobs = self.device, scores.logprobs
        has_reference = bool(micro_batch.members[0].batch.reference_logprobs)
        tokens = Tokens(
            logprobs=logprobs,
            entropy=scores.entropy,
            old=micro_batch.collect(lambda batch: batch.old_logprobs, device) if updated else logprobs.detach(),
            sampler=micro_batch.collect(lambda batch: batch.tokens.logprobs, device),
            advantage=micro_batch.collect(lambda batch: batch.advantages, device),
            reference=micro_batch.collect(lambda batch: batch.reference_logprobs, device) if has_reference else None,
        )
        if self.loss.ratio:
            log_ratio, length = micro_batch.sequence_ratios(device)
            tokens = replace(tokens, sequence_log_ratio=log_ratio, sequence_length=length)
        if self.loss.top_tokens:
            sampled = micro_batch.collect(lambda batch: batch.tokens.ids, device)
            top = TopTokens(
                logprobs=scores.others,
                sampler=micro_batch.collect(lambda batch: batch.tokens.top_logprobs, device),
                sampled=sampled[:, None] == micro_batch.collect(lambda batch: batch.top_ids, device),
            )
            tokens = replace(tokens, top=top)
        return tokens

    def _head_loss(self, micro_batch: MicroBatch, scores: Scores, counts: Counter[str]) -> Tensor:
        """Returns the micro-batch's part of the weighted sum of each head's mean loss per labelled turn."""
        heads = self.heads
        labels = micro_batch.collect(lambda batch: batch.head_labels, self.device)
        losses = head_losses(heads, scores.heads, labels)
        means = [heads[name].weight * loss.sum() / max(1, counts[f"head/{name}"]) for name, loss in losses]
        return torch.stack(means).sum()
