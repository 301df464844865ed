"""What a parity run is asked to do."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.native.platforms import require_olmo_core
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert import ConvertOptions
from olmo_hybrid.convert.families.runtime_limits import MLX, VLLM

# Past two 64-token chunks, so that recurrent state is carried from one to the next twice.
DEFAULT_LENGTH = 135
ATOL = 1e-3
RTOL = 1e-3
ISOLATED_RTOL = 1e-4
RUNTIMES = {"mlx": MLX, "vllm": VLLM}
RUNTIME_TIMEOUT_SECONDS = 3600
MODULE_ROLES = ("layers", "mixer", "mlp", "embeddings", "norm")
TOLERANCES = {"atol": ATOL, "rtol": RTOL, "isolated_rtol": ISOLATED_RTOL}


@dataclass(frozen=True)
class ParityOptions:
    """Each field is the command-line option of the same name."""

    config: Location | None = None
    tokenizer: Location | None = None
    chat_template: Location | None = None
    eos_tokens: Sequence[str | int] = ()
    max_sequence_length: int | None = None
    prompt: str | None = None
    input_ids: Sequence[int] | Location | None = None
    length: int | None = None
    atol: float = ATOL
    rtol: float = RTOL
    isolated_rtol: float = ISOLATED_RTOL
    check_weights: bool = True
    generation: bool = False
    rounding: bool = False
    device: str = "cpu"
    kernels: str = "torch"
    trust_remote_code: bool = False
    modules: Sequence[str] | Mapping[str, str] = ()
    runtime: str | None = None
    runtime_python: Location | None = None
    runtime_timeout: float = RUNTIME_TIMEOUT_SECONDS

    def __post_init__(self) -> None:
        require_olmo_core()
        for name, value in self.tolerances.items():
            if not (math.isfinite(value) and value > 0):
                raise Refusal(f"--{name.replace('_', '-')} is {value}. Give a positive number.")
        if self.runtime not in (None, *RUNTIMES):
            raise Refusal(
                f"Unknown runtime '{shorten(self.runtime)}'. Choose {' or '.join(RUNTIMES)}."
            )
        if self.runtime_python and not self.runtime:
            raise Refusal("--runtime-python needs --runtime. Add it.")
        if not self.runtime_timeout > 0:
            raise Refusal(f"--runtime-timeout is {self.runtime_timeout}. Give a positive number.")
        for role, names in self.module_names.items():
            if role not in MODULE_ROLES or not all(names):
                raise Refusal(
                    f"--module has '{shorten(role)}'. Write ROLE=NAME, with one of the roles "
                    f"{', '.join(MODULE_ROLES)}."
                )
        if self.inputs_given > 1:
            raise Refusal("--prompt, --input-ids and --length each set the input. Give only one.")
        if self.kernels not in ("torch", "fla"):
            raise Refusal(f"Unknown kernels '{shorten(self.kernels)}'. Choose torch or fla.")
        if self.kernels == "fla" and not self.device.startswith("cuda"):
            raise Refusal("--kernels fla runs only on a GPU. Add --device cuda.")

    @property
    def as_told(self) -> ConvertOptions:
        """How the export was converted, for one that does not remember it."""
        return ConvertOptions(
            tokenizer=self.tokenizer,
            chat_template=self.chat_template,
            eos_tokens=self.eos_tokens or (),
            max_sequence_length=self.max_sequence_length,
        )

    @property
    def module_names(self) -> dict[str, list[str]]:
        given, names = self.modules, defaultdict[str, list[str]](list)
        for item in [f"{k}={v}" for k, v in given.items()] if isinstance(given, Mapping) else given:
            role, _, text = item.partition("=")
            names[role.strip()] += map(str.strip, text.split(","))
        return dict(names)

    @property
    def tolerances(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in TOLERANCES}

    @property
    def inputs_given(self) -> int:
        return sum(value is not None for value in (self.prompt, self.input_ids, self.length))
