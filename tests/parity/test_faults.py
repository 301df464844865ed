"""Each planted fault is caught, blamed on the right layer, and explained."""

import pytest

from benchmarks.peer import run_peer
from olmo_hybrid.convert import convert
from olmo_hybrid.parity import parity, record
from tests import architectures as a
from tests.faults import FAULTS, planted, table_row
from tests.support import FIXTURES, ROOT, editing

PUBLISHED = (ROOT / "docs" / "faults.md").read_text()


def causes(report):
    return {diagnosis.cause for diagnosis in report.diagnoses}


def for_each_fault(faults):
    return pytest.mark.parametrize("fault", faults, ids=[fault.name for fault in faults])


@for_each_fault(FAULTS)
def test_fault_is_caught_placed_explained_and_published(fault, tmp_path):
    step, export = planted(fault, tmp_path)
    report = parity(step, export)
    assert not report.passed
    assert report.first_failure.layer == fault.layer
    assert causes(report) == {fault.cause}
    if fault.in_outputs and fault.layer is not None and fault.undoable:
        assert report.diagnoses[0].restores_agreement
    assert table_row(fault, step, export, report) in PUBLISHED


@for_each_fault([fault for fault in FAULTS if fault.in_outputs])
def test_outputs_alone_place_the_fault_in_a_bfloat16_export(fault, tmp_path):
    report = parity(*planted(fault, tmp_path, "bfloat16"), check_weights=False)
    assert report.checks["weights"] == "not run"
    assert next(f.layer for f in report.findings if f.check == "function") == fault.layer
    assert fault.layer is None or fault.cause in causes(report)


# Without the source's weights, a wrong scale, a lost value or a moved tensor cannot be recognized.
NEEDS_WEIGHTS = (
    "1%",
    "NaN",
    "zeroed",
    "between layers",
    "Head tied",
    "xperts swapped",
    "Every expert",
)


@for_each_fault([fault for fault in FAULTS if fault.in_outputs and fault.layer is not None])
def test_a_trace_gives_the_right_cause_or_none(fault, tmp_path):
    step, export = planted(fault, tmp_path)
    report = parity(None, export, trace=record(step, tmp_path / "trace", dtypes=["float32"]))
    assert report.first_failure.layer == fault.layer
    assert causes(report) == {
        "unknown" if any(word in fault.name for word in NEEDS_WEIGHTS) else fault.cause
    }


@for_each_fault(
    [
        f
        for f in FAULTS
        if f.source in ("trained", "post-norm")
        and f.cause
        in ("beta range", "RoPE off", "RoPE theta", "norm epsilon", "norm order", "activation")
    ]
)
def test_settings_are_found_from_bare_activations(fault, tmp_path):
    name = "hybrid-postnorm" if fault.source == "post-norm" else "hybrid-fla"
    report = parity(
        None, planted(fault, tmp_path)[1], trace=FIXTURES / name / "activations.safetensors"
    )
    assert report.first_failure.layer == fault.layer
    assert causes(report) == {fault.cause}


def test_explains_what_olmo_core_exports(hybrid, out):
    run_peer(hybrid, out, fix_names=False)
    report = parity(hybrid, out)
    assert report.failing_layers == [0, 1, 2]
    ((where, diagnosis),) = [(w, d) for w, d in report.grouped_diagnoses() if d.layer is not None]
    assert (where, diagnosis.cause, diagnosis.restores_agreement) == (
        "layers 0-2",
        "renamed tensor",
        True,
    )
    assert "linear_attn.out_proj" in diagnosis.detail and "linear_attn.norm" in diagnosis.detail


@pytest.mark.parametrize(
    ("spelling", "layers"),
    [
        ({"rope_theta": 10_000}, [0]),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 10_000}}, [0, 1]),
    ],
)
def test_olmo3_spellings_that_transformers_loses_are_its_bug(spelling, layers, tmp_path, out):
    mixer = a.attention(rope=a.RoPEConfig(theta=10_000), sliding_window=a.window(32, -1))
    step = a.save(a.model(*[a.block(mixer, a.POST)] * 2), tmp_path)
    convert(step, out)
    with editing(out / "config.json") as config:
        del config["rope_parameters"], config["rope_theta"]
        config.update(spelling)
    report = parity(step, out)
    assert report.failing_layers == layers
    assert causes(report) == {"known transformers bug"}
