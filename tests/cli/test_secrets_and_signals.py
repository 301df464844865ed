"""No command prints a URL's secret, and none ignores SIGTERM while a server stalls."""

import signal
import subprocess
import time

import pytest

from olmo_hybrid.checkpoint.storage.locations import redacted
from tests.servers.files import FileServer
from tests.support import (
    CLI,
    cli,
    contents,
)

REPO = "lab/run"


def test_no_option_prints_its_secret(hybrid, export, out, tmp_path):
    (tmp_path / "bad").write_text("neither ids nor JSON nor a template")
    with FileServer(tmp_path, query="sig=hush") as server:
        url = f"{server.url.replace('//', '//me:hush@')}/bad?sig=hush"
        commands = [
            *(
                ("parity", hybrid, export, flag, url)
                for flag in ("--input-ids", "--json", "--length")
            ),
            *(
                ("convert", hybrid, out, flag, url)
                for flag in ("--config", "--tokenizer", "--chat-template", "--dtype")
            ),
            ("convert", hybrid, out, url),
            ("parity", "--trace", url, export),
            ("record", hybrid, url),
            ("import", url, out),
            ("push", url, REPO),
            ("push", export, url),
            ("series", hybrid.parent, out, "--steps", url),
        ]
        for words in commands:
            assert "hush" not in cli(*words, status=2), words


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("PUT https://h/a?Signature=x&b=y.", "PUT https://h/a."),
        ("no '/cwd/https:/me:pw@h/a?s=1' here", "no '/cwd/https:/h/a' here"),
        ("Use https://, s3:// or C:/a?b. Why?", "Use https://, s3:// or C:/a?b. Why?"),
    ],
)
def test_urls_within_text_are_redacted(text, shown):
    assert redacted(text) == shown


@pytest.mark.parametrize("stalled", ["metadata", "PUT /lfs", "resolve/.*safetensors"])
def test_sigterm_acts_while_a_server_stalls(stalled, hybrid, export, out, hub):
    hub.put("lab/stalls", contents(export))
    with FileServer(hybrid.parent) as files:
        server, words = {
            "metadata": (files, ["inspect", f"{files.url}/step300"]),
            "PUT /lfs": (hub, ["push", export, REPO]),
        }.get(stalled, (hub, ["import", "lab/stalls", out]))
        server.fail(stalled, "stall")
        process = subprocess.Popen([*CLI, *words])
        try:
            while server.faults:
                assert process.poll() is None
                time.sleep(0.01)
            process.send_signal(signal.SIGTERM)
            # The server never answers, so any exit at all shows that nothing waited for it.
            assert process.wait(timeout=50) == 2
        finally:
            process.kill()
