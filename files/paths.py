"""Paths as users type them."""

from pathlib import Path


def user_path(given: str | Path) -> Path:
    """Return a path with `~` expanded, which Python and Windows' shells leave as it is."""
    return Path(given).expanduser()
