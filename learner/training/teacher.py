"""Checks and loads a teacher, which is a second model that scores the policy's tokens and is never trained."""

from dataclasses import replace

from counterturn.envs.core.errors import require
from counterturn.learner.model.families import context_length
from counterturn.learner.model.loading import forward_path, load_config, load_tokenizer
from counterturn.learner.model.policy import Policy
from counterturn.learner.model.sharding import model_to_train
from counterturn.learner.options.learner import PolicyOptions

NO_IMAGES = "A teacher cannot score episodes with images, since each model turns an image into tokens of its own."


def require_teacher(teacher: str, policy: str, max_context: int = 0, context_parallel: int = 1) -> None:
    """Raises `InputError` unless the model `teacher` can score what the model `policy` samples."""
    config = load_config(teacher)
    vocabulary = load_tokenizer(teacher).get_vocab()
    require(
        load_tokenizer(policy).get_vocab().items() <= vocabulary.items(),
        f"The teacher {teacher} has another tokenizer than the policy, so it cannot score the policy's tokens.",
    )
    needed = load_config(policy).vocab_size
    require(
        config.vocab_size >= needed,
        f"The teacher {teacher} has {config.vocab_size} token ids, and the policy can sample {needed}.",
    )
    limit = context_length(config) or max_context
    require(
        limit >= max_context,
        f"The teacher {teacher} has {limit} positions. Set rollout.max_context to at most that.",
    )
    require(
        context_parallel == 1 or (forward_path(teacher).tree and config.num_attention_heads % context_parallel == 0),
        f"learner.context_parallel={context_parallel} needs a teacher that takes the prefix tree, "
        "and whose attention heads it divides.",
    )


def load_teacher(path: str, policy: Policy, options: PolicyOptions) -> Policy:
    """Loads a teacher on the policy's device and shards it likewise. It keeps no float32 copy of its weights."""
    options = replace(options, lora_rank=0, activation_checkpointing=False)
    model = model_to_train(path, policy.dtype, options, seed=0).requires_grad_(False)
    for weight in model.parameters():
        weight.data = weight.data.to(policy.dtype)
    return Policy(model, str(policy.device), policy.dtype, options)
