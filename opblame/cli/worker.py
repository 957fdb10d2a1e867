"""`opblame worker`: one more worker for a service."""

from argparse import Namespace

from opblame.cli.arguments import Commands, add_data_argument


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("worker", help="run one more worker, here or on another machine")
    add_data_argument(parser)
    parser.set_defaults(run=_worker)


def _worker(args: Namespace) -> int:
    from opblame.store.settings import read_settings
    from opblame.workers.worker import run_worker

    run_worker(read_settings(args.data))
    return 0
