"""What can be set for a language model: in `configs/models.json`, and for a whole run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field

from mlc_lab.base.settings import Settings
from mlc_lab.learners.language.prompts import SupportOrder

LOCAL, SERVED = "hf:", "openai:"
# A hosted model may reason first; a small local one mostly rambles on.
LOCAL_TOKENS, _SERVED_TOKENS = 64, 2048


class LanguageSettings(Settings):
    model: str = Field(pattern=f"^({LOCAL}|{SERVED}).+")
    prompt: str | None = None
    """A template file, or `plain`."""
    support_order: SupportOrder = "given"
    temperature: float | None = Field(default=0, ge=0)
    """None leaves it to a server, as some reasoning models demand."""
    max_tokens: int | None = Field(default=None, ge=1)
    constrain: bool = False
    base_url: str | None = None
    api_key_variable: str = "OPENAI_API_KEY"
    concurrency: int = Field(default=4, ge=1, le=256)
    timeout: float = Field(default=120, gt=0)
    retries: int = Field(default=4, ge=0)
    extra_body: dict[str, Any] = Field(default={})
    template_arguments: dict[str, Any] = Field(default={})
    """For a local model's chat template, such as `enable_thinking`."""

    @property
    def is_local(self) -> bool:
        return self.model.startswith(LOCAL)

    @property
    def name(self) -> str:
        return self.model.partition(":")[2]

    @property
    def token_limit(self) -> int:
        return self.max_tokens or (LOCAL_TOKENS if self.is_local else _SERVED_TOKENS)


@dataclass
class LanguageOptions:
    """For all the language models of a run: the flags of the same names."""

    settings: dict[str, Any] = field(default_factory=dict)
    """Keys of an entry in `configs/models.json`, which win over the entry's."""
    max_requests: int | None = None
    dry_run: bool = False
    replies: str | Path | None = None
    """Where replies are kept, by default in the result folder."""
    requests: int = field(default=0, init=False)
    """How many have been made."""
