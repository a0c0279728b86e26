"""Parses a bucket's URL and environment variables, including Triton's and KServe's forms."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pixrelay.errors import StartupError

_BUCKET = r"(?P<bucket>[\w.-]+)(?:/(?P<prefix>.*))?"
_S3 = re.compile(rf"s3://(?:(?P<server>https?://[^/]+|[^/]+:\d+)/)?{_BUCKET}")
_GOOGLE = re.compile(rf"gs://{_BUCKET}")
_AZURE = re.compile(
    rf"(?:az://|as://(?P<account>\w+)/|https://(?P<host>\w+)\.blob\.core\.windows\.net/){_BUCKET}"
)
_ENDPOINT_VARIABLE = re.compile(r"(AWS|AZURE|AZURE_STORAGE)_ENDPOINT(_URL|_URL_S3)?")
# An AWS secret may hold slashes, so only a port's digits tell HOST:PORT/PATH@ from USER:PASS/WORD@.
_SECRETS = re.compile(r"(?<=://)(?:[^/\s]*|[\w.-]*:(?!\d+/|//)\S*)@|\?\S*")
_MOUNTED = "KServe mounts that at /mnt/models, so give that folder"
_ADVICE = {"pvc": _MOUNTED, "oci": _MOUNTED, "hf": "give a model of the hub as OWNER/NAME"}


@dataclass(frozen=True)
class Location:
    """What obstore needs, beside the variables that it reads itself."""

    root: str  # the bucket's URL
    prefix: str
    config: dict[str, Any] = field(default_factory=dict)
    client_options: dict[str, Any] = field(default_factory=dict)


def locate(url: str) -> Location:
    if without_secrets(url) == url:
        if match := _S3.fullmatch(url):
            return _on_s3(match)
        if match := _AZURE.fullmatch(url):
            return _on_azure(match)
        if match := _GOOGLE.fullmatch(url):
            _clean_variables("GOOGLE_")
            return Location(f"gs://{match['bucket']}", _prefix(match))
    advice = _ADVICE.get(url.partition(":")[0])
    expected = "expected s3://, gs:// or az://, then BUCKET/PATH alone"
    raise StartupError(f"{without_secrets(url)}: {advice or expected}")


def is_web_file(url: str) -> bool:
    """Whether it names one file. With Azure credentials, an https:// URL may be a folder."""
    has_credentials = any(name.startswith("AZURE_") for name in os.environ)
    is_folder = has_credentials and "?" not in url and _AZURE.fullmatch(url)
    return url.startswith("https://") and not is_folder


def without_secrets(url: str) -> str:
    """Removes a password, and a query, which may be a signature."""
    return _SECRETS.sub("", url)


def _on_s3(match: re.Match[str]) -> Location:
    _clean_variables("AWS_")
    config: dict[str, Any] = {}
    options: dict[str, Any] = {}
    endpoint = _s3_endpoint(match)
    if _switch("S3_USER_VIRTUAL_BUCKET", False):  # KServe's own spelling
        config["virtual_hosted_style_request"] = True
        endpoint = endpoint.replace("://", f"://{match['bucket']}.", 1)
    if endpoint:
        if _variable("AWS_ENDPOINT_URL_S3") not in ("", endpoint):  # obstore would prefer it
            raise StartupError(
                f"AWS_ENDPOINT_URL_S3 contradicts {without_secrets(endpoint)}; unset it"
            )
        config["endpoint"] = endpoint
    if _switch("awsAnonymousCredential", False):
        config["skip_signature"] = True
    if not _switch("S3_VERIFY_SSL", True):
        options["allow_invalid_certificates"] = True
    if bundle := _variable("AWS_CA_BUNDLE"):
        try:
            options["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            raise StartupError(f"AWS_CA_BUNDLE: can't read {bundle}: {error.strerror}") from None
    return Location(f"s3://{match['bucket']}", _prefix(match), config, options)


def _s3_endpoint(match: re.Match[str]) -> str:
    if server := match["server"]:  # Triton uses plain HTTP unless the URL says otherwise.
        return server if "://" in server else f"http://{server}"
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        if endpoint := _variable(name):
            return endpoint
    if not (host := _variable("S3_ENDPOINT")) or re.match(r"(?i)https?://", host):
        return host
    return f"{'https' if _switch('S3_USE_HTTPS', True) else 'http'}://{host}"


def _on_azure(match: re.Match[str]) -> Location:
    _clean_variables("AZURE_")
    tritons = {
        "account_name": match["account"] or match["host"] or _variable("AZURE_STORAGE_ACCOUNT"),
        "account_key": _variable("AZURE_STORAGE_KEY"),
    }
    config = {key: value for key, value in tritons.items() if value}
    return Location(f"az://{match['bucket']}", _prefix(match), config)


def _prefix(match: re.Match[str]) -> str:
    return unquote(match["prefix"] or "").strip("/")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _switch(name: str, default: bool) -> bool:
    if (value := _variable(name).lower()) not in ("", "0", "1", "false", "true"):
        raise StartupError(f"{name}: expected 0, 1, false or true")
    return value in ("1", "true") if value else default


def _clean_variables(prefix: str) -> None:
    """obstore reads these from the environment, and panics on a value that it can't send."""
    for name in [name for name in os.environ if name.startswith(prefix)]:
        # A Kubernetes secret that was made with `echo` ends in a newline.
        if (value := _variable(name)) != os.environ[name]:
            os.environ[name] = value
        if _ENDPOINT_VARIABLE.fullmatch(name) and not re.fullmatch(r"(?i)https?://\S+", value):
            raise StartupError(f"{name}: expected a URL that starts with http:// or https://")
