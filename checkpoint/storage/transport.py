"""What all protocols share: the request interface, its errors and the trusted certificates."""

import os
import ssl
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import certifi

from olmo_hybrid.checkpoint.errors import FatalError
from olmo_hybrid.checkpoint.storage.folders import Version

READ_TIMEOUT_SECONDS = 60
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
CERTIFICATE_NEXT_STEP = "Set SSL_CERT_FILE to the bundle of your certificate authority."

# AWS's own clients retry these whatever the HTTP status, which for some is 400 or 403.
_RETRYABLE_CODES = (
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "TransactionInProgressException",
)


class Response(NamedTuple):
    """The bytes that a server sent, and the version of their file."""

    data: Any
    """A buffer, or None if the server offered only the whole file and that was too large."""
    version: Version
    is_whole: bool = False
    """Whether this is the whole file, because no range was requested or the server ignored it."""


class RequestError(Exception):
    """One request failed. The error never contains the URL, which might be signed.

    Attributes:
        status: The HTTP status. It is None if no server answered, and 0 for another problem that
            a retry cannot fix.
        message: The server's explanation, or ours if the status is 0.
        next_step: What the user can do, if the status is 0.
        wait_asked: The seconds that the server asked us to wait.
        code: An object store's own name for the error, such as `ExpiredToken`. If the status is 0,
            it is the `Refusal` code instead.
    """

    def __init__(
        self,
        status: int | None,
        message: str = "",
        next_step: str = "",
        *,
        wait_asked: float = 0,
        code: str = "",
    ) -> None:
        self.status = status
        self.message = message
        self.next_step = next_step
        self.wait_asked = wait_asked
        self.code = code

    @property
    def is_retryable(self) -> bool:
        if self.status is None or self.code in _RETRYABLE_CODES:
            return True
        return self.status >= 500 or self.status in (408, 429)

    @property
    def may_be_missing_file(self) -> bool:
        # To a user who may not list files, object stores answer 403 for a missing file.
        return self.status in (403, 404) and self.code in ("", "NoSuchKey", "AccessDenied")


class Transport(ABC):
    """Sends range requests with one protocol. It does not retry."""

    credentials_advice = "Check your credentials, or sign the URL again."

    @abstractmethod
    def get(self, path: str, span: range, whole_up_to: int | None) -> Response:
        """Request a range of a file's bytes.

        A range past the end gives fewer bytes, or a `RequestError` with status 416.

        Args:
            path: The file's path on the server.
            span: The bytes to read.
            whole_up_to: If set, look the file up again, and accept all of it up to this size from
                a server that ignores ranges. If None, continue with the file that was read before.
        """


def untrusted_certificate() -> RequestError:
    """Return the error for a server whose TLS certificate could not be verified."""
    message = "its certificate is not trusted."
    return RequestError(0, message, CERTIFICATE_NEXT_STEP, code="untrusted_certificate")


def added_authorities(extra_bundle: str | None = None) -> str:
    """Return, as PEM text, the certificate authorities that the user's environment adds.

    Args:
        extra_bundle: Another file or folder of certificates, besides those in the variables.
    """
    locations = [os.environ.get(variable) for variable in CERTIFICATE_VARIABLES]
    bundles = []
    for location in [*locations, extra_bundle]:
        if not location:
            continue
        path = Path(location).expanduser()
        try:
            files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
            bundles += [file.read_text("ascii", errors="ignore") for file in files]
        except OSError as error:
            raise FatalError(
                "unreadable_file",
                f"Cannot read the certificate bundle {location}: {error.strerror}.",
                "Fix the environment variable that names it.",
            ) from None
    return "\n".join(bundle for bundle in bundles if "BEGIN CERTIFICATE" in bundle)


def tls_context() -> ssl.SSLContext:
    """Return a TLS context that trusts the system's, certifi's and the user's authorities."""
    context = ssl.create_default_context()
    # Some builds of Python cannot find the system's certificates.
    context.load_verify_locations(certifi.where(), cadata=added_authorities() or None)
    return context
