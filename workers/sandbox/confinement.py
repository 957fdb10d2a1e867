"""Wraps a command so that it has no network, and no files but the installed libraries and those named."""

import os
import shutil
import site
import stat
import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from opblame.converters import specs, toolchains
from opblame.converters.torch_trt import custom
from opblame.workers.sandbox import gpus

Kind = Literal["bubblewrap", "landlock", "none"]
KINDS: tuple[Kind, ...] = ("bubblewrap", "landlock")
"""In the order in which they are tried."""

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", "/sys/devices/system")
GPU_FILES = ("/sys",)
DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
PACKAGES = ("opblame", "opblame.converters", "opblame.verifier", "opblame.workers")
SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "OPBLAME_TENSORRT_PLUGINS")
PASSED_ON = ("OMP_NUM_THREADS", "OPBLAME_MAX_NODES", "OPBLAME_MAX_TENSOR_BYTES", "OPBLAME_MAX_LOOP_SECONDS")
NOBODY = "65534"


class Sandbox(BaseModel):
    kind: Kind
    libraries: list[Path]
    gpu: str | None = None
    """The devices that CUDA is shown. A worker has one."""
    bwrap: str = "bwrap"

    def wrap(
        self, command: list[str], read: Sequence[Path], write: Sequence[Path], nested: bool = False, tied: bool = True
    ) -> list[str]:
        """`nested` is for use from inside a sandbox, to confine a child further.

        A `tied` command dies with the thread that started it.
        """
        readable = [*self.libraries, *map(Path, GPU_FILES if self.gpu else ()), *read]
        devices = gpus.device_files() if self.gpu else []
        if self.kind == "bubblewrap":
            flags = self._bubblewrap(readable, write, devices, nested)
            return [*flags, *(["--die-with-parent"] if tied and not nested else []), "--", *command]
        if self.kind == "landlock":
            # CUDA names its threads through /proc. Landlock still keeps other processes' memory and files closed.
            devices += [*map(Path, DEVICES), *([Path("/proc")] if self.gpu and _kernel_settings_are_closed() else [])]
            rules = {"--read": [*readable, Path("/proc")], "--write": write, "--device": devices}
            flags = [f"{flag}={path}" for flag, paths in rules.items() for path in paths]
            return [*script("sandbox.landlock"), *flags, "--", *command]
        return command

    def environment(self, temporary: Path) -> dict[str, str]:
        """All that a sandboxed command is told. The worker's own holds the passwords of the database and the files."""
        return {
            "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin:/sbin",
            "HOME": str(temporary),
            "TMPDIR": str(temporary),
            "USER": "opblame",
            "LANG": "C.UTF-8",
            "PYTHONUSERBASE": site.getuserbase(),
            "ORT_DISABLE_TELEMETRY": "1",
            toolchains.VARIABLE: str(toolchains.home()),
            custom.VARIABLE: os.pathsep.join(custom.converters()),
            **specs.install_variables(),
            "CUDA_VISIBLE_DEVICES": self.gpu or "",
            **{name: os.environ[name] for name in PASSED_ON if name in os.environ},
            **{name: os.pathsep.join(map(str, split(os.environ[name]))) for name in SEARCH_PATHS if name in os.environ},
        }

    def _bubblewrap(self, read: list[Path], write: Sequence[Path], devices: list[Path], nested: bool) -> list[str]:
        flags = [self.bwrap, "--unshare-user", "--uid", NOBODY, "--gid", NOBODY, "--cap-drop", "ALL"]
        if nested and self.gpu:
            # CUDA starts only if it can write /proc/self/task/TID/comm, so it keeps the outer numbers and may write
            # processes' folders. It can then signal its own job, which is all that the outer namespace holds.
            flags += ["--unshare-ipc", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try"]
            flags += ["--bind", "/proc", "/proc"]
            read = [*read, *_kernel_settings()]
        elif nested:
            # The kernel refuses a new /proc here. The outer one serves, as another user namespace's processes are
            # closed. Nor may the child die with its parent: to the kernel that is the thread that started it.
            flags += ["--unshare-all", "--ro-bind", "/proc", "/proc"]
        else:
            flags += ["--unshare-all", "--proc", "/proc"]
        flags += ["--dev", "/dev", "--bind", str(write[0]), "/dev/shm"]
        flags += ["--dev-bind", "/dev/null", "/dev/tty"]  # Through the user's terminal, it could type commands.
        for flag, paths in (("--ro-bind-try", read), ("--bind", write), ("--dev-bind", devices)):
            for path in paths:
                flags += [flag, str(path), str(path)]
        return [*flags, "--remount-ro", "/dev", "--remount-ro", "/"]


def _kernel_settings_are_closed() -> bool:
    """To root too in a container, which has them mounted read-only."""
    return bool(os.geteuid() or os.statvfs("/proc/sys").f_flag & os.ST_RDONLY)


def _kernel_settings() -> list[Path]:
    """What a process of root's could change in /proc, apart from the folders of processes."""
    entries = [path for path in sorted(Path("/proc").iterdir()) if not path.name.isdigit() and not path.is_symlink()]
    return [path for path in entries if path.is_dir() or path.stat().st_mode & stat.S_IWUSR]


def make_sandbox(kind: Kind, extra: str = "", gpu: str | None = None) -> Sandbox:
    bwrap = Path(shutil.which("bwrap") or "bwrap")
    paths = {
        *map(Path, [*SYSTEM, sys.prefix, sys.base_prefix, site.getusersitepackages()]),
        *(Path(str(files(package))) for package in PACKAGES),  # An editable install lies outside the prefix.
        *(path for name in SEARCH_PATHS for path in split(os.environ.get(name, ""))),
        *split(extra),
        *custom.files(),
        *(path for program, spec in specs.programs().items() for path in _install_files(program, spec.module)),
        *([bwrap] if bwrap.is_absolute() else []),
    }
    others = toolchains.toolchains().values()
    for toolchain in others:
        paths |= {toolchains.home(), *map(Path, [*toolchain.prefixes, *toolchain.import_path])}
    # A virtual environment may reach its interpreter through a linked folder, so both spellings are needed.
    for interpreter in [Path(sys.executable), *(toolchain.python for toolchain in others)]:
        while interpreter.is_symlink():
            interpreter = Path(os.path.normpath(interpreter.parent / interpreter.readlink()))
            paths.add(interpreter.parent)
    paths |= {path.resolve() for path in paths}
    outermost = [path for path in sorted(paths) if path.exists() and paths.isdisjoint(path.parents)]
    return Sandbox(kind=kind, libraries=outermost, gpu=gpu, bwrap=str(bwrap))


@cache
def _install_files(program: Path, backend: str) -> list[Path]:
    """It and the tools that it calls, with their libraries. Not the folder above, which may be somebody's home."""
    programs = [program, *import_module(backend).tools(program)]
    programs += [each.resolve() for each in programs]
    folders = [each.parent for each in programs if each.parent.name == "bin"]
    return [*programs, *folders, *(folder.with_name(name) for folder in folders for name in ("lib", "lib64"))]


def script(name: str) -> list[str]:
    """The command that runs a module of `workers`. -P keeps the current folder off the import path."""
    return [sys.executable, "-P", "-m", f"opblame.workers.{name}"]


def split(paths: str) -> list[Path]:
    return [Path(path).resolve() for path in paths.split(os.pathsep) if path]
