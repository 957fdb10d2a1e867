"""The `OPBLAME_*` settings of the service. docs/reference/settings.md describes each."""

from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    HttpUrl,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from opblame.integrations.addresses import parse_networks
from opblame.verifier.schema.errors import InputError

GIB = 1024**3
Size = Annotated[ByteSize, Field(gt=0)]


def _networks(value: object) -> object:
    return parse_networks(value) if isinstance(value, str) else value


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="OPBLAME_", env_ignore_empty=True, str_strip_whitespace=True, frozen=True, allow_inf_nan=False
    )

    data: Annotated[Path, AfterValidator(Path.resolve)] = Path("opblame-data")
    database_url: SecretStr | None = None
    files_url: str | None = None
    log_format: Literal["text", "json"] = "text"

    token: SecretStr | None = None
    secret_key: Annotated[SecretStr, Field(min_length=32)] | None = None
    metrics_token: SecretStr | None = None
    max_upload_bytes: Size = ByteSize(32 * GIB)
    max_queued_runs: PositiveInt = 10_000
    max_active_sweeps: PositiveInt = 5

    sandbox: Literal["auto", "bubblewrap", "landlock", "none"] = "auto"
    sandbox_paths: str = ""
    allow_unsandboxed_code: bool = False
    run_seconds: PositiveFloat = 2 * 3600
    run_memory_bytes: Size | None = None
    run_disk_bytes: Size = ByteSize(256 * GIB)
    drain_seconds: float = Field(default=600, ge=0)
    worker_timeout_seconds: PositiveFloat = 30
    keep_files_days: float = Field(default=30, gt=0, le=36_500)
    tensorrt_timing_cache: Path | None = None

    public_url: HttpUrl | None = None
    private_networks: Annotated[list[IPv4Network | IPv6Network], NoDecode, BeforeValidator(_networks)] = []


def read_settings(data: Path | None = None) -> Settings:
    """The environment's settings, with `--data` over them."""
    try:
        return Settings(data=data) if data else Settings()
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"OPBLAME_{str(first['loc'][0]).upper()}: {first['msg']}.") from None
