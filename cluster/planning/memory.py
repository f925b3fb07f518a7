"""An estimate of the memory that a plan takes, from the model's configuration alone."""

import torch
from torch import nn

from counterturn.cluster.planning.plan import Plan
from counterturn.envs.core.errors import require
from counterturn.learner.model.backbone import language_model, vision_modules
from counterturn.learner.model.loading import empty_model, load_config

GIB = 2**30
TRAINED_BYTES = 16
"""A weight, its gradient and Adam's two moments, in float32."""


def estimate_memory(plan: Plan) -> dict[str, float]:
    """In GiB, on the device of one rank and on each device of one replica."""
    recipe, learner, config = plan.recipe, plan.recipe.learner, load_config(plan.recipe.model.path)
    model = empty_model(recipe.model.path)
    encoder = sum(own.numel() for tower in vision_modules(model) for own in tower.parameters())
    weights, size = model.num_parameters(), recipe.model.compute_dtype(plan.placement.device).itemsize
    linear = [own for own in language_model(model).modules() if isinstance(own, nn.Linear)]
    layers = config.num_hidden_layers

    if learner.lora_rank:
        state = (weights - encoder) * size + TRAINED_BYTES * learner.lora_rank * sum(
            own.in_features + own.out_features for own in linear
        )
    else:
        state = (weights - encoder) * (TRAINED_BYTES + 4 * bool(recipe.loss.kl))
    frozen = ("frozen" in plan.placement.sizes and not learner.lora_rank) * weights * size
    offloaded = learner.cpu_offload and plan.placement.device == "cuda"

    # The backward pass keeps about one value for each input and output of a linear layer.
    of_a_layer = size * sum(own.in_features + own.out_features for own in linear) / layers
    keys = (
        2
        * size
        * layers
        * config.num_key_value_heads
        * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
    )
    kept = of_a_layer + layers * config.hidden_size * 4 if learner.activation_checkpointing else layers * of_a_layer
    parts = {
        "rank_state": (0 if offloaded else state / learner.ranks) + encoder * (size if learner.lora_rank else 4),
        "rank_activations": learner.token_budget * (kept + keys),
        "rank_host": weights * (size if learner.lora_rank else 4) + offloaded * state / learner.ranks + frozen,
        "replica_weights": weights * size / recipe.rollout.tensor_parallel,
        "replica_context": plan.max_context * keys / recipe.rollout.tensor_parallel,
    }
    return {name: round(own / GIB, 3) for name, own in parts.items()}


def require_memory(plan: Plan, memory: dict[str, float]) -> list[str]:
    """Refuses what cannot fit this machine's GPUs, and warns of what may not. Ray does not know a GPU's size."""
    if plan.on_cluster or plan.placement.device != "cuda":
        return []
    has = torch.cuda.get_device_properties(0).total_memory / GIB
    state, replica = memory["rank_state"], memory["replica_weights"] + memory["replica_context"]
    advice = "Add learner.ranks, or set learner.lora_rank or learner.cpu_offload."
    require(state <= has, f"A rank's weights and optimiser need {state:.1f} GiB, and a GPU has {has:.1f}. {advice}")
    share = has * (plan.placement.gpu_memory if plan.recipe.rollout.engine == "vllm" else 1)
    require(
        memory["replica_weights"] <= share,
        f"A replica's weights need {memory['replica_weights']:.1f} GiB of each of its GPUs, and it gets {share:.1f}. "
        "Raise rollout.tensor_parallel or rollout.gpu_memory.",
    )
    if plan.placement.shared and plan.recipe.rollout.engine == "vllm":
        # vLLM wakes to its whole share. Of a trained weight's four values, only the gradient is gone by then.
        kept = state if plan.recipe.learner.lora else state * 3 / 4
        require(
            kept + share <= has,
            f"Between steps the learner keeps {kept:.1f} GiB and vLLM takes {share:.1f}, and their GPU has {has:.1f}. "
            "Lower rollout.gpu_memory, or set learner.lora_rank or learner.cpu_offload.",
        )
    warnings = []
    if (rank := state + memory["rank_activations"]) > has:
        warnings.append(
            f"A rank may need {rank:.1f} GiB, and a GPU has {has:.1f}. "
            "Set learner.activation_checkpointing, or lower learner.token_budget."
        )
    if replica > share:
        warnings.append(
            f"A replica needs {replica:.1f} GiB for one whole context, and gets {share:.1f}. Lower rollout.max_context."
        )
    return warnings
