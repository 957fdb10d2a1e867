"""The commands that run or talk to the service."""

from argparse import ArgumentParser, _SubParsersAction


def add_service_commands(commands: "_SubParsersAction[ArgumentParser]") -> None:
    pass
