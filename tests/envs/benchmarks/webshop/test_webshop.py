"""Tests the shop's pages, search, tasks and demonstrator, on the generated catalogue and on small files."""

import importlib.util
import json
import random
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterturn.envs.benchmarks.webshop import shop
from counterturn.envs.benchmarks.webshop.game import NO_BUTTON, NO_COMMAND, WebShop
from counterturn.envs.core.errors import InputError


def product(asin, name="Desk Lamp", **more):
    return {"asin": asin, "name": name, "pricing": "$12.00", **more}


def offering(**options):
    return {name: [{"value": value} for value in values] for name, values in options.items()}


def wish(text="a lamp.", attributes=("lamp",), options=()):
    return {"instruction": text, "instruction_attributes": list(attributes), "instruction_options": list(options)}


def write(folder, products, human=None, synthetic=None):
    for name, content in (("items_shuffle", products), ("items_human_ins", human), ("items_ins_v2", synthetic)):
        if content is not None:
            (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def act(game, *commands):
    return [game.step({"role": "assistant", "content": command}) for command in commands][-1]


def page(game, *commands):
    return act(game, *commands).observation[0]["content"]


def request(game, task, seed=0):
    return game.reset(task, seed).messages[-1]["content"]


def demonstrated(game):
    for _ in range(12):
        if (step := act(game, game.demonstrate([], 0))).done:
            return step
        assert step.metrics["valid"]
    raise AssertionError("The demonstrator goes in circles.")


@pytest.fixture
def lamps(tmp_path):
    """Sells sixty equal lamps, of which the twelfth is asked for."""
    details = {"full_description": "Bright.", "small_description": ["Folds", "Dims"]}
    options = offering(Color=["Red", "Teal/Gold"], Size=["S", "L"])
    products = [product(f"L{number}", customization_options=options, **details) for number in range(60)]
    game = WebShop(data=write(tmp_path, products, {"L11": [wish(options=["teal | gold", "l"])]}))
    game.reset(0, 0)
    return game


def test_results_come_ten_to_a_page_and_fifty_in_all(lamps):
    first = page(lamps, "search[lamps]").splitlines()
    assert first == ["Page 1 of 5", *(f"[L{n}] Desk Lamp | $12.00" for n in range(10)), "[next >] [back to search]"]
    assert page(lamps, "click[L10]").startswith(NO_BUTTON)
    last = page(lamps, *["click[Next >]"] * 4).splitlines()
    assert (last[0], last[-2][:5], last[-1]) == ("Page 5 of 5", "[L49]", "[< prev] [back to search]")
    assert page(lamps, "click[< Prev]").startswith("Page 4 of 5")
    assert page(lamps, "search[the sofa]") == "No results.\n[back to search]"


def test_options_outlast_a_tab_and_not_the_product_page(lamps):
    chosen = page(lamps, "search[lamp]", "click[next >]", "click[l11]", "click[red]", "click[Teal | Gold]")
    assert "color: [red] [teal | gold] (chosen: teal | gold)\nsize: [s] [l]\n" in chosen
    assert page(lamps, "click[features]") == "Folds\nDims\n[< prev] [back to search]"
    assert page(lamps, "click[buy now]").startswith(NO_BUTTON)
    assert page(lamps, "click[< prev]", "click[description]").startswith("Bright.\n")
    assert page(lamps, "click[< prev]", "click[reviews]", "click[< prev]") == chosen
    assert page(lamps, "click[< prev]").startswith("Page 2 of 5")
    assert "chosen" not in page(lamps, "click[L11]")


def test_a_state_is_the_same_by_any_route_and_differs_between_products_that_look_alike(lamps):
    def state(*commands):
        return act(lamps, *commands).info["state"]

    direct = state("search[lamp]", "click[L1]", "click[red]", "click[s]")
    assert state("search[desk]", "click[L1]", "click[l]", "click[s]", "click[red]", "nonsense") == direct
    assert state("search[lamp]", "click[L2]", "click[red]", "click[s]") != direct
    assert state("search[lamp]", "click[L1]", "click[red]") != direct


@pytest.mark.parametrize("detour", [[], ["search[desk lamp]", *["click[next >]"] * 3], ["search[a]"]])
def test_the_demonstrator_turns_pages_to_its_product(lamps, detour):
    act(lamps, "click[nothing]", *detour)
    step = demonstrated(lamps)
    assert step.success and step.info["bought"] == "L11"


def test_the_demonstrator_takes_an_equal_product_where_no_search_reaches_its_own(tmp_path):
    game = WebShop(data=write(tmp_path, [product(f"L{number}") for number in range(60)], {"L55": [wish()]}))
    game.reset(0, 0)
    assert demonstrated(game).success


def test_options_whose_values_collide_or_hold_brackets_can_all_be_chosen(tmp_path):
    options = offering(Count=["1", "2"], Size=["1", "2"], Style=["Features", "[a]  b", "☆", ""])
    game = WebShop(data=write(tmp_path, [product("A", customization_options=options)], synthetic={"A": wish()}))
    game.reset(0, 0)
    assert "size: [size: 1] [size: 2]\nstyle: [style: features]" in page(game, "search[lamp]", "click[A]")
    assert game.task_count() == 2 * 2 * 4
    for task in range(game.task_count()):
        game.reset(task, 0)
        assert demonstrated(game).success


def test_search_ranks_rare_words_first_and_folds_plurals(tmp_path):
    names = ["Lamp", "Lamp Battery", "Lamp Cases", "Women's Dresses", "Key Box", ""]
    game = WebShop(data=write(tmp_path, [product(f"A{n}", name) for n, name in enumerate(names)], {"A0": [wish()]}))
    game.reset(0, 0)
    for query, best in {"batteries lamp": 1, "lamp case": 2, "dress": 3, "women": 3, "keys": 4, "BOXES": 4}.items():
        assert page(game, f"search[{query}]").splitlines()[1].startswith(f"[A{best}]")


def test_every_generated_task_is_won_in_five_turns_of_short_pages():
    game = WebShop()
    assert game.task_count() == 540
    for task in range(game.task_count()):
        game.reset(task, 0)
        steps = [act(game, game.demonstrate([], 0)) for _ in range(5)]
        assert steps[-1].success and [step.reward for step in steps] == [0, 0, 0, 0, 1]
        assert max(len(step.observation[0]["content"]) for step in steps) < 220


def test_buying_the_first_result_wins_only_some_generated_tasks():
    game, rewards = WebShop(), set()
    for task in range(0, game.task_count(), 6):
        game.reset(task, 0)
        goal = game._goal
        first = page(game, f"search[{goal.wish}]").splitlines()[1].split()[0]
        rewards.add(
            act(game, f"click{first}", *(f"click[{value}]" for _, value in goal.options), "click[buy now]").reward
        )
    assert rewards == {1, 4 / 5}  # The dearer twin misses the price.


@pytest.mark.parametrize("seed", range(20))
def test_a_snapshot_goes_on_like_the_original_and_the_demonstrator_wins_from_it(seed):
    game, fork, rng = WebShop(), WebShop(), random.Random(seed)
    assert game.replay_safe and game.reset(27 * seed, 1) == fork.reset(27 * seed, 1)
    for _ in range(15):
        snapshot = msgpack.unpackb(msgpack.packb(game.snapshot()))
        buttons = [f"click[{button}]" for button in game._page.buttons if button != "buy now"]
        command = rng.choice([*buttons, game.demonstrate([], 0).replace("buy now", "?")])
        fork.restore(snapshot)
        assert act(fork, command) == act(game, command)
        fork.restore(snapshot)
        assert demonstrated(fork).success


@given(st.none() | st.text() | st.builds("{}[{}]".format, st.sampled_from(["search", "click", "Action: "]), st.text()))
def test_any_text_gets_a_page_and_no_reward(text):
    game = WebShop()
    game.reset(0, 0)
    step = act(game, text)
    assert step.observation[0]["content"] and step.info["state"] and (step.reward, step.done) == (0, False)


def test_a_command_is_read_out_of_a_reply_and_a_mistake_shows_the_page_again(lamps):
    results = page(lamps, "<think>click[L1]</think>I will look.\n**Action:** Search[Lamp].")
    assert results.startswith("Page 1")
    for mistake in ("buy it", "search[]", "search[ ]", "choose[L1]"):
        step = act(lamps, mistake)
        assert (step.observation[0]["content"], step.metrics) == (f"{NO_COMMAND}\n{results}", {"valid": 0})


def test_prices_follow_their_own_seed_alone(tmp_path):
    products = [product(f"A{number}", pricing="$10.00 - $1,200.00") for number in range(40)]
    write(tmp_path, products, {product["asin"]: [wish()] for product in products})
    game, other = WebShop(data=tmp_path), WebShop(data=tmp_path, price_seed=1)
    requests = [request(game, task) for task in range(40)]
    assert requests == [request(game, task, seed=5) for task in range(40)]
    assert requests != [request(other, task) for task in range(40)]
    assert "Request: a lamp" in requests
    for task in range(40):
        game.reset(task, 0)
        price, limit = game._goal.product.price(0), game._goal.limit
        assert 10 <= price <= 1200
        assert limit == float("inf") if price >= 980 else limit % 10 == 0 and 10 < limit - price <= 40
    assert "$10.00 to $1200.00" in page(game, "search[lamp]")
    write(tmp_path, products[::-1])
    assert [request(WebShop(data=tmp_path), task) for task in range(40)] == requests[::-1]


def test_the_official_split_is_the_shuffle_of_seed_233(tmp_path):
    human = {f"A{n}": [wish(f"lamp {n}.{k}") for k in range(4)] + [wish(attributes=())] for n in range(800)}
    game = WebShop(data=write(tmp_path, [product(asin) for asin in human], human))
    wishes = [f"lamp {n}.{k}" for n in range(800) for k in range(4)]
    random.Random(233).shuffle(wishes)

    def asked(game, split):
        return [request(game, task).removeprefix("Request: ").split(",")[0] for task in game.tasks(split)]

    assert (asked(game, "test"), asked(game, "train")) == (wishes[:500], wishes[1500:])
    assert asked(WebShop(data=tmp_path, test_set="dev"), "test") == wishes[500:1500]
    by_product = WebShop(data=tmp_path, holdout=0.5)
    assert len(by_product.tasks("test")) + len(by_product.tasks("train")) == 3200


def test_a_test_task_is_not_trained_on_with_other_options(tmp_path):
    sizes = offering(size=["small", "large"])
    products = [product(f"A{n}", customization_options=sizes) for n in range(1500)]
    wishes = {f"A{n}": {"attributes": ["lamp"], **wish(f"lamp {n}")} for n in range(1500)}
    game = WebShop(data=write(tmp_path, products, synthetic=wishes))
    shuffled = list(range(3000))
    random.Random(233).shuffle(shuffled)
    tested = {task // 2 for task in shuffled[:500]}
    assert game.tasks("test") == shuffled[:500]
    assert game.tasks("train") == [task for task in shuffled[1500:] if task // 2 not in tested]
    assert len(game.tasks("train")) < 1300
    assert WebShop(data=tmp_path, train_on_variants=True).tasks("train") == shuffled[1500:]


def test_a_small_catalogue_holds_out_whole_products():
    game = WebShop()
    assert sorted([*game.tasks("train"), *game.tasks("test")]) == list(range(540))
    train, test = (
        {request(game, task).split(" with ")[0] for task in game.tasks(split)} for split in ("train", "test")
    )
    assert (len(train), len(test), train & test) == (80, 10, set())


def test_instances_that_start_together_load_and_index_once(tmp_path, monkeypatch):
    write(tmp_path, [product(f"A{number}") for number in range(500)], {"A0": [wish()]})
    calls = []
    for name in ("read_catalogue", "Index"):
        real = getattr(shop, name)
        monkeypatch.setattr(shop, name, lambda *given, name=name, real=real: calls.append(name) or real(*given))
    with ThreadPoolExecutor(8) as pool:
        games = list(pool.map(lambda seed: WebShop(data=tmp_path, price_seed=seed), range(8)))
        assert (games[0].task_count(), calls) == (1, ["read_catalogue"])
        list(pool.map(lambda game: game.reset(0, 0), games))
    assert calls == ["read_catalogue", "Index"]


def test_repeated_and_broken_ids_are_passed_over(tmp_path):
    products = [product("nan"), product("B0123456789"), product("A", pricing=None), product("A", "Other Lamp")]
    game = WebShop(data=write(tmp_path, products, {product["asin"]: [wish()] for product in products}))
    game.reset(0, 0)
    assert game.task_count() == 1
    assert page(game, "search[lamp]") == "Page 1 of 1\n[A] Desk Lamp | $100.00\n[back to search]"


@pytest.mark.parametrize(
    ("products", "human", "words"),
    [
        ({"A": {}}, {}, "must hold a JSON list"),
        ([], {}, "has no product"),
        (["A"], {}, "product 1 must be a JSON object"),
        ([{"asin": "A"}], {}, "product 1 has no name"),
        ([product(7)], {}, "asin must be text"),
        ([product("A", pricing="12 euros")], {}, "pricing is '12 euros'"),
        ([product("A", pricing="$12,50")], {}, r"pricing is '\$12,50'"),
        ([product("A", pricing=[float("nan")])], {}, "pricing is"),
        ([product("A", customization_options={"Size": "L"})], {}, "Size must be a list"),
        ([product("A")], ["a lamp"], "items_human_ins.json must be a JSON object"),
        ([product("A")], {"A": [wish(attributes=[1])]}, "product A: instruction_attributes must be a list of texts"),
        ([product("A")], {"B": [wish()]}, "has a human instruction"),
        ([product("A")], None, "has a synthetic instruction"),
        (None, {}, "has no product file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, products, human, words):
    with pytest.raises(InputError, match=words):
        WebShop(data=write(tmp_path, products, human))


def test_of_two_catalogues_in_a_folder_one_is_named_and_read_with_its_own_instructions(tmp_path):
    write(tmp_path, [product("A")], synthetic={"A": wish("the large file's")})
    (tmp_path / "items_shuffle_1000.json").write_text(json.dumps([product("A")]))
    (tmp_path / "items_ins_v2_1000.json").write_text(json.dumps({"A": wish("the small file's")}))
    with pytest.raises(InputError, match="several product files"):
        WebShop(data=tmp_path)
    assert "small" in request(WebShop(data=tmp_path / "items_shuffle_1000.json"), 0)
    assert "large" in request(WebShop(data=tmp_path / "items_shuffle.json"), 0)


@pytest.mark.parametrize("keys", [{"page_size": 0}, {"holdout": 2}, {"test_set": "dev"}, {"instructions": "human"}])
def test_a_key_that_cannot_hold_is_refused(keys):
    with pytest.raises(InputError, match=next(iter(keys))):
        WebShop(**keys)


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install 'counterturn\[webshop\]'"):
        WebShop()
