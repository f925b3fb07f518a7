"""Scripts an expert policy that knows the goal, and can continue from any page."""

from counterturn.envs.benchmarks.webshop.goals import Goal
from counterturn.envs.benchmarks.webshop.pages import BACK, BUY, NEXT, Page, Place, option_labels
from counterturn.envs.benchmarks.webshop.products import Product
from counterturn.envs.benchmarks.webshop.reward import same_option, score
from counterturn.envs.benchmarks.webshop.search import Index
from counterturn.envs.core.errors import require


def next_command(goal: Goal, index: Index, place: Place, page: Page, page_size: int, price_seed: int) -> str:
    """Returns the next command towards buying the goal's product with the wanted options."""
    query, rank = _find(goal, index, page_size, price_seed)
    product = index.search(query)[rank]
    if page.product is product:
        missing = [pair for pair in _choices(goal, product).items() if pair not in place.chosen.items()]
        return f"click[{BACK if place.tab else option_labels(product)[missing[0]] if missing else BUY}]"
    if page.product or place.query != query:
        return f"search[{query}]"
    ahead = rank // page_size - place.page
    return f"click[{NEXT if ahead > 0 else BACK if ahead < 0 else product.asin}]"


def _find(goal: Goal, index: Index, page_size: int, price_seed: int) -> tuple[str, int]:
    """Returns a query, and the rank of the result to buy.

    The instruction's words are tried first, as a policy has those.
    """
    wish, title = (" ".join(text.lower().split()) for text in (goal.wish, goal.product.title))
    for query, depth in ((wish, page_size), (title, None), (wish, None)):
        for rank, product in enumerate(index.search(query)[:depth]):
            if product is goal.product:
                return query, rank
    # A large shop can have more products of one title than a search returns.
    query = title if index.search(title) else wish
    rewards = [
        score(goal, product, _choices(goal, product).values(), product.price(price_seed)).reward
        for product in index.search(query)
    ]
    require(rewards, f"No search for the title or the instruction of {goal.product.asin} finds any product.")
    return query, rewards.index(max(rewards))


def _choices(goal: Goal, product: Product) -> dict[str, str]:
    """Returns a value for each wanted option: the exact one if it is on offer, or one that the reward accepts."""
    chosen: dict[str, str] = {}
    offered = [(name, value) for name, values in product.options.items() for value in values]
    fitting = [
        [pair for pair in offered if pair[1] == wanted and name in ("", pair[0])]
        or [pair for pair in offered if same_option(name, wanted, pair[1])]
        for name, wanted in goal.options
    ]
    for pairs in sorted(fitting, key=len):  # A value that only one name offers must not find that name taken.
        chosen.update([(name, value) for name, value in pairs if name not in chosen][:1])
    return dict(sorted(chosen.items()))
