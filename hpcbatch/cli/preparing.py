"""The commands for getting ready, and `exec`."""

import contextlib
import dataclasses
import json as json_module
import sys
from pathlib import Path

import msgspec

import hpcbatch
from hpcbatch.cli.display import say
from hpcbatch.cli.findings import describe_check, describe_findings
from hpcbatch.cli.flags import DEFAULT_JOB_FILE, ClusterFlags, JobFlags, job_file_if_any
from hpcbatch.errors import HpcbatchError, quoted
from hpcbatch.spec.site import with_site

_NO_FLAGS = JobFlags()
_NO_CLUSTER_FLAGS = ClusterFlags()


def init(job: Path = DEFAULT_JOB_FILE, /, *, force: bool = False, flags: JobFlags = _NO_FLAGS) -> None:
    """Write a commented job file, based on the data's columns and on sinfo.

    Args:
        job: The file to write; by default ./hpcbatch.yaml.
        force: Replace it if it exists.
    """
    from hpcbatch.launch.init import write_job_file

    key = write_job_file(job, flags.overrides(), force)
    named = "" if job == DEFAULT_JOB_FILE else f" {quoted(job)}"
    say(f"{job.read_text('utf-8')}\nWrote {job}. Review its {key}, then: hpcbatch submit{named}")


def check(
    *job: Path,
    restart: bool = False,
    reuse: bool = False,
    fetch: bool = False,
    here: bool = False,
    json: bool = False,
    flags: JobFlags = _NO_FLAGS,
) -> None:
    """Find what would go wrong, without using an allocation.

    Args:
        job: The job file; by default ./hpcbatch.yaml. With several, each is checked against those before it.
        restart: Check it as a new run, whatever the output folder holds.
        reuse: Also count the answers that --reuse would keep, and those that it would generate.
        fetch: Also fetch the weights, as `submit` does. For a script of your own, on nodes without a network.
        here: Check it for `run` on this machine, and not for `submit`.
        json: Print one JSON object, or a list of them for several job files.
    """
    with contextlib.redirect_stdout(sys.stderr):
        found = hpcbatch.check(flags.jobs(job), restart=restart, reuse=reuse, fetch=fetch, here=here)
    if json:
        listed = list(map(dataclasses.asdict, found))
        say(json_module.dumps(listed if len(job) > 1 else listed[0]))
    elif len(job) > 1:
        say("\n\n".join(f"== {file} ==\n{describe_check(each)}" for file, each in zip(job, found, strict=True)))
    else:
        say(describe_check(found[0]))


def doctor(
    job: Path | None = None,
    /,
    *,
    output: Path | None = None,
    json: bool = False,
    flags: ClusterFlags = _NO_CLUSTER_FLAGS,
) -> None:
    """Check the login node. With --nodes, a short job also reports on that many compute nodes.

    Args:
        job: A job file whose cluster settings to use; by default ./hpcbatch.yaml, if there is one.
        output: The folder whose file system to test; by default the job's output, else this one.
        json: Print one JSON object.
    """
    from hpcbatch.launch.doctor import examine

    resources, job_output = flags.resources(job_file_if_any(job))
    folder = (output or (job_output.parent if job_output else Path())).expanduser().absolute()
    with contextlib.redirect_stdout(sys.stderr):
        found = examine(resources, folder, visits_nodes="slurm.nodes" in flags.overrides())
    say(msgspec.json.encode(found).decode() if json else describe_findings(found))
    if found.problems:
        raise HpcbatchError("\n".join(f"Problem: {problem}" for problem in found.problems))


def extend_image(job: Path | None = None, /, *, flags: ClusterFlags = _NO_CLUSTER_FLAGS) -> None:
    """Install what container.image lacks, such as Ray, into a folder beside it. Once for each image.

    Args:
        job: A job file that names the image; by default ./hpcbatch.yaml, if there is one.
    """
    from hpcbatch.container import extend

    resources, _ = flags.resources(job_file_if_any(job))
    say(f"Jobs with this image now use {extend.extend_image(with_site(resources))}.")


def exec_(
    *command: str,
    output: Path = Path("hpcbatch-exec"),
    detach: bool = False,
    flags: ClusterFlags = _NO_CLUSTER_FLAGS,
) -> int:
    """Run any command on a Ray cluster of its own: hpcbatch exec --nodes 2 -- python script.py

    Args:
        command: The command, after --. In it, ray.init() finds the cluster.
        output: Where each call gets a folder for its logs; by default ./hpcbatch-exec.
        detach: Only queue it.
    """
    from hpcbatch.launch import exec_job
    from hpcbatch.slurm import steps

    if steps.is_extra_task():
        return 0
    resources, stream = flags.resources(None)[0], None if detach else sys.stdout.buffer
    with contextlib.redirect_stdout(sys.stderr):  # stdout is the command's.
        return exec_job.exec_command(resources, list(command), output.expanduser().absolute(), stream)


def schema() -> None:
    """Print the JSON Schema of the job file, for editors."""
    from hpcbatch.spec.reference import json_schema

    say(json_module.dumps(json_schema(), indent=2))
