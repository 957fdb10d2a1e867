"""Runs a command, and leaves none of its descendants alive once it ends or stdin closes.

The worker holds the other end of stdin, so the job ends with the worker however that dies.
"""

import ctypes
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from threading import Thread

import psutil

PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans come here, not to init.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # Short of memory, the kernel spares the worker.
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def kill_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        kill_descendants()

    Thread(target=kill_at_end_of_input, daemon=True).start()
    status = child.wait()
    with suppress(ChildProcessError):
        while True:
            kill_descendants()
            os.wait()
    return 128 - status if status < 0 else status


def kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
