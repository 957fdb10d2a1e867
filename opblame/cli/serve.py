"""`opblame serve`: the API, the dashboard and a worker."""

from argparse import Namespace

from opblame.cli.arguments import DEFAULT_PORT, Commands, add_data_argument


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("serve", help="run the API, the dashboard and a worker")
    parser.add_argument("--host", default="127.0.0.1", metavar="H", help="default: %(default)s")
    parser.add_argument("--port", default=DEFAULT_PORT, type=int, metavar="P", help="default: %(default)s")
    parser.add_argument("--no-worker", action="store_true", help="leave all runs to `opblame worker`")
    add_data_argument(parser)
    parser.set_defaults(run=_serve)


def _serve(args: Namespace) -> int:
    from opblame.service.serve import serve
    from opblame.store.settings import read_settings

    return serve(read_settings(args.data), args.host, args.port, with_worker=not args.no_worker)
