"""Say which extra to install, where a part of manyhot is used without it."""

import contextlib
from collections.abc import Iterator

# What each extra is for, and the packages that it brings.
_EXTRAS = {
    "torch": ("tables, operators and the training of deep models need PyTorch", {"torch"}),
    "lightning": ("the Lightning strategy needs Lightning", {"lightning"}),
    "serve": ("serving needs Uvicorn and more", {"httptools", "msgspec", "uvicorn"}),
}


class MissingExtraError(ModuleNotFoundError):
    """A package of an extra is not installed."""


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """A context for imports that need the `extra`."""
    purpose, packages = _EXTRAS[extra]
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in packages:
            raise
        message = f"{purpose}; install it with: pip install 'manyhot[{extra}]'"
        raise MissingExtraError(message, name=error.name) from None
