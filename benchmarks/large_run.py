"""A made-up run folder of 100 million rows and 1,024 replicas, on nodes of 8. All shards but one are empty."""

import contextlib
import itertools
import re
import statistics
import subprocess
import sys
import time
from functools import partial

import local
import msgspec

import hpcbatch
from hpcbatch.agent.context import Node
from hpcbatch.agent.heartbeat import Publisher
from hpcbatch.inputs.planning.sharder import shard_sizes
from hpcbatch.launch.opening import opened
from hpcbatch.launch.resolving import resolve
from hpcbatch.spec.plan import Shard, checksum
from hpcbatch.spec.results import Sample
from hpcbatch.store import claims, files, journal, output
from hpcbatch.store.attempts import Start
from hpcbatch.store.claims import Owner
from hpcbatch.store.commit import clean_up_finished, make_receipt
from hpcbatch.store.heartbeats import Counters, Heartbeat, Timeline

REPLICAS, REPLICAS_A_NODE = 1024, 8
SECONDS_TO_SETTLE, SECONDS_TO_COUNT = 120, 60  # A node looks at the run folder more often at first.
RESUME = """
import sys, hpcbatch
from hpcbatch.agent import main
from hpcbatch.launch.opening import opened
from hpcbatch.launch.resolving import resolve
with opened(resolve(hpcbatch.Run(sys.argv[1]).job, has_gpus=False)) as run:
    launch = run.add_launch("here", 0)
main._pending(launch)
launch.mark_ended()
"""


def open_run(folder, **settings):
    """Each row holds a slot for 3 s, and saves tokens meanwhile."""
    folder.mkdir()
    local.write_rows(folder / "rows.jsonl", [{"prompt": "3"}] * 20_000)
    engine = {"name": "simulated_engines:Slots", "args": {"slots": 256, "report": str(folder / "report.json")}}
    job = hpcbatch.load_job(local.write_job(folder, engine=engine, **settings))
    with opened(resolve(job, has_gpus=False)) as run:
        return run


def repeat_first_shard(run, sizes):
    """Enlarges the plan. Only shards of the first one's size can then be read."""
    plan, starts = run.folder.plan, itertools.accumulate(sizes, initial=0)
    piece = plan.shards[0].pieces[0]
    shards = [
        Shard([msgspec.structs.replace(piece, first_row=at, rows=n)]) for at, n in zip(starts, sizes, strict=False)
    ]
    path = run.folder.plan_file(run.folder.manifest.plan)
    files.replace(path, msgspec.json.encode(msgspec.structs.replace(plan, shards=shards)))
    return type(run.folder)(run.folder.path)


def heartbeat(rank, counter, endpoint=None):
    replicas = list(range(REPLICAS_A_NODE))
    return Heartbeat(
        counter, f"n{rank}", "working", counter, 8, 8, replicas, Counters(9, 9), None, [], endpoint=endpoint
    )


def begin_attempt(run, nodes):
    launch = run.add_launch("here", 0, alongside=True)
    (attempt := launch.attempt(0)).begin(Start("", [f"n{rank}" for rank in range(nodes)], 0, []))
    for rank in range(nodes):
        attempt.beat(rank, heartbeat(rank, 0))
    return launch, attempt


def commit_empty(folder, shards):
    receipt = make_receipt(checksum(b""), [], Owner(1, 0, 0, 0), False, 0)
    for shard in shards:
        folder.shard_file(shard).touch()
        folder.answers_file(shard, receipt.checksum).touch()
        (folder.receipts / f"{folder.shard_name(shard)}.{receipt.checksum}.json").write_bytes(files.encode(receipt))


def long_sample(row):
    return Sample(row, 0, "word " * 100, "stop", 100, 100)


def large_run(place, options):
    total, sizes = options.rows or 100_000_000, []
    run = open_run(place / "large")
    rule, cut = shard_sizes(run.resolved.job, total), 0
    while cut < total:
        sizes.append(min(rule.at(cut), total - cut))
        cut += sizes[-1]
    folder, nodes = repeat_first_shard(run, sizes), REPLICAS // REPLICAS_A_NODE
    launch, attempt = begin_attempt(run, nodes)
    for rank in range(nodes):
        attempt.save_timeline(rank, Timeline([], [], {}))
    # What a node and its replicas leave in a launch: our logs, and submitit's two.
    for node, name in itertools.product(range(nodes), ["ray", "driver", "out", "err", *range(REPLICAS_A_NODE)]):
        launch.log(0, f"n{node}-{name}").touch()

    # Three quarters are done, and each replica has two shards open.
    done = max(0, len(sizes) * 3 // 4 - REPLICAS)
    commit_empty(folder, range(done))
    first = [output.added_values([long_sample(row)], folder.plan) for row in range(sizes[0])]
    local.write_rows(folder.shard_file(0), [{"prompt": "3"} | added for added in first])
    samples = [long_sample(row) for row in range(1000)]
    for shard in range(done, min(len(sizes), done + 2 * REPLICAS)):
        owner = Owner(launch.number, 0, *divmod(shard % REPLICAS, REPLICAS_A_NODE))
        claims.claim(folder, shard, owner, lambda other: False)
        with contextlib.closing(journal.Journal(folder, shard, owner, 0)) as own:
            own.append([*map(journal.encode, [*samples, journal.Summary(len(samples))])])
    print(f"{total:,} rows in {len(sizes):,} shards, {REPLICAS:,} replicas")
    for command in ("status", "show"):
        seconds = statistics.median(local.watch([*local.HPCBATCH, command, folder.path])[0] for _ in range(3))
        print(f"  {command}: {seconds:.1f} s")
    launch.mark_ended()
    seconds, _ = local.watch([sys.executable, "-c", RESUME, folder.path])
    print(f"  resume, up to the list of pending shards: {seconds:.1f} s")
    commit_empty(folder, range(done, len(sizes)))
    clean_up_finished(folder)
    print(f"  finished: {sum(1 for _ in folder.path.rglob('*')):,} files and folders", flush=True)


def file_operations(place, options):
    for replicas in (8, REPLICAS):
        rate = operations_a_second(place / str(replicas), replicas // REPLICAS_A_NODE)
        print(f"beside {replicas:,} replicas: {rate:.1f} file operations a second, by a node with one", flush=True)


def operations_a_second(place, nodes):
    """Counts, with strace, the calls that name the run folder, while one real node works beside made-up ones."""
    run = open_run(place, shard_rows=4000)
    repeat_first_shard(run, [4000] * (2 * nodes * REPLICAS_A_NODE))
    launch, attempt = begin_attempt(run, nodes)
    here = Node(launch, attempt, Start("", ["localhost"], 0, []), 0, place)
    publishers = [Publisher(here, partial(heartbeat, rank), partial(attempt.beat, rank)) for rank in range(nodes)]
    for publisher in publishers:
        publisher.start()
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-y", "-ttt", "-e", "trace=%file,fsync", "-o", place / "calls"]
    command = [*trace, *local.HPCBATCH, "run", place / "job.yaml", "--node-rank", "0", "--num-nodes", "2"]
    with subprocess.Popen(
        command, env=local.environment(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as node:
        while not any(run.folder.work.glob("*/*.journal")):
            if node.poll() is not None:
                raise RuntimeError(f"The node did not start: {command}")
            time.sleep(0.5)
        time.sleep(SECONDS_TO_SETTLE)
        began = time.time()
        time.sleep(SECONDS_TO_COUNT)
        hpcbatch.Run(run.folder.path).cancel()
    for publisher in publishers:
        publisher.finish()
    calls = [
        line.split(maxsplit=2) for line in (place / "calls").read_text().splitlines() if str(run.folder.path) in line
    ]
    # Not the second half of an interrupted line, nor fstat, which asks no server.
    calls = [call for call in calls if not re.match(r'<\.\.\.|newfstatat\(\d+<[^>]*>, ""', call[2])]
    command_pid = (place / "calls").read_text().split(maxsplit=1)[0]  # It shows the progress, and is no part of a node.
    return (
        sum(pid != command_pid and 0 <= float(at) - began < SECONDS_TO_COUNT for pid, at, _ in calls) / SECONDS_TO_COUNT
    )
