"""Chooses among a run's logs, and reads them as they grow."""

import re
from collections.abc import Iterator
from pathlib import Path

from hpcbatch.errors import JobError, some_of
from hpcbatch.host import logs
from hpcbatch.report.history import History, Snapshot, latest_of_each_launch
from hpcbatch.store.folder import RunFolder
from hpcbatch.store.launches import Launch, all_launches

_SLURM_LOG = re.compile(r"\d+_(\d+)_log\.out")  # with the task's number
_BYTES_PER_LINE = 2000  # how far back a tail reaches
_BLOCK_BYTES = 1 << 20


class LogReader:
    def __init__(
        self, folder: RunFolder, node: str | None, attempt: int | None, last_lines: int, with_ray: bool
    ) -> None:
        """`node` is a name or a rank. `last_lines` limits what is shown of each log that exists now; 0 is all."""
        self._folder, self._node, self._attempt, self._last_lines = folder, node, attempt, last_lines
        self._with_ray = with_ray
        self._history = History()
        self._offsets: dict[Path, int] = {}
        self._followed: set[Path] = set()  # attempts
        self._has_read = False

    def check_choice(self) -> None:
        snapshots = self._history.read(all_launches(self._folder))
        if self._attempt is not None and not 1 <= self._attempt <= len(snapshots):
            raise JobError(f"There is no attempt {self._attempt}. The run has made {len(snapshots)}, counted from 1.")
        chosen = self._chosen(snapshots)
        if self._node is not None and chosen and not any(map(self._hosts_in, chosen)):
            hosts = [host for each in chosen for host in each.start.all_hosts]
            raise JobError(
                f"The attempt has no node '{self._node}'. Give a rank from 0, or one of: {some_of(hosts, 16)}. "
                "For an earlier attempt, add --attempt."
            )

    def read(self, to_the_end: bool) -> Iterator[tuple[Path, str]]:
        """Yield the new text of each log. An unfinished line is held back, unless `to_the_end`."""
        for path in self._paths():
            try:
                with path.open("rb") as file:
                    if path not in self._offsets and self._last_lines and not self._has_read:
                        start = file.seek(max(0, path.stat().st_size - self._last_lines * _BYTES_PER_LINE))
                        tail = file.read().removesuffix(b"\n").split(b"\n")
                        self._offsets[path] = start + sum(len(line) + 1 for line in tail[: -self._last_lines])
                    file.seek(self._offsets.setdefault(path, 0))
                    while (data := b"".join(file.readlines(_BLOCK_BYTES))) and (
                        data := data if to_the_end else data[: data.rfind(b"\n") + 1]
                    ):
                        self._offsets[path] += len(data)
                        file.seek(self._offsets[path])
                        yield path, _as_last_drawn(logs.readable(data))
            except FileNotFoundError:
                continue
        self._has_read = True

    def saved_folders(self) -> list[Path]:
        folders = dict.fromkeys(path.with_name(f"{logs.host_of(path)}-ray") for path in self._paths())
        return [folder for folder in folders if folder.is_dir()]

    def _chosen(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        if self._attempt is not None:
            return snapshots[self._attempt - 1 : self._attempt]
        latest = latest_of_each_launch(snapshots)
        live = [each for each in latest if not (each.is_over or each.stop) and each.launch.record.alongside]
        self._followed |= {each.attempt.path for each in (*live, *snapshots[-1:])}
        return [each for each in snapshots if each.attempt.path in self._followed]

    def _hosts_in(self, snapshot: Snapshot) -> list[str]:
        start, wanted = snapshot.start, self._node
        if wanted is None:
            return start.all_hosts
        if wanted.isdecimal() and int(wanted) < len(start.hosts):
            return [start.hosts[int(wanted)], *start.followers_of(int(wanted))]
        return [host for host in start.all_hosts if _short(host) == _short(wanted)]

    def _paths(self) -> list[Path]:
        launches = all_launches(self._folder)
        paths: list[Path] = []
        for snapshot in self._chosen(self._history.read(launches)):
            hosts, start = self._hosts_in(snapshot), snapshot.start
            # A node may call itself something else than Slurm does.
            own_names = (beat.host for rank, beat in snapshot.beats.items() if start.hosts[rank] in hosts)
            names = {*map(_short, (*hosts, *own_names))}
            paths += _slurm_logs(snapshot.launch, {n for n, host in enumerate(start.all_hosts) if host in hosts})
            blamed = {each.log for beat in snapshot.beats.values() for each in beat.incidents}
            for path in sorted(snapshot.logs.glob("*.log")):
                # Ray's are full of alarming lines even when all is well.
                if path.name.endswith(("-ray.log", "-driver.log")) and not (self._with_ray or path.name in blamed):
                    continue
                # Under `run`, the tasks of all nodes share one log.
                if self._node is None or path.name.endswith("-task.log") or _short(logs.host_of(path) or "") in names:
                    paths.append(path)
        if launches and self._attempt is None and not any(each.start() for each in launches[-1].attempts()):
            paths += _slurm_logs(last := launches[-1], None)  # It ended before its attempt began.
            paths += sorted(last.logs(0).glob("*.log"))
        return list(dict.fromkeys(paths))


def _slurm_logs(launch: Launch, tasks: set[int] | None) -> list[Path]:
    found = {path: int(name[1]) for path in launch.path.glob("*.out") if (name := _SLURM_LOG.fullmatch(path.name))}
    return [path for path in sorted(found, key=found.__getitem__) if tasks is None or found[path] in tasks]


def _short(host: str) -> str:
    return host.partition(".")[0]


def _as_last_drawn(text: str) -> str:
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.removesuffix("\n").split("\n"))
