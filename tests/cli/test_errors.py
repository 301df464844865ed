"""Every error ends with status 2, and `--json` gives its code, its cause and the next step."""

import pytest

from olmo_hybrid.cli.main import COMMANDS
from tests.support import cli, read_json, refused

pytestmark = pytest.mark.quick


def assert_has_every_field(error, code):
    assert error["code"] == code and error["passed"] is False
    assert error["cause"] and error["next_step"]
    assert error["error"] == f"{error['cause']} {error['next_step']}"


@pytest.mark.parametrize("words", [[name] for name in COMMANDS] + [["absent"], []], ids=str)
def test_usage_error(words):
    error = refused(*words, "--absent")
    assert_has_every_field(error, "invalid_usage")
    assert "absent" in error["cause"]


def test_usage_error_does_not_show_a_password():
    words = ["inspect", "step", "https://user:hunter2@127.0.0.1/step"]
    assert "hunter2" not in cli(*words, status=2) + str(refused(*words))


def test_parity_with_three_paths():
    assert_has_every_field(refused("parity", "my", "step", "export"), "invalid_usage")


def test_refusal(tmp_path):
    assert_has_every_field(refused("inspect", tmp_path / "absent"), "not_found")


@pytest.mark.parametrize("failing_function", ["docs_command.manual_pages", "main.load_command"])
@pytest.mark.parametrize(
    ("exception", "code"),
    [
        (KeyboardInterrupt, "interrupted"),
        (MemoryError, "out_of_memory"),
        (ZeroDivisionError, "unexpected_error"),
    ],
)
def test_exception_in_a_command_or_while_it_loads(failing_function, exception, code, monkeypatch):
    def fail(*arguments):
        raise exception

    monkeypatch.delenv("OLMO_HYBRID_DEBUG")
    monkeypatch.setattr(f"olmo_hybrid.cli.{failing_function}", fail)
    assert_has_every_field(refused("docs"), code)


def test_refusal_replaces_an_earlier_report_but_no_file_of_a_model(hybrid, export, tmp_path):
    report = tmp_path / "report.json"
    cli("parity", hybrid, export, "--json", report)
    cli("parity", hybrid, tmp_path / "absent", "--json", report, status=2)
    assert read_json(report)["passed"] is False and "absent" in read_json(report)["error"]

    cli("inspect", "absent", "--json", export / "config.json", status=2)
    cli("inspect", f"--json={export / 'config.json'}", status=2)
    cli("verify", export)

    steps = tmp_path / "steps.csv"
    steps.write_text("step1")
    cli("series", "--json", steps, tmp_path / "out", status=2)
    assert steps.read_text() == "step1"
