"""Runs blocking code on daemon threads, so that a call that never returns does not keep the process alive."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
Job = Callable[[], object]

STALL_SECONDS = 1
"""A loop that takes longer than this to run a callback counts as blocked."""


class DaemonPool(Executor):
    """Runs calls on at most `max_workers` threads, which end once the calls are done and the pool has been dropped.

    Unlike `ThreadPoolExecutor`, it is not waited for at exit.
    """

    def __init__(self, max_workers: int) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._most = max_workers
        self._threads: list[threading.Thread] = []
        self._growing = threading.Lock()
        weakref.finalize(self, _stop, self._jobs, max_workers)

    def post(self, job: Job) -> None:
        """Queues a job, which must not raise."""
        self._jobs.put(job)
        if len(self._threads) < self._most:
            self._grow()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        """Queues a call, and returns the future of its result."""
        future: Future[T] = Future()
        self.post(partial(_settle, future, partial(function, *arguments, **keywords)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Lets the threads end once the calls are done."""
        _stop(self._jobs, self._most)
        for thread in self._threads if wait else ():
            thread.join()

    def _grow(self) -> None:
        with self._growing:
            if len(self._threads) < self._most:
                self._threads.append(thread := threading.Thread(target=_work, args=(self._jobs,), daemon=True))
                thread.start()


class DaemonThread(DaemonPool):
    """Runs calls in order on one thread."""

    def __init__(self) -> None:
        super().__init__(1)
        self._grow()
        self.thread = self._threads[0]

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Lets the thread end once its calls are done. By default it does not wait, since a call may never return."""
        super().shutdown(wait)


class SharedLoop(asyncio.SelectorEventLoop):
    """Marks an event loop that several episodes run on, and that none may block."""


class LoopThread(DaemonThread):
    """Runs the event loop of async environments, so that one which blocks it does not block whoever holds its deadline.

    A job or a submitted call runs on the loop's thread while the loop is paused, so it may run a loop of its own.
    """

    def __init__(self) -> None:
        super().__init__()
        self.loop = SharedLoop()
        self.loop.set_default_executor(DaemonThreads())
        self._ping: Future[None] | None = None
        """The latest callback that the loop did not run in time."""
        super().post(partial(asyncio.set_event_loop, self.loop))
        super().post(self._spin)

    def post(self, job: Job) -> None:
        super().post(job)
        super().post(self._spin)
        self.loop.call_soon_threadsafe(self.loop.stop)

    @property
    def blocked(self) -> bool:
        """Tells whether `probe` has found the loop blocked, and it has not run since."""
        return self._ping is not None and not self._ping.done()

    async def probe(self) -> bool:
        """Returns whether the loop is blocked, which may take `STALL_SECONDS` to find out."""
        if not self.blocked:
            ping: Future[None] = Future()
            self.loop.call_soon_threadsafe(ping.set_result, None)
            if not (await asyncio.wait([asyncio.wrap_future(ping)], timeout=STALL_SECONDS))[0]:
                self._ping = ping
        return self.blocked

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        super().post(self._close_loop)
        super().shutdown(wait)

    def _close_loop(self) -> None:
        with suppress(BaseException), closing(self.loop):
            if left := [task for task in asyncio.all_tasks(self.loop) if task.cancel()]:
                self.loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))

    def _spin(self) -> None:
        while True:
            with suppress(BaseException):  # A task that calls `sys.exit` ends `run_forever`.
                return self.loop.run_forever()


class DaemonThreads(ThreadPoolExecutor):
    """Gives each call a thread of its own. An event loop takes only this base class as its default executor."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        """Starts a call, and returns the future of its result."""
        return DaemonThread().submit(function, *arguments, **keywords)


def hand_over(future: asyncio.Future[T], result: T) -> None:
    """Gives a result to a future of another thread's loop, unless that has been cancelled or the loop is closed."""
    with suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(_set_unless_done, future, result)


def _set_unless_done(future: asyncio.Future[T], result: T) -> None:
    if not future.done():
        future.set_result(result)


def _stop(jobs: SimpleQueue[Job | None], threads: int) -> None:
    for _ in range(threads):
        jobs.put(None)


def _work(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        job()
        del job  # It refers to the executor's owner, which could then never be dropped.


def _settle(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
