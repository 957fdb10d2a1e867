"""For `test_options.py`: uses every interface with FOLDER/edited.py in place of `options.py`, and prints all."""

import importlib.util
import io
import json
import os
import runpy
import sys
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path

GENERATOR = str(Path(__file__).parents[2] / ".ci/option_arguments.py")


def printed(action):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        action()
    return output.getvalue()


def observe():
    from opblame import InputError, api
    from opblame.cli import make_parser
    from opblame.cli.plan import make_plan
    from opblame.cli.remote_runs import form_fields
    from opblame.store.core import Store
    from opblame.store.settings import read_settings
    from tests.service.in_process import InProcessService
    from tests.service.test_dashboard import sign_in

    def planned(*flags, keys=""):
        Path("opblame.toml").write_text(f'[[models]]\npath = "a.onnx"\n{keys}')
        return make_plan(make_parser().parse_args(["verify", *flags])).checks[0].options

    def refusal(action):
        try:
            return f"accepted: {action()}"
        except InputError as error:
            return str(error)

    Path("a.onnx").touch()
    api.verify_files, api.Report = lambda model, options, **_: options, dict
    flagged = planned("--patience=7", "--no-fuse", "--skip=a", "--skip=b")
    sent = {}
    for name, text in form_fields(flagged):
        sent.setdefault(name, []).append(text)
    with closing(Store(read_settings(Path("data")))) as store:
        service = InProcessService(store)
        form = service.app.openapi()["paths"]["/api/v1/runs"]["post"]["requestBody"]["content"]["multipart/form-data"]
        return {
            "flags": flagged.model_dump(),
            "toml": planned(keys='patience = 7\nfuse = false\nskipped = ["a", "b"]').model_dump(),
            "python": api.verify("a.onnx", patience=7, fuse=False, skipped=["a", "b"]),
            "form": service.start(patience="7", fuse="false", skip=["a", "b"])["options"],
            "submit": service.start(**sent)["options"],
            "help": printed(lambda: make_parser().parse_args(["submit", "--help"])),
            "docstring": api.verify.__doc__,
            "types": printed(lambda: runpy.run_path(GENERATOR, run_name="__main__")),
            "openapi": form["schema"]["properties"],
            "page": sign_in(service)[0].get("/upload").text,
            "refusals": [
                refusal(lambda: planned("--patience=0")),
                refusal(lambda: planned(keys="patience = 0")),
                refusal(lambda: api.verify("a.onnx", patience=0)),
                service.post(patience="0").json()["detail"],
            ],
        }


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for variable in [name for name in os.environ if name.startswith(("OPBLAME_", "AWS_"))]:
        del os.environ[variable]
    spec = importlib.util.spec_from_file_location("opblame.verifier.schema.options", Path("edited.py").resolve())
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    print(json.dumps(observe()))
