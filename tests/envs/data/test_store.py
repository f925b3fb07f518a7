from counterturn.envs import Episode, Group, Turn
from counterturn.envs.data.store import read_episodes, write_episodes

HELLO = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def test_a_group_survives_msgpack_and_parquet(tmp_path):
    turn = Turn(message=HELLO[1], observation=HELLO[:1], suffix=[1, 2], action=[3], logprobs=[-0.5], info={"bits": 1.5})
    turn.images, turn.replies, turn.last_version = ["ab12"], HELLO[1:], 2
    played = Episode(prompt=HELLO[:1], turns=[turn], reward=0.1, metrics={"m": [1.0]}, origin={"turn": 0})
    failed = Episode(prompt=[], turns=[turn], end="failed", cause="Boom")
    group = Group(episodes=[played, failed], id=3, task=4, seed=2**63 - 1)
    credits = [[{"advantage": -1.25, "parts": {"gain": 0.3}}], []]
    assert Group.unpack(group.pack()) == group
    write_episodes(tmp_path / "e.parquet", 1, [(group, credits)])
    assert list(read_episodes(tmp_path / "e.parquet")) == [(group, credits)]
