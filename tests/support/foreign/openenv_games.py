"""Games for OpenEnv, and its real server on loopback."""

import contextlib
import socket
import threading

import uvicorn
from fastmcp import FastMCP
from openenv.core import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)


class Words(Action):
    words: str


class Sum(Action):
    total: int


class Told(Observation):
    text: str
    secret: str = ""


class Repeat(Environment):
    """Pays a tenth for each letter of a reply, and 1 for the seed, which ends it."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state, wanted = State(), ""

    def reset(self, seed=None, greeting="Say"):
        self.wanted = str(seed)
        return Told(text=f"{greeting} {seed}", secret="hidden")

    def step(self, action):
        if action.words == "crash":
            raise OSError("The disk is full.")
        right = action.words == self.wanted
        return Told(text=f"Heard {action.words}", reward=1.0 if right else len(action.words) / 10, done=right)


class Sums(Repeat):
    """Lists its tasks, and takes an action that is not text."""

    def list_splits(self):
        return ["train", "validation"]

    def num_tasks(self, split):
        return {"train": 5, "validation": 2}[split]

    def reset(self, split, index):
        self.wanted = index + 2
        return Told(text=f"{split}: {index} + 2")

    def step(self, action):
        return Told(text="", reward=float(action.total == self.wanted), done=True)


class Tools(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("tools")

        @server.tool
        def double(number: int) -> int:
            """Doubles a number."""
            return 2 * number

        super().__init__(server)

    def reset(self, seed=None):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError


GAMES = {Repeat: (Words, Told), Sums: (Sum, Told), Tools: (CallToolAction, CallToolObservation)}


@contextlib.contextmanager
def served(game, sessions=8):
    """Its URL."""
    application = create_fastapi_app(game, *GAMES[game], max_concurrent_envs=sessions)
    server = uvicorn.Server(uvicorn.Config(application, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
