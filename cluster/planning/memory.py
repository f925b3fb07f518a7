"""Estimates the memory that a plan takes, from the model's configuration alone."""

import torch
from torch import nn

from counterturn.cluster.planning.plan import Plan
from counterturn.envs.core.errors import require
from counterturn.learner.model.backbone import language_model, vision_modules
from counterturn.learner.model.loading import empty_model, load_config

GIB = 2**30
TRAINED_BYTES = 16
"""The bytes for each trained weight: itself, its gradient and Adam's two moments, all in float32."""


def estimate_memory(plan: Plan) -> dict[str, float]:
    """Returns the memory in GiB that one learner rank and each GPU of one replica need.

    `rank_state` is the weights, gradients and optimiser state, and `rank_activations` is for one micro-batch.
    `rank_host` is in the host's memory. `replica_context` is the KV cache of one full context.
    """
    recipe = plan.recipe
    learner = recipe.learner
    config = load_config(recipe.model.path)
    model = empty_model(recipe.model.path)
    encoder = sum(weight.numel() for module in vision_modules(model) for weight in module.parameters())
    weights = model.num_parameters()
    size = recipe.model.compute_dtype(plan.placement.device).itemsize
    linear = [module for module in language_model(model).modules() if isinstance(module, nn.Linear)]
    layers = config.num_hidden_layers

    if learner.lora_rank:
        state = (weights - encoder) * size + TRAINED_BYTES * learner.lora_rank * sum(
            module.in_features + module.out_features for module in linear
        )
    else:
        state = (weights - encoder) * (TRAINED_BYTES + 4 * bool(recipe.loss.kl))
    frozen = ("frozen" in plan.placement.sizes and not learner.lora_rank) * weights * size
    offloaded = learner.cpu_offload and plan.placement.device == "cuda"

    # The backward pass keeps about one value for each input and output of a linear layer.
    per_layer = size * sum(module.in_features + module.out_features for module in linear) / layers
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kv_per_token = 2 * size * layers * config.num_key_value_heads * head_size
    kept = per_layer + layers * config.hidden_size * 4 if learner.activation_checkpointing else layers * per_layer
    parts = {
        "rank_state": (0 if offloaded else state / learner.ranks) + encoder * (size if learner.lora_rank else 4),
        "rank_activations": learner.token_budget * (kept + kv_per_token),
        "rank_host": weights * (size if learner.lora_rank else 4) + offloaded * state / learner.ranks + frozen,
        "replica_weights": weights * size / recipe.rollout.tensor_parallel,
        "replica_context": plan.max_context * kv_per_token / recipe.rollout.tensor_parallel,
    }
    return {name: round(count / GIB, 3) for name, count in parts.items()}


def require_memory(plan: Plan, memory: dict[str, float]) -> list[str]:
    """Raises `InputError` if the plan cannot fit this machine's GPUs, and returns warnings if it may not.

    Nothing is checked on a cluster, because Ray does not know a GPU's size.
    """
    if plan.on_cluster or plan.placement.device != "cuda":
        return []
    size = torch.cuda.get_device_properties(0).total_memory / GIB
    state = memory["rank_state"]
    replica = memory["replica_weights"] + memory["replica_context"]
    advice = "Add learner.ranks, or set learner.lora_rank or learner.cpu_offload."
    require(state <= size, f"A rank's weights and optimiser need {state:.1f} GiB, and a GPU has {size:.1f}. {advice}")
    share = size * (plan.placement.gpu_memory if plan.recipe.rollout.engine == "vllm" else 1)
    require(
        memory["replica_weights"] <= share,
        f"A replica's weights need {memory['replica_weights']:.1f} GiB of each of its GPUs, and it gets {share:.1f}. "
        "Raise rollout.tensor_parallel or rollout.gpu_memory.",
    )
    if plan.placement.colocated and plan.recipe.rollout.engine == "vllm":
        # vLLM takes its whole share on waking. Of a trained weight's four values, only the gradient is gone by then.
        kept = state if plan.recipe.learner.lora else state * 3 / 4
        require(
            kept + share <= size,
            f"Between steps the learner keeps {kept:.1f} GiB and vLLM takes {share:.1f}, and their GPU has {size:.1f}. "
            "Lower rollout.gpu_memory, or set learner.lora_rank or learner.cpu_offload.",
        )
    warnings = []
    if (rank := state + memory["rank_activations"]) > size:
        warnings.append(
            f"A rank may need {rank:.1f} GiB, and a GPU has {size:.1f}. "
            "Set learner.activation_checkpointing, or lower learner.token_budget."
        )
    if replica > share:
        warnings.append(
            f"A replica needs {replica:.1f} GiB for one whole context, and gets {share:.1f}. Lower rollout.max_context."
        )
    return warnings
