"""Keeps the current folder off the `sys.path` of Ray's actors."""

import sys
from pathlib import Path
from typing import Any

from counterturn.envs.hosting.user_code import CURRENT


def job_config() -> Any:
    """Returns Ray's settings for a job whose actors import from the current folder only if the driver does.

    Ray would put that folder first on every actor's path, where a user's `datasets.py` hides the installed package or
    passes for a missing one. The actors still learn the folder, in order to find a `module:Class` in it.
    """
    from ray.job_config import JobConfig

    class WithoutCurrentFolder(JobConfig):
        """A job's settings that mark the current folder in the actors' path, so that it is not imported from.

        This needs two private names. `ray.init` itself adds the folder to `_py_driver_sys_path`, just before it calls
        `_serialize`. The only public way to stop it is a `working_dir`, which would upload the whole folder.
        """

        def _serialize(self) -> Any:
            driver_paths = {Path(entry).resolve() for entry in sys.path}
            self._py_driver_sys_path: list[str] = [
                entry if Path(entry).resolve() in driver_paths or entry.startswith(CURRENT) else CURRENT + entry
                for entry in self._py_driver_sys_path
            ]
            return super()._serialize()

    return WithoutCurrentFolder()
