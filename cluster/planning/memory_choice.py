"""Chooses the token budget, and how much of each pass is recomputed, from the memory that a rank has."""

from bisect import bisect_left
from dataclasses import replace

from counterturn.cluster.planning.memory import rank_memory
from counterturn.cluster.planning.model_sizes import ModelSizes
from counterturn.cluster.planning.rank_work import SMALLEST_BUDGET, RankWork
from counterturn.learner.model.blocks.checkpointing import MemoryUse, Recomputed, Schedule, fixed_schedule

LARGEST_BUDGET = 32768
USUAL_BUDGET = 8192
"""A smaller pass does not hide a GPU's launches and FSDP's gathers, and a larger one is no faster on a CPU."""
STEP = 1.125
"""The ratio between one size of pass in a schedule and the next."""


def choose_memory_use(model: ModelSizes, work: RankWork, room: float) -> MemoryUse:
    """Returns the fastest settings under which a rank's peak is at most `room` bytes, or else the leanest.

    What the recipe sets stays as it is. Budgets are powers of two, so that a little more or less room changes nothing.
    """
    budget = packing_limit = work.options.token_budget
    if not budget:
        budget, packing_limit = _budgets(model, work, room)
    return MemoryUse(budget, packing_limit, _schedule(model, work.with_options(token_budget=budget), room))


def _budgets(model: ModelSizes, work: RankWork, room: float) -> tuple[int, int]:
    """Returns the token budget, and the tokens up to which several groups share a micro-batch."""
    options, depth = work.options, len(model.layers)
    usual = USUAL_BUDGET * options.context_parallel
    budgets = [SMALLEST_BUDGET << power for power in range(32)]
    budgets = [budget for budget in budgets if budget <= LARGEST_BUDGET * options.context_parallel]

    def largest(recomputed: Recomputed) -> int:
        # A longer episode is left to the schedule. A model's own limit on tokens would leave room for no budget.
        works = (replace(work.with_options(token_budget=size), longest=min(size, work.longest)) for size in budgets)
        fitting = (each for each in works if rank_memory(model, replace(each, recomputed=recomputed)).peak <= room)
        return max((each.budget for each in fitting), default=SMALLEST_BUDGET)

    forced = {True: Recomputed(depth, depth), False: Recomputed(0, 0)}
    least, most = Recomputed(0, 0), Recomputed(depth, 0)
    if options.activation_checkpointing is not None:
        least = most = forced[options.activation_checkpointing]
    roomy, tight = largest(least), max(largest(least), largest(most))
    if work.device == "cpu":
        packing_limit = min(roomy, usual)
    elif options.sharded and any(layer.routed for layer in model.layers):  # Each pass gathers all the experts.
        packing_limit = tight
    else:
        packing_limit = max(roomy, min(usual, tight))
    # A group over the budget has its probes scored in a pass of their own, which costs more than checkpointing does.
    return tight if work.probes and options.minibatches == 1 else packing_limit, packing_limit


def _schedule(model: ModelSizes, work: RankWork, room: float) -> Schedule:
    """Returns the least recomputation that fits each size of pass. Attention is the last to be repeated."""
    depth = len(model.layers)
    if work.options.activation_checkpointing is not None:
        return fixed_schedule(work.options.activation_checkpointing)
    choices = [Recomputed(min(count, depth), max(0, count - depth)) for count in range(2 * depth)]
    sizes = {work.tokens, work.budget}
    size = float(SMALLEST_BUDGET // 4)
    while (size := size * STEP) < work.tokens:
        sizes.add(int(size))

    def least(tokens: int) -> int:
        def fits(recomputed: Recomputed) -> bool:
            return rank_memory(model, replace(work, alive=tokens, recomputed=recomputed)).peak <= room

        return 0 if fits(choices[0]) else bisect_left(choices, True, key=fits)

    largest = {least(tokens): tokens for tokens in sorted(sizes)}
    return sorted((tokens, choices[index]) for index, tokens in largest.items() if index < len(choices))
