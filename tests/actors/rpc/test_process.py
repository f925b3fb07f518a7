import subprocess
import sys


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
