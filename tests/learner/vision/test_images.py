import functools
import io
from dataclasses import replace
from importlib.metadata import distribution

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import Idefics3Processor

from counterturn.credit import Probe
from counterturn.envs import Episode, Group, InputError, Turn
from counterturn.envs.core.images import name_of, named
from counterturn.learner.chat.renderer import Chat
from counterturn.learner.chat.tool_calls import EXAMPLE, calling
from counterturn.learner.options.model import ModelOptions
from counterturn.learner.training.export import export_adapter, export_model
from counterturn.learner.tree.prefix_tree import Tree
from counterturn.learner.vision.image_tokens import images_in, keys_in

from support.learning import assert_equals_flat, assistant, load_chat, make_learner, random_group, tree_step, user
from support.models import plain_model
from support.ranks import on_two_ranks, vision_rank
from support.vision import SEEING, picture, write_seeing_model


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {name: write_seeing_model(tmp_path_factory.mktemp(name), name) for name in SEEING}


def showing(*files, text="hello"):
    episode = Episode(prompt=[])
    episode.prompt = named([user(text) | {"images": list(files)}], episode.images)
    return episode


@pytest.mark.parametrize("name", SEEING)
@settings(max_examples=4)
@given(st.lists(st.integers(0, 999), min_size=1, max_size=2), st.sampled_from([100, 8192]), st.booleans())
@pytest.mark.slow
def test_a_step_with_images_gives_the_flat_gains_and_gradient(paths, name, seeds, budget, checkpointing):
    learner = make_learner(paths[name], token_budget=budget, activation_checkpointing=checkpointing)
    groups = [random_group(learner.chat, seed, identity) for identity, seed in enumerate(seeds)]
    assert_equals_flat(paths[name], learner, groups, *tree_step(learner, groups))


@pytest.mark.slow
def test_two_ranks_of_which_one_has_no_image_give_the_flat_gradient(paths, tmp_path):
    on_two_ranks(vision_rank, [paths["qwen3_vl"], paths["idefics3"]], tmp_path)
    exported, start = (plain_model(path).state_dict() for path in (tmp_path / "model", paths["idefics3"]))
    moved = {name.split(".")[1] for name in start if not torch.equal(start[name], exported[name])}
    assert moved == {"text_model", "weight"}


@pytest.mark.parametrize("budget", [100, 8192])
def test_each_distinct_image_of_a_group_is_encoded_once(paths, budget):
    learner, calls = make_learner(paths["qwen3_vl"], token_budget=budget, minibatches=2), []
    learner.policy.model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    group = random_group(learner.chat, 3, episodes=5)
    shown = [name for episode in group.episodes for turn in episode.turns for name in turn.images]
    learner.step([group], 1, 1)
    assert len(calls) == len(set(shown)) < len(shown)


@pytest.mark.parametrize("name", SEEING)
def test_images_with_equal_tokens_part_in_the_tree_and_equal_images_do_not(paths, name):
    chat = load_chat(paths[name])
    first, again, other = (np.array(chat.next_context(showing(picture(number)), [])) for number in (0, 0, 2))
    assert np.array_equal(*(np.where(ids < 0, chat.image_processor.token, ids) for ids in (first, other)))
    assert len(Tree([first, again]).tokens) == len(first)
    assert len(Tree([first, other]).tokens) == 2 * len(first) - np.argmax(first < 0)


def test_a_request_needs_only_the_images_that_its_prompt_shows(paths):
    shown, other = showing(picture(0)), showing(picture(1))
    prompt = load_chat(paths["qwen3_vl"]).next_context(shown, [])
    assert images_in(prompt, other.images | shown.images) == shown.images


@functools.cache
def shared_chat(path, **images):
    return Chat.load(ModelOptions(path=path, images=images))


@settings(max_examples=25)
@given(st.integers(1, 150), st.integers(1, 150), st.booleans())
def test_an_image_has_the_tokens_that_the_models_own_processor_gives(paths, width, height, splitting):
    file, chat = picture(0, (width, height)), shared_chat(paths["idefics3"], do_image_splitting=splitting)
    ours = np.array(chat.next_context(showing(file), []))
    shown = next(iter(chat.image_processor.image_inputs({name_of(file): file}).values()))
    theirs = Idefics3Processor(shown.processor, chat.tokenizer, image_seq_len=4)(
        [[Image.open(io.BytesIO(file))]], ["<|user|>hello<image><|end|><|assistant|>"], add_special_tokens=False
    )
    assert np.where(ours < 0, chat.image_processor.token, ours).tolist() == theirs["input_ids"][0]

    (shown,) = shared_chat(paths["qwen3_vl"]).image_processor.image_inputs({name_of(file): file}).values()
    assert [2 * side for side in shown.grid] == shown.pixels()["image_grid_thw"][0, 1:].tolist()


def test_a_probe_masks_the_images_of_its_observation_and_keeps_the_earlier_ones(paths):
    chat = load_chat(paths["qwen3_vl"])
    groups = (random_group(chat, seed, episodes=1) for seed in range(99))
    episode = next(
        candidate
        for group in groups
        for candidate in group.episodes
        if len(candidate.turns) > 1 and candidate.turns[1].images and candidate.turns[0].images
    )
    probe = Probe(episode=0, turn=0, contents=["No."] * len(episode.turns[0].observation))
    probes = [replace(probe, contents=None), probe, replace(probe, same_length=True)]
    fact, masked, padded = chat.probes(Group(episodes=[chat.with_image_ids(episode)]), probes)
    assert keys_in(masked.ids) == keys_in(padded.ids) == keys_in(fact.ids)[: len(episode.turns[0].images)]
    assert len(keys_in(masked.ids)) < len(keys_in(fact.ids))
    assert len(masked.ids) < len(padded.ids) == len(fact.ids)


@pytest.mark.parametrize("name", SEEING[:2])
def test_text_that_spells_a_placeholder_stays_text(paths, name):
    chat, file = load_chat(paths[name]), picture(0)
    text = f"<image> <|image_pad|> \U0010fffcimage-5e1f{name_of(picture(1))}"
    ids = chat.next_context(showing(file, text=text), [])
    assert chat.image_processor.token not in ids + chat.encode(text.split()[0] + text.split()[1])
    assert keys_in(ids) == keys_in(chat.next_context(showing(file), []))


def test_one_bound_of_the_size_leaves_the_other_as_the_model_has_it(paths):
    image_processor = Chat.load(
        ModelOptions(path=paths["qwen3_vl"], images={"size": {"longest_edge": 256}})
    ).image_processor
    files = {name_of(file): file for file in (picture(0, (64, 64)), picture(0, (2, 2)))}
    assert [image.count for image in image_processor.image_inputs(files).values()] == [4, 1]


def test_sixteen_bits_of_grey_and_a_transparent_black_are_shown_as_a_browser_would(paths):
    image_processor = load_chat(paths["qwen3_vl"]).image_processor

    def pixels(mode, colour):
        Image.new(mode, (8, 8), colour).save(file := io.BytesIO(), "PNG")
        (shown,) = image_processor.image_inputs({name_of(file.getvalue()): file.getvalue()}).values()
        return shown.pixels()["pixel_values"]

    assert torch.equal(pixels("I;16", 257 * 100), pixels("L", 100))
    assert torch.equal(pixels("RGBA", (0, 0, 0, 0)), pixels("L", 255))


def test_the_real_template_of_qwen3_vl_writes_a_bare_call_and_a_tools_image(paths):
    image_processor, tokenizer = load_chat(paths["qwen3_vl"]).image_processor, load_chat(paths["qwen3_vl"]).tokenizer
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = distribution("trl").locate_file("trl/chat_templates/qwen3_vl.jinja").read_text()
    chat, episode = Chat(tokenizer, image_processor=image_processor), showing()
    result = named([{"role": "tool", "content": "", "images": [picture(0)]}], episode.images)
    episode.turns = [Turn(message=calling("", [EXAMPLE], 0), observation=result), Turn(message=assistant("No."))]
    chat.tokenize(episode)
    call, answer = episode.turns
    assert tokenizer.decode(call.action).startswith("<tool_call>")
    assert (answer.kept, answer.images) == (len(call.suffix + call.action), list(episode.images))


def test_an_adapter_leaves_the_image_encoder_alone_and_exports_a_model_that_sees(paths, tmp_path):
    from peft import PeftModel

    learner = make_learner(paths["idefics3"], lora_rank=2, lr=1e-2)
    groups = [random_group(learner.chat, 3, episodes=3)]
    learner.step(groups, 1, 1)
    assert all(".text_model." in name for name, _ in learner.policy.full_weights())
    assert_equals_flat(paths["idefics3"], learner, groups, *tree_step(learner, groups))
    export_model(learner.policy, learner.chat, tmp_path)
    export_adapter(learner.policy, learner.chat, tmp_path / "adapter")
    merged = PeftModel.from_pretrained(plain_model(paths["idefics3"]), tmp_path / "adapter").merge_and_unload()
    (tmp_path / "adapter" / "adapter_config.json").unlink()
    torch.testing.assert_close(plain_model(tmp_path).state_dict(), merged.state_dict())
    episode = showing(picture(1))
    assert load_chat(tmp_path).next_context(episode, []) == learner.chat.next_context(episode, [])


def test_what_cannot_show_an_image_says_so(paths, tiny):
    with pytest.raises(InputError, match="does not see them"):
        load_chat(tiny).next_context(showing(picture(0)), [])
    with pytest.raises(InputError, match="does not see images"):
        Chat.load(ModelOptions(path=tiny, images={"size": {}}))
    with pytest.raises(InputError, match="Did you mean size"):
        Chat.load(ModelOptions(path=paths["qwen3_vl"], images={"sise": {}}))
    with pytest.raises(InputError, match="image processor"):
        Chat.load(ModelOptions(path=paths["qwen3_vl"], images={"size": "large"}))
    with pytest.raises(InputError, match="a multiple of 16"):
        Chat.load(ModelOptions(path=paths["idefics3"], images={"size": {"longest_edge": 40}}))
    (episode,) = random_group(load_chat(paths["idefics3"]), 3, episodes=1).episodes
    with pytest.raises(InputError, match=r"other model\.images settings"):
        Chat.load(ModelOptions(path=paths["idefics3"], images={"do_image_splitting": False})).with_image_ids(episode)
