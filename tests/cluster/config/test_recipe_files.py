import pytest

from counterturn.cluster.config.loader import read_recipe, with_overrides
from counterturn.envs import InputError


def read(folder, content):
    (folder / "r.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recipe("r.toml", folder)


def test_a_recipe_saved_on_windows(tmp_path):
    text = '\ufeffsteps = 3\r\n\r\n[ env ]\r\nrules = """Café\r\nopen"""'
    assert read(tmp_path, text) == {"steps": 3, "env": {"rules": "Café\nopen"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("My recipe\nsteps = 3", "not valid TOML.*line 1"),
        ('[env]\ndata = "C:\\data\\people.csv"', "needs single quotes"),
        ('[env]\ndata = "C:\\Users\\people.csv"', "needs single quotes"),
        ('steps = three\nrules = "a\\nb"', r"line 1, column 9\)\.$"),
        ("steps = 3".encode("utf-16"), "not UTF-8"),
        ("#" * 2**20 + "\n", "over 1 MiB"),
        ("a = " + "[" * 201 + "]" * 201, "limit of 200 levels"),
        ("a = " + "[" * 100_000, "limit of 200 levels"),
        ("a." * 100_000 + "a = 1", "limit of 200 levels"),
        ("[" + "a." * 100_000 + "a]", "limit of 200 levels"),
        ("steps = " + "9" * 5000, "not valid TOML"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_broken_recipe_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("argument", ["a." * 5000 + "a=1", "a=" + "[" * 5000], ids=["key", "value"])
def test_a_deep_argument_is_refused(argument):
    with pytest.raises(InputError, match="limit of 200 levels"):
        with_overrides({}, [argument])
