"""What a parity run is asked to do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from olmo_hybrid.checkpoint.errors import Refusal, brief
from olmo_hybrid.checkpoint.native.platforms import require_olmo_core
from olmo_hybrid.checkpoint.storage.places import Location
from olmo_hybrid.convert import ConvertOptions

# Past two 64-token chunks, so that recurrent state is carried from one to the next twice.
DEFAULT_LENGTH = 135
ATOL = 1e-3
RTOL = 1e-3
ISOLATED_RTOL = 1e-4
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

    def __post_init__(self) -> None:
        require_olmo_core()
        for name, value in self.tolerances.items():
            if not (math.isfinite(value) and value > 0):
                raise Refusal(f"--{name.replace('_', '-')} is {value}. Give a positive number.")
        if self.inputs_given > 1:
            raise Refusal("--prompt, --input-ids and --length each set the input. Give only one.")
        if self.kernels not in ("torch", "fla"):
            raise Refusal(f"Unknown kernels '{brief(self.kernels)}'. Choose torch or fla.")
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
    def tolerances(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in TOLERANCES}

    @property
    def inputs_given(self) -> int:
        return sum(value is not None for value in (self.prompt, self.input_ids, self.length))
