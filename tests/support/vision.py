"""Tiny random vision-language models, images, and an environment that shows them."""

import io
import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from counterturn.envs import Environment, Start, Step
from counterturn.learner.model.scratch import fit_tokenizer

CORPUS = ["Is the pet cat? Yes. No. No information found. hello world"] * 4

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
SEEING = ("qwen3_vl", "idefics3", "smolvlm")
SIZES = [(40, 24), (24, 56), (40, 24), (16, 16)]
"""The first and the third have the same tokens."""


def picture(number, size=None):
    width, height = size or SIZES[number % len(SIZES)]
    file = io.BytesIO()
    Image.frombytes("RGB", (width, height), random.Random(number).randbytes(width * height * 3)).save(file, "PNG")
    return file.getvalue()


def write_seeing_model(folder, architecture, head_dim=8, positions=4096):
    qwen, tokenizer = architecture == "qwen3_vl", fit_tokenizer(CORPUS, 320)
    tokenizer.add_special_tokens({"additional_special_tokens": QWEN_TOKENS if qwen else SMOL_TOKENS})
    tokenizer.chat_template = TEMPLATE.replace(
        "IMAGE", "<|vision_start|><|image_pad|><|vision_end|>" if qwen else "<image>"
    )
    number, width = tokenizer.convert_tokens_to_ids, 4 * head_dim
    text = {"vocab_size": 450, "hidden_size": width, "intermediate_size": 48, "num_hidden_layers": 3}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": head_dim, "initializer_range": 0.1}
    text |= {"max_position_embeddings": positions, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    vision = {"hidden_size": 2 * head_dim, "intermediate_size": 32, "patch_size": 4, "initializer_range": 0.1}
    if qwen:
        section = [head_dim // 4, head_dim // 8, head_dim // 8]
        text["rope_parameters"] = {"rope_theta": 100.0, "mrope_section": section, "mrope_interleaved": True}
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": width, "deepstack_visual_indexes": [0, 1]}
        vision["num_position_embeddings"] = 16
        names = ("image", "video", "vision_start", "vision_end")
        settings = {f"{name}_token_id": number(token) for name, token in zip(names, QWEN_TOKENS, strict=True)}
        processor = {"image_processor_type": "Qwen2VLImageProcessorFast", "processor_class": "Qwen3VLProcessor"}
        processor |= {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    else:
        text |= {"model_type": "llama", "pad_token_id": 0}
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
        settings = {"image_token_id": number("<image>"), "scale_factor": 2, "pad_token_id": 0}
        kind = "Idefics3" if architecture == "idefics3" else "SmolVLM"
        processor = {"image_processor_type": f"{kind}ImageProcessor", "processor_class": f"{kind}Processor"}
        processor |= {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, text_config=text, vision_config=vision, **settings)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    Path(folder, "processor_config.json").write_text(json.dumps({} if qwen else {"image_seq_len": 4}))
    return str(folder)


@dataclass
class Gallery(Environment):
    """Each action is answered with a picture that its length chooses, and some pictures are worth seeing."""

    turns: int = 3
    declared: bool = True
    replay_safe = True
    reports_evidence = True

    def task_count(self):
        return 40

    def shows_images(self):
        return self.declared

    def reset(self, task, seed):
        self.seen = []
        return Start([{"role": "user", "content": "hello", "images": [picture(task)]}])

    def step(self, action):
        if len(self.seen) == self.turns - 1:
            return Step(reward=float(self.seen[0] % 2), done=True, success=bool(self.seen[0] % 2))
        self.seen.append(len(action["content"]) % 4)
        image = picture(self.seen[-1])
        # The text spells both models' placeholders.
        shown = {"role": "user", "content": "Yes. <image><|image_pad|>", "images": [image]}
        return Step([shown], info={"evidence": [str(self.seen[-1])]})
