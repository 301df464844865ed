"""What a check needs to know about its source, found without torch so that bad input fails fast."""

from contextlib import suppress

from olmo_hybrid.checkpoint.errors import Refusal
from olmo_hybrid.checkpoint.folders import Folder, Location
from olmo_hybrid.checkpoint.source import open_checkpoint
from olmo_hybrid.convert.exporting import used_vocab
from olmo_hybrid.convert.native_reader import read_native
from olmo_hybrid.convert.special_tokens import trained_value
from olmo_hybrid.convert.tokenizer import SourceTokenizer, find_tokenizer, read_tokenizer

from .inputs import choose_input
from .options import ParityOptions


class Source:
    def __init__(
        self, location: Location, options: ParityOptions, export: Folder | None = None
    ) -> None:
        self.checkpoint = open_checkpoint(location, options.config)
        self.checkpoint.check_files()
        self.architecture, self.unplaceable = read_native(self.checkpoint.model)
        vocab = self.architecture.vocab
        self.trained_eos = trained_value(self.checkpoint, "eos_token_id", vocab - 1)
        self.tokenizer = self._find_tokenizer(options, export)
        stand_in = self.tokenizer
        if stand_in is None and export is not None:
            with suppress(Refusal):
                stand_in = read_tokenizer(export)
        self.used_vocab = min(
            vocab, used_vocab(self.checkpoint, self.architecture, stand_in) or vocab
        )
        self.input_ids = choose_input(options, self.used_vocab, stand_in)

    def _find_tokenizer(
        self, options: ParityOptions, export: Folder | None
    ) -> SourceTokenizer | None:
        # The Hub is worth asking only if there is a prompt to encode or a tokenizer to check.
        wanted = options.prompt is not None or (
            export is not None and export.has("tokenizer_config.json")
        )
        try:
            return read_tokenizer(
                find_tokenizer(self.checkpoint, options.tokenizer, ask_hub=wanted)
            )
        except Refusal:
            if options.tokenizer is not None:
                raise
            return None
