"""The interface of environments that run the user's code in other processes."""

from abc import abstractmethod

from counterturn.envs.core.protocol import Environment


class OutOfProcess(Environment):
    """An environment whose user's code runs in processes that it owns, so a call that hangs there can be ended."""

    @property
    def missed_reply(self) -> bool:
        """Tells whether the latest reply never reached the user's code, and so cannot have caused what that does."""
        return False

    async def load(self) -> object:
        """Waits for an import that all instances share, if there is one. It has a deadline of its own."""
        return None

    @abstractmethod
    async def whereabouts(self) -> str:
        """Returns a sentence that says where the user's code stands, or "" if it does not say."""

    def kill(self) -> None:
        """Ends the processes at once, where `close` could wait behind a call that hangs."""
