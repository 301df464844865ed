"""The options of `parity`, `record` and `extract`. The command line's flags come from these."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from olmo_hybrid.checkpoint.errors import Refusal, shorten
from olmo_hybrid.checkpoint.native.platforms import require_olmo_core
from olmo_hybrid.checkpoint.options import flag_name, option
from olmo_hybrid.checkpoint.parallel import Progress
from olmo_hybrid.checkpoint.storage.locations import Location
from olmo_hybrid.convert.options import (
    OutputOptions,
    SourceOptions,
    TokenizerOptions,
    WeightFileOptions,
)

# Longer than two 64-token chunks, so that recurrent state is carried over twice.
DEFAULT_LENGTH = 135
TOLERANCES = {"atol": 1e-3, "rtol": 1e-3, "isolated_rtol": 1e-4}
RUNTIMES = {"mlx": "mlx-lm", "vllm": "vLLM"}
MODULE_ROLES = ("layers", "mixer", "mlp", "embeddings", "norm")


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """For every command that has OLMo-core build a checkpoint's model."""

    import_modules: Sequence[Location] = option(
        (),
        "Import this module or .py file, which defines your own config classes. Repeatable.",
        "--import-module",
        metavar="MODULE",
    )


@dataclass(frozen=True, kw_only=True)
class ExtractOptions(OutputOptions, BuildOptions, WeightFileOptions):
    """The options of `extract`."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(BuildOptions, TokenizerOptions):
    """The input that the original runs on, and where it runs."""

    prompt: str | None = option(None, "Run on this text.", metavar="TEXT")
    input_ids: Sequence[int] | Location | None = option(
        None, "Run on these token ids: 1,2,3 or a file of them.", metavar="IDS"
    )
    length: int | None = option(
        None, f"Run on this many seeded random tokens. Default: {DEFAULT_LENGTH}.", metavar="N"
    )
    device: str = option("cpu", "Where to run: cpu, cuda or cuda:N.", metavar="NAME")
    kernels: str = option(
        "torch", "The original's kernels: torch, or fla on a GPU.", metavar="NAME"
    )
    progress: Progress | None = None

    def __post_init__(self) -> None:
        require_olmo_core()
        inputs = [self.prompt, self.input_ids, self.length]
        if sum(value is not None for value in inputs) > 1:
            raise Refusal(
                "conflicting_options",
                "--prompt, --input-ids and --length each set the input.",
                "Give only one.",
            )
        if self.kernels not in ("torch", "fla"):
            raise Refusal(
                "invalid_option",
                f"Unknown kernels '{shorten(self.kernels)}'.",
                "Choose torch or fla.",
            )
        if self.kernels == "fla" and not self.device.startswith("cuda"):
            raise Refusal(
                "missing_option", "--kernels fla runs only on a GPU.", "Add --device cuda."
            )


@dataclass(frozen=True, kw_only=True)
class RecordOptions(RunOptions):
    """The options of `record`."""

    dtypes: Sequence[str] = option(
        ("float32", "bfloat16"),
        "The dtype of an export that the trace should be able to check. Repeatable.",
        "--dtype",
        metavar="DTYPE",
    )
    overwrite: bool = option(False, "Replace an earlier trace.")


@dataclass(frozen=True, kw_only=True)
class ParityOptions(RunOptions, SourceOptions):
    """The options of `parity`."""

    trace: Location | None = option(
        None, "Compare with a trace that `record` saved, in place of SOURCE.", metavar="FILE"
    )
    revision: str | None = option(None, "The branch, tag or commit of a Hub model.", metavar="REF")
    generation: bool = option(False, "Also check cached, split and left-padded decoding.")
    packed: bool = option(False, "Also check several documents packed in one row.")
    gradients: bool = option(False, "Also compare the gradients of inputs and weights.")
    rounding: bool = option(False, "Also measure what rounding to the export's dtype cost.")
    check_weights: bool = option(True, "Compare every weight exactly.", "--weights/--no-weights")
    atol: float = option(TOLERANCES["atol"], "The absolute tolerance.", metavar="X")
    rtol: float = option(TOLERANCES["rtol"], "The relative tolerance of each token.", metavar="X")
    isolated_rtol: float = option(
        TOLERANCES["isolated_rtol"],
        "The relative tolerance of a layer that is given the original's input.",
        metavar="X",
    )
    trust_remote_code: bool = option(False, "Run the folder's own modeling files.")
    modules: Sequence[str] | Mapping[str, str] = option(
        (),
        "Your own name for the layers, mixer, mlp, embeddings or norm. Repeatable.",
        "--module",
        metavar="ROLE=NAME",
    )
    runtime: str | None = option(None, "Run the export in mlx or vllm.", metavar="NAME")
    runtime_python: Location | None = option(
        None, "The python of the environment that has the runtime.", metavar="PATH"
    )
    runtime_timeout: float = option(3600, "Stop the runtime after this long.", metavar="SECONDS")
    html: Location | None = option(None, "Write the report as one web page.", metavar="FILE")
    json: Location | None = None
    """A file to write the report to. Every command has `--json`, so this makes no flag."""

    def __post_init__(self) -> None:
        RunOptions.__post_init__(self)
        SourceOptions.__post_init__(self)
        for name, value in self.tolerances.items():
            if not (math.isfinite(value) and value > 0):
                raise Refusal(
                    "invalid_option", f"{_flag(name)} is {value}.", "Give a positive number."
                )
        self._check_runtime()
        for role, names in self.module_names.items():
            if role not in MODULE_ROLES or not all(names):
                raise Refusal(
                    "invalid_option",
                    f"--module has '{shorten(role)}'.",
                    f"Write ROLE=NAME, with one of the roles {', '.join(MODULE_ROLES)}.",
                )

    def _check_runtime(self) -> None:
        if self.runtime is not None and self.runtime not in RUNTIMES:
            raise Refusal(
                "invalid_option",
                f"Unknown runtime '{shorten(self.runtime)}'.",
                f"Choose {' or '.join(RUNTIMES)}.",
            )
        if self.runtime:
            self.reject(["packed"], "another runtime")
        if self.runtime_python and not self.runtime:
            raise Refusal("missing_option", "--runtime-python needs --runtime.", "Add it.")
        if not self.runtime_timeout > 0:
            raise Refusal(
                "invalid_option",
                f"--runtime-timeout is {self.runtime_timeout}.",
                "Give a positive number.",
            )

    @property
    def module_names(self) -> dict[str, list[str]]:
        """The names that `--module` gives for each role."""
        if isinstance(self.modules, Mapping):
            assignments = [f"{role}={name}" for role, name in self.modules.items()]
        else:
            assignments = list(self.modules)
        names: dict[str, list[str]] = {}
        for assignment in assignments:
            role, _, text = assignment.partition("=")
            names.setdefault(role.strip(), []).extend(name.strip() for name in text.split(","))
        return names

    @property
    def tolerances(self) -> dict[str, float]:
        return {"atol": self.atol, "rtol": self.rtol, "isolated_rtol": self.isolated_rtol}

    def reject(self, names: Sequence[str], situation: str) -> None:
        """Refuse the run if one of the named options was given, as it cannot apply."""
        defaults = {field.name: field.default for field in fields(self)}
        for name in names:
            if getattr(self, name) not in (defaults[name], [], {}):
                raise Refusal(
                    "conflicting_options",
                    f"{_flag(name)} does not apply to {situation}.",
                    "Drop it.",
                )


def _flag(name: str) -> str:
    return flag_name(next(field for field in fields(ParityOptions) if field.name == name))
