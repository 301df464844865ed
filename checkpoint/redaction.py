"""Remove passwords and signed queries from URLs before they are printed or logged."""

import logging
import re

# A colon that does not start a port starts a password, which may contain an unescaped slash.
_LOGIN = re.compile(r"^(?:[^/?#\[:]*:(?![0-9]+(?:[/?#]|$))[^?]*@|[^/?#]*@)")
# One slash is enough, because `pathlib` turns "://" into ":/".
_URL = re.compile(r"([a-zA-Z0-9]{2}:/+)(\S+)")
# Punctuation after a query belongs to the sentence, so it is kept.
_QUERY = re.compile(r"""\?\S*?(?=['")\].,:;]{0,4}$)""")
_PATH_WITH_QUERY = re.compile(r"""(?<= )(/\S*?)\?\S*""")
# These log the URL of a request that fails or is retried.
_LOGGERS = (
    "httpx",
    "huggingface_hub.utils._http",
    "huggingface_hub.file_download",
    "urllib3.connectionpool",
    "urllib3.connection",
    "urllib3.response",
)


def without_login(address: str) -> str:
    """Return the part of a URL after `://` without its `user:password@`."""
    return _LOGIN.sub("", address)


def redacted(text: str) -> str:
    """Return the text without the login or the query of any URL in it."""
    return _URL.sub(_redact_url, text)


def redact_library_logs() -> None:
    """Make the HTTP libraries redact the URLs that they log."""
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_redact_log_record)


def _redact_url(match: re.Match[str]) -> str:
    scheme, address = match.groups()
    return scheme + _QUERY.sub("", without_login(address))


def _redact_log_record(record: logging.LogRecord) -> bool:
    # urllib3 logs a URL's path and query separately from its host.
    record.msg = _PATH_WITH_QUERY.sub(r"\1", redacted(record.getMessage()))
    record.args = None
    return True
