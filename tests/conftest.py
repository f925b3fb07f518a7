import os
from pathlib import Path

import pytest
from hypothesis import settings

from support.models import write_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama with a chat template."""
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def adult():
    """5,000 rows of the UCI Adult table, which is not part of the repository."""
    path = DATA / "guessing" / "adult_first5000.csv"
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"The real table is not at {path}")
    return path
