import subprocess
import sys


def test_a_file_that_a_users_module_leaves_open_is_written_out_at_exit(tmp_path):
    (tmp_path / "mine.py").write_text("LOG = open('log', 'w')\ndef note(): LOG.write('kept')")
    program = "from counterturn.actors.rpc.process import collect_rarely; collect_rarely(); __import__('mine').note()"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert (tmp_path / "log").read_text() == "kept"
