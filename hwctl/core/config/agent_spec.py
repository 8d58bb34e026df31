"""The parsed form of the strings and classes with which users specify an agent."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Self, override

from hwctl.core.support.imports import ImportReference

_AGENT_CHECKPOINT_PATTERN = re.compile(r"(?P<agent>[\w-]+|.+?:\w+)@(?P<checkpoint>.+)")


@dataclasses.dataclass(frozen=True)
class AgentSpec:
    """A parsed agent argument, such as `ppo@model.safetensors`: the agent to load, and an optional checkpoint path.

    `str(spec)` converts it back to text.
    """

    target: str | ImportReference | type
    """A registered name, a reference to import, or the class itself."""
    checkpoint: Path | None = None

    @classmethod
    def parse(cls, agent: str | type) -> Self:
        """Return the spec for `agent`, which is an agent class or a string.

        A string is a registered name, `module:Class` or `file.py:Class`. It may end in `@CHECKPOINT`.
        """
        if not isinstance(agent, str):
            return cls(agent)
        checkpoint = None
        if match := _AGENT_CHECKPOINT_PATTERN.fullmatch(agent):
            agent = match["agent"]
            checkpoint = Path(match["checkpoint"])
        return cls(ImportReference.match(agent) or agent, checkpoint)

    @property
    def is_registered_name(self) -> bool:
        """Whether `target` is an entry point name, as opposed to a class or an import reference."""
        return isinstance(self.target, str)

    @property
    def short_name(self) -> str:
        """The registered name, or the name of the class without its module."""
        if isinstance(self.target, ImportReference):
            return self.target.name
        return getattr(self.target, "__name__", str(self.target))

    def with_checkpoint(self, checkpoint: Path | None) -> Self:
        """Return a copy of this spec whose checkpoint is `checkpoint`."""
        return dataclasses.replace(self, checkpoint=checkpoint)

    def map_paths(self, transform: Callable[[Path], Path]) -> Self:
        """Return a copy of this spec with each of its file paths replaced by `transform(path)`.

        A spec has up to two paths: the file of a `file.py:Class` target, and the checkpoint.
        """
        target = self.target.map_path(transform) if isinstance(self.target, ImportReference) else self.target
        return type(self)(target, transform(self.checkpoint) if self.checkpoint else None)

    @override
    def __str__(self) -> str:
        target_text = str(self.target) if isinstance(self.target, ImportReference) else self.short_name
        return f"{target_text}@{self.checkpoint}" if self.checkpoint else target_text
