"""The `counterturn` logger: the console, a user's handler and the log file."""

import io
import logging
import logging.handlers
import re
from pathlib import Path

import pytest
from rich.console import Console

from counterturn.cluster import console, train
from counterturn.cluster.console import displaying, log_to_console, log_to_file
from counterturn.cluster.jobs.packaging import package_job

from support.commands import SMALL

AWKWARD = "100%s %(name)d [bold]:smile:{0}"
"""Text that logging, rich or `str.format` would each take for their syntax."""

logger = logging.getLogger("counterturn.example")


@pytest.fixture
def unconfigured(monkeypatch):
    """Returns a function that resets the logger. pytest adds handlers after the fixtures, so the test must call it."""
    package = logging.getLogger("counterturn")
    level = package.level

    def reset():
        monkeypatch.setattr(package, "handlers", [])
        monkeypatch.setattr(package, "propagate", True)
        package.setLevel(logging.NOTSET)
        return package

    yield reset
    package.setLevel(level)


def test_a_users_handler_gets_a_runs_records_in_place_of_the_console(unconfigured, tmp_path, capsys):
    unconfigured().addHandler(handler := logging.handlers.BufferingHandler(1000))
    train("demo", [*SMALL, "steps=1"], out=tmp_path / "run", debug=True)
    steps = [record for record in handler.buffer if record.getMessage().startswith("step 1/1  reward")]
    assert [record.levelname for record in steps] == ["INFO"]
    assert "step 1/1" not in capsys.readouterr().err


def test_a_users_level_is_kept(unconfigured, capsys):
    unconfigured().setLevel(logging.WARNING)
    log_to_console()
    logger.info("Progress.")
    logger.warning("Mind this.")
    assert capsys.readouterr().err == "Warning: Mind this.\n"


def test_the_console_shows_each_record_once_and_labels_problems(unconfigured, capsys):
    unconfigured()
    log_to_console()
    log_to_console()
    for level in (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR):
        logger.log(level, "Text.")
    assert capsys.readouterr() == ("", "Text.\nWarning: Text.\nError: Text.\n")


def test_a_users_text_stays_text(unconfigured, tmp_path, monkeypatch, capsys):
    unconfigured()
    monkeypatch.chdir(tmp_path)
    with log_to_file(tmp_path / "run.log"):
        package_job("demo", [f"env.word='{AWKWARD}/..'"], tmp_path)
    for text in (capsys.readouterr().err, (tmp_path / "run.log").read_text()):
        assert f"env.word={AWKWARD}/.. is not sent" in text


def test_a_direct_call_warns_through_the_root_logger(unconfigured, tmp_path, monkeypatch, caplog):
    unconfigured()
    monkeypatch.chdir(tmp_path)
    package_job("demo", ["env.word=."], tmp_path)
    assert [record.levelname for record in caplog.records if "is not sent" in record.message] == ["WARNING"]


def test_the_file_is_appended_to_with_times_and_levels_and_the_console_goes_on(unconfigured, tmp_path, capsys):
    unconfigured()
    for text in ("First.", "Second."):
        with log_to_file(tmp_path / "run.log"):
            logger.info(text)
    logger.warning("After.")
    assert re.fullmatch(r"[\d :,-]+ INFO First.\n[\d :,-]+ INFO Second.\n", (tmp_path / "run.log").read_text())
    assert capsys.readouterr().err == "First.\nSecond.\nWarning: After.\n"


def test_the_file_has_the_steps_that_a_terminal_shows_on_its_bar(unconfigured, tmp_path, monkeypatch):
    unconfigured()
    monkeypatch.setattr(console, "console", Console(file=(terminal := io.StringIO()), force_terminal=True))
    with log_to_file(tmp_path / "run.log"), displaying(2) as display:
        display.show({"step": 1, "reward": 0.5})
    assert "step 1/2  reward 0.500" in (tmp_path / "run.log").read_text()
    assert "step 1/2" not in terminal.getvalue()


def test_a_full_disk_costs_only_the_files_records(unconfigured, capsys):
    unconfigured()
    with log_to_file(Path("/dev/full")):
        logger.info("Progress.")
    assert capsys.readouterr().err == "Progress.\n"
