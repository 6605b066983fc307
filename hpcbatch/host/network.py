"""This node's address, and the variables that keep Ray, Gloo, NCCL and the engine on its interface."""

import contextlib
import fnmatch
import ipaddress
import secrets
import socket
from collections.abc import Iterable, Mapping

import psutil

from hpcbatch.errors import HpcbatchError

LOOPBACK = "127.0.0.1"
_UNASSIGNED_PORTS = range(20_000, 32_768)


def interfaces() -> dict[str, str]:
    stats = psutil.net_if_stats()
    return {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET and (name not in stats or stats[name].isup)
    }


def own_address(peers: list[str], interface: str | None = None) -> str:
    """Return the address at which the peers see this host. `interface` is a name or a pattern, such as ib*."""
    if not peers:
        return LOOPBACK
    own = interfaces()
    if interface:
        if not (names := sorted(fnmatch.filter(own, interface))):
            raise HpcbatchError(f"it has no interface '{interface}'. Set node.interface to one of: {', '.join(own)}.")
        return own[names[0]]
    for host in [*peers[:3], socket.gethostname()]:
        with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))  # Only looks up the route: nothing is sent.
            if not ipaddress.ip_address(address := probe.getsockname()[0]).is_loopback:
                return str(address)
    # Slurm's names for its nodes need not be in DNS.
    return next((address for address in own.values() if not ipaddress.ip_address(address).is_loopback), LOOPBACK)


def free_port(count: int = 1) -> int:
    """Return the first of `count` free ports. By default, Linux assigns none of this range, so they stay free."""
    while True:
        first = secrets.choice(_UNASSIGNED_PORTS[:-count])
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                with socket.socket() as probe:
                    probe.bind(("", port))
            return first


def bound_to(address: str, env: Mapping[str, str]) -> dict[str, str]:
    """By default, each library picks its own interface, and the engines look up a route to a public address."""
    values = {"VLLM_HOST_IP": address, "SGLANG_HOST_IP": address}
    name = next((name for name, own in interfaces().items() if own == address), None)
    if name and address != LOOPBACK:
        values |= {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}  # Without = it is a prefix.
    return {key: env.get(key) or value for key, value in values.items()}


def is_internal(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_private
    except ValueError:
        return "." not in host


def without_proxy(hosts: Iterable[str], env: Mapping[str, str]) -> dict[str, str]:
    """A site's proxy is for the outside, and would otherwise get the requests between the job's processes too."""
    known = [host for name in ("no_proxy", "NO_PROXY") for host in env.get(name, "").split(",") if host]
    if known == ["*"] * len(known) and known:  # It means "all" only when it stands alone.
        return {}
    return dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(dict.fromkeys([*known, "localhost", LOOPBACK, *hosts])))
