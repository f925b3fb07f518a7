"""Runs a user's blocking code on daemon threads, so that a call that never returns does not keep the process alive."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThread(Executor):
    """Runs calls in order on one thread, which ends once they are done and the executor has been dropped."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=_work, args=(self._jobs,), daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        """Queues a call, and returns the future of its result."""
        future: Future[T] = Future()
        self._jobs.put(partial(_settle, future, partial(function, *arguments, **keywords)))
        return future


class DaemonThreads(ThreadPoolExecutor):
    """Gives each call a thread of its own. An event loop takes only this base class as its default executor."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        """Starts a call, and returns the future of its result."""
        return DaemonThread().submit(function, *arguments, **keywords)


def _work(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # It refers to the executor's owner, which could then never be dropped.


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
