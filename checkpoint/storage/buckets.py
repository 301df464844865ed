"""Files in S3, R2, Weka and Google's buckets, with the variables that OLMo-core reads."""

import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult

from obstore import exceptions
from obstore.store import GCSStore, S3Store

from olmo_hybrid.checkpoint.errors import FatalError, shorten
from olmo_hybrid.checkpoint.storage import certificates
from olmo_hybrid.checkpoint.storage.documents import parse_object, read_file
from olmo_hybrid.checkpoint.storage.folders import Version
from olmo_hybrid.checkpoint.storage.transport import (
    READ_TIMEOUT_SECONDS,
    RequestError,
    Response,
    Transport,
)

_STATUSES = {
    FileNotFoundError: 404,
    exceptions.NotFoundError: 404,
    exceptions.PermissionDeniedError: 403,
    exceptions.UnauthenticatedError: 401,
}
# obstore takes this for the life of what boto3 gives it, and asks again 5 minutes before the end.
# So it asks every 30 seconds, and boto3, which knows the real expiry, renews them in time.
_CREDENTIALS_TTL = timedelta(minutes=5, seconds=30)
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"


class Bucket(Transport):
    credentials_advice = "Check your credentials."

    def __init__(self, url: SplitResult) -> None:
        name = url.netloc.rpartition("@")[2]
        self._store = _google_store(name) if url.scheme == "gs" else _s3_store(url.scheme, name)

    def get(self, path: str, span: range, whole_up_to: int | None) -> Response:
        try:
            answer = self._store.get(path.lstrip("/"), options={"range": (span.start, span.stop)})
            meta, data = answer.meta, answer.bytes()
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise _failure(error) from None
        # Without a Last-Modified header, obstore gives the start of the epoch.
        mark = meta["e_tag"] or meta["last_modified"].timestamp()
        return Response(data, Version(meta["size"], str(mark) if mark else None))


def _failure(error: Exception) -> RequestError:
    text = str(error)
    # Only the code is taken from the answer, since the rest may quote a key or a token.
    found = re.search(r"<Code>(\w{1,64})</Code>", text)
    code = found[1] if found else ""
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return RequestError(status, code=code)
    if re.search("RangeNotSupported|NotPartial", text):
        return RequestError(200)
    if "BareRedirect" in text:
        return RequestError(0, "the bucket is in another region. Set AWS_REGION.")
    if "InvalidCertificate" in text:
        return RequestError(0, certificates.ADVICE)
    found = re.search(r"status(?: code)?: (\d{3})", text)
    return RequestError(int(found[1]) if found else None, code=code)


def _options(*bundles: str | None) -> dict[str, Any]:
    # An http:// endpoint can only come from the user's own settings.
    client: dict[str, Any] = {"allow_http": True, "timeout": timedelta(minutes=10)}
    client["read_timeout"] = timedelta(seconds=READ_TIMEOUT_SECONDS)
    if authorities := certificates.added_authorities(*bundles):
        client["root_certificate"] = authorities
    # obstore retries failed requests but not every body that breaks off, so our loop does both.
    return {"client_options": client, "retry_config": {"max_retries": 0}}


def _s3_store(scheme: str, bucket: str) -> Any:
    """Profiles, endpoints, single sign-on and instance roles are boto3's to resolve."""
    import boto3  # type: ignore[import-untyped]
    import botocore.session  # type: ignore[import-untyped]
    from botocore.exceptions import BotoCoreError  # type: ignore[import-untyped]
    from obstore.auth.boto3 import Boto3CredentialProvider

    prefix = scheme.upper()
    profile, endpoint = os.environ.get(f"{prefix}_PROFILE") or None, None
    try:
        core = botocore.session.Session(profile=profile)
        if scheme != "s3":
            own = core.get_scoped_config().get("endpoint_url")
            endpoint = os.environ.get(f"{prefix}_ENDPOINT_URL") or own
            if not (profile and endpoint):
                raise FatalError(
                    "invalid_credentials",
                    f"{scheme}:// needs {prefix}_PROFILE and {prefix}_ENDPOINT_URL. Set both.",
                )
        session = boto3.Session(botocore_session=core, region_name=os.environ.get("AWS_REGION"))
        use_ssl = os.environ.get("OLMO_NO_SSL", "0") in ("", "0")
        found = session.client("s3", endpoint_url=endpoint, use_ssl=use_ssl).meta
        options = _options(core.get_config_variable("ca_bundle"))
        if session.get_credentials() is None:
            options["skip_signature"] = True
        else:
            provider = Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL)
            options["credential_provider"] = provider
            provider()
    except BotoCoreError as error:
        raise FatalError(
            "invalid_credentials",
            f"Cannot open {scheme}://{bucket}: {shorten(error).rstrip('.')}. "
            f"Check {prefix}_PROFILE and your AWS settings.",
        ) from None
    region = found.region_name.replace("aws-global", "us-east-1")
    # obstore reads both from the environment, and the second would win.
    options |= dict.fromkeys(("endpoint", "aws_endpoint_url_s3"), found.endpoint_url)
    return S3Store(bucket, region=region, **options)


def _google_store(bucket: str) -> Any:
    options = _options()
    file = os.path.expanduser(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or _GCLOUD_LOGIN)
    machine = Path("/sys/class/dmi/id/product_name")
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        # Google's own clients honour this variable, and obstore does not.
        options |= {"base_url": emulator.rstrip("/"), "skip_signature": True}
    elif os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or os.path.isfile(file):
        kind = parse_object(read_file(file), file).get("type")
        if kind not in ("service_account", "authorized_user"):
            options["credential_provider"] = _federated(file, kind)
    elif not (
        any(name.startswith("GOOGLE_SERVICE_") for name in os.environ)
        or (machine.is_file() and machine.read_text().startswith("Google"))
    ):
        # obstore would wait on a metadata server that only Google's machines have.
        options["skip_signature"] = True
    return GCSStore(bucket, **options)


def _federated(file: str, kind: object) -> Any:
    """Workload identity and impersonation, which only Google's own library knows."""
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from obstore.auth.google import GoogleCredentialProvider

    try:
        # Given scopes, loading would also ask Google for the project, which reading does not need.
        loaded, _ = google.auth.load_credentials_from_file(file)
        (provider := GoogleCredentialProvider(with_scopes_if_required(loaded, [_GOOGLE_SCOPE])))()
    except Exception as error:
        # The error's own text may quote a token.
        raise FatalError(
            "invalid_credentials",
            f"Google's workload-identity credentials ({shorten(kind, 40)}) in {file} gave no token "
            f"({type(error).__name__}). Renew them, or point GOOGLE_APPLICATION_CREDENTIALS at "
            "a service account's key.",
        ) from None
    return provider
