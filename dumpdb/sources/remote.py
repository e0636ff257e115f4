"""A dump in S3, Google Cloud Storage or HDFS. Every request is slow, so they are few and they overlap."""

import errno
import io
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import lru_cache
from typing import Any, BinaryIO, TypeVar
from urllib.parse import parse_qsl, unquote, urlencode

from pyarrow import ArrowException, fs

from dumpdb.errors import InputError, StorageError
from dumpdb.sources.base import BLOCK_BYTES, NOT_READ, Block, Listing, Source, Stamp, join, reason

T = TypeVar("T")

_REQUESTS_AT_ONCE = 16  # For each task.
_READ_AHEAD_BYTES = 256 << 10
_PATIENCE_SECONDS = 10
_HADOOP_MARKER = "_$folder$"
_OPTIONS = {
    "s3": ("anonymous", "endpoint_override", "region", "scheme"),
    "gs": ("anonymous", "endpoint_override", "scheme"),
    "hdfs": (),
}
# A bucket's name has no colon, so one marks credentials, even if the secret has a slash that was not escaped.
_KEY_AND_SECRET = re.compile(r"([^/:@]*):([^@]*(?:@[^/@?]*)*)@")
_USER = re.compile(r"([^/:@]*)(?::([^/]*))?@")
_HOST = re.compile(r"[\w.-]*(:\d{1,5})?")
# Arrow reports all of these as a plain OSError.
_REFUSED = re.compile(
    r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|AUTHENTICATION|Token|HTTP status 40[13]|UNAUTHENTICATED|PERMISSION_DENIED"
)
_UNREACHABLE = re.compile(r"NETWORK_CONNECTION|UNAVAILABLE|SLOW_DOWN|TIMEOUT|DEADLINE_EXCEEDED|curlCode")
_connecting = threading.Lock()


@dataclass(frozen=True)
class Service:
    """All that it takes to connect, in any process."""

    scheme: str
    host: str  # Or bucket.
    options: tuple[tuple[str, str], ...]
    user: str | None = field(repr=False)
    secret: str | None = field(repr=False)


@dataclass(frozen=True)
class Url:
    """As a string it has neither credentials nor options. Its path is literal, as for `aws s3` and `gsutil`."""

    service: Service
    directory: str
    query: str

    @classmethod
    def parse(cls, text: str) -> "Url":
        """No error quotes the text: what is malformed may hold a secret anywhere."""
        scheme, _, rest = text.partition("://")
        scheme = scheme.lower()
        if scheme not in _OPTIONS:
            raise StorageError(f"This {scheme}:// URL is not supported. Give a path, or s3://, gs:// or hdfs://.")
        user = secret = None
        if login := (scheme != "hdfs" and _KEY_AND_SECRET.match(rest)) or _USER.match(rest):
            user, secret, rest = unquote(login[1]), unquote(login[2] or ""), rest[login.end() :]
        place, _, query = rest.partition("?")
        host, _, directory = place.partition("/")
        if not _HOST.fullmatch(host) or (scheme != "hdfs" and (not host or ":" in host)):
            form = "HOST:PORT" if scheme == "hdfs" else "BUCKET"
            raise StorageError(f"The {scheme}:// URL is malformed. Write it as {scheme}://{form}/DIRECTORY.")
        if login and (scheme == "gs" or (scheme == "s3") != bool(secret)):
            raise StorageError(f"The {scheme}:// URL has credentials that cannot be used. Put them in the environment.")
        options = dict(parse_qsl(query, keep_blank_values=True))
        if not set(options) <= set(_OPTIONS[scheme]) or any("@" in value for value in options.values()):
            known = ", ".join(_OPTIONS[scheme]) or "none"
            raise StorageError(f"The {scheme}:// URL has an option that cannot be used. Its options are: {known}.")
        query = urlencode(sorted(options.items()), safe=":/")
        if scheme == "s3":
            options = _s3_environment() | options
        service = Service(scheme, host, tuple(sorted(options.items())), user, secret)
        return cls(service, "/".join(filter(None, directory.split("/"))), query)

    def __str__(self) -> str:
        return f"{self.service.scheme}://{self.service.host}/{self.directory}".removesuffix("/" * (not self.directory))

    def key(self, path: str = "") -> str:
        """What the file system calls a path below this one."""
        below = join(self.directory, path)
        return f"/{below}" if self.service.scheme == "hdfs" else join(self.service.host, below)

    def filesystem(self) -> Any:
        # Connections do not survive a fork, and a client keeps the credentials that it began with.
        circumstances = os.getpid(), *map(os.environ.get, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"))
        try:
            with _connecting:
                return _connect(self.service, circumstances)
        except (OSError, ImportError, ArrowException, ValueError) as error:
            hadoop = "Install Java and Hadoop's libhdfs, and set HADOOP_HOME and CLASSPATH."
            raise self.failure(error, hadoop if self.service.scheme == "hdfs" else None) from None

    def reach(self) -> Any:
        """The file system, once the bucket has answered."""
        try:
            # Unlike a HEAD, a listing says why it is refused, and needs no right to anything outside the directory.
            nothing = fs.FileSelector(self.key("_dumpdb_probe"), allow_not_found=True)
            self.filesystem().get_file_info(nothing)
            if self.kind() == fs.FileType.NotFound and replace(self, directory="").kind() == fs.FileType.NotFound:
                raise StorageError(f"{self} cannot be used: there is no bucket '{self.service.host}'. Check its name.")
        except (OSError, ArrowException) as error:
            raise self.failure(error) from None
        return self.filesystem()

    def kind(self) -> Any:
        return self.filesystem().get_file_info(self.key()).type

    def failure(self, error: Exception, advice: str | None = None) -> StorageError:
        cause = " ".join(str(error).split()).rstrip(".")
        for credential in filter(None, (self.service.secret, self.service.secret and self.service.user)):
            cause = cause.replace(credential, "***")
        if _REFUSED.search(cause):
            return StorageError(f"Access to {self} was refused: {cause}. Check the credentials in the environment.")
        return StorageError(f"{self} cannot be used: {cause}. {advice or 'Check the URL, endpoint and region.'}")

    @contextmanager
    def requesting(self) -> Iterator[None]:
        """Lets through, as OSError, only what is wrong with one file."""
        try:
            yield
        except FileNotFoundError:
            raise
        except (OSError, ArrowException) as error:
            cause = re.sub(r"(key|path) '.*' in bucket '[^']*'", "", str(error))  # A node may have any name.
            if _REFUSED.search(cause) or _UNREACHABLE.search(cause):
                raise self.failure(error) from None
            raise OSError(errno.EIO, " ".join(str(error).split())) from error


def _s3_environment() -> dict[str, str]:
    found = {
        "endpoint_override": os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
        "region": os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
    }
    return {name: value for name, value in found.items() if value}


@lru_cache(32)
def _connect(service: Service, circumstances: object) -> Any:
    if service.scheme == "hdfs":
        host, _, port = service.host.partition(":")
        return fs.HadoopFileSystem(host or "default", int(port or 0), user=service.user)
    options: dict[str, Any] = dict(service.options)
    options["anonymous"] = options.get("anonymous", "false").lower() not in ("false", "0")
    if "://" in options.get("endpoint_override", ""):
        options["scheme"], _, options["endpoint_override"] = options["endpoint_override"].rstrip("/").partition("://")
    if service.scheme == "gs":
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=_PATIENCE_SECONDS), **options)
    elsewhere = "endpoint_override" in options
    if "region" not in options:
        options["region"] = "us-east-1" if elsewhere else fs.resolve_s3_region(service.host)
    # Given an endpoint, the search for credentials must not go on to EC2's metadata service, unless that is asked for.
    with _environment_default({"AWS_EC2_METADATA_DISABLED": "true"} if elsewhere else {}):
        return fs.S3FileSystem(
            access_key=service.user, secret_key=service.secret, request_timeout=_PATIENCE_SECONDS, **options
        )


@contextmanager
def _environment_default(variables: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


class _Listed(str):
    """A path that takes along, even to another process, what its listing told. That saves a request per file."""

    stamp: Stamp


class RemoteSource(Source):
    def __init__(self, url: Url) -> None:
        self._url = url
        self.location = f"{url}?{url.query}" if url.query else str(url)

    @classmethod
    def at(cls, root: str) -> "RemoteSource":
        url = Url.parse(root)
        url.reach()
        with url.requesting():
            kind = url.kind()
        source = cls(url)
        # An object may have the name of a prefix, and then Arrow tells only of the object.
        if kind == fs.FileType.File and ((below := source.scan("")).files or below.directories):
            kind = fs.FileType.Directory
        if kind != fs.FileType.Directory:
            fault = "does not exist" if kind == fs.FileType.NotFound else "is a file, not a dump"
            raise InputError(f"{url} {fault}. Give the directory that TensorFlow dumped into.")
        return source

    def within(self, directory: str) -> "RemoteSource":
        """Its location has no query, since formats read a run's time from the end of it."""
        return RemoteSource(Url(self._url.service, join(self._url.directory, directory), ""))

    def full_path(self, path: str) -> str:
        return join(str(self._url), path)

    def scan(self, directory: str) -> Listing:
        return self._list(directory, recursive=False)

    def walk(self, directories: Sequence[str], enough_files: int) -> Listing:
        """Arrow cannot pause a listing, so a directory that is entered is listed to the bottom."""
        found = Listing(directories=list(directories))
        while found.directories and len(found.files) < enough_files:
            some, found.directories = found.directories[:_REQUESTS_AT_ONCE], found.directories[_REQUESTS_AT_ONCE:]
            for tree in _concurrently(lambda directory: self._list(directory, recursive=True), some):
                found.files += tree.files
                found.failures += tree.failures
        return found

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(_RangeReader(self._url, path), _READ_AHEAD_BYTES)

    def stamp(self, path: str) -> Stamp:
        if isinstance(path, _Listed):
            return path.stamp
        with self._url.requesting():
            info = self._url.filesystem().get_file_info(self._url.key(path))
        if not info.is_file:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.full_path(path))
        return _stamp(info)

    def stamps(self, paths: Sequence[str]) -> list[Stamp | None]:
        unlisted = [path for path in paths if not isinstance(path, _Listed)]
        asked = dict(zip(unlisted, _concurrently(self._stamp_if_there, unlisted), strict=True))
        return [path.stamp if isinstance(path, _Listed) else asked[path] for path in paths]

    def read_small(self, paths: Sequence[str], largest: int) -> Iterator[Block]:
        stamps = [stamp or Stamp(NOT_READ, 0) for stamp in self.stamps(paths)]
        start = size = 0
        for end, stamp in enumerate(stamps, 1):
            size += stamp.size if 0 <= stamp.size <= largest else 0
            if size >= BLOCK_BYTES or end == len(paths):
                yield self._block(paths[start:end], stamps[start:end], largest)
                start, size = end, 0

    def _block(self, paths: Sequence[str], stamps: Sequence[Stamp], largest: int) -> Block:
        def fetch(row: int) -> bytes | None:
            if not 0 <= stamps[row].size <= largest:
                return None
            try:
                with _RangeReader(self._url, paths[row]) as file:
                    return file.readall() if file.size == stamps[row].size else None
            except OSError:
                return None

        buffer, starts = bytearray(), []
        for content in _concurrently(fetch, range(len(paths))):
            starts.append(NOT_READ if content is None else len(buffer))
            buffer += content or b""
        return Block(paths, buffer, starts, [stamp.size for stamp in stamps], [stamp.modified_ns for stamp in stamps])

    def _list(self, directory: str, recursive: bool) -> Listing:
        try:
            with self._url.requesting():
                selector = fs.FileSelector(self._url.key(directory), recursive=recursive)
                entries = self._url.filesystem().get_file_info(selector)
        except OSError as error:
            return Listing(failures=[(directory, reason(error))])
        found, root = Listing(), self._url.key().rstrip("/") + "/"
        directories = {info.path.rstrip("/") for info in entries if not info.is_file}
        for info in entries:
            path = info.path.removeprefix(root).rstrip("/")
            if info.is_file:
                if not info.size and info.path.removesuffix(_HADOOP_MARKER) in directories:
                    continue  # It only stands for the directory.
                listed = _Listed(path)
                listed.stamp = _stamp(info)
                found.files.append(listed)
            elif not recursive:
                found.directories.append(path)
        return found


class _RangeReader(io.RawIOBase):
    """Each read is one request."""

    def __init__(self, url: Url, path: str) -> None:
        self._url, self._position = url, 0
        with url.requesting():
            self._file = url.filesystem().open_input_file(url.key(path))
            self.size: int = self._file.size()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        content = self._read(min(len(view), 4 * BLOCK_BYTES))  # So that a large tensor is not in memory twice.
        view[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._read(self.size)

    def _read(self, most: int) -> bytes:
        if (count := min(most, self.size - self._position)) <= 0:
            return b""
        with self._url.requesting():
            content: bytes = self._file.read_at(count, self._position)
        self._position += len(content)
        return content


def _stamp(info: Any) -> Stamp:
    """In whole seconds: a listing has milliseconds where a HEAD has none."""
    return Stamp(info.size, (info.mtime_ns or 0) // 10**9 * 10**9)


def _concurrently(request: Callable[[Any], T], subjects: Sequence[Any]) -> list[T]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "dumpdb-request") as pool:
        return list(pool.map(request, subjects))
