from hypothesis import given
from hypothesis import strategies as st

from counterturn.learner.training.pass_order import shared_order


@st.composite
def walks(draw):
    still_open = [0]
    for _ in range(draw(st.integers(0, 8))):
        still_open.append(draw(st.integers(0, still_open[-1] + 1)))
    return [*still_open[1:], 0] if len(still_open) > 1 else []


@given(st.lists(walks(), min_size=1, max_size=4))
def test_ranks_make_the_same_collectives_and_each_keeps_its_own_order(ranks):
    moves = shared_order(ranks)
    assert len({tuple(move.forward for move in own) for own in moves}) == 1
    for own, still_open in zip(moves, ranks, strict=True):
        assert not own or not own[-1].forward
        (alone,) = shared_order([still_open])
        assert [move for move in own if not move.idle] == alone
        spare = 0
        for move in own:
            spare += move.idle * (1 if move.forward else -1)
            assert spare >= 0


def test_a_rank_with_whole_groups_trains_them_during_the_walk_of_another():
    walking, packing = shared_order([[1, 1, 1, 1, 1, 0], [0] * 6])
    assert sum(move.forward for move in walking) == sum(move.forward for move in packing) == 7
