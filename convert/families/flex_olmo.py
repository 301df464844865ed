"""FlexOlmo: OLMo 2 with a mixture of experts for its MLP."""

from typing import ClassVar

from .. import values as v
from ..architecture import Architecture, Experts, Layer
from ..family import Config, Family
from ..hf_config import HfConfig
from ..rules import ATTENTION, POST_NORMS, Rule, Rules

EXPERTS = (
    Rule("router.weight", "mlp.gate.weight"),
    Rule("experts.#.w1", "mlp.experts.#.gate_proj.weight"),
    Rule("experts.#.w3", "mlp.experts.#.up_proj.weight"),
    Rule("experts.#.w2", "mlp.experts.#.down_proj.weight"),
)


class FlexOlmo(Family):
    model_type = "flex_olmo"
    class_name = "FlexOlmoForCausalLM"
    defaults: ClassVar[Config] = {
        "rms_norm_eps": 1e-6,
        "rope_theta": 500_000.0,
        "max_position_embeddings": 4096,
        "num_experts_per_tok": 5,
        "norm_topk_prob": False,
    }
    post_norm = True

    def claims(self, arch: Architecture) -> bool:
        return bool(arch.parts(Experts))

    def rules(self, layer: Layer) -> Rules:
        return (*ATTENTION, *EXPERTS, *POST_NORMS)

    def notes(self, arch: Architecture) -> list[str]:
        notes = super().notes(arch)
        if any(experts.has_capacity for experts in arch.parts(Experts)):
            notes.append(
                "Training dropped tokens over an expert's capacity. The export drops none."
            )
        return notes

    def write(self, arch: Architecture) -> Config:
        experts = arch.parts(Experts)[0]
        return super().write(arch) | {
            "intermediate_size": experts.width,
            "num_experts": experts.count,
            "num_experts_per_tok": experts.top_k,
            "norm_topk_prob": experts.normalize is not None,
        }

    def read_mlp(self, config: HfConfig) -> Experts:
        alias = config.get("num_local_experts", v.EXPERTS, None)
        return Experts(
            config.get("intermediate_size", v.SIZE),
            alias or config.get("num_experts", v.EXPERTS),
            config.get("num_experts_per_tok", v.EXPERTS),
            normalize=1.0 if config.get("norm_topk_prob", v.FLAG) else None,
            activation=config.activation(),
        )
