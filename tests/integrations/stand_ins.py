"""Stand-ins for a self-hosted GitHub and GitLab, written from their API documentation and as strict as it is."""

import hashlib
import hmac
import io
import json
import re
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from uuid import uuid4

from standardwebhooks.webhooks import Webhook

from tests.integrations.server import Reply, Server

API_TOKEN = "token-of-the-provider"
COMMIT = "ab" * 20
REPOSITORY = "acme/vision"


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@dataclass
class Stored:
    id: int
    name: str
    content: bytes
    expired: bool = False


class Storage(Server):
    """Where downloads are redirected to. Like S3, it refuses a signed link that comes with a token too."""

    def __init__(self):
        super().__init__()
        self.objects = {}

    def answer(self, call):
        if "authorization" in call.headers or call.query.get("sig") != "a+b/c":
            return Reply(400)
        return Reply(200, self.objects[call.path])


class StandIn(Server):
    pipeline = 7_000_000_001

    def __init__(self, storage):
        super().__init__()
        self.storage, self.artifacts, self.statuses = storage, [], []

    def add(self, name, content, expired=False):
        content = zipped(content) if isinstance(content, dict) else content
        self.artifacts.append(stored := Stored(len(self.artifacts) + 1, name, content, expired))
        return stored

    @property
    def states(self):
        return [status["state"] for status in self.statuses]

    def answer(self, call):
        if call.headers.get("authorization") != f"Bearer {API_TOKEN}":
            return Reply(401, {"message": "Bad credentials"})
        for pattern, handle in self.routes().items():
            if found := re.fullmatch(pattern, f"{call.method} {call.path}"):
                return handle(call, *found.groups())
        return Reply(404, {"message": "Not Found"})

    def page(self, call, items):
        size, number = min(int(call.query.get("per_page", 20)), 100), int(call.query.get("page", 1))
        link = f'<{self.url}{call.path}?per_page={size}&page={number + 1}>; rel="next"'
        return items[(number - 1) * size : number * size], {"Link": link} if number * size < len(items) else {}

    def download(self, call, number):
        stored = self.artifacts[int(number) - 1]
        if stored.expired:
            return Reply(self.gone, {"message": "Artifact has expired"})
        self.storage.objects[f"/blobs/{number}"] = stored.content
        return Reply(302, headers={"Location": f"{self.storage.url}/blobs/{number}?sig=a%2Bb%2Fc"})


class GitHub(StandIn):
    name, gone, failure = "github", 410, "failure"

    def routes(self):
        root = f"/api/v3/repos/{REPOSITORY}"
        return {
            rf"GET {root}/actions/runs/\d+/artifacts": self.listing,
            rf"GET {root}/actions/artifacts/(\d+)/zip": self.download,
            rf"POST {root}/statuses/{COMMIT}": self.status,
        }

    def listing(self, call):
        items, headers = self.page(call, self.artifacts[::-1])
        described = [
            {
                "id": each.id,
                "name": each.name,
                "size_in_bytes": len(each.content),
                "expired": each.expired,
                "digest": f"sha256:{hashlib.sha256(each.content).hexdigest()}",
            }
            for each in items
        ]
        return Reply(200, {"total_count": len(self.artifacts), "artifacts": described}, headers)

    def status(self, call):
        status = json.loads(call.body)
        text = status["description"]
        if status["state"] not in ("pending", "success", "failure", "error") or len(text) > 140 or max(text) > "\uffff":
            return Reply(422, {"message": "Validation Failed"})
        self.statuses.append(status)
        return Reply(201, status)

    def event(self, finished=True, succeeded=True, fork=False, branch="main", repository=REPOSITORY, attempt=1):
        home = {"id": 1, "full_name": repository, "default_branch": "main"}
        return {
            "action": "completed" if finished else "in_progress",
            "workflow": {"id": 5, "name": "Export", "path": ".github/workflows/export.yml"},
            "workflow_run": {
                "id": self.pipeline,
                "name": "Export",
                "run_attempt": attempt,
                "event": "push" if branch == "main" and not fork else "pull_request",
                "conclusion": ("success" if succeeded else "failure") if finished else None,
                "head_sha": COMMIT,
                "head_branch": branch,
                "head_repository": {"id": 2, "full_name": "stranger/vision"} if fork else home,
                "pull_requests": [] if fork or branch == "main" else [{"number": 12}],
            },
            "repository": home,
        }

    def headers(self, body, secret):
        return {
            "X-GitHub-Event": "workflow_run",
            "X-GitHub-Delivery": str(uuid4()),
            "X-Hub-Signature-256": "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest(),
        }


class GitLab(StandIn):
    name, gone, failure = "gitlab", 404, "failed"
    lint, bridges = "success", ()

    def routes(self):
        root = f"/api/v4/projects/{REPOSITORY.replace('/', '%2F')}"
        return {
            rf"GET {root}/pipelines/\d+/jobs": self.listing,
            rf"GET {root}/pipelines/\d+/bridges": lambda call: Reply(200, list(self.bridges)),
            rf"GET {root}/jobs/(\d+)/artifacts": self.download,
            rf"POST {root}/statuses/{COMMIT}": self.status,
        }

    def jobs(self):
        """A retried job is left out, and one whose artifacts have expired has only their date."""
        latest = {each.name: each for each in self.artifacts}.values()
        return [
            {"id": each.id, "name": each.name, "status": "success", "artifacts_expire_at": "2020-01-01T00:00:00.000Z"}
            | ({} if each.expired else {"artifacts_file": {"filename": "artifacts.zip", "size": len(each.content)}})
            for each in latest
        ]

    def listing(self, call):
        return Reply(200, *self.page(call, [{"id": 999, "name": "lint", "status": self.lint}, *self.jobs()][::-1]))

    def status(self, call):
        status = json.loads(call.body)
        if status["state"] not in ("pending", "running", "success", "failed", "canceled", "skipped"):
            return Reply(400, {"error": "state does not have a valid value"})
        if len(status["description"]) > 255 or len(status["target_url"]) > 255 or "pipeline_id" not in status:
            return Reply(400, {"message": {"description": ["is too long"]}})
        earlier = [each["state"] for each in self.statuses if each["name"] == status["name"]]
        if [status["state"], *earlier[-1:]] == ["pending", "pending"]:
            return Reply(400, {"message": "Cannot transition status via :enqueue from :pending"})
        self.statuses.append(status)
        return Reply(201, status)

    def event(
        self, finished=True, succeeded=True, fork=False, branch="main", repository=REPOSITORY, attempt=1, **attributes
    ):
        """Our own failed status makes the whole pipeline a failed one."""
        ended = "success" if succeeded and self.states[-1:] != ["failed"] else "failed"
        request = {"iid": 12, "source_branch": branch, "source_project_id": 2 if fork else 1, "target_project_id": 1}
        no_file = {"filename": None, "size": None}
        lint = {"id": 999, "name": "lint", "status": self.lint if succeeded else "failed", "artifacts_file": no_file}
        return {
            "object_kind": "pipeline",
            "object_attributes": {
                "id": self.pipeline,
                "name": "Export",
                "ref": branch,
                "tag": False,
                "sha": COMMIT,
                "source": "push",
                "status": ended if finished else "running",
                "finished_at": "2026-01-01 10:00:00 UTC",
                **attributes,
            },
            "merge_request": request if fork or branch != "main" else None,
            "project": {"id": 1, "path_with_namespace": repository, "default_branch": "main"},
            "builds": [lint, *self.jobs()],
        }

    def headers(self, body, secret):
        message, moment = str(uuid4()), datetime.now(UTC)
        return {
            "X-Gitlab-Event": "Pipeline Hook",
            "Idempotency-Key": message,
            "webhook-id": message,
            "webhook-timestamp": str(int(moment.timestamp())),
            "webhook-signature": Webhook(secret).sign(message, moment, body),
        }


@contextmanager
def standing_in(name):
    with Storage() as storage, {"github": GitHub, "gitlab": GitLab}[name](storage) as provider:
        yield provider


def connect(api, provider, **settings):
    """Make an integration, and return it with a function that sends it a signed event."""
    wanted = {"provider": provider.name, "repository": REPOSITORY, "base_url": provider.url, "token": API_TOKEN}
    response = api.post("/integrations", json=wanted | {"options": {"targets": ["onnxruntime"]}} | settings)
    assert response.status_code == 201, response.text
    integration = response.json()

    def send(**event):
        body = json.dumps(provider.event(**event)).encode()
        headers = provider.headers(body, integration["secret"]) | {"Authorization": ""}
        response = api.post(integration["url"], content=body, headers=headers)
        assert response.status_code == 202, response.text
        return response.json()

    return integration, send
