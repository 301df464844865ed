"""Add timeouts and the user's certificate authorities to huggingface_hub's HTTP client."""

from functools import cache
from typing import Any

from olmo_hybrid.checkpoint.redaction import redact_library_logs

# The Hub itself gives up on a request after 60 s.
TIMEOUT_SECONDS = 75


@cache
def prepare_hub_client() -> None:
    """Set up the client once. If the program has set its own, only add timeouts to that one."""
    import httpx
    from huggingface_hub import set_client_factory
    from huggingface_hub.utils import _http

    from olmo_hybrid.checkpoint.storage.transport import tls_context

    previous_factory = _http._GLOBAL_CLIENT_FACTORY

    def make_client() -> httpx.Client:
        if previous_factory is _http.default_client_factory:
            hooks = {"request": [_http.hf_request_event_hook]}
            client = httpx.Client(
                event_hooks=hooks, follow_redirects=True, timeout=None, verify=tls_context()
            )
        else:
            client = previous_factory()
        client.event_hooks["request"].append(_add_timeouts)
        return client

    redact_library_logs()
    set_client_factory(make_client)


def _add_timeouts(request: Any) -> None:
    # Some calls pass `timeout=None`, which would override a timeout that is set on the client.
    timeouts = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        phase: seconds or TIMEOUT_SECONDS for phase, seconds in timeouts.items()
    }
