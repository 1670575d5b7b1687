"""Flower's processes, with TLS and node authentication on, and all that calls home or installs off."""

import logging
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from fldp_audit.common.atomic import write_atomically
from fldp_audit.flower import require_flower, tethered
from fldp_audit.network.certificates import host_and_port
from fldp_audit.network.coordinator_folder import AUTHORITY, CERTIFICATE, TLS_KEY, CoordinatorFolder
from fldp_audit.network.site_folder import NODE_KEY, SiteFolder

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_LOG_LEVEL": "WARNING",
}
_BEFORE_RESTART = 3.0  # seconds
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_ROUTINE = re.compile(r"(\S+ )?INFO\b")
_LAST_LINES = 5


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def bypass_proxies_on_loopback() -> None:
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if listed != "*" and LOOPBACK not in listed.split(","):
        os.environ["no_proxy"] = f"{listed},{LOOPBACK}".lstrip(",")


class Child:
    """A process that ends with this one. `keep_alive` starts it again whenever it has ended."""

    def __init__(
        self,
        name: str,
        command: Sequence[object],
        log: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        require_flower()
        bypass_proxies_on_loopback()
        self.name, self.log, self.exits = name, log, 0
        self._command = [sys.executable, "-P", "-m", tethered.__name__, *map(str, command)]
        self._environment = {
            **os.environ,
            **_OFFLINE,
            "FLWR_HOME": str(log.parent / "flower"),
            **(environment or {}),
        }
        self._restart_at: float | None = None
        self._process = self._start()

    def _start(self) -> "subprocess.Popen[bytes]":
        with self.log.open("wb") as log:
            return subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,
            )

    @property
    def status(self) -> int | None:
        return self._process.poll()

    @property
    def exit_reason(self) -> str:
        if (status := self.status or 0) < 0:
            return f"It was ended by signal {-status}."
        lines = _COLOURS.sub("", self.log.read_text(errors="replace")).splitlines()
        causes = [each.strip() for each in lines if each.strip() and not _ROUTINE.match(each)]
        return (
            " ".join(causes[-_LAST_LINES:])
            or f"It gave no cause, and had the exit status {status}."
        )

    def keep_alive(self) -> bool:
        """Restarts it a moment after it has ended. Returns whether this call was the first to notice."""
        if self.status is None:
            return False
        if self._restart_at is None:
            self._restart_at, self.exits = time.monotonic() + _BEFORE_RESTART, self.exits + 1
            return True
        if time.monotonic() > self._restart_at:
            self.ask_to_stop()
            self._restart_at, self._process = None, self._start()
        return False

    def ask_to_stop(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ask_to_stop()
        try:
            self._process.wait(2 * tethered.GRACE)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def superlink_command(coordinator: CoordinatorFolder, listen: str) -> list[object]:
    (host, port), home = host_and_port(listen), coordinator.path
    return [
        *("flower-superlink", "--host", host, "--port", port, "--isolation", "process"),
        *("--ssl-ca-certfile", home / AUTHORITY, "--ssl-certfile", home / CERTIFICATE),
        *("--ssl-keyfile", home / TLS_KEY, "--enable-supernode-auth"),
        "--disable-runtime-dependency-installation",
    ]


def supernode_command(site: SiteFolder, address: str, port: int) -> list[object]:
    """It is told of no row. `port` is where it offers its tasks, on this machine alone."""
    host_and_port(address)
    write_atomically(site.path / AUTHORITY, site.coordinator.certificate or "")
    return [
        *("flower-supernode", "--superlink", address, "--isolation", "process"),
        *("--root-certificates", site.path / AUTHORITY),
        *("--auth-supernode-private-key", site.path / NODE_KEY),
        *("--host", LOOPBACK, "--port", port),
    ]


def superlink(coordinator: CoordinatorFolder, listen: str) -> Child:
    return Child(
        "The superlink", superlink_command(coordinator, listen), coordinator.path / "superlink.log"
    )


def supernode(site: SiteFolder, address: str, port: int) -> Child:
    return Child(
        "The Flower node", supernode_command(site, address, port), site.path / "supernode.log"
    )
