"""The checksum of a vLLM replica, from made-up reports of its workers, and the names under which vLLM gets weights."""

import pytest
import torch
from safetensors.torch import load_file

from counterturn.actors.inference.vllm.checksums import HeldChecksum, Report, describe
from counterturn.actors.inference.vllm.names import PublishedNames
from counterturn.actors.weight_sync.broadcast import checksum

from support.models import plain_model, write_family

SENT = {
    "norm.weight": torch.ones(4),
    "mixer.dt_bias": torch.ones(2),
    "mixer.A_log": torch.tensor([1.0, 2.0, 2.0, 1.0]),
    "gate.weight": torch.arange(8.0).view(2, 4),
    "attention.sinks": torch.tensor([0.5, 0.25]),
}
MANIFEST = [(name, tuple(weight.shape)) for name, weight in SENT.items()]
WHOLE = checksum(SENT.values())


def reports(changes=None, unwritten=()):
    """Two workers, of which each has the whole norm and router. `changes` replaces or adds the second's parameters."""
    first, second = (
        {name: weight if name.endswith("weight") else weight.chunk(2)[rank] for name, weight in SENT.items()}
        for rank in range(2)
    )
    second |= changes or {}
    return [
        Report(received=WHOLE, terms={name: describe(weight) for name, weight in held.items()}, unwritten=[*unwritten])
        for held in (second | first, second)
    ]


def test_replicated_weights_count_once_and_shards_that_look_alike_each(caplog):
    held = HeldChecksum()
    assert held.after_update(reports(), MANIFEST) == WHOLE
    assert held.exact
    assert held.after_update(reports({"gate.weight": torch.ones(2, 4)}), MANIFEST) != WHOLE
    assert not caplog.records


def test_parameters_that_the_learner_does_not_train_are_left_out():
    held = HeldChecksum()
    untrained = {"gate.e_score_correction_bias": torch.rand(2), "tower.weight": torch.rand(3)}
    assert held.after_update(reports(untrained, untrained), MANIFEST) == WHOLE
    assert held.exact


def test_a_weight_that_vllm_skips_from_the_start_is_a_mismatch():
    assert HeldChecksum().after_update(reports(unwritten=["attention.sinks"]), MANIFEST) != WHOLE


def test_where_vllm_transforms_a_weight_only_the_transport_is_checked_and_a_warning_says_so(caplog):
    held, transformed = HeldChecksum(), reports({"mixer.A_log": -torch.tensor([2.0, 1.0]).exp()})
    assert [held.after_update(transformed, MANIFEST) for _ in range(2)] == [WHOLE] * 2
    assert ["only their transport" in record.message for record in caplog.records] == [True]
    transformed[1]["received"] += 1
    assert held.after_update(transformed, MANIFEST) != WHOLE


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_neox"])
def test_the_learners_weights_become_those_of_the_checkpoint(tmp_path, family):
    names, model = PublishedNames(write_family(tmp_path, family), None), plain_model(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored.keys() != dict(model.named_parameters()).keys()
    for _ in range(2):
        torch.testing.assert_close(dict(names.convert(model.named_parameters())), stored, atol=0, rtol=0)


def test_a_wrong_first_load_of_plain_weights_is_not_taken_for_a_transformation(caplog):
    sent = {"gate.weight": torch.arange(8.0).view(2, 4), "experts.down_proj": torch.arange(16.0).view(2, 2, 4)}
    manifest, whole = [(name, tuple(weight.shape)) for name, weight in sent.items()], checksum(sent.values())

    def first_update(held):
        terms = {name: describe(weight) for name, weight in held.items()}
        return HeldChecksum().after_update([Report(received=whole, terms=terms, unwritten=[])], manifest)

    right = {"gate.weight": sent["gate.weight"], "experts.w2_weight": sent["experts.down_proj"]}
    assert first_update(right) == whole
    assert first_update(right | {"experts.w2_weight": sent["experts.down_proj"][[0, 0]]}) != whole
    assert not caplog.records
    assert first_update(right | {"attention.W_UV": torch.ones(3)}) == whole  # vLLM has derived it from another.
