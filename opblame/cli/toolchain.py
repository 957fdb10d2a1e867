"""`opblame toolchain`: the Python environments and installs that hold other converters, and other versions of them."""

import os
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from opblame.cli.arguments import Commands
from opblame.converters.specs import INSTALLS
from opblame.verifier.schema.errors import InputError

FRAMEWORKS = {"torch": "PyTorch models", "paddle2onnx": "Paddle models"}


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("toolchain", help="manage the Python environments of other converters and versions")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    add = actions.add_parser(
        "add",
        help="make an environment, or register an interpreter or an install",
        usage="\n       ".join(
            ["%(prog)s NAME [--python PATH] [REQUIREMENT ...]", *(f"%(prog)s NAME --{name} DIR" for name in INSTALLS)]
        ),
        description="Make a virtual environment with these requirements, for use as --target onnxruntime@NAME.",
        epilog="Example: opblame toolchain add old onnxruntime==1.22.0",
    )
    add.add_argument("name", metavar="NAME")
    add.add_argument(
        "--python", metavar="PATH", help="the interpreter to make it from or, with no requirement, to register as it is"
    )
    for name, install in INSTALLS.items():
        add.add_argument(
            f"--{name}", dest=name, metavar="DIR", help=f"register the install with DIR/bin/{install.program}"
        )
    add.add_argument("rest", nargs=REMAINDER, metavar="REQUIREMENT", help="as pip install takes them, -r FILE included")
    add.set_defaults(run=_add)
    actions.add_parser("list", help="show each toolchain and what it is good for").set_defaults(run=_list)
    remove = actions.add_parser("remove", help="delete an environment, or forget an interpreter or an install")
    remove.add_argument("name", metavar="NAME")
    remove.set_defaults(run=_remove)


def _add(args: Namespace) -> int:
    from opblame.converters.toolchains import making

    after_name = ArgumentParser(prog="opblame toolchain add NAME", allow_abbrev=False)
    after_name.add_argument("--python", default=args.python)
    for name in INSTALLS:
        after_name.add_argument(f"--{name}", dest=name, default=getattr(args, name))
    flags, requirements = after_name.parse_known_args(args.rest)
    python = flags.python
    for name, install in INSTALLS.items():
        if (home := getattr(flags, name)) is not None:
            if python or requirements:
                raise InputError(f"--{name} takes no --python and no requirement. Give those a toolchain of their own.")
            return _list(args, making.add_install(args.name, install, Path(home).expanduser()).name)
    if not python and len(requirements) == 1 and _is_program(requirements[0]):
        python = requirements.pop()
    if not python and not requirements:
        raise InputError("Give requirements to install, such as onnxruntime==1.22.0, or --python PATH.")
    if python and os.sep in python:
        path = Path(python).expanduser().absolute()
        python = str(path / "bin" / "python" if path.is_dir() else path)
    return _list(args, making.add(args.name, requirements, python).name)


def _is_program(text: str) -> bool:
    return os.sep in text and Path(text).name.startswith("python") and os.access(text, os.X_OK) and Path(text).is_file()


def _list(_: Namespace, only: str = "") -> int:
    from opblame.converters import specs, toolchains
    from opblame.verifier.schema.escaping import for_terminal

    known, targets = toolchains.toolchains(), specs.available()
    for name in [only] if only else known:
        toolchain = known[name]
        sources = [kind for module, kind in FRAMEWORKS.items() if toolchain.has(module)]
        lines = {
            "python": "" if toolchain.programs else _place(toolchain.python),
            "program": ", ".join(map(_place, toolchain.programs.values())),
            "made with": " ".join(toolchain.requirements),
            "targets": ", ".join(target for target in targets if target.endswith(f"@{name}")) or "none",
            "exports": ", ".join(sources),
        }
        print(name, *(for_terminal(f"  {label}: {text}") for label, text in lines.items() if text), sep="\n")
    if not known:
        print(
            for_terminal(
                f"No toolchains in {toolchains.home()}. To make one: opblame toolchain add NAME REQUIREMENT..."
            )
        )
    return 0


def _place(path: Path) -> str:
    return f"{path}{'' if path.exists() else ' (gone)'}"


def _remove(args: Namespace) -> int:
    from opblame.converters.toolchains import making

    making.remove(args.name)
    return 0
