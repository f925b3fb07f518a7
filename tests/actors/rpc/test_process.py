import platform
import subprocess
import sys

import pytest


def test_a_file_that_a_users_module_leaves_open_is_written_out_at_exit(tmp_path):
    (tmp_path / "mine.py").write_text("LOG = open('log', 'w')\ndef note(): LOG.write('kept')")
    program = "from counterturn.actors.rpc.process import collect_rarely; collect_rarely(); __import__('mine').note()"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert (tmp_path / "log").read_text() == "kept"


CYCLES = """
import asyncio, weakref
from counterturn.actors.rpc.actor import PoolActor
from counterturn.actors.rpc.process import IN_BULK, collect_in_bulk

class Screen:
    def __init__(self):
        self.itself = self

async def poll():
    (actor := PoolActor()).begin()
    collect_in_bulk()
    young, old = weakref.ref(Screen()), weakref.ref(held := Screen())
    await actor.report(1e-9)
    assert not young()
    del held
    for _ in range(IN_BULK[2] + 1):
        await actor.report(1e-9)
    assert not old()

asyncio.run(poll())
"""


def test_the_drivers_polls_free_young_cycles_at_once_and_old_ones_in_the_end():
    subprocess.run([sys.executable, "-c", CYCLES], check=True)


FREED = """
import psutil
from counterturn.actors.rpc.process import release_memory

blocks = [b"x" * 50_000 for _ in range(2000)]
del blocks[:-1]  # The last one keeps the heap from shrinking by itself.
before = psutil.Process().memory_info().rss
release_memory()
print(before - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Needs glibc")
def test_freed_memory_goes_back_to_the_system():
    assert int(subprocess.check_output([sys.executable, "-c", FREED])) > 0.8 * 2000 * 50_000
