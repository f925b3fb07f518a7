import asyncio
import signal
from contextlib import nullcontext

import psutil
import pytest

from counterturn.actors.inference.vllm import watchdog


@pytest.mark.parametrize(
    ("stopped", "excused", "frozen", "code"),
    [
        (True, False, False, -signal.SIGKILL),
        (True, True, False, 0),
        (True, True, True, -signal.SIGKILL),
        (False, False, False, 0),
    ],
)
def test_a_process_is_killed_only_for_a_silence_without_an_excuse(monkeypatch, stopped, excused, frozen, code):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.01)

    async def run():
        child = await asyncio.create_subprocess_exec("cat", stdin=asyncio.subprocess.PIPE)
        process, ticks = psutil.Process(child.pid), asyncio.Semaphore(0)
        if frozen:
            process.suspend()

        async def ping():
            if stopped:
                await asyncio.Future()

        def cpu_seconds():
            ticks.release()
            return 0

        watcher = watchdog.Watchdog(ping, [process], patience=0.05)
        monkeypatch.setattr(watcher, "_cpu_seconds", cpu_seconds)
        with watcher.excused() if excused else nullcontext():
            if code:
                return await asyncio.wait_for(child.wait(), 60)
            for _ in range(40):
                await ticks.acquire()
            watcher.close()
        child.stdin.close()
        return await child.wait()

    assert asyncio.run(run()) == code
