"""The folder of a sweep: its runs, and a file that says which values each of them has."""

from collections.abc import Container
from typing import Any

from msgspec import Struct, structs

from hpcbatch.errors import HpcbatchError
from hpcbatch.store import files
from hpcbatch.store.folder import RunFolder


class Member(Struct, frozen=True):
    label: str
    values: dict[str, Any]
    is_current: bool = True  # False: only an earlier command had this combination
    replaces: str | None = None  # the plan of its run from before a --reuse or --restart that has not reached it yet


class Sweep(Struct, frozen=True):
    members: list[Member]
    is_trial: bool = False
    command: str = "submit or run"  # the one that was last given for all members

    @property
    def current(self) -> list[Member]:
        return [member for member in self.members if member.is_current]

    def folder_of(self, parent: RunFolder, member: Member) -> RunFolder:
        return RunFolder(parent.path / (f"{member.label}.trial" if self.is_trial else member.label))

    def runs(self, parent: RunFolder, all_members: bool = False) -> list[tuple[Member, RunFolder]]:
        """Return the members that have a run. Unless `all_members`, one that is yet to be replaced counts as none."""
        found = ((each, self.folder_of(parent, each)) for each in (self.members if all_members else self.current))
        return [
            (member, folder)
            for member, folder in found
            if folder.holds_a_run() and (all_members or folder.manifest.plan != member.replaces)
        ]

    def replacing(self, parent: RunFolder, labels: Container[str], command: str) -> "Sweep":
        """Mark these members' runs as outdated. Then an interrupted command leaves no mix of old and new ones."""
        plans = {member.label: run.manifest.plan for member, run in self.runs(parent, True) if member.label in labels}
        members = [structs.replace(each, replaces=plans.get(each.label)) for each in self.members]
        return Sweep(members, self.is_trial, command)


def read_sweep(folder: RunFolder) -> Sweep | None:
    if (sweep := files.read_record(folder.sweep_file, Sweep)) is None and folder.sweep_file.exists():
        raise HpcbatchError(f"{folder.sweep_file} is damaged. Restore it. Each run in its folder also works by itself.")
    return sweep


def save_sweep(folder: RunFolder, sweep: Sweep) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    files.replace(folder.sweep_file, files.encode(sweep))
