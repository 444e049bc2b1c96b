"""Web servers and S3 buckets, as tensorstore's key-value stores. It overlaps the requests and retries them."""

from __future__ import annotations

import contextlib
import functools
import http
import os
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from poolcli.errors import RemoteError, one_line

AT_ONCE = 64
_RETRIES = {"max_retries": 7, "initial_delay": "0.2s", "max_delay": "10s"}
_opening = threading.Lock()


class Refused(RemoteError):
    """The server denies access. Some say so of a name that they lack, too."""


@dataclass(frozen=True)
class Server:
    """A web server or a bucket. Credentials for S3 are not here: each process finds its own."""

    scheme: str
    name: str
    """The host, or the bucket."""
    endpoint: str = field(default="", repr=False)
    region: str = ""
    login: str = field(default="", repr=False)
    query: str = field(default="", repr=False)

    @classmethod
    def bucket(cls, name: str) -> Server:
        # Amazon tells a bucket's region, which for a public one is often not the user's.
        if not (endpoint := _setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL").rstrip("/")):
            return cls("s3", name)
        return cls("s3", name, endpoint, _setting("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1")

    @property
    def is_bucket(self) -> bool:
        """Only a bucket can be listed and written."""
        return self.scheme == "s3"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.name}"

    def store(self) -> Any:
        settings = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
        with _opening:
            return _open(self, settings)

    @contextlib.contextmanager
    def asking(self, name: object) -> Iterator[None]:
        """Raise a failed request as a RemoteError. tensorstore's own text may quote a signed address."""
        try:
            yield
        except ValueError as error:
            if failure := self._failure(str(name), str(error)):
                raise failure from None
            raise

    def _failure(self, name: str, text: str) -> RemoteError | None:
        if found := re.search(r"CURL error ([^:\[]+)", text):
            setting = "AWS_ENDPOINT_URL" if self.endpoint else "the address"
            cause = one_line(found[1])
            return RemoteError(name, f"the connection failed ({cause}). Check the network and {setting}.")
        if "NoSuchBucket" in text or "Failed to resolve aws_region" in text:
            return RemoteError(
                name, f"there is no bucket {self.name}. Check its name and AWS_ENDPOINT_URL, or create it."
            )
        if re.search("byte range .* ignored by server", text):
            return RemoteError(
                name, "the server gives no byte ranges, which shards need. Download the store."
            )
        if "credentials" in text.split(" [")[0].lower() and "http_response_code" not in text:
            return RemoteError(name, "the AWS credentials are incomplete. Check the AWS_ variables.")
        if not (found := re.search(r"(?:HTTP code |http_response_code=')(\d+)", text)):
            return None
        status, code = int(found[1]), re.search(r"<Code>(\w+)</Code>", text)
        phrase = code[1] if code else next((each.phrase for each in http.HTTPStatus if each == status), "")
        answer = f"{status} {phrase}".strip()
        if status in (401, 403) or "Token" in phrase:
            advice = (
                "Check the AWS credentials, and that they may list the bucket."
                if self.is_bucket
                else "Check the address and its query. If it is a bucket, give its s3:// name."
            )
            return Refused(name, f"the server refuses access ({answer}). {advice}")
        if "retry attempts failed" in text:
            return RemoteError(name, f"the server keeps answering {answer}. Try again later.")
        advice = "Check AWS_ENDPOINT_URL and AWS_REGION." if self.is_bucket else "Check the address."
        return RemoteError(name, f"the server answers {answer}. {advice}")


def _setting(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


@functools.lru_cache(maxsize=16)
def _open(server: Server, settings: object) -> Any:
    """`settings` are those that it reads from the environment, so that a change of them takes effect."""
    import tensorstore

    driver = "s3" if server.is_bucket else "http"
    spec: dict[str, Any] = {
        "driver": driver,
        f"{driver}_request_concurrency": {"limit": AT_ONCE},
        f"{driver}_request_retries": _RETRIES,
    }
    if server.is_bucket:
        spec |= {"bucket": server.name, "aws_region": server.region}
        spec |= {"aws_credentials": {"type": _credentials()}, "endpoint": server.endpoint or None}
    else:
        query = server.query and f"?{server.query}"
        spec["base_url"] = f"{server.scheme}://{server.login}{server.name}{query}"
    is_searching = server.is_bucket and _credentials() == "default"
    try:
        with _without_stderr() if is_searching else contextlib.nullcontext():
            return tensorstore.KvStore.open({key: value for key, value in spec.items() if value}).result()
    except ValueError as error:
        if "Endpoint" in str(error):
            raise RemoteError(
                str(server), "AWS_ENDPOINT_URL must be like https://host:port. Correct it."
            ) from None
        raise RemoteError(str(server), "that is no valid name of a bucket or a host. Check it.") from None


def _credentials() -> str:
    if _setting("AWS_NO_SIGN_REQUEST").lower() in ("1", "yes", "true", "on"):
        return "anonymous"
    return "environment" if _setting("AWS_ACCESS_KEY_ID") else "default"


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
    """Amazon's library prints an error for each place in which it finds no credentials."""
    sys.stderr.flush()
    with open(os.dup(2), "wb") as saved, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 2)
