"""What one `verify` or `submit` is to check, from its arguments and `opblame.toml`."""

import re
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from opblame.ci.config import Config, Entry, read_config
from opblame.ci.waivers import Waiver
from opblame.cli.arguments import CONFIG_NAME
from opblame.cli.option_flags import option_flags
from opblame.globs import matching
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options, make_options
from opblame.verifier.sources.formats import locate


@dataclass(frozen=True)
class Check:
    name: str
    """What waivers and baselines know the model by."""
    model: Path
    options: Options
    inputs: list[Path]
    converted: Path | None
    repro: Path | None
    engine: Path | None
    """The user's own."""
    save_engine: Path | None


@dataclass(frozen=True)
class Plan:
    checks: list[Check]
    waivers: list[Waiver]
    config: Path | None
    is_whole: bool
    """No model of the file is left out, so a waiver that matches nothing is unused."""


def config_path(args: Namespace) -> Path | None:
    return args.config or (None if args.model else Path(CONFIG_NAME))


def make_plan(args: Namespace) -> Plan:
    """A flag overrides a model's own key, which overrides the top of the file."""
    path = config_path(args)
    config = read_config(path) if path else Config()
    folder = path.parent if path else Path()
    entries: list[Entry | None] = [
        entry
        for entry in config.models
        if not args.model or _file_of(folder / entry.path).resolve() == _file_of(args.model).resolve()
    ]
    if not args.model:
        if not entries:
            raise InputError(f'{path} lists no models. Add the lines [[models]] and path = "model.onnx".')
        if args.inputs or args.converted or args.engine or args.name:
            raise InputError(
                f"--inputs, --converted, --engine and --name are for one MODEL. Name it, or put them in {path}."
            )
    if len(entries) > 1 and (args.save_engine or args.name):
        raise InputError(f"--save-engine and --name are for one model, but {path} gives {len(entries)}.")

    checks = []
    for number, entry in enumerate(entries or [None], 1):
        name = args.name or (entry.title if entry else args.model.name or _file_of(args.model).name)
        own_folder = f"{number}-{re.sub(r'[^A-Za-z0-9_.-]+', '_', name)[:100]}" if len(entries) > 1 else ""
        checks.append(
            Check(
                name=name,
                model=_file_of(folder / entry.path if entry else args.model),
                options=make_options(**config.options() | (entry.options() if entry else {}) | option_flags(args)),
                inputs=_inputs(args.inputs, Path()) or _inputs(map(Path, entry.inputs if entry else []), folder),
                converted=args.converted or (folder / entry.converted if entry and entry.converted else None),
                repro=args.repro and args.repro / own_folder,
                engine=args.engine or (folder / entry.engine if entry and entry.engine else None),
                save_engine=args.save_engine,
            )
        )
    return Plan(checks, config.waivers, config=path, is_whole=len(entries) == len(config.models))


def _file_of(model: Path) -> Path:
    with suppress(InputError, OSError):  # Its own check will say what is wrong, and the other models still get theirs.
        return locate(model)
    return model


def _inputs(patterns: Iterable[Path], folder: Path) -> list[Path]:
    return [path for pattern in patterns for path in matching(pattern, folder)]
