"""Which methods an audit chooses, and which keys each of them gets."""

from counterturn.cluster.audit.entries import choose

OWN = """
from dataclasses import dataclass
from counterturn.credit import Method

@dataclass
class Belief(Method):
    strength: float = 1.0

    def reshape(self, group, rewards):
        return self.strength * rewards
"""


def test_a_users_class_with_a_built_in_methods_name_keeps_its_keys_and_its_row(tmp_path):
    (file := tmp_path / "own_belief.py").write_text(OWN)
    entries = choose("demo", [f"credit.method={file}:Belief", "credit.belief.strength=2"], ())
    assert entries["belief"].recipe.methods["belief"].options == {"strength": 2}
    assert list(entries["grpo"].recipe.methods) == ["grpo"]
