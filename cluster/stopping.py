"""How a run is told to stop: by SIGTERM, as a preemption sends it, or by an interrupt of the Python that called it."""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")
_INTERRUPT: ContextVar[Future[None] | None] = ContextVar("interrupt", default=None)


class Stopped(Exception):
    """The run was told to stop."""


@contextmanager
def catching_sigterm() -> Iterator[asyncio.Future[None]]:
    """Gives a future that the signal completes, in place of ending the process."""
    loop, before = asyncio.get_running_loop(), signal.getsignal(signal.SIGTERM)
    stop: asyncio.Future[None] = loop.create_future()
    if threading.current_thread() is not threading.main_thread():  # Signals are then the caller's.
        yield stop
        return
    signalled = False

    def hear() -> None:
        nonlocal signalled
        signalled = True
        if not stop.done():
            stop.set_result(None)

    loop.add_signal_handler(signal.SIGTERM, hear)
    try:
        yield stop
    finally:
        loop.remove_signal_handler(signal.SIGTERM)
        signal.signal(signal.SIGTERM, signal.SIG_IGN if signalled else before)  # A second one would cut the clean-up.


def on_own_thread(work: Callable[[], T]) -> T:
    """Away from the caller's event loop and signal handlers. An interrupt is raised once the work has cleaned up."""
    interrupt: Future[None] = Future()
    outcome: Future[T] = Future()

    def begin() -> None:
        _INTERRUPT.set(interrupt)
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=copy_context().run, args=(begin,), name="counterturn").start()
        while not outcome.done():
            wait([outcome], timeout=0.2)  # An interrupt that reaches another thread does not end an endless wait.
    except BaseException:
        interrupt.set_result(None)
        wait([outcome])
        raise
    return outcome.result()


def stop_if_interrupted() -> None:
    if (interrupt := _INTERRUPT.get()) and interrupt.done():
        raise KeyboardInterrupt


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, which hears of an interrupt only on the main thread."""

    async def watched() -> T:
        task = asyncio.current_task()
        if task and (interrupt := _INTERRUPT.get()):
            asyncio.wrap_future(interrupt).add_done_callback(lambda _: task.cancel())
        return await work

    return asyncio.run(watched())
