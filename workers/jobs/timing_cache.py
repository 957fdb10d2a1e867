"""TensorRT's timing cache, which jobs write. Each project has its own, so that none can plant or read another's."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opblame.workers.sandbox.job_folder import JobFolder, read_result

MAX_BYTES = 256 * 1024**2


@contextmanager
def lend(seed: Path | None, project: str, job_folder: JobFolder) -> Iterator[dict[str, str]]:
    """Give the job a copy of the project's cache, or else of `seed`, and keep what it makes of it."""
    if not seed:
        yield {}
        return
    kept = seed.with_name(f"{seed.name}.{project}")
    if source := next(filter(Path.exists, (kept, seed)), None):
        shutil.copyfile(source, job_folder.timing_cache)
    yield {"OPBLAME_TENSORRT_TIMING_CACHE": str(job_folder.timing_cache)}
    if 0 < len(content := read_result(job_folder.timing_cache, MAX_BYTES)) < MAX_BYTES:
        kept.parent.mkdir(parents=True, exist_ok=True)
        draft = kept.with_name(f".{job_folder.path.name}")
        draft.write_bytes(content)
        draft.replace(kept)
