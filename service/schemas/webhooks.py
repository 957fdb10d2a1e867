"""What the webhook routes take and give. No view has a token, and only the answer that makes a secret has that."""

import re
from datetime import datetime
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)

from opblame.integrations.http import parse_url
from opblame.integrations.provider import Pipeline, State
from opblame.integrations.providers import PROVIDERS, ProviderName
from opblame.service.schemas import runs
from opblame.service.schemas.models import Waiver
from opblame.service.schemas.runs import Page, ProjectName, View
from opblame.store.runs.results import Result
from opblame.store.tables import RunStatus
from opblame.store.webhooks.deliveries import Attempt
from opblame.store.webhooks.tables import CheckStatus, DeliveryStatus
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import Verdict


def _credential(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("it may hold only printable ASCII, with no spaces")
    return text


def _repository(text: str) -> str:
    path = text.strip("/").removesuffix(".git")
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)+", path, re.ASCII) or {".", ".."} & set(path.split("/")):
        raise ValueError("write it as OWNER/NAME, and put the server's address in base_url")
    return path


Url = Annotated[str, StringConstraints(max_length=2000), AfterValidator(lambda text: str(parse_url(text)))]
Token = Annotated[str, StringConstraints(max_length=2000), AfterValidator(_credential)]
Secret = Annotated[str, StringConstraints(min_length=16, max_length=200), AfterValidator(_credential)]
Patterns = Annotated[str, StringConstraints(min_length=1, max_length=500)]


def _example(**body: str) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [dict(body)]})


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, use_attribute_docstrings=True)


class IntegrationRequest(RequestBody):
    model_config = _example(provider="github", repository="acme/vision", token="github_pat_...")

    project: ProjectName | None = None
    provider: ProviderName
    repository: Annotated[str, StringConstraints(max_length=255), AfterValidator(_repository)]
    """Such as `acme/vision`. Events from any other are ignored."""
    base_url: Url | None = None
    """The address of a self-hosted server."""
    token: Token
    """Reads artifacts and posts statuses. It is never shown."""
    secret: Secret | None = None
    """What the provider signs events with. By default one is made."""
    workflows: Patterns = "*"
    """Patterns for the names of the workflows or pipelines to check, separated by commas."""
    artifacts: Patterns = "*"
    """Patterns for the names of the artifacts to fetch; on GitLab, of their jobs."""
    allow_forks: bool = False
    require_model: bool = True
    """Whether a pipeline with no model gets an error status, or none."""
    options: Options = Options()

    @model_validator(mode="after")
    def _fill_base_url(self) -> Self:
        provider = PROVIDERS[self.provider]
        url = parse_url(self.base_url or provider.home).copy_with(query=None)
        self.base_url = str(provider.api_url(url)).rstrip("/")
        return self


class IntegrationChange(RequestBody):
    """The server and the repository can't be changed, or the token could be sent elsewhere."""

    token: Token | None = None
    secret: Secret | None = None
    workflows: Patterns | None = None
    artifacts: Patterns | None = None
    allow_forks: bool | None = None
    require_model: bool | None = None
    options: Options | None = None
    enabled: bool | None = None


class Integration(View):
    id: str
    project: str
    provider: ProviderName
    repository: str
    base_url: str
    label: str
    """Added in brackets to the names of its statuses, if the repository has another integration."""
    workflows: str
    artifacts: str
    allow_forks: bool
    require_model: bool
    options: Options
    enabled: bool
    created_at: datetime
    url: str = ""
    """Where the provider should send its events."""


class NewIntegration(Integration):
    secret: str | None
    """Shown only now, and only if it was made here."""


class CheckRun(View):
    id: str
    name: str
    status: RunStatus
    verdict: Verdict | None
    result: Result | None = None


class Check(View):
    id: str
    integration_id: str
    project: str = Field(validation_alias=AliasPath("integration", "project"))
    pipeline: Pipeline
    status: CheckStatus
    posted: State | None
    """The last commit status that was posted."""
    message: str
    progress: str = ""
    """What an open check is doing, or what it waits for."""
    problems: list[str]
    """What could not be verified. Anything here rules out `success`."""
    notes: list[str]
    runs: list[CheckRun]
    created_at: datetime


class Receipt(BaseModel):
    check: str | None
    detail: str


class EndpointRequest(RequestBody):
    model_config = _example(url="https://example.com/hook")

    project: ProjectName | None = None
    url: Url
    name: Annotated[str, StringConstraints(max_length=200)] = ""
    """To tell it from others on the same host, since its path is never shown."""


class EndpointChange(RequestBody):
    enabled: bool


class Endpoint(View):
    id: str
    project: str
    name: str
    url: str
    """Without its path and query, which are often a secret."""
    enabled: bool
    created_at: datetime


class NewEndpoint(Endpoint):
    secret: str
    """Shown only now."""


class Delivery(View):
    id: str
    """Its `webhook-id`."""
    endpoint_id: str
    run_id: str | None
    """Null for a ping."""
    status: DeliveryStatus
    attempts: list[Attempt]
    due_at: datetime | None
    """When it will next be tried."""
    created_at: datetime


class TokenWithSetUp(runs.Token):
    integrations: list[Integration]
    endpoints: list[Endpoint]
    waivers: list[Waiver]
    unknown: int
    """How many of the project's other webhooks are older than the record of who set each up."""


class ProjectFilter(Page):
    project: str | None = None


class CheckFilter(ProjectFilter):
    integration_id: str | None = None
    status: CheckStatus | None = None


class DeliveryFilter(ProjectFilter):
    endpoint_id: str | None = None
    run_id: str | None = None
    status: DeliveryStatus | None = None
