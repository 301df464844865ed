"""Decide what an error from huggingface_hub means: retry, wait, or stop with which message."""

import json
import re
import ssl
from typing import NamedTuple

import httpx
from huggingface_hub.errors import OfflineModeIsEnabled

from olmo_hybrid.checkpoint.errors import FatalError, Refusal, exception_chain, shorten
from olmo_hybrid.checkpoint.retries import RetryDecision, wait_asked
from olmo_hybrid.checkpoint.storage.transport import CERTIFICATE_NEXT_STEP

VALIDATE_CARD_PATH = "/api/validate-yaml"

# 409 and 412 mean that another push changed the repo in the meantime.
_RETRYABLE_STATUSES = (408, 409, 412, 429)
_DENIED_STATUSES = (402, 403, 507)
_CONNECTION_ERRORS = (httpx.TransportError, ConnectionError, TimeoutError, json.JSONDecodeError)

# The Hub and hf_xet give these facts only as text. The patterns never see a message of ours.
_STORAGE_FULL = re.compile(r"quota|storage (limit|space)", re.IGNORECASE)
_XET_STATUS = re.compile(r"status[a-z ]*[:(] ?\(?([45][0-9]{2})\b", re.IGNORECASE)
_RETRY_IN = re.compile(r"(?:retry|try again)[a-z ]* in [a-z ]*?([0-9]{1,4}) (second|minute|hour)")

_SECONDS_PER_UNIT = {"second": 1, "minute": 60, "hour": 3600}
_HOURLY_WAIT_SECONDS = 600


class _Answer(NamedTuple):
    """What the server answered. The status is None if it gave no answer."""

    status: int | None
    message: str
    wait_seconds: float = 0
    path: str = ""


def decide_retry(repo_id: str, is_writing: bool, error: Exception) -> RetryDecision:
    """Return whether to retry a request that failed, and the error to raise otherwise.

    Args:
        repo_id: The repo that the request was about.
        is_writing: Whether the request is part of a push.
        error: What the request raised.
    """
    causes = list(exception_chain(error))
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        cause = "Cannot reach the Hub: its certificate is not trusted."
        return RetryDecision(FatalError("untrusted_certificate", cause, CERTIFICATE_NEXT_STEP))

    # Our own time limit raises TimeoutError. Either way, the server has said nothing.
    answer = _Answer(None, "") if isinstance(error, TimeoutError) else _read_answer(error)
    details = f" (HTTP {answer.status})" if answer.status else ""
    message = answer.message if answer.status else str(error)
    if message:
        details += f': "{shorten(message, 500)}"'

    denial = _denial(repo_id, is_writing, answer, details)
    if denial is not None:
        return RetryDecision(denial)

    if answer.status is None:
        is_offline = isinstance(error, OfflineModeIsEnabled)
        is_lost = any(isinstance(cause, _CONNECTION_ERRORS) for cause in causes)
        is_temporary = is_lost and not is_offline
    else:
        is_temporary = answer.status >= 500 or answer.status in _RETRYABLE_STATUSES
    if not is_temporary:
        action = "The push to" if is_writing else "Reading"
        cause = f"{action} {repo_id} failed{details}."
        return RetryDecision(Refusal("hub_error", cause, "Fix that, and run it again."))

    code = "network_error"
    wait_seconds = answer.wait_seconds
    if answer.status == 429:
        code = "rate_limited"
        wait_seconds = wait_seconds or _wait_in_message(answer.message)
    problem = "keeps rejecting the request" if answer.status else "cannot be reached"
    refusal = Refusal(code, f"The Hub {problem}{details}.", "Run the same command again later.")
    return RetryDecision(refusal, True, wait_seconds)


def _read_answer(error: Exception) -> _Answer:
    for cause in exception_chain(error):
        response = getattr(cause, "response", None)
        if response is not None:
            return _Answer(
                response.status_code,
                getattr(cause, "server_message", None) or "",
                wait_asked(response.status_code, response.headers),
                response.url.path,
            )
    # hf_xet raises ConnectionError whatever the server answered, with the status only in its text.
    found = _XET_STATUS.search(str(error))
    return _Answer(int(found[1]) if found else None, str(error))


def _denial(repo_id: str, is_writing: bool, answer: _Answer, details: str) -> Refusal | None:
    """Return the error for an answer that no retry would change, or None for any other."""
    if not is_writing and answer.status in (401, 403, 404):
        return Refusal(
            "not_found",
            f"{repo_id} is not a local folder, and was not found on the Hub{details}.",
            "Check the name and the revision, or run `hf auth login`.",
        )
    if answer.status == 400 and answer.path.endswith(VALIDATE_CARD_PATH):
        return FatalError(
            "card_rejected",
            f"The Hub rejects the model card{details}.",
            "Fix --license, --base-model or --tag, or the metadata at the top of the card.",
        )
    if answer.status == 401:
        return FatalError(
            "invalid_token",
            f"The Hub rejected the token{details}.",
            "Run `hf auth login` with a valid one.",
        )
    is_storage_full = answer.status != 429 and _STORAGE_FULL.search(answer.message)
    if answer.status in _DENIED_STATUSES or is_storage_full:
        return FatalError(
            "access_denied",
            f"The Hub refused to write to {repo_id}{details}.",
            "Use a write token for that namespace, and check its storage quota.",
        )
    return None


def _wait_in_message(message: str) -> float:
    """Return the wait that the Hub's message asks for. Its hourly commit limit has no header."""
    found = _RETRY_IN.search(message)
    if found:
        return int(found[1]) * _SECONDS_PER_UNIT[found[2]]
    return _HOURLY_WAIT_SECONDS if "hour" in message else 0
