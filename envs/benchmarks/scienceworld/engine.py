"""Runs many worlds in one JVM, which the episodes of a process share.

The simulator keeps three things in globals: its random numbers, its counter of object ids and its simplifications.
Each world has its own, which are put in place before it moves. So worlds move one at a time.
"""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from counterturn.envs.benchmarks.scienceworld.jvm import Jvm
from counterturn.envs.core.errors import RunError
from counterturn.envs.core.waiting import queued

UNDONE = "That cannot be done."
JVM_TRIES = 2


@dataclass(frozen=True)
class Setup:
    """Names what the simulator loads: a task type, its variation, and simplifications joined by commas."""

    task_type: str
    variation: int
    simplifications: str


@dataclass(frozen=True)
class Answer:
    """Holds the simulator's response to a command. `state` is a hash of what the agent can see and has achieved."""

    text: str
    score: int
    """The score runs from 0 to 100, and is −100 once the task is lost."""
    completed: bool
    crashed: bool
    """The command caused an exception in the simulator, after which that world cannot go on."""
    state: str

    @property
    def understood(self) -> bool:
        """Returns whether the simulator could parse the command."""
        return not self.text.startswith(("No known action", "Unknown action"))


class Engine:
    """Owns a JVM, and the handles of the simulator's globals in it."""

    def __init__(self) -> None:
        self.jvm = Jvm()
        classes = self.jvm.classes
        self.new_interface = classes.scienceworld.runtime.pythonapi.PythonInterface
        self.new_random = classes.java.util.Random
        self.ids = classes.util.UniqueIdentifier
        self.simplify = classes.main.scala.scienceworld.runtime.SimplifierProcessor.parseSimplificationStr
        self.routes = classes.scienceworld.goldagent.PathFinder.precomputedExhaustivePaths()
        self._random = classes.Class.forName("scala.util.Random$").getField("MODULE$").get(None)
        self._generator = classes.Class.forName("scala.util.Random").getDeclaredField("self")
        self._generator.setAccessible(True)

    def draw_from(self, generator: Any) -> None:
        """Makes the simulator's global random numbers come from `generator`."""
        self._generator.set(self._random, generator)


class World:
    """Holds one loaded variation, with its own copy of the simulator's globals.

    It may be used only while the engine is held: see `SharedEngine.held_by`.
    """

    def __init__(self, engine: Engine, setup: Setup, with_gold_path: bool = False) -> None:
        self.engine = engine
        self._generator = engine.new_random()
        engine.draw_from(self._generator)
        self._interface = engine.new_interface()
        # The gold agent remembers routes from other worlds.
        engine.routes.clear()
        error = self._interface.load(setup.task_type, setup.variation, setup.simplifications, with_gold_path)
        # It holds the objects of every variation of every task, which are most of a world's memory.
        getattr(self._interface, "taskMaker_$eq")(None)
        option = self._interface.agentInterface()
        self._agent = option.get()
        self._parser = self._agent.inputParser()
        monitor = self._agent.objMonitor()
        self._focus = monitor.monitoredObjects()
        engine.jvm.release(option, monitor)
        if error:
            raise RunError(f"ScienceWorld cannot load {setup}: {error}")
        self._simplifications = self._agent.simplificationStr()
        self._ids = engine.ids.count()
        self._question = ""
        self.task: str = self._interface.getTaskDescription()

    def gold_path(self) -> list[str]:
        """Returns the commands of the benchmark's solution. The world must have been loaded `with_gold_path`."""
        path = self._interface.getGoldActionSequence()
        commands = [path.get(index) for index in range(path.size())]
        self.engine.jvm.release(path)
        return commands

    def step(self, command: str) -> Answer:
        """Puts this world's globals in place, and plays a command."""
        engine = self.engine
        interface = self._interface
        engine.draw_from(self._generator)
        getattr(engine.ids, "count_$eq")(self._ids)
        engine.jvm.release(engine.simplify(self._simplifications))
        text = interface.step(command)
        self._ids = engine.ids.count()
        self._question = (self._question or text) if self._parser.isInAmbiguousState() else ""
        score = round(100 * interface.getScore())
        return Answer(text, score, interface.getCompleted(), self._agent.isInErrorState(), self._state())

    def free(self) -> None:
        """Releases the world's objects in the JVM."""
        self.engine.jvm.release(self._generator, self._interface, self._agent, self._parser, self._focus)

    def _state(self) -> str:
        """Hashes what the agent can see and has achieved. The clock is left out, or no state would come twice."""
        interface = self._interface
        focus = None
        if self._focus.nonEmpty():
            focused = self._focus.head()
            focus = focused.uuid()
            self.engine.jvm.release(focused)
        # Sorted, since things are listed in the order in which they came.
        seen = [sorted(text.splitlines()) for text in (interface.freeActionLook(), interface.freeActionInventory())]
        facts = [seen, interface.getGoalProgressStr(), focus, self._question]
        return hashlib.blake2b(json.dumps(facts).encode(), digest_size=8).hexdigest()


class SharedEngine:
    """Owns the process's engine, which lives from its first use until its last user has left.

    It is held for one call, never for an episode, so episodes that wait for each other cannot deadlock.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._engine: Engine | None = None
        self._users: set[object] = set()

    @contextmanager
    def held_by(self, user: object) -> Iterator[Engine]:
        """Lends out the engine, in a new JVM if need be. Any error in the block ends the JVM, and is a `RunError`."""
        with queued(self._lock):
            self._users.add(user)
            try:
                if self._engine and not self._engine.jvm.alive():
                    self._stop()
                self._engine = self._engine or Engine()
                yield self._engine
            except BaseException as error:
                # The call may still be running there, and changing the globals.
                self._stop()
                if isinstance(error, Exception) and not isinstance(error, RunError):
                    raise RunError(f"ScienceWorld's JVM failed: {error}") from error
                raise

    def leave(self, user: object, world: World | None) -> None:
        """Removes a user and frees its world. The last user to leave stops the JVM."""
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._stop()
            elif world and world.engine is self._engine and world.engine.jvm.alive():
                world.free()

    def _stop(self) -> None:
        if self._engine:
            self._engine.jvm.close()
        self._engine = None


_shared = SharedEngine()


class Simulator:
    """Plays one episode after another on the shared engine.

    It records the episode's commands, so that a world whose JVM has died can be rebuilt in the next one.
    """

    def __init__(self) -> None:
        self._world: World | None = None

    def load(self, setup: Setup) -> str:
        """Starts an episode in a new world, and returns the task's description."""
        self._setup = setup
        self._commands: list[str] = []
        self._last: Answer | None = None
        with _shared.held_by(self) as engine:
            return self._rebuild(engine).task

    def step(self, command: str) -> Answer:
        """Plays a command. One that crashes the simulator, or two JVMs in a row, is undone.

        It would otherwise be a loss, or a way out of one. Only a JVM that cannot rebuild the world raises `RunError`.
        """
        for _ in range(JVM_TRIES):
            with suppress(RunError), _shared.held_by(self) as engine:
                answer = self._world_in(engine).step(command)
                if not answer.crashed:
                    self._commands.append(command)
                    self._last = answer
                    return answer
                break
        with _shared.held_by(self) as engine:
            self._rebuild(engine)
        if self._last is None:
            raise RunError(f"ScienceWorld crashed at the start of {self._setup}.")
        return replace(self._last, text=UNDONE, crashed=True)

    def gold_path(self) -> list[str]:
        """Returns the benchmark's own solution, which is worked out in a separate world."""
        with _shared.held_by(self) as engine:
            world = World(engine, self._setup, with_gold_path=True)
            commands = world.gold_path()
            world.free()
            return commands

    def close(self) -> None:
        """Frees the current world, and stops the JVM if no other simulator uses it."""
        _shared.leave(self, self._world)
        self._world = None

    def _world_in(self, engine: Engine) -> World:
        return self._world if self._world and self._world.engine is engine else self._rebuild(engine)

    def _rebuild(self, engine: Engine) -> World:
        if self._world and self._world.engine is engine:
            self._world.free()
        self._world = World(engine, self._setup)
        for command in self._commands:
            self._world.step(command)
        return self._world
