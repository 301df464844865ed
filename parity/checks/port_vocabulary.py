"""Check the padding that a port adds to the source's vocabulary."""

from torch import Tensor

from olmo_hybrid.parity.results import CheckResult, Diagnosis

# As a multiple of an even share. Rows of zeros, and rows that are the mean row, stay below this.
_MAX_PROBABILITY = 2


def check_added_padding(logits: Tensor, source_vocab_size: int) -> CheckResult:
    """Fail if a port favors a token id that the source lacks. Such ids have no weights to compare.

    Args:
        logits: The port's logits on the input.
        source_vocab_size: The number of logits that the source gives for a token.
    """
    result = CheckResult("function", ran=False)
    vocab_size = logits.shape[-1]
    if vocab_size <= source_vocab_size:
        return result
    log_probabilities = logits[..., source_vocab_size:] - logits.logsumexp(-1, keepdim=True)
    probability = float(log_probabilities.max().exp())
    detail = (
        f"adds {vocab_size - source_vocab_size:,} token ids to the source's vocabulary, and gives "
        f"one of them a probability of up to {probability:.1e}"
    )
    if probability <= _MAX_PROBABILITY / vocab_size:
        result.notes.append(f"The port {detail}.")
    else:
        result.fail("logits", f"it {detail}")
        fix = "Remove those rows of the head, or set their logits to -inf."
        result.diagnoses.append(Diagnosis(None, "untrained padding", f"the port {detail}", fix))
    return result
