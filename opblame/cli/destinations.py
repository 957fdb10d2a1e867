"""The files that a command is to write. An earlier run's are removed first, so that none can pass for this run's."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from opblame.cli.arguments import CONFIG_NAME
from opblame.cli.plan import Check, Plan, config_path, make_plan
from opblame.verifier.schema.errors import InputError
from opblame.verifier.sources.formats import external_files

REPORTS = ("json", "junit", "markdown", "html")
FLAGS = (*REPORTS, "save_engine")
REPORT_START = re.compile(rb'\{\s*"format": 1,|[<#].*opblame', re.DOTALL)


def prepare(args: Namespace) -> Plan:
    """Make the plan of `verify` or `submit`. However that ends, no earlier report is left."""
    destinations = {f"--{flag.replace('_', '-')}": path for flag in FLAGS if (path := getattr(args, flag))}
    baseline = getattr(args, "baseline", None)  # It may also be the --json, and then stays until it is replaced.
    # An engine took long to build and may be in use, so it too is only ever replaced by one that has passed.
    kept = [baseline, args.save_engine]
    read = [config_path(args), args.model, args.converted, args.engine, *args.inputs]
    try:
        plan = make_plan(args)
    except Exception:
        _discard_all(_not_named_in(config_path(args), destinations.values()), but=[*read, *kept])
        raise
    read += [path for check in plan.checks for path in _read_by(check, destinations.values())]
    _discard_all(destinations.values(), but=[*read, *kept])
    _check(destinations, read)
    _check({flag: path for flag, path in destinations.items() if flag != "--json"}, [baseline])
    return plan


def _read_by(check: Check, destinations: Iterable[Path]) -> list[Path | None]:
    """A model is opened for the names of its weights only if a destination exists and could be one."""
    paths = [check.model, check.converted, check.engine, *check.inputs]
    existing = [path.resolve() for path in destinations if path.is_file()]
    for model in filter(None, (check.model, check.converted)):
        if any(path.is_relative_to(model.parent.resolve()) and not _is_report(path) for path in existing):
            with suppress(InputError, OSError):
                paths += external_files(model)
    folders = [path.resolve() for path in check.inputs if path.is_dir()]
    return paths + [path for path in existing if any(map(path.is_relative_to, folders)) and not _is_report(path)]


def discard_named(words: list[str]) -> None:
    """For a command line that can't be parsed. A file that it also names in another role is spared."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in (*REPORTS, "config"):
        parser.add_argument(f"--{flag}", type=Path, nargs="?")
    named, rest = parser.parse_known_args(words)
    others = [Path(word.partition("=")[2] if word.startswith("--") else word) for word in rest]
    paths = [path for flag in REPORTS if (path := getattr(named, flag))]
    with suppress(OSError):
        ours = [path for path in paths if path.is_file() and _is_report(path)]
        _discard_all(_not_named_in(named.config or Path(CONFIG_NAME), ours), but=[*others, named.config])


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(REPORT_START.match(file.read(1024)))


def discard(path: Path) -> None:
    """Remove a plain file. A link, such as /dev/stdout, and a file that is mounted into a container are emptied."""
    if not path.is_file():
        return
    if not path.is_symlink():
        with suppress(OSError):
            path.unlink()
            return
    path.write_bytes(b"")


def _discard_all(paths: Iterable[Path], but: list[Path | None]) -> None:
    kept = _resolved(but)
    for path in paths:
        if path.resolve() not in kept:
            discard(path)


def _not_named_in(config: Path | None, paths: Iterable[Path]) -> list[Path]:
    """A configuration that can't be read may still list one of them as a model or as inputs."""
    text = config.read_bytes().decode(errors="replace") if config and config.is_file() else ""
    return [path for path in paths if path.name not in text]


def _check(destinations: dict[str, Path], read: list[Path | None]) -> None:
    """Refuse, before any work, an output that can't be written or would destroy something."""
    taken = _resolved(read)
    for flag, path in destinations.items():
        if path.is_dir():
            raise InputError(f"{flag} {path} is a folder. Name a file.")
        if path.resolve() in taken:
            raise InputError(f"{flag} {path} would overwrite another file of this command. Choose another name.")
        taken.add(path.resolve())
        path.parent.mkdir(parents=True, exist_ok=True)


def _resolved(paths: list[Path | None]) -> set[Path]:
    return {path.resolve() for path in paths if path}
