"""The models behind scorers: a fixed cross-encoder that remembers its answers, and one that learns."""

import random
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from counterturn.credit.core.examiner import Pair, Scorer, ScorerExample
from counterturn.envs.core.errors import require
from counterturn.learner.control_tokens import ControlTokens
from counterturn.learner.model.loading import load_config, load_pretrained
from counterturn.learner.model.tensor_files import read_tensors, write_tensors

BATCH = 16
REMEMBERED = 200_000
"""How many scores are cached, at about 150 bytes each."""
OUTPUT_RATE = 50
"""The output layer's learning rate is so many times the rest's, since that layer begins at 0."""
LONGEST_TOKEN = 20
"""Before a text is tokenised, it is cut to so many characters for each token that the model takes."""


def class_of(scorer: Scorer) -> int | None:
    """Returns the index of the class whose probability is the score, from the model's configuration alone.

    It is None for a scorer that learns, and for a model with one output if the scorer names no label.
    """
    labels = {str(name).lower(): int(index) for index, name in load_config(scorer.model).id2label.items()}
    if scorer.lr or (len(labels) == 1 and not scorer.label):
        return None
    require(
        scorer.label.lower() in labels,
        f"The scorer {scorer.model} has no class {scorer.label!r}. Its classes are: {', '.join(labels)}.",
    )
    return labels[scorer.label.lower()]


class CrossEncoder:
    """A text classifier that scores pairs of texts, and caches the scores.

    It stays in evaluation mode, so it draws nothing from torch's generator.
    """

    def __init__(self, scorer: Scorer, device: str) -> None:
        self._scorer = scorer
        self._device = device
        self._class = class_of(scorer)
        self._tokenizer = load_pretrained(AutoTokenizer.from_pretrained, scorer.model)
        require(self._tokenizer.pad_token, f"The scorer {scorer.model} has no padding token. Use a text encoder.")
        self._controls = ControlTokens(self._tokenizer)
        self._model = self._build().to(device).eval()
        self._length = min(
            scorer.max_tokens,
            self._tokenizer.model_max_length,
            # RoBERTa's positions begin at 2.
            getattr(self._model.config, "max_position_embeddings", scorer.max_tokens + 2) - 2,
        )
        self._known: OrderedDict[bytes, float] = OrderedDict()
        self.tokens = 0
        """How many tokens it has read."""

    @torch.no_grad()
    def score(self, pairs: Sequence[Pair]) -> list[float]:
        """Returns a probability for each pair. Pairs that are not cached are batched by length."""
        keys = [blake2b(ascii(pair).encode(), digest_size=16).digest() for pair in pairs]
        new = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in self._known}
        by_length = sorted(new, key=lambda key: sum(map(len, new[key])))
        for start in range(0, len(new), BATCH):
            logits = self._logits([new[key] for key in by_length[start : start + BATCH]])
            answers = logits[:, 0].sigmoid() if self._class is None else logits.softmax(-1)[:, self._class]
            self._known.update(zip(by_length[start : start + BATCH], answers.tolist(), strict=True))
        found = [self._known[key] for key in keys]
        for key in keys:
            self._known.move_to_end(key)
        while len(self._known) > REMEMBERED:
            self._known.popitem(last=False)
        return found

    def _build(self) -> Any:
        model, missing = self._pretrained()
        require(not missing, f"The scorer {self._scorer.model} is no trained classifier: it lacks {missing[:2]}.")
        return model

    def _pretrained(self, **changes: Any) -> tuple[Any, list[str]]:
        """Returns the pretrained model, and the names of the weights that its files do not hold."""
        loader = AutoModelForSequenceClassification.from_pretrained
        model, report = load_pretrained(
            loader, self._scorer.model, dtype=torch.float32, output_loading_info=True, **changes
        )
        return model, sorted(report["missing_keys"])

    def _logits(self, pairs: Sequence[Pair]) -> Tensor:
        """Returns the model's logits, as [pairs, outputs]."""
        most = self._length * LONGEST_TOKEN
        sides = ([text[:most].encode(errors="replace").decode() for text in side] for side in zip(*pairs, strict=True))
        texts = [list(map(self._controls.spaced, side)) for side in sides]
        inputs = self._tokenizer(
            *texts,
            truncation=True,
            max_length=self._length,
            padding=True,
            split_special_tokens=True,  # A policy that writes "[SEP]" does not end its text.
            return_tensors="pt",
        )
        self.tokens += int(inputs["attention_mask"].sum())
        logits: Tensor = self._model(**inputs.to(self._device)).logits
        return logits


class LearnedCrossEncoder(CrossEncoder):
    """A cross-encoder that is trained during the run. It owns its optimizer, and starts by scoring 0.5."""

    def __init__(self, scorer: Scorer, device: str) -> None:
        super().__init__(scorer, device)
        output = list(self._output.parameters())
        body = [weight for weight in self._model.parameters() if all(weight is not other for other in output)]
        groups: list[dict[str, Any]] = [{"params": body}, {"params": output, "lr": scorer.lr * OUTPUT_RATE}]
        self._optimizer = torch.optim.Adam(groups, scorer.lr)

    def learn(self, examples: Sequence[ScorerExample], seed: int) -> None:
        """Trains for one pass on a sample of the examples, by cross-entropy, whose minimum is the targets' mean."""
        chosen = random.Random(seed).sample(examples, min(len(examples), self._scorer.max_lessons))
        for start in range(0, len(chosen), BATCH):
            pairs, targets = zip(*chosen[start : start + BATCH], strict=True)
            logits = self._logits(pairs)[:, 0]
            nn.functional.binary_cross_entropy_with_logits(logits, logits.new_tensor(targets)).backward()
            nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
        self._known.clear()

    def save(self, path: Path) -> None:
        """Writes the weights and the optimizer's state to one file."""
        tensors = {f"model/{name}": weight for name, weight in self._model.named_parameters()}
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{key}": value for key, value in state.items()}
        write_tensors(tensors, path)

    @torch.no_grad()
    def load(self, path: Path) -> None:
        """Reads the weights and the optimizer's state that `save` wrote."""
        state: dict[int, dict[str, Tensor]] = {}
        for name, tensor in read_tensors(path).items():
            owner, _, key = name.partition("/")
            if owner == "model":
                self._model.get_parameter(key).copy_(tensor)
            else:
                state.setdefault(int(owner), {})[key] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

    @torch.no_grad()
    def _build(self) -> Any:
        """Returns the model with its output layer zeroed. Whatever classes it has, only the first output is used."""
        model, missing = self._pretrained()
        generator = torch.Generator().manual_seed(0)
        for name, weight in model.named_parameters():
            if name in missing and weight.ndim == 2:
                weight.normal_(std=0.02, generator=generator)
        self._output = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
        for weight in self._output.parameters():
            weight.zero_()
        return model
