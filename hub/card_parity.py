"""The part of the model card that reports the parity check."""

from olmo_hybrid.hub.markdown import escape, table
from olmo_hybrid.parity.report.receipt import PackedRecord, Receipt, RuntimeResult
from olmo_hybrid.parity.report.report import SETTLED_IN_WORDS, noise_in_words
from olmo_hybrid.parity.results import Use

UNVERIFIED = (
    "**Not verified.** These files were pushed with `--no-verify`: nothing shows that they "
    "compute what their source checkpoint does."
)
_INTRODUCTION = (
    "Parity is the check that this model computes the same thing as the checkpoint that it was "
    "converted from, which is called the original below."
)
_HOW_TO_READ = """\
Each row compares one output of the two models. `blocks.N` is the whole of layer N, \
`blocks.N.attention` is its attention or linear attention, and `blocks.N.feed_forward` is its MLP \
or its experts. Small differences come from rounding in float32.

- **Largest difference** is the largest absolute difference of any value.
- **Relative** is the error of the worst token, divided by the size of that token's output. It \
includes the errors of the earlier layers.
- **Isolated** is the same figure when the layer is given the original's input, so it shows that \
layer's own error."""


def parity_results(receipt: Receipt | None) -> str:
    """Return what parity checked, and the tables of its figures."""
    if receipt is None:
        return f"## Parity\n\n{UNVERIFIED}"
    parts = ["## Parity", _INTRODUCTION, _summary(receipt), _HOW_TO_READ, _outputs_table(receipt)]
    if receipt.uses:
        rows = [(escape(use.name), _use_verdict(use)) for use in receipt.uses]
        parts.append(table(("Use", "Result"), rows))
    if receipt.packed:
        parts.append(_packed_verdict(receipt.packed))
    if receipt.settled:
        parts += [SETTLED_IN_WORDS, _settled_table(receipt)]
    if receipt.runtimes:
        rows = []
        for result in receipt.runtimes.values():
            runtime = f"{escape(result.name)} {escape(result.version)}"
            rows.append((runtime, _runtime_verdict(result)))
        parts.append(table(("Other runtime", "Result"), rows))
    return "\n\n".join(parts)


def _summary(receipt: Receipt) -> str:
    """Return what was compared, and to which tolerances."""
    versions = ", ".join(
        f"{escape(name)} {escape(version)}" for name, version in receipt.versions.items()
    )
    sentences = [
        "Every weight equals the source's as this dtype rounds it.",
        f"Run in float32 on {receipt.length} tokens, OLMo-core and transformers agree at every "
        f"layer to a relative {receipt.tolerances['isolated_rtol']:g} when the layer is given the "
        f"original's input ({versions}).",
    ]
    if receipt.noise:
        sentences.append(noise_in_words(receipt.noise | {"name": escape(receipt.noise["name"])}))
    else:
        sentences.append(f"In the whole forward pass they agree to {receipt.tolerances['rtol']:g}.")
    if receipt.gradients and receipt.gradients.relative is not None:
        compared = "input and weights" if receipt.gradients.weights else "input"
        sentences.append(
            f"The gradients of each layer's {compared} agree to a relative "
            f"{receipt.gradients.relative:.1e}."
        )
    if receipt.code:
        model_class = escape(receipt.code["class"])
        files = ", ".join(escape(file) for file in receipt.code["files"])
        sentences.append(f"The code that ran is this repo's own: {model_class}, from {files}.")
        if receipt.code.get("not_run"):
            others = ", ".join(escape(target) for target in receipt.code["not_run"])
            sentences.append(f"Not checked, though `auto_map` names it too: {others}.")
    return " ".join(sentences)


def _outputs_table(receipt: Receipt) -> str:
    rows = []
    for point in receipt.points:
        cells = [escape(point.name)]
        for figure in (point.max_abs, point.relative, point.isolated_relative):
            cells.append("" if figure is None else f"{figure:.1e}")
        rows.append(cells)
    return table(("Output", "Largest difference", "Relative", "Isolated"), rows)


def _settled_table(receipt: Receipt) -> str:
    rows = []
    for output in receipt.settled:
        figures = (f"{output.float32_relative:.1e}", f"{output.float64_relative:.1e}")
        rows.append((escape(output.label), *figures))
    return table(("Settled in float64", "Relative in float32", "Relative in float64"), rows)


def _use_verdict(use: Use) -> str:
    if use.status == "passed":
        return f"the logits agree to {use.max_abs:.1e}"
    return escape(use.status)


def _packed_verdict(packed: PackedRecord) -> str:
    """Say whether documents that share a row stay apart, and which calls that was checked with."""
    version = escape(packed.transformers)
    if packed.passed:
        sentences = [f"Packed documents stay apart in transformers {version}."]
    else:
        where = "" if packed.first_layer is None else f" from layer {packed.first_layer}"
        causes = f" ({escape(' and '.join(packed.causes))})" if packed.causes else ""
        sentences = [
            f"**Packed documents are not kept apart**{where}{causes}.",
            f"This is a fault in the class that transformers {version} has for this model, as it "
            "runs without GPU kernels. Train on padded rows of one document each.",
        ]
    if packed.calls:
        calls = [", ".join(escape(argument) for argument in call) for call in packed.calls]
        sentences.append(
            "The row came from `DataCollatorWithFlattening`. With no cache and no attention mask, "
            f"the model was called with {'; and with '.join(calls)}."
        )
    return " ".join(sentences)


def _runtime_verdict(result: RuntimeResult) -> str:
    failure = result.first_failure
    if failure is None:
        return f"agrees to {result.max_abs:.1e} in {escape(result.dtype)}"
    if failure.check == "load":
        return "**fails**: it cannot load or run this model"
    if failure.layer is None:
        return "**fails**: its outputs are wrong"
    return f"**fails**: its outputs are wrong from layer {failure.layer}"
