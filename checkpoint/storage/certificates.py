"""Certificate authorities that the user's environment adds to the usual ones."""

import os
import ssl
from pathlib import Path

import certifi

from olmo_hybrid.checkpoint.errors import FatalError

VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
ADVICE = "its certificate is not trusted. Name your authority's bundle in SSL_CERT_FILE."


def added_authorities(*more: str | None) -> str:
    """As PEM text. Each variable may name a bundle or a folder of them."""
    bundles = []
    for named in filter(None, (*map(os.environ.get, VARIABLES), *more)):
        path = Path(named).expanduser()
        try:
            files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
            bundles += [file.read_text("ascii", errors="ignore") for file in files]
        except OSError as error:
            raise FatalError(
                "unreadable_file",
                f"Cannot read the certificate bundle {named}: {error.strerror}. "
                "Mend the variable that names it.",
            ) from None
    return "\n".join(bundle for bundle in bundles if "BEGIN CERTIFICATE" in bundle)


def tls_context() -> ssl.SSLContext:
    context = ssl.create_default_context()
    # Some builds of Python find none of the system's.
    context.load_verify_locations(certifi.where(), cadata=added_authorities() or None)
    return context
