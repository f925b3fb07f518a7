"""Tiny random cross-encoders, a user's method that asks them, and a command line whose learned scorer dies once."""

import asyncio
import os
import signal
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from counterturn.actors.scorer import actor as scorer
from counterturn.cluster.cli import main as cli
from counterturn.cluster.runtime import pools
from counterturn.credit import Credit, Method, Scorer
from counterturn.learner.model.scratch import fit_tokenizer

from support.models import CORPUS

NLI = ("contradiction", "ENTAILMENT", "neutral")


def write_encoder(folder, labels=NLI):
    """Of DeBERTa-v3's architecture. With no labels, it has no classifier."""
    tokenizer = fit_tokenizer(CORPUS, 320)
    sizes = {"hidden_size": 16, "pooler_hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    settings = {"num_attention_heads": 2, "vocab_size": len(tokenizer), "initializer_range": 0.3}
    settings |= {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}
    config = AutoConfig.for_model("deberta-v2", **sizes, **settings, id2label=dict(enumerate(labels or "ab")))
    torch.manual_seed(0)
    (AutoModelForSequenceClassification if labels else AutoModel).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@dataclass
class Judged(Method):
    """Pays each turn by a judge's opinion of its action, and needs no branch."""

    model: str
    label: str = "neutral"
    asks: str = "judge"

    def scorer_models(self):
        return {"judge": Scorer(model=self.model, label=self.label)}

    async def examine(self, group, examiner):
        turns = [turn for episode in group.episodes for turn in episode.turns]
        answers = await examiner.score(self.asks, [("Is it good?", turn.message["content"]) for turn in turns])
        examiner.report("opinion", answers, "spread")
        for turn, answer in zip(turns, answers, strict=True):
            turn.scores["judge"] = answer

    def credit(self, scored):
        opinions = np.array([turn.scores["judge"] for turn in scored.turns])
        return Credit(opinions, parts={"judge": opinions})


class Mortal(scorer.ScorerHost):
    async def score(self, queries):
        """Dies at its first query after the run's first step, once that step's checkpoint has been written."""
        out = Path(os.environ["RUN"])
        if '{"step": 1,' in (out / "metrics.jsonl").read_text() and not (mark := out.with_suffix(".died")).exists():
            while not (out / "checkpoints" / "step-000001").exists():
                await asyncio.sleep(0.05)
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return await super().score(queries)


if __name__ == "__main__":
    from support import encoders  # Under the name by which the actors' processes import it.

    with mock.patch.object(pools, "ScorerHost", encoders.Mortal):
        cli.main()
