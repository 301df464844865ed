"""What huggingface_hub's HTTP client lacks: time limits, and all the certificate variables."""

from functools import cache
from typing import Any

from olmo_hybrid.checkpoint.redaction import redact_library_logs

# The Hub itself gives up on a request after 60 s.
TIMEOUT_SECONDS = 75


@cache
def prepare_hub_client() -> None:
    """A client that the program has set up for itself stays, and only gains the time limits."""
    import httpx
    from huggingface_hub import set_client_factory
    from huggingface_hub.utils import _http

    from olmo_hybrid.checkpoint.storage.certificates import tls_context

    theirs = _http._GLOBAL_CLIENT_FACTORY

    def make() -> httpx.Client:
        if theirs is _http.default_client_factory:
            hooks = {"request": [_http.hf_request_event_hook]}
            client = httpx.Client(
                event_hooks=hooks, follow_redirects=True, timeout=None, verify=tls_context()
            )
        else:
            client = theirs()
        client.event_hooks["request"].append(_limit_time)
        return client

    redact_library_logs()
    set_client_factory(make)


def _limit_time(request: Any) -> None:
    # Some calls pass `timeout=None`, which would override a limit on the client.
    limits = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {k: limit or TIMEOUT_SECONDS for k, limit in limits.items()}
