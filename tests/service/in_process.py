"""The API in the tests' own process. No model is verified: a test plays the worker through the store's functions."""

import asyncio
from datetime import timedelta
from secrets import token_hex

from fastapi.testclient import TestClient
from obstore.store import LocalStore, S3Store
from sqlalchemy import func, select

from opblame.service.app import make_app
from opblame.store.access import lock_project
from opblame.store.runs import steps as run_steps
from opblame.store.runs.tables import Run
from opblame.store.tables import Base, Worker, now
from opblame.verifier.schema.report import Finding, ModelInfo, OpResult, Report, TargetResult
from tests.service.deployment import TOKEN, bearer


def report_of(*guilty, verdict=None, kind="values"):
    """A report that blames each (node, op) given."""
    verdict = verdict or ("fail" if guilty else "pass")
    common = {"severity": "error", "target": "onnxruntime", "stage": "execute", "kind": kind}
    rows = [("first", "Relu", "agrees"), *((node, op, "guilty") for node, op in guilty)]
    return Report(
        verdict=verdict,
        model=ModelInfo(name="model.onnx", format="onnx", nodes=len(rows)),
        findings=[Finding(**common, nodes=[node], ops=[op], message=f"{node} is wrong") for node, op in guilty],
        targets=[TargetResult(name="onnxruntime", verdict=verdict)],
        ops=[OpResult(target="onnxruntime", node=node, op=op, status=status) for node, op, status in rows],
    )


async def once(content):
    yield content


class InProcessService:
    def __init__(self, store):
        self.store, self.app = store, make_app(store, TOKEN)
        self.api = self.client(TOKEN)
        folder = store.files.folder
        plain = {"allow_http": True}
        self.bucket = LocalStore(folder) if folder else S3Store.from_url(store.settings.files_url, client_options=plain)

    def client(self, token):
        return TestClient(self.app, base_url="http://testserver/api/v1", headers=bearer(token))

    def token(self, project, scope="write"):
        return self.api.post("/tokens", json={"project": project, "name": "ci", "scope": scope}).json()

    def make_project(self, name):
        with self.store.database.write() as session:
            lock_project(session, name)

    def member(self, project, scope="write"):
        return self.client(self.token(project, scope)["token"])

    def post(self, content=b"weights", name="model.onnx", client=None, headers=None, **fields):
        return (client or self.api).post("/runs", files={"model": (name, content)}, data=fields, headers=headers)

    def start(self, *arguments, **fields):
        if "project" in fields and "client" not in fields:
            self.make_project(fields["project"])
        response = self.post(*arguments, **fields)
        assert response.status_code == 202, response.text
        return response.json()

    def get(self, run):
        return self.api.get(f"/runs/{run['id']}").raise_for_status().json()

    def announce(self, *abilities, fingerprint="versions", seconds=600, problems=None):
        worker = Worker(
            id=token_hex(6),
            host="box",
            abilities=list(abilities or ["onnxruntime"]),
            problems=problems or {},
            versions={},
            sandbox="bubblewrap",
            fingerprint=fingerprint,
            alive_until=now() + timedelta(seconds=seconds),
        )
        with self.store.database.write() as session:
            session.add(worker)
        return worker

    def row(self, run):
        with self.store.database.read() as session:
            return session.get_one(Run, run["id"])

    def finish(self, run, report, fingerprint="versions", **outputs):
        uploads = {role: asyncio.run(self.store.files.put(once(content))) for role, content in outputs.items()}
        saved = [(run_steps.File(role, f"model.{role}", upload.sha256), upload) for role, upload in uploads.items()]
        with self.store.database.write() as session:
            run_steps.finish(session, session.get_one(Run, run["id"]), report, fingerprint, saved)
        return run

    def count(self, table):
        with self.store.database.read() as session:
            return session.scalar(select(func.count()).select_from(table))

    def objects(self):
        return [entry["path"] for entry in self.bucket.list().collect()]

    def clear(self):
        with self.store.database.write() as session:
            for table in reversed(Base.metadata.sorted_tables):
                session.execute(table.delete())
        for path in self.objects():
            self.bucket.delete(path)
        jobs = self.store.queues.client
        jobs.delete_workflows([job.workflow_id for job in jobs.list_workflows()])
