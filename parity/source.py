"""What a check needs to know about its source, found without torch so that bad input fails fast."""

from contextlib import suppress

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.native.step import Checkpoint
from olmo_hybrid.convert.exporting import read_options
from olmo_hybrid.convert.hf.model import HfModel
from olmo_hybrid.convert.native.reader import read_native
from olmo_hybrid.convert.usage.origin import trace_lineage
from olmo_hybrid.convert.usage.settings import used_vocab
from olmo_hybrid.convert.usage.tokenizer import read_tokenizer
from olmo_hybrid.convert.usage.told import Told

from .expected import expect, own_tokenizer
from .inputs import choose_input
from .options import ParityOptions


class Source:
    def __init__(
        self, checkpoint: Checkpoint, options: ParityOptions, export: HfModel | None = None
    ) -> None:
        checkpoint.check_files()
        self.checkpoint = checkpoint
        self.architecture, self.unplaceable = read_native(checkpoint.model)
        vocab = self.architecture.vocab
        if export:
            self.expected = expect(checkpoint, vocab, export, options.as_told)
            tokenizer = self.expected.tokenizer
        else:
            tokenizer = read_options(options.as_told, Told())[1]
        if tokenizer is None:
            with suppress(Refusal):
                # The Hub is worth asking only if there is a prompt to encode.
                lineage, ask_hub = trace_lineage(checkpoint), options.prompt is not None
                tokenizer = own_tokenizer(checkpoint, lineage, ask_hub=ask_hub)
                if export and not tokenizer:
                    tokenizer = read_tokenizer(export.folder)
        self.used_vocab = used_vocab(checkpoint, vocab, tokenizer) or vocab
        self.input_ids = choose_input(options, self.used_vocab, tokenizer)
