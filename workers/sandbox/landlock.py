"""Confines itself with Landlock and seccomp, then becomes the command that it was given."""

import ctypes
import errno
import os
import socket
from argparse import ArgumentParser
from pathlib import Path

import pyseccomp
from py_landlock import AccessFs, Landlock, get_abi_version

LEAST_ABI = 3
"""Linux 6.2. Before it, Landlock let any file be truncated."""

READ = AccessFs.EXECUTE | AccessFs.READ_FILE | AccessFs.READ_DIR
DEVICE = AccessFs.READ_FILE | AccessFs.READ_DIR | AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.IOCTL_DEV
WRITE = ~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK | AccessFs.IOCTL_DEV)

REFUSED = (
    *("connect", "io_uring_setup"),  # io_uring opens sockets with no system call for the filter to see.
    *("shmget", "shmat", "shmctl", "msgget", "msgsnd", "msgrcv", "msgctl", "semget", "semop", "semtimedop", "semctl"),
    *("mq_open", "mq_unlink", "add_key", "keyctl", "request_key"),
    *("bpf", "perf_event_open", "userfaultfd", "unshare", "setns"),
)
IGNORED = (
    *("chmod", "fchmod", "fchmodat", "chown", "fchown", "lchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat"),
    *("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr"),
)
"""Landlock does not guard a file's mode, owner or times. These report success, so that copying a file still works."""
NEWER = (452, 463, 466, 469)
"""fchmodat2, setxattrat, removexattrat and file_setattr, by the numbers that they have on every architecture."""
SOCKET_TYPE_MASK = 0xF
CAPABILITY_VERSION_3 = 0x20080522


def restrict_files(rules: dict[AccessFs, list[Path]]) -> None:
    if get_abi_version() < LEAST_ABI:
        raise SystemExit("Landlock is too old; it needs Linux 6.2 or later.")
    landlock = Landlock(strict=False)
    for access, paths in rules.items():
        for path in filter(Path.exists, paths):
            on_file = (DEVICE | AccessFs.EXECUTE) & ~AccessFs.READ_DIR
            landlock.add_path_rule(path, access=access if path.is_dir() else access & on_file)
    landlock.apply()


def restrict_calls() -> None:
    """CUDA needs to make a Unix socket. One that can neither connect nor send datagrams reaches nothing."""
    calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    refuse = pyseccomp.ERRNO(errno.EPERM)
    for name in REFUSED:
        calls.add_rule(refuse, name)
    for name in IGNORED:
        calls.add_rule(pyseccomp.ERRNO(0), name)
    for number in NEWER:
        calls.add_rule(pyseccomp.ERRNO(errno.ENOSYS), number)
    for name in ("socket", "socketpair"):
        calls.add_rule(refuse, name, pyseccomp.Arg(0, pyseccomp.NE, socket.AF_UNIX))
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            calls.add_rule(refuse, name, pyseccomp.Arg(1, pyseccomp.MASKED_EQ, SOCKET_TYPE_MASK, kind))
    calls.add_rule(refuse, "prlimit64", pyseccomp.Arg(0, pyseccomp.NE, 0))
    calls.load()


def drop_capabilities() -> None:
    """Root's, if this is root. Landlock has set no_new_privs, so exec does not bring them back."""
    header, none = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    if ctypes.CDLL(None, use_errno=True).capset(header, none):
        raise OSError(ctypes.get_errno(), "capset failed")


def main() -> None:
    parser = ArgumentParser()
    for flag in ("--read", "--write", "--device"):
        parser.add_argument(flag, action="append", type=Path, default=[])
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    restrict_files({READ: args.read, WRITE: args.write, DEVICE: args.device})
    restrict_calls()
    drop_capabilities()
    os.execvp(args.command[0], args.command)


if __name__ == "__main__":
    main()
