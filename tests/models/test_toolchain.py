"""The bundled models give the right values in accelerate, bitsandbytes, peft and the Trainer."""

import shutil

import bitsandbytes
import peft
import pytest
import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

from olmo_hybrid.convert import import_model
from olmo_hybrid_ref import load_model
from tests.models.support import DOCUMENTS, IDS, assert_close, padded
from tests.support import hf_logits
from tests.training import on_ranks

STEPS = 2
LEARNING_RATE = 0.001


def test_layers_are_offloaded_to_disk(subject, tmp_path):
    memory = (subject.export / "model.safetensors").stat().st_size // 2
    model = subject.load(device_map="auto", max_memory={"cpu": memory}, offload_folder=tmp_path)
    assert all(parameter.is_meta for parameter in model.model.layers[-1].parameters())
    prompt = model(IDS[:, :-1], use_cache=True)
    last = model(IDS[:, -1:], cache=prompt.cache)
    assert_close(torch.cat([prompt.logits, last.logits], dim=1), subject.original(IDS))


def load_quantized(subject, bits):
    config = BitsAndBytesConfig(load_in_8bit=bits == 8, load_in_4bit=bits == 4)
    # In eval mode, bitsandbytes' 4-bit kernel for some CPUs needs larger matrices than these.
    return subject.load(device_map="cpu", quantization_config=config).train()


def test_8_bit_is_near_the_original(subject):
    model = load_quantized(subject, 8)
    assert any(isinstance(module, bitsandbytes.nn.Linear8bitLt) for module in model.modules())
    # bitsandbytes also rounds the activations, so there is no exact value to expect.
    assert 0 < (model(IDS).logits - subject.original(IDS)).abs().mean() < 0.03


def test_4_bit_equals_the_plain_model_with_rounded_weights(subject):
    model, plain = load_quantized(subject, 4), subject.load()
    for name, module in model.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            weight = bitsandbytes.functional.dequantize_4bit(
                module.weight.data, module.weight.quant_state
            )
            plain.get_submodule(name).weight.data = weight
    logits = model(IDS).logits
    assert_close(logits, plain(IDS).logits)
    assert (logits - subject.original(IDS)).abs().max() > 0.01


@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_leaves_the_routers_alone(subject_named, bits):
    subject = subject_named("kda-moe")
    model, plain = load_quantized(subject, bits), subject.load()
    hidden_states = torch.randn(50, plain.config.hidden_size)
    routers = [name for name, _ in plain.named_modules() if name.endswith(".router")]
    assert len(routers) == 3
    for name in routers:
        routing = model.get_submodule(name)(hidden_states)
        expected = plain.get_submodule(name)(hidden_states)
        torch.testing.assert_close(routing, expected, rtol=0, atol=0)


def with_lora(model):
    """Add adapters to every linear layer. They start at random, so that each has an effect."""
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", lora_alpha=1, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_lora_on_all_linear_layers_equals_the_merged_model(subject):
    model = with_lora(subject.load()).train()
    output = model(IDS, labels=IDS)
    output.loss.backward()
    adapters = {
        name: (module.lora_A["default"].weight, module.lora_B["default"].weight)
        for name, module in model.get_base_model().named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer)
    }
    merged = model.merge_and_unload().requires_grad_(True)
    merged_output = merged(IDS, labels=IDS)
    merged_output.loss.backward()
    assert_close(output.logits, merged_output.logits)
    assert (output.logits - subject.original(IDS)).abs().max() > 0.01
    # The merged weight is W + B A alpha / r, so the chain rule gives the adapters' gradients.
    for name, (lora_a, lora_b) in adapters.items():
        gradient = merged.get_submodule(name).weight.grad / 8
        assert lora_a.grad.any() and lora_b.grad.any(), name
        torch.testing.assert_close(lora_a.grad, lora_b.T @ gradient, rtol=1e-3, atol=1e-5)
        torch.testing.assert_close(lora_b.grad, gradient @ lora_a.T, rtol=1e-3, atol=1e-5)


def train_original(step):
    """Return OLMo-core's model after some steps of SGD, in which it sees each document alone."""
    model = load_model(step).requires_grad_(True)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    labels = torch.cat([document[1:] for document in DOCUMENTS])
    for _ in range(STEPS):
        logits = torch.cat([model(document[None])[0, :-1] for document in DOCUMENTS])
        nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.requires_grad_(False)


def train_export(subject, folder, collator, **arguments):
    """Return a Trainer that has taken the same steps. Each step must cover all the documents."""
    examples = [
        {"input_ids": document.tolist(), "labels": [-100, *document[1:].tolist()]}
        for document in DOCUMENTS
    ]
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        optim="sgd",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        **arguments,
    )
    trainer = Trainer(subject.load(), arguments, data_collator=collator, train_dataset=examples)
    trainer.train()
    return trainer


def test_the_trainer_learns_what_the_original_learns(subject, tmp_path):
    expected = train_original(subject.step)(IDS)
    assert (expected - subject.original(IDS)).abs().max() > 0.1

    tokenizer = AutoTokenizer.from_pretrained(subject.export, trust_remote_code=True)
    padding = DataCollatorForSeq2Seq(tokenizer)
    trainer = train_export(subject, tmp_path, padding, per_device_train_batch_size=4)
    assert_close(trainer.model.eval()(IDS).logits, expected)

    trainer = train_export(
        subject,
        tmp_path,
        DataCollatorWithFlattening(),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        activation_checkpointing=True,
    )
    assert_close(trainer.model.eval()(IDS).logits, expected)

    trainer.model.save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "saved")
    assert_close(hf_logits(tmp_path / "saved", IDS), expected)
    import_model(tmp_path / "saved", tmp_path / "imported")
    assert_close(load_model(tmp_path / "imported")(IDS), expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_reward_head_reads_the_last_real_token(subject, side):
    model = subject.load(AutoModelForSequenceClassification, num_labels=1)
    # With this weight, the reward is the language model's logit for token 7.
    model.score.weight.data = subject.original.lm_head.w_out.weight[7:8].clone()
    last_tokens = torch.tensor([len(document) for document in DOCUMENTS]).cumsum(0) - 1
    assert_close(model(**padded(DOCUMENTS, side)).logits, subject.document_logits[last_tokens, 7:8])


def test_the_base_model_loads_without_its_head(subject):
    hidden_states = subject.load(AutoModel)(IDS).last_hidden_state
    assert_close(subject.original.lm_head.w_out(hidden_states), subject.original(IDS))


def test_the_config_needs_no_modeling_file(subject, out):
    shutil.copytree(subject.export, out, ignore=shutil.ignore_patterns("modeling_*"))
    config = AutoConfig.from_pretrained(out, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(subject.export, trust_remote_code=True)
    assert config.layer_types == model.config.layer_types


def test_tensor_and_pipeline_parallelism_on_two_ranks(subject_named, tmp_path):
    # The first stage of OLMo 3.5 has no attention layer. The other model has one in each stage.
    subjects = {name: subject_named(name) for name in ("sliding", "kda-moe")}
    for name, subject in subjects.items():
        (tmp_path / name).symlink_to(subject.export)
    torch.save(IDS, tmp_path / "input_ids.pt")
    on_ranks(2, "plans", tmp_path, tmp_path / "results.pt")
    results = torch.load(tmp_path / "results.pt")
    for name, subject in subjects.items():
        plain = subject.load()
        plain(IDS, labels=IDS).loss.backward()
        for plan in ("tp_size", "pp_size"):
            assert_close(results[name][plan]["logits"], subject.original(IDS))
            assert results[name][plan]["local_parameters"] < 0.8 * plain.num_parameters()
        gradients = {key: parameter.grad for key, parameter in plain.named_parameters()}
        torch.testing.assert_close(results[name]["gradients"], gradients, rtol=1e-3, atol=1e-5)
