"""Families and weight transforms: the places where a new model plugs in."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from olmo_hybrid.checkpoint.formats.safetensors_files import SafetensorsWriter, read_model_files
from olmo_hybrid.checkpoint.native.schema import current_model_config
from olmo_hybrid.checkpoint.storage.folders import Folder, LocalFolder
from olmo_hybrid.convert import convert
from olmo_hybrid.convert.architecture.reader import read_native
from olmo_hybrid.convert.families import FAMILIES
from olmo_hybrid.convert.families.family import family_mismatches
from olmo_hybrid.convert.weights.mapping import TensorSlice, WeightMapping
from olmo_hybrid.convert.weights.stream import stream
from olmo_hybrid.convert.weights.transforms import Chain, Permute, Shift, Transform, Transpose
from tests import architectures as a

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", a.PLAIN)
def test_exactly_one_stock_family_fits_each_architecture(name):
    arch, _ = read_native(current_model_config(a.PLAIN[name].as_config_dict()))
    willing = [f.model_type for f in FAMILIES if not (f.bundle or family_mismatches(f, arch))]
    family = next(f for f in FAMILIES if f.model_type == name.split("/")[0])
    assert willing == ([] if family.bundle else [family.model_type])


@dataclass(frozen=True)
class Negate(Transform):
    def apply(self, rows):
        return -rows

    def inverse(self):
        return self


@pytest.mark.parametrize("seed", range(20))
def test_any_chain_of_transforms_streams_as_it_applies(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(Folder, "piece_bytes", 300)
    steps = [Permute((2, 0, 1)), Permute((1, 0)), Shift(-1), Transpose(), Negate()]
    chain = Chain(tuple(random.Random(seed).choices(steps, k=3)))
    values = np.arange(36 * 12, dtype=np.float32).reshape(36, 12)
    save_file({"x": values}, tmp_path / "model.safetensors")
    wanted = chain.apply(values)
    mapping = WeightMapping(
        TensorSlice.whole("x", 36, 12), TensorSlice.whole("y", *wanted.shape), chain, None
    )
    (tmp_path / "out").mkdir()
    writer = SafetensorsWriter({"y": wanted.shape}, {"y": values.dtype}, 1 << 30)
    writer.create(tmp_path / "out")
    stream([mapping], read_model_files(LocalFolder(tmp_path)), writer, None)
    assert np.array_equal(load_file(tmp_path / "out" / "model.safetensors")["y"], wanted)
    assert np.array_equal(chain.inverse().apply(wanted), values)


@pytest.mark.parametrize(("start", "rows"), [(0, 511), (1, 511), (1, 512)])
def test_plan_with_a_gap_or_an_overrun_cannot_be_made(start, rows, hybrid, out):
    plan = convert(hybrid, out, dry_run=True)
    first, *rest = plan.mappings
    moved = replace(first, source=first.source.part(0, rows), target=first.target.part(start, rows))
    with pytest.raises(AssertionError, match="gaps"):
        replace(plan, mappings=[moved, *rest])
