"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to save and stop, and a second Ctrl-C into an immediate end."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar

from counterturn.envs.core.errors import Terminated

T = TypeVar("T")
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CLEANUP_SECONDS = 5
"""How long a command may take to clean up after a second Ctrl-C."""


class Stopped(Exception):
    """Raised when a run ends early because it was asked to stop."""


@dataclass
class StopRequest:
    """Carries a request to stop from a signal handler, or from the calling thread, to the work."""

    asked: Future[int] = field(default_factory=Future)
    """It holds the signal's number once the work has been asked to stop."""
    forced: Future[None] = field(default_factory=Future)
    """It is done once the work must end without saving."""
    saves_first: bool = False
    """Whether the work watches `asked` itself. Otherwise it has nothing to save, and is cancelled."""

    def exit(self) -> Terminated:
        """Returns the exception that ends a command with the shell's code for the signal."""
        return Terminated(128 + (self.asked.result() if self.asked.done() else signal.SIGTERM))


_REQUEST: ContextVar[StopRequest | None] = ContextVar("stop_request", default=None)


@contextmanager
def stoppable() -> Iterator[StopRequest]:
    """Yields the stop request for the work in this block: the enclosing block's if there is one, or a new one."""
    token = _REQUEST.set(request := _REQUEST.get() or StopRequest())
    try:
        yield request
    finally:
        _REQUEST.reset(token)


@contextmanager
def saving_on_stop() -> Iterator[StopRequest]:
    """Makes a signal or an interrupt set the stop request instead of ending the work, so that the work can save."""

    def handle(number: int, _: object) -> None:
        if not request.asked.done():
            request.asked.set_result(number)
            _announce(number)
        elif number == signal.SIGINT and not request.forced.done():
            request.forced.set_result(None)
            # At exit Python waits for every thread, and under --debug one of them may be in a long step.
            timer = threading.Timer(CLEANUP_SECONDS, os._exit, [128 + number])
            timer.daemon = True
            timer.start()
            raise KeyboardInterrupt

    # A signal that is ignored stays so: that is how `nohup` and a shell's background jobs work.
    handled = [number for number in SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
    with stoppable() as request, _handling(handled, handle) as restored:
        request.saves_first = True
        try:
            yield request
        finally:
            request.saves_first = False
            if request.asked.done():  # Schedulers and shells repeat these two, which would cut the clean-up short.
                restored.update({number: signal.SIG_IGN for number in restored if number != signal.SIGINT})


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[dict[int, Any]]:
    """Installs a signal handler if this is the main thread, and yields the handlers that it will restore."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if on_main_thread}
    try:
        yield before
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _announce(number: int) -> None:
    """Says what happens next. If the terminal has gone, discards all later output, since writing it would raise.

    It writes directly and does not log, because it runs in a signal handler, which may have interrupted a log call.
    """
    advice = " Press Ctrl-C again to end at once, without saving." * (number == signal.SIGINT)
    try:
        os.write(2, f"\nFinishing the step and saving.{advice}\n".encode())
    except OSError:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)


def on_own_thread(work: Callable[[], T]) -> T:
    """Runs work on a new thread, away from the caller's event loop, and passes interrupts on to it.

    An interrupt is raised once the work has saved and cleaned up, and a second one makes it skip the saving.
    SIGTERM and SIGHUP end a program that has no handler for them as usual, but only after the work has saved.
    """
    request = StopRequest()
    fatal: list[int] = []
    outcome: Future[T] = Future()

    def begin() -> None:
        _REQUEST.set(request)
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    def finish() -> None:
        while not outcome.done():
            wait([outcome], timeout=0.2)  # An interrupt that reaches another thread does not end an endless wait.

    def handle(number: int, _: object) -> None:
        fatal.append(number)
        if not request.asked.done():
            request.asked.set_result(number)
            _announce(number)

    try:
        with _handling([number for number in SIGNALS if signal.getsignal(number) is signal.SIG_DFL], handle):
            try:
                threading.Thread(target=copy_context().run, args=(begin,), name="counterturn").start()
                finish()
            except BaseException:
                try:
                    if not request.asked.done():
                        request.asked.set_result(signal.SIGINT)
                        finish()
                finally:
                    request.forced.set_result(None)
                    finish()
                raise
    finally:
        if fatal:
            signal.raise_signal(fatal[0])
    return outcome.result()


def stop_if_interrupted() -> None:
    """Raises `KeyboardInterrupt` in work that `on_own_thread` runs, if its caller has been interrupted."""
    if (request := _REQUEST.get()) and request.asked.done():
        raise KeyboardInterrupt


def when_done(future: Future[Any], callback: Callable[[], object]) -> None:
    """Calls `callback` on the running event loop once `future` is done, unless the loop has closed by then."""
    loop = asyncio.get_running_loop()

    def schedule(_: object) -> None:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(callback)

    future.add_done_callback(schedule)


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Does what `asyncio.run` does, and also cancels the work when the thread that called it is interrupted."""

    def cancel_saving(request: StopRequest) -> None:
        for task in asyncio.all_tasks() if request.saves_first else ():
            task.cancel()

    async def watched() -> T:
        task, request = asyncio.current_task(), _REQUEST.get()
        if task and request:
            when_done(request.asked, lambda: request.saves_first or task.cancel())
            when_done(request.forced, lambda: cancel_saving(request))
        return await work

    return asyncio.run(watched())


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Waits for work to finish even if the calling task is cancelled, which then takes effect at its next wait."""
    task, caller = asyncio.create_task(work), asyncio.current_task()
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if task.cancelled() or not caller:
            raise
        result = await task
        caller.uncancel()
        caller.cancel()
        return result
