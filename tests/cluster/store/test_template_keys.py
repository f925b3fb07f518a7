"""A run that an earlier release stored with a template argument that has no effect still opens and resumes."""

import pytest
import tomli_w

from counterturn.cluster.store.run_folder import RunFolder
from counterturn.cluster.store.template_keys import without_unread_arguments

from support.commands import TERSE, here, train
from support.models import write_model
from support.templates import NEWLINES

BRIEF = ["eval.every=0", "rollout.groups=1", "rollout.max_turns=1"]
UNREAD = "model.template.enable_thinkng=false"


@pytest.mark.parametrize("keys", [[UNREAD], []], ids=["the same command", "without the key"])
def test_an_earlier_run_with_an_unread_argument_opens_and_resumes(tmp_path, keys):
    train(out := tmp_path / "run", *BRIEF, "steps=1").json()
    assert "enable_thinkng has no effect" in train(out, *BRIEF, UNREAD).err

    table = RunFolder(out).recipe()
    table["model"]["template"] = {"enable_thinkng": False}
    (out / "recipe.toml").write_text(tomli_w.dumps(table))
    (out / "run.json").write_text('{"format": 1, "command": "train"}')
    if keys:
        assert here("eval", out, "--debug", "--json", "eval.episodes=2").code == 0
        assert len(here("credit", out, "credit.method=rloo", "--json").lines()) == 4
    for steps in (2, 3):
        assert train(out, *BRIEF, *keys, f"steps={steps}").json()["steps"] == steps


def test_only_the_unread_arguments_of_the_policy_and_of_local_helpers_go(tmp_path):
    model = str(write_model(tmp_path, template="{{ date }}" + NEWLINES))
    role, kept = {"model": model, "template": {"date": "May", "dat": "June"}}, {"template": {"date": "May"}}
    table = {"model": {"path": str(TERSE), "template": {"date": "May"}}, "llm": {"user": role}}
    assert without_unread_arguments(table | {"eval": {"llm": {"judge": dict(role)}}}) == {
        "model": {"path": str(TERSE), "template": {}},
        "llm": {"user": role | kept},
        "eval": {"llm": {"judge": role | kept}},
    }
