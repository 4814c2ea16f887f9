"""What the server asks of a model, whatever it predicts."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

# The body of an answer, and how many rows were scored for it.
Reply = tuple[bytes, int]


class Service(Protocol):
    """A loaded model whose kernels are warm. Threads may share it."""

    digest: str
    kind: str

    @property
    def posts(self) -> Mapping[str, Callable[[bytes], Reply]]:
        """What answers the body of a POST, by its path. An `InputError` is the caller's fault."""

    def describe(self) -> dict[str, Any]:
        """The answer to `GET /model`."""

    def openapi(self) -> dict[str, Any]: ...

    def id_counts(self) -> Mapping[str, list[float]]:
        """For each column, the seen, unseen and unreadable values of the requests so far."""
