"""What every kind of mixer and MLP answers for. No code elsewhere asks which kind a part is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from olmo_hybrid.convert.settings.fields import Reader, Section, Tables
from olmo_hybrid.convert.weights.layout import Layout


class Part(ABC):
    kind: ClassVar[str]
    """What it computes. A family has one module for each kind that it can hold."""
    module: ClassVar[str]
    """The prefix of its tensors within OLMo-core's block."""
    key: ClassVar[str]
    """The field of a block's config that holds it."""
    tables: ClassVar[Tables]
    """Of its config class, which comes first, and of those that only it holds."""

    @classmethod
    @abstractmethod
    def read(cls, block: Section, reader: Reader) -> Self:
        """From the checked fields of a block."""

    @abstractmethod
    def write(self, width: int) -> Section:
        """Its entries in a block's config."""

    @abstractmethod
    def lay_out(self, layout: Layout) -> None: ...

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """All that decides what it computes, by OLMo-core's names. Storage is left out."""

    @abstractmethod
    def describe(self) -> str: ...

    def idle_parameters(self, width: int) -> int:
        """How many of its parameters one token does not use."""
        return 0

    def notes(self) -> list[str]:
        """What a user should know of any export that has it."""
        return []


class Mixer(Part):
    module = "attention."
    key = "sequence_mixer"

    @property
    @abstractmethod
    def layer_type(self) -> str:
        """Its entry in a Hugging Face config's `layer_types`."""

    @property
    @abstractmethod
    def nickname(self) -> str:
        """For its block in a config that we write."""
