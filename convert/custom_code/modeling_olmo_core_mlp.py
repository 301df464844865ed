"""The feed-forward layers: a gated MLP, and a mixture of experts with its auxiliary losses.

Written by olmo-hybrid (Apache-2.0).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from transformers import PreTrainedConfig, initialization
from transformers.activations import ACT2FN
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter
from transformers.integrations.moe import use_experts_implementation

from .configuration_olmo_core import MLPSettings, MoeSettings
from .modeling_olmo_core_norms import build_norm

# OLMo-core adds this to sigmoid scores, so that their sum is never zero.
SIGMOID_EPSILON = 1e-7


class OlmoCoreMLP(nn.Module):
    """A gated MLP: down(activation(gate(x)) * up(x))."""

    def __init__(self, config: PreTrainedConfig, settings: MLPSettings, layer_idx: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, settings.intermediate_size, settings.bias)
        self.up_proj = nn.Linear(config.hidden_size, settings.intermediate_size, settings.bias)
        self.down_proj = nn.Linear(settings.intermediate_size, config.hidden_size, settings.bias)
        self.act_fn = ACT2FN[settings.activation]

    def forward(self, hidden_states: Tensor) -> Tensor:
        gate = self.act_fn(self.gate_proj(hidden_states))
        return self.down_proj(gate * self.up_proj(hidden_states))


class OlmoCoreRouterGate(nn.Module):
    """Projects each token to one logit for each expert, in float32.

    This is not an `nn.Linear`, because quantizers replace those, and a small error in the logits
    sends a token to other experts.
    """

    def __init__(self, hidden_size: int, num_experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size))

    def init_parameters(self, std: float) -> None:
        initialization.normal_(self.weight, std=std)

    def forward(self, hidden_states: Tensor) -> Tensor:
        with torch.autocast(hidden_states.device.type, enabled=False):
            return F.linear(hidden_states.float(), self.weight.float())


def router_scores(logits: Tensor, gating_function: str) -> Tensor:
    """Return each token's score for each expert."""
    if gating_function == "softmax":
        return logits.softmax(dim=-1)
    if gating_function == "sigmoid":
        return logits.sigmoid() + SIGMOID_EPSILON
    raise ValueError(f"gating_function must be 'softmax' or 'sigmoid', not {gating_function!r}.")


class OlmoCoreRouter(nn.Module):
    """Chooses the `top_k` experts of each token, and their weights."""

    def __init__(self, config: PreTrainedConfig, settings: MoeSettings) -> None:
        super().__init__()
        self.gate = OlmoCoreRouterGate(config.hidden_size, settings.num_experts)
        self.top_k = settings.top_k
        self.gating_function = settings.gating_function
        self.normalize_expert_weights = settings.normalize_expert_weights
        self.restore_weight_scale = settings.restore_weight_scale
        self.original_num_experts_per_tok = settings.original_top_k

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits (tokens, experts), and the weights and indices (tokens, top_k)."""
        logits = self.gate(hidden_states)
        weights, indices = router_scores(logits, self.gating_function).topk(self.top_k, dim=-1)
        if self.normalize_expert_weights is not None:
            weights = weights / weights.norm(self.normalize_expert_weights, dim=-1, keepdim=True)
        if self.restore_weight_scale:
            weights = weights * self.top_k
        if self.original_num_experts_per_tok is not None:
            weights = weights * (self.original_num_experts_per_tok / self.top_k) ** 0.5
        return logits, weights, indices


class ExpertBatch(NamedTuple):
    """The tokens that chose one expert."""

    expert: int
    tokens: Tensor
    slots: Tensor
    """The place of each of these choices in the flattened (tokens, top_k) outputs of the router."""


def group_by_expert(top_k_index: Tensor, num_experts: int) -> list[ExpertBatch]:
    """Return a batch for each expert that some token chose."""
    experts, slots = top_k_index.flatten().sort(stable=True)
    experts, counts = experts.unique_consecutive(return_counts=True)
    sizes = counts.tolist()
    tokens = slots // top_k_index.shape[-1]
    batches = map(ExpertBatch, experts.tolist(), tokens.split(sizes), slots.split(sizes))
    # Expert parallelism gives the index `num_experts` to the experts of other ranks.
    return [batch for batch in batches if batch.expert < num_experts]


def run_experts(
    apply_gate: Callable[[Tensor], Tensor],
    batches: list[ExpertBatch],
    hidden_states: Tensor,
    weights: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    gate_ups: list[Tensor] | None = None,
) -> Tensor:
    """Run one expert after another, and add up their weighted outputs in float32.

    If `gate_ups` is given, it receives the output of each expert's first projection.
    """
    output = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert, tokens, slots in batches:
        matrix = gate_up_proj[expert]
        gate_up = F.linear(hidden_states.index_select(0, tokens).to(matrix.dtype), matrix)
        expert_output = F.linear(apply_gate(gate_up), down_proj[expert])
        output.index_add_(0, tokens, (expert_output * weights.index_select(0, slots)).float())
        if gate_ups is not None:
            gate_ups.append(gate_up)
    return output.to(hidden_states.dtype)


class ExpertsFunction(torch.autograd.Function):
    """`run_experts` with a backward pass that also takes one expert at a time.

    For each `parameter[expert]`, autograd would build a gradient as large as the whole parameter.
    Here each expert writes its own slice, and keeps only the output of its first projection.
    """

    @staticmethod
    def forward(
        ctx: Any,
        apply_gate: Callable[[Tensor], Tensor],
        batches: list[ExpertBatch],
        hidden_states: Tensor,
        weights: Tensor,
        gate_up_proj: Tensor,
        down_proj: Tensor,
    ) -> Tensor:
        inputs = (hidden_states, weights, gate_up_proj, down_proj)
        gate_ups: list[Tensor] = []
        output = run_experts(apply_gate, batches, *inputs, gate_ups=gate_ups)
        ctx.apply_gate = apply_gate
        ctx.batches = batches
        ctx.save_for_backward(*inputs, *gate_ups)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden_states, weights, gate_up_proj, down_proj, *gate_ups = ctx.saved_tensors
        dtype = gate_up_proj.dtype
        grad_hidden_states = torch.zeros_like(hidden_states, dtype=torch.float32)
        grad_weights = torch.zeros_like(weights)
        grad_gate_up_proj = torch.empty_like(gate_up_proj)
        grad_down_proj = torch.empty_like(down_proj)
        idle = sorted(set(range(len(down_proj))) - {batch.expert for batch in ctx.batches})
        grad_gate_up_proj[idle] = 0
        grad_down_proj[idle] = 0

        for (expert, tokens, slots), gate_up in zip(ctx.batches, gate_ups, strict=True):
            # Autograd differentiates the activation, so that any activation works.
            with torch.enable_grad():
                gate_up = gate_up.detach().requires_grad_()
                gated = ctx.apply_gate(gate_up)
            weight = weights.index_select(0, slots)
            grad = grad_output.index_select(0, tokens).to(dtype)
            torch.mm((grad * weight).to(dtype).T, gated, out=grad_down_proj[expert])
            grad_gated = (grad @ down_proj[expert]).to(weights.dtype)
            grad_weight = (grad_gated * gated).sum(dim=-1, keepdim=True, dtype=weights.dtype)
            grad_weights.index_copy_(0, slots, grad_weight)
            (grad_gate_up,) = torch.autograd.grad(gated, gate_up, (grad_gated * weight).to(dtype))
            expert_input = hidden_states.index_select(0, tokens).to(dtype)
            torch.mm(grad_gate_up.T, expert_input, out=grad_gate_up_proj[expert])
            grad_hidden_states.index_add_(0, tokens, (grad_gate_up @ gate_up_proj[expert]).float())
        return None, None, grad_hidden_states, grad_weights, grad_gate_up_proj, grad_down_proj


@use_experts_implementation
class OlmoCoreExperts(nn.Module):
    """The routed experts: gated MLPs whose matrices are stacked in two parameters.

    `forward` is the "eager" implementation. The decorator adds transformers' other ones.
    """

    def __init__(self, config: PreTrainedConfig, settings: MoeSettings) -> None:
        super().__init__()
        self.num_experts = settings.num_experts
        self.hidden_dim = settings.latent_dim or config.hidden_size
        self.intermediate_dim = settings.intermediate_size
        self.gate_up_proj = nn.Parameter(
            torch.empty(self.num_experts, 2 * self.intermediate_dim, self.hidden_dim)
        )
        self.down_proj = nn.Parameter(
            torch.empty(self.num_experts, self.hidden_dim, self.intermediate_dim)
        )
        self.act_fn = ACT2FN[settings.activation]

    def init_parameters(self, std: float) -> None:
        initialization.normal_(self.gate_up_proj, std=std)
        initialization.normal_(self.down_proj, std=std)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts, with the shape of `hidden_states`."""
        batches = group_by_expert(top_k_index, self.num_experts)
        inputs = (hidden_states, top_k_weights.reshape(-1, 1), self.gate_up_proj, self.down_proj)
        is_trained = self.gate_up_proj.requires_grad or self.down_proj.requires_grad
        # Like transformers' grouped_mm, this computes in the dtype of the weights.
        with torch.autocast(hidden_states.device.type, enabled=False):
            if is_trained and torch.is_grad_enabled():
                return ExpertsFunction.apply(self._apply_gate, batches, *inputs)
            return run_experts(self._apply_gate, batches, *inputs)

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate) * up


class OlmoCoreSparseMoeBlock(nn.Module):
    """Routed experts, which may work in a smaller latent space, and an optional shared expert."""

    def __init__(self, config: PreTrainedConfig, settings: MoeSettings, layer_idx: int) -> None:
        super().__init__()
        self.router = OlmoCoreRouter(config, settings)
        self.experts = OlmoCoreExperts(config, settings)

        self.shared_expert: nn.Module | None = None
        if settings.shared_intermediate_size:
            shared = MLPSettings(
                intermediate_size=settings.shared_intermediate_size, activation=settings.activation
            )
            self.shared_expert = OlmoCoreMLP(config, shared, layer_idx)

        self.latent_down_proj: nn.Module = nn.Identity()
        self.latent_up_proj_input_norm: nn.Module = nn.Identity()
        self.latent_up_proj: nn.Module = nn.Identity()
        if latent_dim := settings.latent_dim:
            self.latent_down_proj = nn.Linear(config.hidden_size, latent_dim, settings.latent_bias)
            if settings.latent_norm is not None:
                self.latent_up_proj_input_norm = build_norm(settings.latent_norm, latent_dim)
            self.latent_up_proj = nn.Linear(latent_dim, config.hidden_size, settings.latent_bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        _, top_k_weights, top_k_index = self.router(hidden_states.flatten(0, -2))
        latent = self.latent_down_proj(hidden_states)
        routed = self.experts(latent.flatten(0, -2), top_k_index, top_k_weights).view_as(latent)
        output = self.latent_up_proj(self.latent_up_proj_input_norm(routed))
        if self.shared_expert is not None:
            output = output + self.shared_expert(hidden_states)
        return output


def moe_settings(config: PreTrainedConfig) -> list[MoeSettings]:
    """Return the settings of each mixture of experts, in the order in which they run."""
    modules = [sublayer.module for layer in config.layer_settings for sublayer in layer]
    return [module for module in modules if module.kind == MoeSettings.kind]


def router_losses(
    config: PreTrainedConfig, router_logits: tuple[Tensor, ...], padding_mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the load-balancing loss and the z-loss, unweighted and summed over the layers.

    As in OLMo-core, each layer is balanced on its own, and an even load gives it a loss of 1.

    Args:
        config: The model's config.
        router_logits: For each mixture of experts, its logits (batch * length, experts).
        padding_mask: True for the real tokens (batch, length). None if there is no padding.
    """
    load_balancing_loss = torch.zeros(())
    z_loss = torch.zeros(())
    for settings, logits in zip(moe_settings(config), router_logits, strict=True):
        if padding_mask is not None:
            logits = logits[padding_mask.flatten().to(logits.device)]
        num_tokens = max(len(logits), 1)
        scores = router_scores(logits, settings.gating_function)
        chosen = scores.topk(settings.top_k, dim=-1).indices.flatten()
        load = chosen.bincount(minlength=settings.num_experts) / (num_tokens * settings.top_k)
        probabilities = (scores / scores.sum(dim=-1, keepdim=True)).sum(dim=0) / num_tokens
        layer_load_balancing_loss = settings.num_experts * (load * probabilities).sum()
        layer_z_loss = logits.logsumexp(dim=-1).square().sum() / num_tokens
        # The layers may be on different devices.
        load_balancing_loss = load_balancing_loss.to(logits.device) + layer_load_balancing_loss
        z_loss = z_loss.to(logits.device) + layer_z_loss
    return load_balancing_loss, z_loss


def default_experts_implementation(config: PreTrainedConfig) -> str:
    """Return "grouped_mm" on a machine with a GPU, and otherwise "eager", which saves memory."""
    for settings in moe_settings(config):
        # grouped_mm needs rows whose size is a multiple of 16 bytes.
        if settings.intermediate_size % 8 or (settings.latent_dim or config.hidden_size) % 8:
            return "eager"
    return "grouped_mm" if torch.accelerator.is_available() else "eager"


def register_expert_conversions(class_name: str) -> None:
    """Make `from_pretrained` stack the experts' matrices, and `save_pretrained` split them again.

    Args:
        class_name: The name of the base model's class. Models with a head follow their base model.
            The registry is global, so OLMo-core's own code must have no class of this name.
    """
    conversions: list[Any] = [
        WeightConverter(
            source_patterns=[".experts.*.gate_proj.weight", ".experts.*.up_proj.weight"],
            target_patterns=".experts.gate_up_proj",
            operations=[MergeModulelist(dim=0), Concatenate(dim=1)],
        ),
        WeightConverter(
            source_patterns=".experts.*.down_proj.weight",
            target_patterns=".experts.down_proj",
            operations=[MergeModulelist(dim=0)],
        ),
    ]
    register_checkpoint_conversion_mapping(class_name, conversions, overwrite=True)
