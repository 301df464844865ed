"""Damaged, inconsistent and malicious checkpoints are assert_refused, and nothing is written."""

import os
import pickle
import random
import shutil
import subprocess

import pytest
import torch

from olmo_hybrid.checkpoint import Refusal
from olmo_hybrid.checkpoint.storage.folders import Folder
from olmo_hybrid.convert import convert
from olmo_hybrid.parity import parity
from tests.handmade import editing_index, flip_bit
from tests.support import (
    CLI,
    contents,
    editing,
    editing_weights,
    fixture,
    raises_refusal,
    read_json,
    refused,
)

NAME = "blocks.1.feed_forward.w1.weight"
KEY = f"model.{NAME}"


class Touch:
    """Unpickling this would create a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def storage_info(index, key=KEY):
    return next(info for at, info in index.storage_data.items() if at.fqn == key)


@pytest.fixture
def assert_refused(step, export, out):
    """Check that every command fails with this code, names these facts, and writes nothing."""

    def check(code, *facts, inspect=True):
        before = contents(out.parent)
        commands = [("convert", step, out), ("parity", step, export), ("record", step, out)]
        if inspect:
            commands.append(("inspect", step))
        for command in commands:
            error = refused(*command)
            assert error["code"] == code, error
            assert all(fact in error["cause"] for fact in facts), error
        assert contents(out.parent) == before and not out.exists()

    return check


def test_missing_shard(step, assert_refused):
    (step / "model_and_optim" / "__0_1.distcp").unlink()
    assert_refused("not_found", "__0_1.distcp")


def test_truncated_shard(step, assert_refused):
    shard = step / "model_and_optim" / "__0_0.distcp"
    os.truncate(shard, shard.stat().st_size - 1)
    assert_refused("truncated_file", "__0_0.distcp")


@pytest.mark.parametrize("piece", [1 << 22, 4096])
@pytest.mark.parametrize("name", [NAME, "embeddings.weight", "lm_head.w_out.weight"])
def test_flipped_bit(name, piece, step, assert_refused, monkeypatch):
    monkeypatch.setattr(Folder, "piece_bytes", piece)
    with editing_index(step) as index:
        info = storage_info(index, f"model.{name}")
    flip_bit(step / "model_and_optim" / info.relative_path, info.offset + 2048)
    assert_refused("checksum_mismatch", name, info.relative_path, inspect=False)


@pytest.mark.parametrize(
    "rows", [[(0, 100)], [(0, 160), (150, 10)], [(0, 90), (80, 70)], [(0, 161)]]
)
def test_chunks_that_overlap_or_leave_gaps(rows, step, assert_refused):
    with editing_index(step) as index:
        entry = index.state_dict_metadata[KEY]
        kind = type(entry.chunks[0])
        entry.chunks = [kind(torch.Size([at, 0]), torch.Size([count, 64])) for at, count in rows]
    assert_refused("damaged_checkpoint", NAME)


def test_one_chunk_repeated_without_end(step, assert_refused):
    with editing_index(step) as index:
        index.state_dict_metadata[KEY].chunks *= 50_000
    assert_refused("damaged_checkpoint", ".metadata")


def test_two_chunks_at_one_place(step, assert_refused):
    with editing_index(step) as index:
        vars(storage_info(index)).update(vars(storage_info(index, KEY.replace("w1", "w3"))))
    assert_refused("damaged_checkpoint", ".metadata", ".distcp")


@pytest.mark.parametrize(
    ("change", "code", "facts"),
    [
        (lambda model: model.update(n_layers=8), "tensor_mismatch", ["missing", "blocks.4."]),
        (
            lambda model: model.update(n_layers=2, block_pattern=["gdn", "attn"]),
            "tensor_mismatch",
            ["not in the config", "blocks."],
        ),
        (
            lambda model: model.update(vocab_size=640),
            "tensor_mismatch",
            ["embeddings.weight is [512, 64], not [640, 64]"],
        ),
        (lambda model: model.update(n_layers=10**9), "invalid_config", ["n_layers"]),
        (lambda model: model.update(d_model="64"), "invalid_config", ["d_model"]),
        (lambda model: model.pop("lm_head"), "invalid_config", ["lm_head is missing"]),
        (
            lambda model: model.update(block_pattern=["gdn", "other"]),
            "invalid_config",
            ["block_pattern"],
        ),
    ],
)
def test_config_that_disagrees_or_is_absurd(change, code, facts, step, assert_refused):
    with editing(step / "config.json") as config:
        change(config["model"])
    assert_refused(code, *facts)


def test_tied_config_with_untied_weights(step, export, out):
    with editing(step / "config.json") as config:
        config["model"]["tie_word_embeddings"] = True
    assert "tie_word_embeddings" in refused("convert", step, out)["error"]


@pytest.mark.parametrize(
    ("value", "word"), [(torch.nan, "NaN"), (torch.inf, "infinite"), (-torch.inf, "infinite")]
)
def test_weights_that_are_not_finite(value, word, step, assert_refused):
    with editing_weights(step) as state:
        state[NAME][5, 7] = value
    assert_refused("non_finite_weights", NAME, word, inspect=False)


@pytest.mark.parametrize(("dtype", "value"), [("float16", -70_000.0), ("bfloat16", 3.4e38)])
def test_value_that_overflows_the_dtype(dtype, value, step, out):
    with editing_weights(step) as state:
        state[NAME][5, 7] = value
    with raises_refusal("dtype_overflow") as raised:
        convert(step, out, dtype=dtype)
    assert NAME in raised.value.cause and dtype in raised.value.cause
    convert(step, out, dtype="float32")


def test_a_log_of_minus_infinity_is_legitimate(step, out):
    with editing_weights(step) as state:
        state["blocks.0.attention.A_log"][1] = -torch.inf
    convert(step, out)
    assert parity(step, out).passed


def test_index_that_names_a_function(step, assert_refused, tmp_path):
    with editing_index(step) as index:
        index.planner_data = Touch(tmp_path / "ran")
    assert_refused("unsafe_pickle", "mkdir")
    assert not (tmp_path / "ran").exists()


def test_chunk_or_unsharded_file_that_names_a_function(step, assert_refused, tmp_path):
    with (
        editing_index(step) as index,
        open(step / "model_and_optim" / "extra.distcp", "wb") as stream,
    ):
        torch.save([Touch(tmp_path / "ran"), torch.zeros(160, 64)], stream)
        vars(storage_info(index)).update(
            relative_path="extra.distcp", offset=0, length=stream.tell()
        )
    assert_refused("unsafe_pickle", "mkdir", NAME, inspect=False)
    (step / "model_and_optim" / "extra.distcp").rename(step / "model.pt")
    shutil.rmtree(step / "model_and_optim")
    assert_refused("unsafe_pickle", "mkdir", "model.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("where", ["lm_head", "init_method"])
def test_class_outside_olmo_core(where, step, assert_refused, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    with editing(step / "config.json") as config:
        config["model"][where] = {"_CLASS_": "planted.LMHeadConfig"}
    assert_refused("unknown_class", where, "planted.LMHeadConfig")


@pytest.mark.parametrize(
    "path", ["../config.json", "/etc/hostname", "a/../../b", "C:\\x", "s3://bucket/key"]
)
def test_shard_path_that_leaves_the_checkpoint(path, step, assert_refused):
    with editing_index(step) as index:
        storage_info(index).relative_path = path
    assert_refused("unsafe_path", path)


def test_wrong_kind_of_folder(hybrid, export, out):
    error = refused("convert", hybrid.parent, out)
    assert error["code"] == "whole_run" and "olmo-hybrid series" in error["next_step"]
    error = refused("convert", export, out)
    assert error["code"] == "already_converted" and "olmo-hybrid import" in error["next_step"]
    assert "order of the arguments" in refused("parity", export, hybrid)["error"]
    assert refused("inspect", out)["code"] == "not_found"


BOMBS = {
    "config nesting": ("config.json", b'{"model":' + b"[" * 10**6),
    "memo index": (".metadata", b"\x80\x04]r\xff\xff\xff\x7f."),
    "length": (".metadata", b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little")),
    "nested key": (".metadata", b"\x80\x04})" + b"\x85" * 10**6 + b"Ns."),
    "doubling key": (
        ".metadata",
        b"\x80\x04})\x94" + b"".join(b"h%c\x86\x94" % n for n in range(200)) + b"Ns.",
    ),
    "empty lists": (".metadata", b"\x80\x04]" + (b"(" + b"]" * 1000 + b"e") * 30_000 + b"."),
    "size": (".metadata", 1 << 36),
}


@pytest.mark.parametrize("name", BOMBS)
def test_absurd_input_is_refused_under_a_memory_cap(name, step, out):
    file, data = BOMBS[name]
    path = next(step.rglob(file))
    os.truncate(path, data) if isinstance(data, int) else path.write_bytes(data)
    capped = ["sh", "-c", 'ulimit -d 400000; exec "$@"', "sh", *CLI, "convert", step, out]
    done = subprocess.run(capped, capture_output=True, text=True, timeout=120)
    path.unlink()
    assert done.returncode == 2 and file in done.stderr and done.stderr.count("\n") == 1, (
        done.stderr
    )


@pytest.mark.parametrize("target", ["index", "framing", "data"])
def test_any_flipped_bit_is_refused_or_harmless(target, tmp_path, out):
    step = shutil.copytree(fixture("hybrid-grouped"), tmp_path / "step")
    folder, rng = step / "model_and_optim", random.Random(target)
    convert(step, out, no_tokenizer=True)
    clean, refusals = contents(out), 0
    infos = list(pickle.loads((folder / ".metadata").read_bytes()).storage_data.values())
    for _ in range(100):
        info = rng.choice(infos)
        if target == "index":
            path, position = (
                folder / ".metadata",
                rng.randrange((folder / ".metadata").stat().st_size),
            )
        else:
            within = (
                rng.randrange(-900, 700) % info.length
                if target == "framing"
                else rng.randrange(info.length)
            )
            path, position = folder / info.relative_path, info.offset + within
        flip_bit(path, position, bit := rng.randrange(8))
        shutil.rmtree(out, ignore_errors=True)
        try:
            convert(step, out, no_tokenizer=True)
        except Refusal:
            refusals += 1
            assert os.listdir(tmp_path) == ["step"]
        else:
            assert contents(out) == clean
        flip_bit(path, position, bit)
    assert refusals >= 10


def test_any_mangled_config_value_is_refused_or_planned(step, out):
    def leaves(section):
        for key, value in section.items():
            yield section, key
            if isinstance(value, dict):
                yield from leaves(value)

    config = read_json(step / "config.json")
    odd = [None, -1, 0, 0.5, 10**30, "x", True, [], [[1]], {}, {"a": 1}, float("nan"), float("inf")]
    rng, refusals = random.Random(0), 0
    for section, key in [*leaves(config["model"]), *leaves(config["dataset"])]:
        for value in rng.sample(odd, 4):
            section[key], before = value, section[key]
            with editing(step / "config.json") as stored:
                stored.update(config)
            try:
                convert(step, out, dry_run=True, no_tokenizer=True)
            except Refusal:
                refusals += 1
            section[key] = before
    assert refusals > 150
