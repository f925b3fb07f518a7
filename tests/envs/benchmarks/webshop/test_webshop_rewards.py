"""Tests purchases through `counterturn play`, with each reward worked out in the test."""

import json
import socket

import pytest
from conftest import DATA

from counterturn.envs.benchmarks.webshop.game import WebShop
from counterturn.envs.benchmarks.webshop.reward import same_option, similar

from support.commands import here

SEPARATOR = " \N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} "
DRESS = 2
"""The sample's task for B08ZRR3DZT: polyester spandex, daily wear, black, x-small, under 60 dollars."""


@pytest.fixture
def sample():
    """Gives 100 real products, which are not part of the repository."""
    path = DATA / "webshop"
    if not path.exists():
        pytest.skip(f"The real products are not at {path}")
    return path


@pytest.fixture
def buy(tmp_path):
    def buy(data, task, query, *clicks, keys=()):
        actions = tmp_path / "actions.json"
        actions.write_text(json.dumps([f"search[{query}]", *(f"click[{button}]" for button in (*clicks, "Buy Now"))]))
        played = here("play", "webshop", f"env.data={data}", *keys, "--task", task, "--actions", actions, "--json")
        result = played.json()
        assert (result["end"], result["turns"]) == ("finished", len(clicks) + 2)
        return result

    return buy


@pytest.mark.parametrize(
    ("task", "keys", "actions"),
    [
        (0, [], ["sulfate free shampoo", "B07B6DVG41"]),
        (DRESS, [], ["bodycon dress", "B08ZRR3DZT", "black", "x-small"]),
        (0, ["env.instructions=human"], ["vegan protein shake", "B07FYPSNH8"]),
    ],
)
def test_buying_the_instructed_product_scores_one(sample, buy, task, keys, actions):
    result = buy(sample, task, *actions, keys=keys)
    assert (result["reward"], result["success"]) == (1, True)


@pytest.mark.parametrize(
    ("actions", "reward"),
    [
        (["bodycon dress", "B08ZRR3DZT"], 1 * (2 + 0 + 1) / 5),
        (["bodycon dress", "B08ZRR3DZT", "black", "medium"], 1 * (2 + 1 + 1) / 5),
        # Of the dress's 11 title words these share "women", 1/11 < 0.1. The shirt is of polyester spandex, too.
        (["viracy tunic", "B07MGB73NJ", "black"], 0.1 * (1 + 1 + 1) / 5),
        (["adidas tights", "B08KYBVQ46", "x-small"], 0.1 * (0 + 1 + 1) / 5),
        # "Women", "sexy" and "bodycon" are 3/11 > 0.2. It has no x-small, and "small" passes for that.
        (["teddy bodysuit", "B09PLBDCBY", "small"], 1 * (0 + 1 + 1) / 5),
        (["sulfate free shampoo", "B07B6DVG41"], 0 * (0 + 0 + 1) / 5),
    ],
)
def test_a_partial_reward_on_real_products_is_the_formula_and_no_success(sample, buy, actions, reward):
    result = buy(sample, DRESS, *actions)
    assert (result["reward"], result["success"]) == (pytest.approx(reward), False)


def test_without_partial_rewards_only_a_success_earns(sample, buy):
    actions, keys = ["bodycon dress", "B08ZRR3DZT", "black"], ["env.partial_reward=false"]
    assert buy(sample, DRESS, *actions, keys=keys)["reward"] == 0
    assert buy(sample, DRESS, *actions, "x-small", keys=keys)["reward"] == 1


WANTED = "Alder Birch Cedar Dune Elm Fern Grove Heath Ivy Juniper Kettle"
"""This title has eleven nouns."""


@pytest.mark.parametrize(
    ("changes", "clicks", "reward"),
    [
        ({}, ["red", "2 quart"], 1 * (2 + 2 + 1) / 5),
        ({}, ["green", "2 quart"], 1 * (2 + 1 + 1) / 5),
        ({"pricing": "$60.01"}, ["red", "2 quart"], 1 * (2 + 2 + 0) / 5),  # The limit is 40, 50 or 60.
        ({"Attributes": ["stainless steels"]}, [], 1 * (1 + 0 + 1) / 5),
        ({"Attributes": ["stainless lid"]}, [], 1 * (0 + 0 + 1) / 5),
        ({"Attributes": [], "small_description": ["Light", "BPA Free"]}, [], 1 * (1 + 0 + 1) / 5),
        ({"Attributes": [], "full_description": "Stainless steel, BPA free."}, [], 1 * (2 + 0 + 1) / 5),
        ({"name": "Elm Fern Kettle", "query": "", "product_category": ""}, [], 1 * (2 + 0 + 1) / 5),  # 3/11 > 0.2
        ({"name": "Fern Kettle", "product_category": ""}, [], 1 * (2 + 0 + 1) / 5),  # 2/11, and the same query
        ({"name": "Fern Kettle", "query": ""}, [], 1 * (2 + 0 + 1) / 5),  # 2/11, and two categories in common
        ({"name": "Fern Kettle", "query": "", "product_category": "Home"}, ["red"], 0.5 * (2 + 1 + 1) / 5),
        ({"name": "Kettle"}, ["red", "2 quart"], 0.1 * (2 + 2 + 1) / 5),  # 1/11 < 0.1, whatever the category
        ({"name": "Pot"}, ["red", "2 quart"], 0 * (2 + 2 + 1) / 5),
    ],
)
def test_each_term_of_the_formula(tmp_path, buy, changes, clicks, reward):
    kettle = {
        "name": WANTED,
        "pricing": "$25.00",
        "query": "kettles",
        "product_category": SEPARATOR.join(["Home", "Kitchen"]),
        "Attributes": ["stainless steel", "bpa free"],
        "customization_options": {"Color": [{"value": "Red"}, {"value": "Green"}], "Size": [{"value": "2 Quart"}]},
    }
    wish = {
        "instruction": "",
        "instruction_attributes": kettle["Attributes"],
        "instruction_options": ["red", "2 quart"],
    }
    (tmp_path / "items_human_ins.json").write_text(json.dumps({"A": [wish]}))
    (tmp_path / "items_shuffle.json").write_text(
        json.dumps([{**kettle, "asin": "A"}, {**kettle, "asin": "B", **changes}])
    )
    result = buy(tmp_path, 0, "kettle pot", "B", *clicks)
    assert (result["reward"], result["success"]) == (pytest.approx(reward), reward == 1)


def test_a_match_needs_a_rounded_similarity_above_85():
    assert similar("abcdefg", "abcdefx")  # 12/14 is 85.7.
    assert not similar("a" * 17 + "bbb", "a" * 17 + "ccc")  # 34/40 is 85.


@pytest.mark.parametrize(
    ("name", "wanted", "chosen", "passes"),
    [
        ("", "navy blue", "sky blue", True),
        ("color", "navy blue", "sky blue", True),
        ("color", "blue", "sky blue", True),
        ("", "navy blue", "sky green", False),
        ("", "large", "x-large", True),
        ("size", "large", "x-large", False),
        ("size", "x-large", "large", True),
        ("size", "3x-large", "4x-large", False),
    ],
)
def test_options_match_as_loosely_as_in_the_original(name, wanted, chosen, passes):
    assert same_option(name, wanted, chosen) == passes


def test_every_task_of_the_sample_is_won_and_no_address_is_opened_or_shown(sample, monkeypatch):
    opened = []
    monkeypatch.setattr(socket, "socket", lambda *given, **named: opened.append(given))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *given, **named: opened.append(given))
    game = WebShop(data=sample / ".." / sample.name)  # Another path, so that it is loaded here.
    assert (game.task_count(), len(game.tasks("test"))) == (501, 24)
    for task in range(game.task_count()):
        game.reset(task, 0)
        for _ in range(8):
            step = game.step({"content": game.demonstrate([], 0)})
            assert "http" not in step.observation[0]["content"]
            if step.done:
                break
        assert step.success, task
    assert opened == []


def test_the_raw_and_the_indexed_form_of_a_file_are_the_same_shop(sample, tmp_path):
    products = [json.loads(line) for line in (sample / "products_100.jsonl").read_text().splitlines()]
    raw = [
        {key: value for key, value in product.items() if key.islower() and key not in ("options", "instructions")}
        | {"pricing": product["Price"].replace(" to ", " - ")}
        for product in products
    ]
    (tmp_path / "items_shuffle_1000.json").write_text(json.dumps(raw))
    (tmp_path / "documents.jsonl").write_text(
        "\n".join(json.dumps({"id": 0, "product": product}) for product in products)
    )
    (tmp_path / "items_ins_v2_1000.json").symlink_to(sample / "items_ins_v2_1000.json")
    expected = WebShop(data=sample)
    for name in ("items_shuffle_1000.json", "documents.jsonl"):
        game = WebShop(data=tmp_path / name)
        assert game._shop.products == expected._shop.products
        assert game.reset(DRESS, 0) == expected.reset(DRESS, 0)
