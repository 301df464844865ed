"""Read from S3, R2, Weka and Google buckets, with the same environment variables as OLMo-core."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult

from obstore import exceptions
from obstore.store import GCSStore, S3Store

from olmo_hybrid.checkpoint.errors import FatalError, shorten
from olmo_hybrid.checkpoint.storage.documents import parse_object, read_local_file
from olmo_hybrid.checkpoint.storage.folders import Version
from olmo_hybrid.checkpoint.storage.transport import (
    READ_TIMEOUT_SECONDS,
    RequestError,
    Response,
    Transport,
    added_authorities,
    untrusted_certificate,
)

_STATUSES = {
    FileNotFoundError: 404,
    exceptions.NotFoundError: 404,
    exceptions.PermissionDeniedError: 403,
    exceptions.UnauthenticatedError: 401,
}
# obstore assumes that boto3's credentials last this long, and asks again 5 minutes before that.
# So it asks every 30 seconds. boto3 knows when they really expire, and renews them in time.
_CREDENTIALS_TTL = timedelta(minutes=5, seconds=30)
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"


class Bucket(Transport):
    """Reads the files of one bucket with obstore."""

    credentials_advice = "Check your credentials."

    def __init__(self, url: SplitResult) -> None:
        name = url.netloc.rpartition("@")[2]
        self._store = _google_store(name) if url.scheme == "gs" else _s3_store(url.scheme, name)

    def get(self, path: str, span: range, whole_up_to: int | None) -> Response:
        try:
            result = self._store.get(path.lstrip("/"), options={"range": (span.start, span.stop)})
            meta = result.meta
            data = result.bytes()
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise _request_error(error) from None
        # Without a Last-Modified header, obstore gives the start of the epoch.
        tag = meta["e_tag"] or meta["last_modified"].timestamp()
        return Response(data, Version(meta["size"], str(tag) if tag else None))


def _request_error(error: Exception) -> RequestError:
    """Translate an error of obstore, which gives most details only as text."""
    text = str(error)
    # Take only the code from the response, because the rest may quote a key or a token.
    found = re.search(r"<Code>(\w{1,64})</Code>", text)
    code = found[1] if found else ""
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return RequestError(status, code=code)
    if re.search("RangeNotSupported|NotPartial", text):
        return RequestError(200)
    if "BareRedirect" in text:
        return RequestError(0, "the bucket is in another region.", "Set AWS_REGION.")
    if "InvalidCertificate" in text:
        return untrusted_certificate()
    found = re.search(r"status(?: code)?: (\d{3})", text)
    return RequestError(int(found[1]) if found else None, code=code)


def _store_options(ca_bundle: str | None = None) -> dict[str, Any]:
    # An http:// endpoint can only come from the user's own settings.
    client: dict[str, Any] = {"allow_http": True, "timeout": timedelta(minutes=10)}
    client["read_timeout"] = timedelta(seconds=READ_TIMEOUT_SECONDS)
    if authorities := added_authorities(ca_bundle):
        client["root_certificate"] = authorities
    # obstore does not retry every interrupted download, so all retries are left to our own loop.
    return {"client_options": client, "retry_config": {"max_retries": 0}}


def _s3_store(scheme: str, bucket: str) -> Any:
    """Open an S3 bucket. boto3 resolves profiles, endpoints, single sign-on and instance roles."""
    import boto3  # type: ignore[import-untyped]
    import botocore.session  # type: ignore[import-untyped]
    from botocore.exceptions import BotoCoreError  # type: ignore[import-untyped]
    from obstore.auth.boto3 import Boto3CredentialProvider

    prefix = scheme.upper()
    profile = os.environ.get(f"{prefix}_PROFILE") or None
    endpoint = None
    try:
        core = botocore.session.Session(profile=profile)
        if scheme != "s3":
            profile_endpoint = core.get_scoped_config().get("endpoint_url")
            endpoint = os.environ.get(f"{prefix}_ENDPOINT_URL") or profile_endpoint
            if not (profile and endpoint):
                raise FatalError(
                    "invalid_credentials",
                    f"{scheme}:// needs {prefix}_PROFILE and {prefix}_ENDPOINT_URL.",
                    "Set both.",
                )
        session = boto3.Session(botocore_session=core, region_name=os.environ.get("AWS_REGION"))
        use_ssl = os.environ.get("OLMO_NO_SSL", "0") in ("", "0")
        resolved = session.client("s3", endpoint_url=endpoint, use_ssl=use_ssl).meta
        options = _store_options(core.get_config_variable("ca_bundle"))
        if session.get_credentials() is None:
            options["skip_signature"] = True
        else:
            provider = Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL)
            options["credential_provider"] = provider
            provider()  # Fail now if the credentials cannot be loaded.
    except BotoCoreError as error:
        raise FatalError(
            "invalid_credentials",
            f"Cannot open {scheme}://{bucket}: {shorten(error).rstrip('.')}.",
            f"Check {prefix}_PROFILE and your AWS settings.",
        ) from None
    region = resolved.region_name.replace("aws-global", "us-east-1")
    # Set both keys. Otherwise obstore takes the second from the environment, and prefers it.
    options["endpoint"] = resolved.endpoint_url
    options["aws_endpoint_url_s3"] = resolved.endpoint_url
    return S3Store(bucket, region=region, **options)


def _google_store(bucket: str) -> Any:
    options = _store_options()
    file = os.path.expanduser(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or _GCLOUD_LOGIN)
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        # Google's own clients honour this variable, and obstore does not.
        options |= {"base_url": emulator.rstrip("/"), "skip_signature": True}
    elif os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or os.path.isfile(file):
        kind = parse_object(read_local_file(file), file).get("type")
        if kind not in ("service_account", "authorized_user"):
            options["credential_provider"] = _federated_credentials(file, kind)
    elif not _has_other_google_credentials():
        # obstore would wait for a metadata server that only Google's machines have.
        options["skip_signature"] = True
    return GCSStore(bucket, **options)


def _has_other_google_credentials() -> bool:
    if any(name.startswith("GOOGLE_SERVICE_") for name in os.environ):
        return True
    product_name = Path("/sys/class/dmi/id/product_name")
    return product_name.is_file() and product_name.read_text().startswith("Google")


def _federated_credentials(file: str, kind: object) -> Any:
    """Load workload-identity or impersonation credentials, which need Google's own library."""
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from obstore.auth.google import GoogleCredentialProvider

    try:
        # Loading with scopes would also ask Google for the project, which reading does not need.
        credentials, _ = google.auth.load_credentials_from_file(file)
        provider = GoogleCredentialProvider(with_scopes_if_required(credentials, [_GOOGLE_SCOPE]))
        provider()  # Fail now if no token can be fetched.
    except Exception as error:
        # The error's own text may quote a token.
        raise FatalError(
            "invalid_credentials",
            f"Google's workload-identity credentials ({shorten(kind, 40)}) in {file} gave no token "
            f"({type(error).__name__}).",
            "Renew them, or set GOOGLE_APPLICATION_CREDENTIALS to a service account's key.",
        ) from None
    return provider
