"""The slow, obvious learner: every sequence by itself, through transformers' own attention and logits."""

import io
import zlib

import numpy as np
import torch
from PIL import Image

from counterturn.credit.core.trained import is_scored
from counterturn.learner.losses.policy import Tokens, policy_loss
from counterturn.learner.training.group_batch import GroupBatch
from counterturn.learner.tree.prefix_tree import TokenSequence
from counterturn.learner.vision.image_tokens import keys_in


def flat_inputs(model, text):
    """With images, the model itself places their features and works out their positions."""
    ids = torch.from_numpy(text.ids[None, :-1]).to(model.device)
    if not (shown := [text.image_inputs[key] for key in keys_in(text.ids)]):
        return {"input_ids": ids}
    pixels = shown[0].processor([Image.open(io.BytesIO(image.file)) for image in shown], return_tensors="pt")
    kinds = {"mm_token_type_ids": (ids < 0).int()} if shown[0].grid else {}
    return {"input_ids": ids.masked_fill(ids < 0, model.config.image_token_id), **pixels, **kinds}


def allowed(text, vocabulary):
    """[scored tokens, vocabulary]: whether each token could be sampled there."""
    bitmasks = (zlib.decompress(mask) if mask else b"\xff" * vocabulary for mask in text.masks)
    rows = [np.unpackbits(np.frombuffer(each, np.uint8), count=vocabulary, bitorder="little") for each in bitmasks]
    return torch.from_numpy(np.array(rows, bool))


def flat_distributions(model, text, temperature=1.0):
    scored = torch.from_numpy(text.scored).to(model.device)
    logits = model(**flat_inputs(model, text), logits_to_keep=scored - 1, use_cache=False).logits[0]
    logits = logits if len(logits) == len(scored) else logits[scored - 1]  # Some families keep them all.
    if text.masks:
        logits = logits.masked_fill(~allowed(text, logits.shape[1]), -1e5)
    return (logits.float() / temperature).log_softmax(-1)


def flat_logprobs(model, text, temperature=1.0):
    targets = torch.from_numpy(text.ids[text.scored, None]).to(model.device)
    return flat_distributions(model, text, temperature).gather(1, targets)[:, 0]


def turn_logprobs(model, episode, temperature=1.0, chat=None):
    """Each turn's action, in the context that the record says the sampler saw. Images need the `chat`."""
    pairs = zip((chat.with_image_ids(episode) if chat else episode).contexts(), episode.turns, strict=True)
    image_inputs = chat.image_processor.image_inputs(episode.images) if chat else {}
    texts = (
        TokenSequence(np.array(ids + turn.written()), np.array(turn.positions(len(ids))), image_inputs)
        for ids, turn in pairs
    )
    return [flat_logprobs(model, text, temperature) for text in texts]


def flat_values(model, weight, batch):
    """A value head's output before each turn, from the model's own hidden states."""
    contexts = [torch.tensor([ids]) for episode in batch.group.episodes for ids in episode.contexts()]
    with torch.no_grad():
        states = torch.stack([model(ids, output_hidden_states=True).hidden_states[-1][0, -1] for ids in contexts])
    states = (states - states.mean(1, keepdim=True)) / (states.var(1, keepdim=True, correction=0) + 1e-5).sqrt()
    return (states @ weight[0, 1:] + weight[0, 0]) / states.shape[1]


def flat_backward(model, groups, chat, methods, loss, temperature=1.0, reference=None, teacher=None, value_head=None):
    """Leaves the gradient of one step in the model and any `value_head`, and gives each group's credit by its id."""
    batches = [GroupBatch(group, chat, methods) for group in groups if any(map(is_scored, group.episodes))]
    methods.on_batch([methods.measure(batch.group for batch in batches)])
    batches = [batch for batch in batches if not methods.left_out(batch.group)]
    count = sum(len(turn.action) for batch in batches for turn in batch.turns)
    values = {batch: flat_values(model, value_head, batch) for batch in batches if methods.valuing}

    @torch.no_grad()
    def score(batch, actions):
        if teacher:
            batch.teacher_logprobs = [flat_logprobs(teacher, text) for text in batch.sequences]
        heads = {methods.valuing: values[batch].double().numpy()} if values else {}
        actions = actions or [flat_logprobs(model, text) for text in batch.sequences]
        batch.take_logprobs(actions, [flat_logprobs(model, text) for text in batch.probes], heads)

    # The benchmarks time this as their baseline, so it makes a pass ahead only where the credit needs one.
    ahead = temperature != 1 or methods.requiring("scored_batch")
    for batch in batches if ahead else ():
        score(batch, None)
    ranks = [methods.measure_scored(batch.scored for batch in batches)] if ahead else []
    for batch in batches:
        every = [flat_distributions(model, text, temperature) for text in batch.sequences]
        targets = torch.tensor([token for turn in batch.turns for token in turn.action])
        distributions = torch.cat(every)
        logprobs = distributions.gather(1, targets[:, None])[:, 0]
        if not ahead:
            score(batch, [logprobs.detach()])
        credit = batch.assign_credit(ranks)
        with torch.no_grad():
            anchor = reference and torch.cat([flat_logprobs(reference, text, temperature) for text in batch.sequences])
        with torch.set_grad_enabled(bool(loss.entropy_bonus)):
            entropy = -(distributions.exp() * distributions).sum(-1)
        advantage = np.array([a for a, turn in zip(credit.advantage, batch.turns, strict=True) for _ in turn.action])
        tokens = Tokens(
            logprobs=logprobs,
            entropy=entropy,
            old=logprobs.detach(),
            sampler=torch.tensor([value for turn in batch.turns for value in turn.logprobs]),
            advantage=torch.tensor(advantage + (0 if credit.token_advantage is None else credit.token_advantage)),
            reference=anchor,
        )
        (policy_loss(loss, tokens)[0].sum() / count).backward()
        if values:
            errors = values[batch] - torch.tensor(credit.value_targets)
            (errors.square().sum() / 2 / sum(map(len, values.values()))).backward()
    return {batch.group.id: batch.credit for batch in batches}
