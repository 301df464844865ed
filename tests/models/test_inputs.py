"""Padding, packing and caches give the original's numbers, with every attention backend."""

import pytest
import torch
from transformers import DataCollatorWithFlattening, DynamicCache

from tests.models.flash_attention import use_fake_flash_attention
from tests.models.support import DOCUMENTS, IDS, PAD, assert_close, padded

POSITIONS = torch.cat([torch.arange(len(document)) for document in DOCUMENTS])[None]


@pytest.fixture(params=["eager", "sdpa", "flash"])
def model(request, masked_subject, monkeypatch):
    if request.param == "flash":
        model = masked_subject.load()
        use_fake_flash_attention(model, monkeypatch)
    else:
        model = masked_subject.load(attn_implementation=request.param)
    return model.requires_grad_(False)


def generate(model, inputs, **options):
    """Generate five tokens, whatever they are, and return them with their logits."""
    return model.generate(
        **inputs,
        max_new_tokens=5,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=PAD,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


@pytest.mark.parametrize(
    "collator_options",
    [
        {},
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
        {"return_flash_attn_kwargs": True, "return_position_ids": False},
    ],
    ids=["positions", "positions-and-lengths", "lengths"],
)
def test_packed_documents_are_kept_apart(masked_subject, model, collator_options):
    collator = DataCollatorWithFlattening(**collator_options)
    batch = collator([{"input_ids": document.tolist()} for document in DOCUMENTS])
    for training in (False, True):
        model.train(training)
        for extra in (
            {"use_cache": True},
            {"use_cache": False},
            {"attention_mask": torch.ones_like(IDS)},
        ):
            assert_close(model(**batch, **extra).logits[0], masked_subject.document_logits)


def test_rows_are_packed_differently_and_padded(masked_subject, model):
    rows = [DOCUMENTS[:2], DOCUMENTS[2:]]
    inputs = padded([torch.cat(row) for row in rows], "right")
    real = inputs["attention_mask"].bool()
    positions = torch.zeros_like(inputs["input_ids"]).masked_scatter(real, POSITIONS)
    logits = model(**inputs, position_ids=positions).logits
    assert_close(logits[real], masked_subject.document_logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(masked_subject, model, side):
    inputs = padded(DOCUMENTS, side)
    logits = model(**inputs).logits
    assert_close(logits[inputs["attention_mask"].bool()], masked_subject.document_logits)
    assert logits.isfinite().all()


def test_a_cache_is_continued_with_any_number_of_tokens(masked_subject, model):
    cache, logits = None, []
    for ids in IDS.split([2, 1, 70, 1, 17], dim=1):
        output = model(ids, cache=cache, use_cache=True)
        cache = output.cache
        logits.append(output.logits)
    assert_close(torch.cat(logits, dim=1), masked_subject.original(IDS))


@pytest.mark.parametrize("cache_implementation", ["dynamic", "static"])
def test_generates_from_a_padded_batch(masked_subject, model, cache_implementation):
    prompts = DOCUMENTS[1:]
    result = generate(model, padded(prompts, "left"), cache_implementation=cache_implementation)
    logits = torch.stack(result.logits, dim=1)
    for row, prompt in enumerate(prompts):
        ids = torch.cat([prompt, result.sequences[row, -5:-1]])
        assert_close(logits[row], masked_subject.original(ids[None])[0, -5:])


def test_beam_search_reorders_every_state(masked_subject):
    model, inputs = masked_subject.load(), padded([DOCUMENTS[1], DOCUMENTS[3]], "left")
    options = {"num_beams": 3, "num_return_sequences": 3, "output_scores": True}
    cached = generate(model, inputs, **options)
    uncached = generate(model, inputs, use_cache=False, **options)
    assert torch.equal(cached.sequences, uncached.sequences)
    assert_close(cached.sequences_scores, uncached.sequences_scores)


def test_embeddings_can_be_given_instead_of_ids(subject):
    model = subject.load()
    embeddings = model.get_input_embeddings()(IDS)
    assert_close(model(inputs_embeds=embeddings).logits, subject.original(IDS))


def test_a_packed_prompt_is_continued_from_its_last_document(masked_subject, model):
    prompt = model(IDS[:, :-3], position_ids=POSITIONS[:, :-3], use_cache=True)
    logits = model(IDS[:, -3:], position_ids=POSITIONS[:, -3:], cache=prompt.cache).logits
    assert_close(logits[0], masked_subject.document_logits[-3:])


BAD_INPUTS = {
    "no input": {"input_ids": None},
    "ids and embeddings": {"inputs_embeds": torch.zeros(1, 91, 8)},
    "a mask for each pair of tokens": {"attention_mask": torch.ones(1, 1, 91, 91).tril().bool()},
    "a short mask": {"attention_mask": torch.ones(1, 90)},
    "a long mask": {"attention_mask": torch.ones(1, 92)},
    "short positions": {"position_ids": POSITIONS[:, :-1]},
    "offsets that end early": {"cu_seq_lens_q": torch.tensor([0, 70, 90])},
    "attention in both directions": {"is_causal": False},
    "a cache for attention only": {"cache": DynamicCache()},
}


def test_inputs_that_cannot_be_handled_raise(subject):
    model = subject.load()
    for name, inputs in BAD_INPUTS.items():
        with pytest.raises(ValueError):
            model(**{"input_ids": IDS} | inputs)
            pytest.fail(f"The model accepted {name}.")


def test_a_recurrent_state_is_never_rolled_back(subject):
    model = subject.load()
    with pytest.raises(ValueError, match="stateful"):
        model.generate(IDS, max_new_tokens=5, prompt_lookup_num_tokens=3)
