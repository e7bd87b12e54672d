"""The flags of `samesum serve` that concern HTTP, checked once."""

from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from samesum.core.errors import InputError


def is_loopback(host: str) -> bool:
    """Say whether a name or an address stands for this machine alone. It looks no name up."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Says where a server listens, whom it answers, and how much it takes on."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    admin_folder: Path | None = None  # turns on the routes that change the server, which read only in here
    max_body_bytes: int = 8 << 20
    max_queued: int = 4096  # sequences that run or wait
    shutdown_timeout: int = 300  # seconds

    def __post_init__(self) -> None:
        if not all(key and key.isascii() and key.isprintable() and " " not in key for key in self.api_keys):
            raise InputError("--api-key is empty or has spaces or special characters; give a plain key")
        if not (is_loopback(self.host) or self.api_keys):
            raise InputError(f"--host {self.host} may be reached from other machines; add --api-key, or drop it")
        if "*" in self.allowed_origins and not self.api_keys:
            raise InputError("--allowed-origins * lets every web page use the server; add --api-key, or name origins")
        if self.admin_folder and not self.admin_folder.is_dir():
            raise InputError(f"--admin-folder {self.admin_folder} is no folder; make it first")
