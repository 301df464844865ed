"""Remove secrets from URLs."""

import logging
import re

# A colon that starts no port starts a password, which may hold an unescaped slash.
_LOGIN = re.compile(r"^(?:[^/?#\[:]*:(?![0-9]+(?:[/?#]|$))[^?]*@|[^/?#]*@)")
# One slash is what `pathlib` leaves of two.
_URL = re.compile(r"([a-zA-Z0-9]{2}:/+)(\S+)")
_PATH_QUERY = re.compile(r"""(?<= )(/\S*?)\?\S*""")
_QUERY = re.compile(r"""\?\S*?(?=['")\].,:;]{0,4}$)""")
# These log the URL of a request that fails or is retried.
_LOGGERS = (
    "httpx",
    "huggingface_hub.utils._http",
    "huggingface_hub.file_download",
    "urllib3.connectionpool",
    "urllib3.connection",
    "urllib3.response",
)


def redacted(text: str) -> str:
    """Text from anywhere, without the login or query of any URL in it."""
    return _URL.sub(lambda url: url[1] + _QUERY.sub("", _LOGIN.sub("", url[2])), text)


def redact_library_logs() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    # urllib3 logs a URL's path and query apart from its host.
    record.msg, record.args = _PATH_QUERY.sub(r"\1", redacted(record.getMessage())), None
    return True
