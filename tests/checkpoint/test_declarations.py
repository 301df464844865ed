"""Options and records are declared as dataclasses, and errors survive pickling."""

import inspect
import pickle
from dataclasses import dataclass, field, fields

import pytest

from olmo_hybrid.checkpoint import errors
from olmo_hybrid.checkpoint.options import flag_name, flag_of, keyword_options, option
from olmo_hybrid.checkpoint.records import parse_record
from olmo_hybrid.checkpoint.storage.remote import RemoteFolder
from tests.servers.files import FileServer
from tests.support import raises_refusal

pytestmark = pytest.mark.quick


@dataclass(frozen=True, kw_only=True)
class CopyOptions:
    dry_run: bool = option(False, "Write nothing.")
    eos_tokens: tuple[str, ...] = option((), "Stop tokens.", "--eos-token")
    progress: object = None


@keyword_options(CopyOptions)
def copy(source, out, options):
    """Copy a model."""
    return source, out, options


def test_keywords_become_an_options_object():
    assert copy("a", "b") == ("a", "b", CopyOptions())
    assert copy(out="b", source="a", dry_run=True) == ("a", "b", CopyOptions(dry_run=True))


def test_unknown_missing_and_positional_options_are_type_errors():
    with pytest.raises(TypeError, match="dryrun"):
        copy("a", "b", dryrun=True)
    with pytest.raises(TypeError, match="out"):
        copy("a")
    with pytest.raises(TypeError):
        copy("a", "b", True)


def test_signature_and_docstring_show_the_options():
    parameters = inspect.signature(copy).parameters
    assert list(parameters) == ["source", "out", "dry_run", "eos_tokens", "progress"]
    assert parameters["dry_run"].default is False
    assert copy.__doc__.startswith("Copy a model.")
    assert "dry_run: Write nothing." in copy.__doc__


def test_flags():
    dry_run, eos_tokens, progress = fields(CopyOptions)
    assert flag_name(dry_run) == "--dry-run"
    assert flag_name(eos_tokens) == "--eos-token"
    assert flag_of(progress) is None


@dataclass
class File:
    size: int


@dataclass
class Listing:
    name: str
    files: list[File] = field(default_factory=list)


def test_record_takes_defaults_and_ignores_unknown_fields():
    assert parse_record(Listing, {"name": "a", "later": 1}, "a.json") == Listing("a")
    document = {"name": "a", "files": [{"size": 3}]}
    assert parse_record(Listing, document, "a.json") == Listing("a", [File(3)])


@pytest.mark.parametrize(
    ("document", "path"),
    [
        ({}, "name"),
        ({"name": 1}, "name"),
        ({"name": "a", "files": [{"size": "3"}]}, "files.0.size"),
        ({"name": "a", "files": [{"size": True}]}, "files.0.size"),
        ([], "top level"),
    ],
)
def test_damaged_record_names_the_file_and_the_field(document, path):
    with raises_refusal("damaged_record") as raised:
        parse_record(Listing, document, "a.json", "Write it again.")
    assert "a.json" in raised.value.cause and path in raised.value.cause
    assert raised.value.next_step == "Write it again."


def assert_survives_pickling(error):
    restored = pickle.loads(pickle.dumps(error))
    assert type(restored) is type(error)
    assert vars(restored) == vars(error)
    assert str(restored) == str(error)


def test_errors_survive_pickling():
    assert_survives_pickling(errors.Refusal("not_found", "It is missing.", "Copy it."))
    assert_survives_pickling(errors.FatalError("invalid_option", "It is wrong.", "Fix it."))
    assert_survives_pickling(errors.UnsupportedModelError("one reason", "another reason"))


def test_remote_error_survives_pickling(tmp_path):
    with (
        FileServer(tmp_path, authorization="secret") as server,
        raises_refusal("access_denied") as raised,
    ):
        RemoteFolder(server.url).read("file", 0, 1)
    assert_survives_pickling(raised.value)
