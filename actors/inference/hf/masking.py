"""Rules out, while replies are sampled, the tokens that their grammars do not allow."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from counterturn.actors.inference.engine import GenerationRequest
from counterturn.learner.chat.matching import Matchers
from counterturn.learner.tree.token_masks import FREE, TokenMasks, numbered


class Masking:
    """Follows each reply of a batch through its request's grammar. A request without one is left as it is."""

    def __init__(self, requests: Sequence[GenerationRequest], matchers: Callable[[], Matchers]) -> None:
        """`matchers` is called only if some request has a grammar."""
        self._matchers = {
            index: matchers().start(request.grammar) for index, request in enumerate(requests) if request.grammar
        }

    def apply(self, logits: Tensor, live: Sequence[int]) -> Tensor:
        """Returns the masked logits [rows, vocabulary] of the next tokens of the requests with the indices `live`."""
        if self._matchers.keys().isdisjoint(live):
            return logits
        bitmasks = [self._matchers[index].compute_bitmask() if index in self._matchers else FREE for index in live]
        vocabulary = logits.shape[1]
        masks = TokenMasks.of(*numbered(bitmasks), vocabulary, logits.device)
        return logits.masked_fill(masks.forbidden(0, vocabulary), -torch.inf)

    def advance(self, index: int, token: int) -> None:
        """Appends a token to the reply of the request with this index."""
        if index in self._matchers:
            self._matchers[index].consume_token(token)
