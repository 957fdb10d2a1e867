"""The worker that `opblame serve` starts beside itself: `python -m opblame.workers.embedded DATA ADDRESS`."""

import sys
from ipaddress import ip_address
from pathlib import Path

from opblame.store.settings import read_settings
from opblame.verifier.schema.errors import InputError
from opblame.workers.worker import run_worker

if __name__ == "__main__":
    try:
        run_worker(read_settings(Path(sys.argv[1])), lifeline=True, on_loopback=ip_address(sys.argv[2]).is_loopback)
    except InputError as error:
        print(f"opblame: {error}", file=sys.stderr)
        sys.exit(2)
