"""`opblame doctor`: which targets this machine can run, and why not the others."""

from argparse import Namespace

from opblame.cli.arguments import Commands


def add_command(commands: Commands) -> None:
    commands.add_parser("doctor", help="list the targets that this machine can run").set_defaults(run=_doctor)


def _doctor(_: Namespace) -> int:
    from opblame.verifier.execution.targets import survey

    states = survey()
    width = max(len(state.name) for state in states)
    for state in states:
        versions = ", ".join(f"{name} {version}" for name, version in state.versions.items())
        print(f"{state.name:{width}}  {'no ' if state.problem else 'yes'}  {state.problem or versions}")
    return 0
