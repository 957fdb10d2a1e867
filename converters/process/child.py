"""The program of every child process: `python -P child.py MODULE FOLDER`.

It answers one JSON line on stdout for each on stdin. It is launched by path, so opblame need not be installed in
the interpreter that runs it.
"""

import ctypes
import gc
import importlib
import json
import os
import queue
import resource
import sys
import threading
import traceback
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opblame.converters.process.messages import Answered, Request, Unavailable

IDLE_SECONDS = 0.1


def mount_package() -> None:
    for name, folders in (("opblame", []), ("opblame.converters", [str(Path(__file__).parents[1])])):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = folders


def listen(requests: "queue.SimpleQueue[Request]") -> None:
    """Read in a thread, so that the child ends with its parent even in the middle of a long call."""
    for line in sys.stdin:
        requests.put(json.loads(line))
    os._exit(0)


def next_of(requests: "queue.SimpleQueue[Request]") -> "Request":
    """glibc keeps freed memory for the process. That serves its next call, but counts against every other child."""
    try:
        return requests.get(timeout=IDLE_SECONDS)
    except queue.Empty:
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        return requests.get()


def open_host(module_name: str, folder: Path) -> object:
    from opblame.converters.process.host import Host, PluginHost

    module: Any = importlib.import_module(module_name)
    if not module_name.startswith("opblame.converters."):
        return PluginHost(module, folder)
    return module.Host(folder) if hasattr(module, "Host") else Host(module, folder)


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints is a log line, never a reply.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.set_threshold(50_000, 20, 100)  # What it imports lasts, and the default would scan that many times.
    mount_package()
    from opblame.converters.backend import UnavailableError

    requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
    threading.Thread(target=listen, args=(requests,), daemon=True).start()
    failure = None
    try:  # It may have been started ahead of its first request, which then gets any error.
        importlib.import_module(sys.argv[1])
    except Exception as error:
        failure = error
    host = None
    reply: Answered | Unavailable
    while True:
        request = next_of(requests)
        if request["command"] == "forget":
            host = None
            continue
        try:
            if failure:
                raise failure
            host = host or open_host(sys.argv[1], Path(sys.argv[2]))
            reply = {"result": getattr(host, request["command"])(**request["arguments"])}
        except UnavailableError as error:
            reply = {"unavailable": str(error)}
        except Exception as error:
            traceback.print_exc()
            reply = {"unavailable": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
