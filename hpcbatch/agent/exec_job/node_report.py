"""What one node finds out about itself, its peers and a shared folder, for `doctor`."""

import contextlib
import os
import shutil
import socket
import time
from pathlib import Path

from msgspec import Struct

from hpcbatch.agent.exec_job.cluster import ExecNode
from hpcbatch.engines.toolchain import Toolchain, find_toolchain
from hpcbatch.errors import HpcbatchError, describe
from hpcbatch.host import disk, gpus, machine, network
from hpcbatch.host.packages import versions
from hpcbatch.polling import wait_for
from hpcbatch.store import files

_SECONDS_TO_CONNECT = 5
_MOST_PEERS = 8
_FOLDER_TRIES = 20


class FolderReport(Struct, frozen=True):
    file_system: str
    free_bytes: int
    hard_links: bool
    exclusive_create: bool
    seconds_to_sync: float


class NodeReport(Struct, frozen=True):
    host: str
    gpus: list[str]  # the ones that the job may use
    gpu_models: list[str]
    cpus: int
    memory_bytes: int
    versions: dict[str, str]
    interfaces: dict[str, str]
    address: str | None
    reaches: dict[str, bool]
    scratch: str
    scratch_free_bytes: int
    shared_memory_free_bytes: int
    limits: dict[str, int | None]
    folder: FolderReport
    seconds_to_see_peers: float | None  # until the peers' new files were visible
    problems: list[str]
    notes: list[str]
    toolchain: Toolchain | None = None


def examine_folder(folder: Path) -> FolderReport:
    first, second = files.temporary_in(folder), files.temporary_in(folder)
    try:
        files.write(first, b"\n")
        links, is_exclusive = files.link(first, second) is not None, not files.create(first, b"\n")
        began = time.monotonic()
        for _ in range(_FOLDER_TRIES):
            files.replace(first, bytes(4096))
        seconds = (time.monotonic() - began) / _FOLDER_TRIES
    finally:
        files.remove(first)
        files.remove(second)
    return FolderReport(
        disk.file_system(folder), shutil.disk_usage(folder).free, links, is_exclusive, round(seconds, 4)
    )


def examine_node(own: ExecNode) -> NodeReport:
    exec_job, shared, hosts, node, scratch = own.job, own.attempt.path, own.hosts, own.index, own.scratch
    resources, problems = exec_job.resources, []
    notes = machine.find_warnings(scratch, resources.node.scratch, splits_a_model=True)
    address, delay = None, None
    reaches: dict[str, bool] = {}
    try:
        address = network.own_address(hosts[:node] + hosts[node + 1 :], resources.node.interface)
        reaches, delay = _test_peers(shared, hosts, node, address, resources.timeouts.join)
    except (HpcbatchError, OSError) as error:
        files.create(shared / f"address-{node}", b"none")
        problems.append(describe(error))
    if unreached := [host for host, reached in reaches.items() if not reached]:
        problems.append(f"cannot reach {', '.join(unreached)}: set node.interface to one that the nodes share.")
    if delay is not None and delay > resources.timeouts.silence / 2:
        problems.append(f"sees other nodes' files only after {delay:.0f} s: set timeouts.silence to {3 * delay:.0f}.")
    visible = gpus.visible_gpus(os.environ)
    if len(visible) < exec_job.record.gpus:
        problems.append(f"sees {len(visible)} of the {exec_job.record.gpus} GPU(s) asked for: see slurm.gpu_request.")
    installed = gpus.installed_gpus()
    if visible and not installed:
        notes.append("has no GPU driver that answers, although the job was given GPUs.")
    toolchain = find_toolchain()
    if installed and versions().keys() & {"vllm", "sglang"}:
        problems += toolchain.problems()
    if not (folder := examine_folder(shared)).exclusive_create:
        problems.append(
            "has a file system that ignores exclusive creation (O_EXCL), so two nodes could claim one shard: "
            "choose another output."
        )
    return NodeReport(
        host=hosts[node],
        gpus=visible,
        gpu_models=sorted({f"{gpu.name}, {gpu.memory / (1 << 30):.0f} GB" for gpu in installed}),
        cpus=machine.allocated_cpus(),
        memory_bytes=machine.allocated_memory(),
        versions=versions(),
        interfaces=network.interfaces(),
        address=address,
        reaches=reaches,
        scratch=str(scratch.resolve().parent),
        scratch_free_bytes=shutil.disk_usage(scratch).free,
        shared_memory_free_bytes=machine.free_shared_memory(),
        limits=machine.limits(),
        folder=folder,
        seconds_to_see_peers=delay,
        problems=problems,
        notes=notes,
        toolchain=toolchain,
    )


def _test_peers(
    shared: Path, hosts: list[str], node: int, address: str, seconds: float
) -> tuple[dict[str, bool], float | None]:
    """Each node listens, tries the ports of the next few, and then waits for those that try its own."""
    steps = range(1, min(len(hosts), _MOST_PEERS + 1))
    ahead, behind = ([(node + sign * step) % len(hosts) for step in steps] for sign in (1, -1))
    with socket.create_server((address, 0), backlog=_MOST_PEERS) as server:
        files.create(shared / f"address-{node}", f"{address} {server.getsockname()[1]}".encode())
        endpoints = _read_from_peers(shared, "address", {*ahead, *behind}, seconds)
        present = {peer for peer, endpoint in endpoints.items() if endpoint != "none"}
        reaches = {hosts[peer]: _answers(endpoints[peer]) for peer in ahead if peer in present}
        files.create(shared / f"tried-{node}", b"yes")
        _read_from_peers(shared, "tried", present, seconds)
    began = time.monotonic()
    files.create(shared / f"seen-{node}", b"yes")
    _read_from_peers(shared, "seen", present, seconds)
    return reaches, round(time.monotonic() - began, 2) if present else None


def _read_from_peers(shared: Path, name: str, peers: set[int], seconds: float) -> dict[int, str]:
    found: dict[int, str] = {}

    def has_all() -> bool:
        for peer in peers - found.keys():
            if text := files.read(shared / f"{name}-{peer}"):
                found[peer] = text.decode()
        return len(found) == len(peers)

    wait_for(has_all, seconds, 0.05)
    return found


def _answers(endpoint: str) -> bool:
    address, port = endpoint.split()
    with contextlib.suppress(OSError), socket.create_connection((address, int(port)), _SECONDS_TO_CONNECT):
        return True
    return False
