"""Decides what jailed code sees of the machine: this interpreter, its libraries, and a scratch folder."""

import site
import sys
from collections.abc import Sequence
from pathlib import Path

SCRATCH = "/tmp"
SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/usr/share/zoneinfo")
DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
OURS = Path(__file__).parents[1]
"""The whole `envs` package, which is always hidden.

It holds the answers to the built-in tasks, and a wheel installs it among the libraries.
"""

# A virtual environment's own folder may hold anything, so the jail runs the interpreter that it was made from.
INTERPRETER = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
PREFIX = Path(sys.base_prefix).resolve()
PACKAGES = [Path(folder).resolve() for folder in site.getsitepackages() if Path(folder).is_dir()]


def variables(scratch: str) -> dict[str, str]:
    """Returns all the environment variables of jailed code."""
    return {
        "PATH": "/usr/bin:/bin",
        "HOME": scratch,
        "TMPDIR": scratch,
        "LD_LIBRARY_PATH": str(PREFIX / "lib"),
        "PYTHONPATH": ":".join(map(str, PACKAGES)),
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def mounts(scratch_bytes: int, program: Sequence[Path], hidden: Sequence[Path]) -> list[str]:
    """Returns bubblewrap's arguments for the jail's file system.

    `program` lists what a program other than Python needs. `hidden` and `OURS` are never shown.
    """
    wanted = [*map(Path, SYSTEM), INTERPRETER, PREFIX / "lib", PREFIX / sys.platlibdir, *PACKAGES, *program]
    shown: list[Path] = []
    for path in sorted({path for path in wanted if path.exists()}):
        if not any(path.is_relative_to(folder) for folder in shown):
            shown.append(path)
    arguments = ["--size", str(scratch_bytes), "--tmpfs", SCRATCH]
    for path in shown:
        arguments += ["--ro-bind", str(path), str(path)]
    for device in DEVICES:
        arguments += ["--dev-bind", device, device]
    for secret in (path.resolve() for path in (*hidden, OURS) if path.exists()):
        for folder in (path for path in shown if secret.is_relative_to(path.resolve())):
            place = str(folder / secret.relative_to(folder.resolve()))
            empty = ["--tmpfs", place, "--remount-ro", place]
            arguments += empty if secret.is_dir() else ["--ro-bind", "/dev/null", place]
    if program:
        arguments += ["--proc", "/proc", "--remount-ro", "/proc"]
    return [*arguments, "--remount-ro", "/", "--chdir", SCRATCH]
