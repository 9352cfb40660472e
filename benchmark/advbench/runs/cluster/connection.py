"""Join a Ray cluster, or start one on this machine that talks to nothing else."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from advbench.base.errors import InputError

# Ray would otherwise take two models' log lines for repeats, since they differ only in their numbers.
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}
# Despite its name, this setting works on Linux too. It makes Ray bind to the loopback address, where otherwise it
# would open a socket towards a public DNS server to learn this machine's address, and listen on every interface.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def connected() -> Iterator[Any]:
    """Yield the ray module, on the caller's own connection, else the cluster at $RAY_ADDRESS, else a new local one."""
    if find_spec("ray") is None:
        raise InputError('--executor ray needs Ray. Install it with `pip install ".[ray]"` in the advbench checkout.')
    address = os.environ.get("RAY_ADDRESS", "") or "local"
    from unittest import mock

    with mock.patch.dict(os.environ, _SETTINGS | (_LOOPBACK_ONLY if address == "local" else {})):
        import ray

        if ray.is_initialized():
            yield ray
            return
        on_termination = signal.getsignal(signal.SIGTERM)
        try:
            _start(ray) if address == "local" else _join(ray, address)
            # Ray puts its own handler in place of the command's.
            if signal.getsignal(signal.SIGTERM) is not on_termination:
                signal.signal(signal.SIGTERM, on_termination)
            yield ray
        finally:
            ray.shutdown()


def _start(ray: Any) -> None:
    from unittest import mock

    # Even with the dashboard and usage statistics off, Ray's API server asks the clouds' metadata hosts which cloud
    # this is. Tasks do not need that server, and Ray has no public switch for it.
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        ray.init("local", include_dashboard=False, logging_level="warning")


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, logging_level="warning")
    except ConnectionError as error:
        raise InputError(f"No Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset that. {error}") from None
