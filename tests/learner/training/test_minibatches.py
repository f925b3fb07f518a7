from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from counterturn.cluster.planning import task_sampler
from counterturn.learner.training.minibatches import REPLACEMENTS, assign_minibatches

COUNTS = st.integers(1, 8)


@given(st.lists(st.integers(0, REPLACEMENTS - 1), unique=True), COUNTS)
def test_any_ids_are_split_evenly_whatever_their_order(ids, count):
    assigned = assign_minibatches(ids, count)
    sizes = Counter(assigned.values())
    assert {sizes[index] for index in range(count)} <= {len(ids) // count, -(-len(ids) // count)}
    assert assigned == assign_minibatches(ids[::-1], count)


@given(st.integers(0, 10**6), st.lists(st.integers(0, 3), min_size=1), COUNTS)
def test_consecutive_ids_and_their_replacements_are_split_by_their_remainder(first, replacements, count):
    ids = [
        original + attempt * count * task_sampler.REPLACEMENTS
        for original, attempts in enumerate(replacements, first)
        for attempt in range(attempts + 1)
    ]
    assert assign_minibatches(ids, count) == {group_id: group_id % count for group_id in ids}


def test_a_replacement_takes_the_place_of_its_dropped_group_among_ids_with_gaps():
    replacement = 6 + 2 * task_sampler.REPLACEMENTS
    assert assign_minibatches([4, 6, 10, 12, replacement], 2) == {4: 0, 6: 1, 10: 0, 12: 1, replacement: 1}
