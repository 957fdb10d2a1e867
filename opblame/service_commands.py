"""The commands that run or talk to the service. Each imports what it needs when it runs."""

import os
from argparse import ArgumentParser, Namespace, _SubParsersAction
from pathlib import Path

from opblame.arguments import add_verification_arguments

DEFAULT_PORT = 8000


def add_service_commands(commands: "_SubParsersAction[ArgumentParser]") -> None:
    submit = commands.add_parser("submit", help="verify models on a server, with the token in OPBLAME_TOKEN")
    add_verification_arguments(submit)
    submit.add_argument(
        "--server",
        metavar="URL",
        default=os.environ.get("OPBLAME_SERVER") or f"http://127.0.0.1:{DEFAULT_PORT}",
        help="default: OPBLAME_SERVER, or that of `opblame serve` on this machine",
    )
    submit.add_argument("--project", metavar="NAME", help="for the admin token; any other has its own")
    submit.add_argument("-v", "--verbose", action="store_true", help="show each request")
    origin = submit.add_argument_group("origin", "Each defaults to what GitHub Actions or GitLab CI says.")
    origin.add_argument("--repository", metavar="OWNER/NAME")
    origin.add_argument("--commit", metavar="SHA")
    origin.add_argument("--branch", metavar="NAME")
    origin.add_argument("--pull-request", type=int, metavar="NUMBER")
    origin.add_argument("--default-branch", metavar="NAME", help="the model's last run there is the baseline")
    submit.set_defaults(run=_submit)

    serve = commands.add_parser("serve", help="run the API, the dashboard and a worker")
    serve.add_argument("--host", default="127.0.0.1", metavar="H", help="default: %(default)s")
    serve.add_argument("--port", default=DEFAULT_PORT, type=int, metavar="P", help="default: %(default)s")
    serve.add_argument("--no-worker", action="store_true", help="leave all runs to `opblame worker`")
    serve.set_defaults(run=_serve)

    worker = commands.add_parser("worker", help="run one more worker, here or on another machine")
    worker.set_defaults(run=_worker)
    for parser in (serve, worker):
        parser.add_argument("--data", type=Path, metavar="DIR", help="default: OPBLAME_DATA, or ./opblame-data")


def _submit(args: Namespace) -> int:
    from opblame.submit import submit

    return submit(args)


def _serve(args: Namespace) -> int:
    from opblame.service.serve import serve
    from opblame.store.settings import read_settings

    return serve(read_settings(args.data), args.host, args.port, with_worker=not args.no_worker)


def _worker(args: Namespace) -> int:
    from opblame.store.settings import read_settings
    from opblame.workers.worker import run_worker

    run_worker(read_settings(args.data))
    return 0
