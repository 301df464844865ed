"""Arguments and options that several commands share."""

from typing import Annotated, Any

import typer


def option(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar)


def given(context: typer.Context, *left_out: str) -> dict[str, Any]:
    """The parameters that are set, so that the Python function's defaults hold for the rest."""
    params = context.params.items()
    return {k: v for k, v in params if k not in (*left_out, "json") and v not in (None, (), [])}


Source = Annotated[
    str,
    typer.Argument(
        help="A step folder, its model_and_optim or an unsharded model: a path or a URL."
    ),
]
Out = Annotated[str, typer.Argument(help="The folder to write.")]

Dtype = Annotated[
    str, option("bfloat16, float16 or float32, or bf16, fp16 or fp32.", metavar="DTYPE")
]
ExportDtype = Annotated[
    str | None,
    option("bfloat16 (the default), float16 or float32, or bf16, fp16 or fp32.", metavar="DTYPE"),
]
Config = Annotated[
    str | None,
    option(
        "An experiment config, or a Hugging Face config or Hub id, if not SOURCE's own.",
        metavar="PLACE",
    ),
]
Tokenizer = Annotated[
    str | None,
    option(
        "A folder or Hub id. Default: tokenizer/ in or beside SOURCE, else the config's.",
        metavar="PLACE",
    ),
]
NoTokenizer = Annotated[bool, option("Write no tokenizer.", "--no-tokenizer")]
ChatTemplate = Annotated[
    str | None, option("A Jinja chat template to use instead.", metavar="FILE")
]
EosTokens = Annotated[
    list[str] | None,
    option(
        "One more token, or id, that stops generation. Repeatable.", "--eos-token", metavar="TOKEN"
    ),
]
MaxSequenceLength = Annotated[
    int | None, option("Default: the length in the training config.", metavar="N")
]
TrimVocab = Annotated[
    bool, option("Drop the embedding rows that are only padding.", "--trim-vocab")
]
MaxShardSize = Annotated[
    str | None, option("The largest weight file. Default: 50GB.", metavar="SIZE")
]
CustomCode = Annotated[
    bool,
    option("Bundle a modeling file if the stock model cannot express the hybrid.", "--custom-code"),
]
Overwrite = Annotated[bool, option("Replace an earlier output of this command.", "--overwrite")]
DryRun = Annotated[bool, option("Show what would be done, and do nothing.", "--dry-run")]
Revision = Annotated[str | None, option("The branch, tag or commit of a Hub model.", metavar="REF")]
Public = Annotated[bool, option("Make a new repo public. It is private otherwise.", "--public")]
Json = Annotated[
    str | None,
    option("Write the result or the refusal as JSON. - is standard output.", metavar="FILE"),
]

Layerwise = Annotated[bool, option("Show parity for every layer, mixer and MLP.", "--layerwise")]

License = Annotated[str | None, option("The licence's id, such as apache-2.0.", metavar="ID")]
BaseModel = Annotated[
    list[str] | None,
    option("The Hub model that it was trained from. Repeatable.", metavar="HUB_ID"),
]
Tags = Annotated[
    list[str] | None, option("A tag for the card. Repeatable.", "--tag", metavar="TAG")
]
CardTemplate = Annotated[
    str | None,
    option("Your own model card. Our section goes at {{section}}, or at its end.", metavar="FILE"),
]
LicenseFile = Annotated[str | None, option("The licence's text, to upload.", metavar="FILE")]

Prompt = Annotated[str | None, option("Run on this text.", metavar="TEXT")]
InputIds = Annotated[
    str | None, option("Run on these ids: 1,2,3 or a file of them.", metavar="IDS")
]
Length = Annotated[
    int | None, option("Run on this many seeded random tokens. Default: 135.", metavar="N")
]
Device = Annotated[str, option("cpu, cuda or cuda:N.", metavar="NAME")]
Kernels = Annotated[str, option("The original's kernels: torch, or fla on a GPU.", metavar="NAME")]
