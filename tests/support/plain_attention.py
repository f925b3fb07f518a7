"""The slow, obvious attention over a tree: one full matrix of scores in float64, differentiated by autograd."""

import numpy as np
import torch

from counterturn.learner.tree.layout import AttentionSettings
from counterturn.learner.tree.passes import TrainPass
from counterturn.learner.tree.prefix_tree import TokenSequence, Tree

CASES = {
    "plain": {},
    "window": {"window": 9},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": True},
    "small-values": {"value_size": 8},
    "large-values": {"value_size": 24},
    "all": {"window": 9, "softcap": 1.5, "sinks": True, "value_size": 8},
}
"""Arguments of `attention_errors`."""


def plain_attention(tree, q, k, v, settings):
    """Tensors are [1, heads, nodes, head size], with the nodes in the tree's order."""
    visible = np.zeros((len(tree.tokens),) * 2, bool)
    for node in range(len(visible)):
        visible[node, tree.path_to(node)[-(settings.window or 0) :]] = True
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q @ k.mT * settings.scale
    if settings.softcap:
        scores = settings.softcap * torch.tanh(scores / settings.softcap)
    weights = scores.exp() * torch.from_numpy(visible)
    sinks = 0 if settings.sinks is None else settings.sinks.exp()[:, None, None]
    return weights / (weights.sum(-1, keepdim=True) + sinks) @ v


def _texts(*spans):
    return [TokenSequence.of(np.concatenate([np.arange(*span) for span in text]), [0]) for text in spans]


TRAINED = _texts([(0, 70)], [(0, 30), (100, 140)], [(0, 30), (100, 110), (200, 201)], [(0, 5), (300, 350)], [(7, 9)])
PROBES = _texts([(0, 50), (400, 420)], [(0, 30), (100, 141)], [(500, 512)])
ONE_TOKEN_PROBES = _texts([(0, 50), (400, 401)], [(0, 30), (100, 141)], [(0, 69), (400, 401)])


def attention_errors(
    device, dtype, window=None, softcap=None, sinks=False, value_size=16, size=16, heads=slice(0, 4), probes=PROBES
):
    """Returns, by name, the relative errors of a training pass, its probes and its gradients on random inputs.

    The passes get only `heads` of four query heads, which share two key heads.
    """
    train_pass = TrainPass(TRAINED, probes)
    probe_pass = train_pass.take_probes()
    tree = Tree([text.ids[:-1] for text in (*TRAINED, *probes)])
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (4, size), "k": (2, size), "v": (2, value_size), "grad": (4, value_size)}
    exact = {
        name: torch.randn(1, len(tree.tokens), *shape, generator=generator).transpose(1, 2).to(dtype).double()
        for name, shape in shapes.items()
    }
    grad = exact.pop("grad")[:, heads, train_pass.nodes]
    exact |= {"sinks": torch.tensor([2.0, -1, 0.5, 4]).double()} if sinks else {}
    ours = {name: tensor.to(device, dtype).requires_grad_() for name, tensor in exact.items()}
    exact = {name: tensor.requires_grad_() for name, tensor in exact.items()}

    settings = AttentionSettings(1.2 * size**-0.5, window, softcap, exact.get("sinks"))
    whole = plain_attention(tree, exact["q"], exact["k"], exact["v"], settings)[:, heads]
    settings = settings._replace(sinks=ours["sinks"][heads] if sinks else None)
    key_heads = slice(heads.start // 2, (heads.stop + 1) // 2)

    def attend(layout):
        parts = (ours["q"][:, heads], ours["k"][:, key_heads], ours["v"][:, key_heads])
        return layout.attend(0, *(part[:, :, layout.nodes] for part in parts), settings)

    pairs = {"out": (attend(train_pass), whole[:, :, train_pass.nodes])}
    with torch.no_grad():
        pairs["probes"] = (attend(probe_pass), whole[:, :, probe_pass.nodes])
    found = torch.autograd.grad(pairs["out"][0], list(ours.values()), grad.to(device, dtype))
    expected = torch.autograd.grad(pairs["out"][1], list(exact.values()), grad)
    pairs |= dict(zip(ours, zip(found, expected, strict=True), strict=True))
    return {name: ((first.cpu() - second).norm() / second.norm()).item() for name, (first, second) in pairs.items()}
