"""Starts and stops a JVM with the benchmark's simulator in it."""

import importlib
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

from counterturn.envs.core.errors import InputError, RunError, require

VERSION = "1.2.3"
INSTALL = "Install it with: pip install 'counterturn[scienceworld]'"
CALL_SECONDS = 120
OPTIONS = (
    # The simulator keeps objects in hash sets by identity, so their order, and with it the flow of heat and the
    # numbering of choices, differs from one load to the next. This gives every object the same hash.
    "-XX:+UnlockExperimentalVMOptions",
    "-XX:hashCode=2",
    "-Xms64m",
    "-Xmx2g",
    "-XX:+UseSerialGC",
    # The simulator would catch the error, and report a lost episode.
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:-UsePerfData",
    "-XX:+DisplayVMOutputToStderr",
    # Java's warnings go to standard output, where the port is expected.
    "-Xlog:disable",
    "-Duser.language=en",
    "-Duser.country=US",
)


def package_folder() -> Path:
    """Returns the folder of the `scienceworld` package, or raises `InputError` unless it is installed at `VERSION`."""
    try:
        package = importlib.metadata.distribution("scienceworld")
    except importlib.metadata.PackageNotFoundError:
        raise InputError(f"ScienceWorld needs its package. {INSTALL}") from None
    found = package.version
    require(found == VERSION, f"ScienceWorld needs its package at {VERSION}, not {found}. {INSTALL}")
    return Path(str(package.locate_file("scienceworld")))


def find_java() -> str:
    """Returns the path of `java`, from JAVA_HOME if that is set and otherwise from PATH, or raises `InputError`."""
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=Path(home, "bin") if home else None)
    if java is None:
        where = f"JAVA_HOME ({home})" if home else "PATH"
        raise InputError(f"ScienceWorld needs Java, and {where} has none. Install Debian's default-jre-headless.")
    return java


class Jvm:
    """Owns a Java process with a Py4J gateway.

    The process listens on loopback, requires a token, and exits when its input closes, as it does when this process
    dies.
    """

    def __init__(self) -> None:
        py4j = importlib.import_module("py4j.java_gateway")
        folder = package_folder()
        jars = os.pathsep.join([py4j.find_jar_path(), str(folder / "scienceworld.jar")])
        server = ["py4j.GatewayServer", "--die-on-broken-pipe", "--enable-auth", "0"]
        with tempfile.TemporaryFile() as errors:
            self._process = subprocess.Popen(
                [find_java(), *OPTIONS, "-cp", jars, *server],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=folder,
                text=True,
            )
            assert self._process.stdout is not None
            deadline = threading.Timer(CALL_SECONDS, self._process.kill)
            deadline.daemon = True
            deadline.start()
            port = self._process.stdout.readline().strip()
            token = self._process.stdout.readline().strip() if port.isdigit() else ""
            deadline.cancel()
            deadline.join()
            if not token:
                self._kill()
                errors.seek(0)
                raise RunError(f"Java did not start: {port} {errors.read().decode(errors='replace').strip()}")
        parameters = py4j.GatewayParameters(
            port=int(port),
            auth_token=token,
            read_timeout=CALL_SECONDS,
            # Python's garbage collector would otherwise call the JVM, from any thread and even after its end.
            enable_memory_management=False,
        )
        self._gateway = py4j.JavaGateway(gateway_parameters=parameters)
        self.classes: Any = self._gateway.jvm
        # The simulator prints as it goes, and would block on a pipe that nobody reads.
        self.classes.System.setOut(self.classes.java.io.PrintStream(os.devnull))

    def alive(self) -> bool:
        """Returns whether the Java process is still running."""
        return self._process.poll() is None

    def release(self, *objects: Any) -> None:
        """Lets the JVM collect these objects.

        It keeps each object that it has handed to Python until it is released.
        """
        for handle in objects:
            self._gateway._gateway_client.send_command(f"m\nd\n{handle._target_id}\ne\n")

    def close(self) -> None:
        """Closes the gateway and kills the Java process."""
        self._gateway.close()
        self._kill()

    def _kill(self) -> None:
        with self._process:
            self._process.kill()
