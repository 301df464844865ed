"""`parity`, `record` and `demo`."""

from typing import Annotated

import typer

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.cli import options as o
from olmo_hybrid.cli.report_view import conclude
from olmo_hybrid.cli.results import Result
from olmo_hybrid.cli.terminal import progress_bar, say

_Tolerance = float | None


def parity(
    context: typer.Context,
    places: Annotated[
        list[str],
        typer.Argument(
            metavar="[SOURCE] HF_DIR",
            help="A checkpoint or export (none with --trace), then the model to hold to it.",
        ),
    ],
    layerwise: o.Layerwise = False,
    json: o.Json = None,
    html: Annotated[
        str | None, o.option("Write the result as one web page.", metavar="FILE")
    ] = None,
    trace: Annotated[
        str | None, o.option("Check against what `record` saved, not SOURCE.", metavar="FILE")
    ] = None,
    generation: Annotated[
        bool, o.option("Also check cached, split and left-padded decoding.", "--generation")
    ] = False,
    rounding: Annotated[
        bool, o.option("Also measure what the export's dtype cost.", "--rounding")
    ] = False,
    check_weights: Annotated[
        bool, o.option("Compare every weight exactly.", "--weights/--no-weights")
    ] = True,
    prompt: o.Prompt = None,
    input_ids: o.InputIds = None,
    length: o.Length = None,
    atol: Annotated[_Tolerance, o.option("Absolute tolerance. Default: 1e-3.", metavar="X")] = None,
    rtol: Annotated[
        _Tolerance, o.option("Each token's relative tolerance. Default: 1e-3.", metavar="X")
    ] = None,
    isolated_rtol: Annotated[
        _Tolerance, o.option("The same for a layer alone. Default: 1e-4.", metavar="X")
    ] = None,
    config: o.Config = None,
    tokenizer: o.Tokenizer = None,
    chat_template: o.ChatTemplate = None,
    eos_tokens: o.EosTokens = None,
    max_sequence_length: o.MaxSequenceLength = None,
    revision: o.Revision = None,
    device: o.Device = "cpu",
    kernels: o.Kernels = "torch",
    trust_remote_code: Annotated[
        bool, o.option("Run the folder's own modeling files.", "--trust-remote-code")
    ] = False,
    modules: Annotated[
        list[str] | None,
        o.option(
            "Your own name for the layers, mixer, mlp, embeddings or norm. Repeatable.",
            "--module",
            metavar="ROLE=NAME",
        ),
    ] = None,
    runtime: Annotated[
        str | None, o.option("Run the export in mlx or vllm.", metavar="NAME")
    ] = None,
    runtime_python: Annotated[
        str | None, o.option("The python of the environment that has it.", metavar="PATH")
    ] = None,
    runtime_timeout: Annotated[
        float | None, o.option("Stop it after this long. Default: 3600.", metavar="SECONDS")
    ] = None,
) -> Result:
    """Prove that a model computes what its source does, or say why not."""
    from olmo_hybrid.parity import parity

    if len(places) > 2:
        raise Refusal(
            "invalid_usage",
            f"parity takes SOURCE and HF_DIR, but got {len(places)} paths.",
            "Put quotes around a path that contains spaces.",
        )
    source = places[0] if len(places) == 2 else None
    with progress_bar() as progress:
        report = parity(
            source, places[-1], **o.given(context, "places", "layerwise"), progress=progress
        )
    return conclude(report, layerwise=layerwise)


def record(
    context: typer.Context,
    source: o.Source,
    trace: Annotated[str, typer.Argument(help="The file to write.")],
    dtypes: Annotated[
        list[str] | None,
        o.option(
            "An export dtype to serve. Repeatable. Default: float32 and bfloat16.",
            "--dtype",
            metavar="DTYPE",
        ),
    ] = None,
    prompt: o.Prompt = None,
    input_ids: o.InputIds = None,
    length: o.Length = None,
    config: o.Config = None,
    tokenizer: o.Tokenizer = None,
    device: o.Device = "cpu",
    kernels: o.Kernels = "torch",
    overwrite: o.Overwrite = False,
    json: o.Json = None,
) -> Result:
    """Save the original's activations, for `parity --trace`."""
    from olmo_hybrid.parity import record

    with progress_bar() as progress:
        path = record(**o.given(context), progress=progress)
    say(str(path), label="Wrote", style="green")
    return Result(lambda: {"trace": str(path)})


def demo(
    out: Annotated[
        str | None, typer.Argument(help="Keep the checkpoint and its export here.")
    ] = None,
    model: Annotated[
        str, o.option("hybrid-tiny, olmo3.5-tiny or olmo2-tiny.", metavar="NAME")
    ] = "hybrid-tiny",
    json: o.Json = None,
) -> Result:
    """Build, convert and check a small hybrid. Works offline."""
    from olmo_hybrid.parity import demo

    say("Building a small hybrid with OLMo-core, converting it and comparing the two.")
    return conclude(demo(out, model=model), layerwise=True)
