"""A network of our own with only loopback, since TFF's worker and PyTorch listen on every interface."""

import os
import sys

import psutil


def is_isolated() -> bool:
    return {name for name, addresses in psutil.net_if_addrs().items() if _has_ip(addresses)} <= {"lo"}


def enter_isolation() -> None:
    """Start this program again in a new network namespace, unless it is in one already."""
    if os.environ.get("POCKETFED_BENCHMARK_ISOLATED") and is_isolated():
        return
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    environment = os.environ | {"POCKETFED_BENCHMARK_ISOLATED": "1"}
    os.execvpe("unshare", [*command, sys.executable, *sys.argv], environment)


def _has_ip(addresses: list) -> bool:
    return any(address.family != psutil.AF_LINK for address in addresses)
