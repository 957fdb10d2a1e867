"""The providers, by the name that the API and the tables use."""

from typing import Literal

from opblame.integrations.github import GitHub
from opblame.integrations.gitlab import GitLab
from opblame.integrations.provider import Provider

ProviderName = Literal["github", "gitlab"]
PROVIDERS: dict[ProviderName, type[Provider]] = {"github": GitHub, "gitlab": GitLab}
