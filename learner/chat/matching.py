"""Follows a reply through a grammar with llguidance, and says which tokens may come next.

llguidance is imported only when a grammar is first used, since a bare GPU image lacks it.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from counterturn.envs.core.errors import InputError, RunError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Matchers:
    """Compiles grammars for one tokenizer.

    It makes the same calls as vLLM's `guidance` back end, so the embedded engine, vLLM and the learner all get the
    same bitmasks. A matcher that cannot go on allows only the tokenizer's end token.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def start(self, grammar: str) -> "LLMatcher":
        """Returns a matcher at the start of a reply.

        Each is compiled anew. Even the `deep_copy` of a matcher shares its lexer, whose states would add up over the
        replies until llguidance's limit broke every copy.
        """
        from llguidance import LLMatcher

        return LLMatcher(self._vocabulary, grammar, log_level=0)

    def fault(self, grammar: str) -> str:
        """Returns why no reply can be sampled under a grammar, or an empty string."""
        matcher = self.start(grammar)
        matcher.compute_bitmask()
        return matcher.get_error()

    def is_special(self, token: int) -> bool:
        """Says whether a token is left out of all text in a grammar, which can then only name it by its id."""
        return self._vocabulary.is_special_token(token)

    def replay(self, grammar: str, ids: Sequence[int]) -> Iterator[bytes]:
        """Yields the bitmask that each id of a reply was sampled under."""
        matcher = self.start(grammar)
        for position, token in enumerate(ids):
            bitmask = matcher.compute_bitmask()
            if token // 8 >= len(bitmask) or not bitmask[token // 8] >> token % 8 & 1:
                raise RunError(
                    f"Token {position + 1} of a reply breaks the grammar that it was sampled under. The sampler had "
                    "another tokenizer, or another version of llguidance."
                )
            yield bitmask
            matcher.consume_token(token)

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        try:
            return from_tokenizer(self._tokenizer)
        except ValueError as error:
            raise InputError(f"llguidance cannot read the model's tokenizer: {error}") from error
