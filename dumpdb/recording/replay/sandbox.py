"""Keeps the program's own code from having effects outside the process while it is replayed.

`muted` makes the usual writes succeed without effect, so that a `forward` that logs to a file can still be replayed.
`confine_process` is for a forked process on Linux, and blocks whatever gets past that. `protect_files` does both for
the files alone, in a program that `dumpdb replay` has started.
"""

import builtins
import ctypes
import io
import mmap
import os
import shutil
import stat
import struct
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from dumpdb.recording.hooks.patching import Patches

SCRATCH_VARIABLE = "DUMPDB_SCRATCH"
_FILE_CHANGES = ("mkdir", "remove", "rename", "replace", "rmdir", "symlink", "unlink")
_REFUSED_EVENTS = frozenset(
    {"os.exec", "os.fork", "os.kill", "os.killpg", "os.posix_spawn", "os.system", "os.truncate", "subprocess.Popen"}
    | {"socket.connect", "socket.sendmsg", "socket.sendto", "sqlite3.connect"}
)
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000  # Flags of Linux's mmap.
_MOST_COPIED_BYTES = 256_000_000
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# Landlock lets a process give up rights to files. Its system calls have these numbers on every processor.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
# Arguments of those calls and of prctl, and Landlock's bits for rights.
_GET_VERSION = 1
_RULE_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE = 1 << 1
_MAKE_AND_REMOVE = 0b111011111 << 4  # All but sockets, by which a loader's workers hand over their batches.
_TRUNCATE = 1 << 14
_VERSION_WITH_TRUNCATE = 3


@contextmanager
def muted(writable: Path, all_threads: bool) -> Iterator[None]:
    """Within the block, discards Python's printed output, warnings, and changes to files outside `writable`.

    Output and files are affected only in the calling thread, unless `all_threads` is set.
    """
    thread = threading.get_ident()

    def applies() -> bool:
        return all_threads or threading.get_ident() == thread

    with Patches() as patches, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _discard_file_changes(patches, [writable], applies)
        for name in ("stdout", "stderr"):
            patches.set(sys, name, _MutedStream(getattr(sys, name), applies))
        yield


def protect_files(directory: Path) -> None:
    """For the rest of this process, discards its changes to files outside `directory`, also to those that are open.

    Temporary files go to the directory that SCRATCH_VARIABLE names, and devices stay writable.
    """
    scratch = os.environ["TMPDIR"] = tempfile.tempdir = os.environ[SCRATCH_VARIABLE]
    os.environ.setdefault("TRITON_CACHE_DIR", scratch)
    writable = [directory, Path(scratch), Path("/dev")]
    _discard_file_changes(Patches(), writable, lambda: True)
    if sys.platform == "linux":
        _detach_open_files(writable, scratch)
        _detach_mapped_files(writable)
        _forbid_native_writes(writable)


def _discard_file_changes(patches: Patches, writable: Sequence[Path], applies: Callable[[], bool]) -> None:
    """Makes Python's functions that change files succeed without effect, outside the `writable` directories."""

    def is_protected(file: Any) -> bool:
        return applies() and all(_is_outside(file, directory) for directory in writable)

    def redirected(original: Callable[..., Any]) -> Callable[..., Any]:
        def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if set(mode) & set("wax+") and is_protected(file):
                file, mode = os.devnull, mode.replace("x", "w")
            return original(file, mode, *args, **kwargs)

        return open_file

    def skipped_outside(original: Callable[..., Any]) -> Callable[..., Any]:
        def change(path: Any, *args: Any, **kwargs: Any) -> None:
            targets = [path, *(target for target in args[:1] if isinstance(target, str | bytes | os.PathLike))]
            if not any(map(is_protected, targets)):
                original(path, *args, **kwargs)

        return change

    for module in (builtins, io):
        patches.replace(module, "open", redirected(module.open))
    for name in _FILE_CHANGES:
        patches.replace(os, name, skipped_outside(getattr(os, name)))


def _detach_open_files(writable: Sequence[Path], scratch: str) -> None:
    """Cuts this process off from the files that it has open for writing, such as a log. Stdout and stderr stay.

    One that may be read too is replaced by a copy in `scratch`, or opened read-only if it is large.
    """
    import fcntl

    for descriptor in [int(name) for name in os.listdir("/proc/self/fd") if int(name) > 2]:
        with suppress(OSError):  # The descriptor of the listing itself is closed by now.
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            is_output = any(os.path.samestat(status, os.fstat(standard)) for standard in (1, 2))
            is_kept_file = stat.S_ISREG(status.st_mode) and status.st_nlink and _is_protected(path, writable)
            if is_output or not is_kept_file or flags & os.O_ACCMODE == os.O_RDONLY:
                continue
            if flags & os.O_ACCMODE == os.O_WRONLY:
                own = os.open(os.devnull, os.O_WRONLY)
            elif status.st_size <= _MOST_COPIED_BYTES:
                own = os.open(shutil.copyfile(path, f"{scratch}/file-{descriptor}"), flags & (os.O_RDWR | os.O_APPEND))
            else:
                own = os.open(path, os.O_RDONLY)
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor)
            os.close(own)


def _detach_mapped_files(writable: Sequence[Path]) -> None:
    """Maps each file that is mapped for writing again, copy-on-write, so that a write no longer reaches it."""
    libc = ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, offset, *_, path = line.split(maxsplit=5)
        if permissions == b"rw-s" and os.path.isfile(path) and _is_protected(path, writable):
            start, end = (int(address, 16) for address in span.split(b"-"))
            region = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            rights, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
            with open(path, "rb") as file:
                libc.mmap(*region, rights, flags, file.fileno(), ctypes.c_long(int(offset, 16)))


def _is_protected(real_path: str | bytes, writable: Sequence[Path]) -> bool:
    return all(_is_outside(real_path, os.path.realpath(directory)) for directory in writable)


class _MutedStream:
    """Replaces stdout or stderr, and drops what is written while `is_muted` returns True."""

    def __init__(self, stream: TextIO, is_muted: Callable[[], bool]) -> None:
        self._stream = stream
        self._is_muted = is_muted

    def write(self, text: str) -> int:
        return len(text) if self._is_muted() else self._stream.write(text)

    def flush(self) -> None:
        if not self._is_muted():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def confine_process(writable: Path, keep_descriptor: int) -> None:
    """Cuts this process off from all that it shares with its parent, and forbids writes outside `writable`."""
    import resource  # Windows has no such module, and needs the rest of this file.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, the system ends this process first.
    _detach_descriptors(keep_descriptor)
    _protect_shared_memory()
    _forbid_native_writes([writable])

    def refuse(event: str, args: tuple[Any, ...]) -> None:
        is_write = event == "open" and args[2] & _WRITE_FLAGS and _is_outside(args[0], writable)
        if is_write or event in _REFUSED_EVENTS:
            raise PermissionError(f"A replay must not act outside its process ({event})")

    sys.addaudithook(refuse)


def _is_outside(file: Any, directory: Path | str) -> bool:
    if isinstance(file, int) or os.fsdecode(file) == os.devnull:
        return False
    return not Path(os.path.abspath(os.fsdecode(file))).is_relative_to(directory)


def _detach_descriptors(keep: int) -> None:
    """Points every open file, pipe and socket except `keep` at /dev/null. A read-only file is reopened instead."""
    import fcntl

    descriptors = [int(name) for name in os.listdir("/proc/self/fd") if int(name) != keep]
    for descriptor in descriptors:
        with suppress(OSError):  # The descriptor of the listing itself is closed by now.
            is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
            is_only_read = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            path = f"/proc/self/fd/{descriptor}"
            if is_file and is_only_read and os.access(path, os.R_OK):
                own = os.open(path, os.O_RDONLY)  # The parent's position in the file must not move.
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            else:
                own = os.open(os.devnull, os.O_RDWR)
            os.dup2(own, descriptor)
            os.close(own)


def _protect_shared_memory() -> None:
    """Makes memory that is shared with the parent or a file read-only. A write to it then ends this process.

    A semaphore is replaced by a private copy, since harmless code takes such locks, as each progress bar of tqdm does.
    """
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions = line.split()[:2]
        if permissions == b"rw-s":
            start, end = (int(address, 16) for address in span.split(b"-"))
            region = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            libc.mprotect(*region, mmap.PROT_READ)
            if b"/dev/shm/sem." in line:
                content = ctypes.string_at(start, end - start)
                flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
                if libc.mmap(*region, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0)) == start:
                    ctypes.memmove(start, content, len(content))


def _forbid_native_writes(writable: Sequence[Path]) -> None:
    """Uses Landlock to stop compiled code, which Python cannot audit, from writing outside `writable`.

    It does nothing on kernels before 5.13, which lack Landlock.
    """
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, 0, _GET_VERSION)
    if version < 1:
        return
    rights = _WRITE_FILE | _MAKE_AND_REMOVE | (_TRUNCATE if version >= _VERSION_WITH_TRUNCATE else 0)
    with ExitStack() as stack:
        ruleset = libc.syscall(_CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0)
        stack.callback(os.close, ruleset)
        for path, allowed in (
            *((directory, rights) for directory in writable),
            (Path(os.devnull), rights & ~_MAKE_AND_REMOVE),
        ):
            descriptor = os.open(path, os.O_PATH)
            stack.callback(os.close, descriptor)
            libc.syscall(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", allowed, descriptor), 0)
        libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        libc.syscall(_RESTRICT_SELF, ruleset, 0)
