"""One verification, inside the sandbox. This is the only part of the service that opens a model."""

import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.fix import Fix
from opblame.verifier.schema.report import Report
from opblame.verifier.sources.formats import runs_code
from opblame.workers.sandbox.job_folder import JobFolder, RunRequest
from opblame.workers.sandboxed.archives import Contents, is_archive, unpack, unpack_inputs, weights_of
from opblame.workers.sandboxed.reporting import LiveWriter, leave_report, progress_writer, worker_stop

NAMES_SHOWN = 5


def verify(job_folder: JobFolder, request: RunRequest) -> Report | Fix:
    progress, confine = progress_writer(job_folder), partial(job_folder.confine, request.sandbox)

    def opened(path: Path, role: str) -> Contents:
        contents = Contents(path, [], [])
        if is_archive(path):
            progress(f"Unpacking {path.name}")
            contents = unpack(path, job_folder.temporary / role, request.max_unpacked_bytes)
        _check_may_load(request, contents.model, runs_code(contents.model))
        return contents

    source = opened(request.model, "model")
    converted = opened(request.converted, "converted") if request.converted else None
    inputs = [
        unpack_inputs(path, job_folder.temporary / "inputs" / str(number), request.max_unpacked_bytes)
        if path.is_file() and is_archive(path)
        else path
        for number, path in enumerate(request.inputs)
    ]
    if request.engine:
        _check_may_load(request, request.engine, True)
    inputs, second = [*source.inputs, *inputs], converted.model if converted else None
    if request.fix:
        from opblame.verifier.fixing.loop import fix_files

        (folder := job_folder.results / "fix").mkdir()
        given: dict[str, Any] = {"inputs": inputs, "converted": second, "progress": progress, "confine": confine}
        fix = fix_files(source.model, request.options, folder / request.fix, stop=worker_stop(job_folder), **given)
        for path, place in zip(fix.files, job_folder.fixed, strict=False):
            Path(path).rename(place)
        fix.files = [Path(path).name for path in fix.files]
        fix.notes = [note.replace(f"{folder}/", "") for note in (*fix.notes, *_unused(request, source, converted))]
        return fix
    reproducers = job_folder.results / "reproducers"
    report = verify_files(
        source.model,
        request.options,
        inputs=inputs,
        converted=second,
        engine=request.engine,
        repro=reproducers,
        save_engine=job_folder.engine if request.save_engine else None,
        watcher=LiveWriter(job_folder),
        stop=worker_stop(job_folder),
        confine=confine,
    )
    report.notes += _unused(request, source, converted)
    if any(finding.reproducer for finding in report.findings):
        progress("Packing the reproducers")
        shutil.make_archive(str(job_folder.reproducers.with_suffix("")), "zip", reproducers)
    return report


def _check_may_load(request: RunRequest, path: Path, is_code: bool) -> None:
    if is_code and not request.may_run_code:
        raise InputError(
            f"{path.name} can run code when it is loaded, and this worker has no sandbox. Send only ONNX, or ask the "
            "operator to install bubblewrap or to set OPBLAME_ALLOW_UNSANDBOXED_CODE=1."
        )


def _unused(request: RunRequest, source: Contents, converted: Contents | None) -> Iterator[str]:
    """A note for each kind of file that was sent and had no part in the verdict."""
    if source.unused:
        yield f"Not used from {request.model.name}: {_some(source.unused)}. Inputs are named input*, or lie in inputs/."
    if request.converted and converted and (others := [*(path.name for path in converted.inputs), *converted.unused]):
        yield f"Not used from {request.converted.name}: {_some(others)}. Send inputs with the model, or as inputs."
    if request.data:
        first, second = (
            {it.stat().st_ino for it in weights_of(each.model)} if each else set() for each in (source, converted)
        )
        if shared := [path.name for path in request.data if path.stat().st_ino in first & second]:
            yield f"Both models read their weights from the one {_some(shared)} that was sent."
        named = first | second
        if others := [path.name for path in request.data if path.stat().st_ino not in named]:
            yield f"Not used: {_some(others)}. No model names it as its weights. If it holds inputs, send it as inputs."


def _some(names: list[str]) -> str:
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {len(names) - NAMES_SHOWN} more" if names[NAMES_SHOWN:] else "")


def main(job_folder: JobFolder) -> int:
    return leave_report(
        job_folder, lambda: verify(job_folder, RunRequest.model_validate_json(job_folder.request.read_bytes()))
    )


if __name__ == "__main__":
    sys.exit(main(JobFolder(Path(sys.argv[1]))))
