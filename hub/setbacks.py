"""What an error from the Hub means: try again, wait, or stop, and in which words."""

import json
import re
import ssl
from typing import Any

import httpx
from huggingface_hub.errors import OfflineModeIsEnabled

from olmo_hybrid.checkpoint.errors import FatalError, Refusal, exception_chain, shorten
from olmo_hybrid.checkpoint.retries import RetryDecision, wait_asked
from olmo_hybrid.checkpoint.storage import certificates

VALIDATE_CARD_PATH = "/api/validate-yaml"

# 409 and 412: another push changed the repo in the meantime.
_PASSING_FAULTS = (408, 409, 412, 429)
_DENIALS = (401, 402, 403, 507)
_FULL = re.compile(r"quota|storage (limit|space)", re.IGNORECASE)
_LOST = (httpx.TransportError, ConnectionError, TimeoutError, json.JSONDecodeError)
# hf_xet raises ConnectionError whatever the server answered, with the status only in its text.
_XET_STATUS = re.compile(r"status[a-z ]*[:(] ?\(?([45][0-9]{2})\b", re.IGNORECASE)
_RETRY_IN = re.compile(r"(?:retry|try again)[a-z ]* in [a-z ]*?([0-9]{1,4}) (second|minute|hour)")
_SECONDS = {"second": 1, "minute": 60, "hour": 3600}
_HOURLY_WAIT_SECONDS = 600


def judge_error(repo_id: str, is_written: bool, error: Exception) -> RetryDecision:
    chain: list[Any] = list(exception_chain(error))
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in chain):
        return RetryDecision(FatalError(f"Cannot reach the Hub: {certificates.ADVICE}"))
    answered = next((cause for cause in chain if hasattr(cause, "response")), None)
    if answered is None:
        found = _XET_STATUS.search(words := str(error))
        status, wait = int(found[1]) if found else None, 0.0
    else:
        status, words = answered.response.status_code, getattr(answered, "server_message", "") or ""
        wait = wait_asked(answered.response.status_code, answered.response.headers)
    said = (f" (HTTP {status})" if status else "") + f': "{shorten(words, 500)}"' * bool(words)

    if not is_written and status in (401, 403, 404):
        advice = "Check the name and the revision, or run `hf auth login`."
        return RetryDecision(
            Refusal(f"{repo_id} is no folder here, nor found on the Hub{said}. {advice}")
        )
    if status == 400 and answered and answered.response.url.path.endswith(VALIDATE_CARD_PATH):
        advice = "Fix --license, --base-model or --tag, or the metadata at the top of the card."
        return RetryDecision(FatalError(f"The Hub rejects the model card{said}. {advice}"))
    if status == 401:
        return RetryDecision(
            FatalError(f"The Hub rejected the token{said}. Run `hf auth login` with a valid one.")
        )
    if status in _DENIALS or (status != 429 and _FULL.search(words)):
        advice = "Use a write token for that namespace, and check its storage quota."
        return RetryDecision(FatalError(f"The Hub refused to write to {repo_id}{said}. {advice}"))
    if status is None:
        offline = isinstance(error, OfflineModeIsEnabled)
        retryable = not offline and any(isinstance(cause, _LOST) for cause in chain)
    else:
        retryable = status >= 500 or status in _PASSING_FAULTS
    if not retryable:
        work = "The push to" if is_written else "Reading"
        return RetryDecision(Refusal(f"{work} {repo_id} failed{said}. Mend that and run it again."))
    what = "keeps turning the request down" if status else "cannot be reached"
    refusal = Refusal(f"The Hub {what}{said}. Run the same command again later.")
    return RetryDecision(refusal, True, wait or (_wait_in_words(words) if status == 429 else 0))


def _wait_in_words(words: str) -> float:
    """The hourly limit on commits has no header of its own."""
    if found := _RETRY_IN.search(words):
        return int(found[1]) * _SECONDS[found[2]]
    return _HOURLY_WAIT_SECONDS if "hour" in words else 0
