"""What `check` and `doctor` print."""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal as file_size

from hpcbatch.report.wording import expectations

if TYPE_CHECKING:
    from hpcbatch import Check
    from hpcbatch.agent.exec_job.node_report import FolderReport, NodeReport
    from hpcbatch.engines.toolchain import Toolchain
    from hpcbatch.launch.doctor import Findings

_PROMPT_CHARACTERS = 1500


def describe_check(check: "Check") -> str:
    if check.sweep:
        return "\n\n".join(f"== {label} ==\n{describe_check(each)}" for label, each in check.sweep.items())
    spread = f", each on {check.nodes_per_replica} nodes" if check.nodes_per_replica > 1 else ""
    tokens = _pairs({name: f"{count:,}" for name, count in check.prompt_tokens.items()})
    overflow = (
        "" if check.overflow_share is None else f"{check.overflow_share:.1%} exceed the context of {check.context:,}"
    )
    rest = {"max_tokens": "the rest of the context"} if check.sampling else {}
    about = "about " if check.rows_are_estimated else ""
    facts = {
        "input": f"{about}{check.rows:,} rows in {check.shards:,} shards" if check.rows else "",
        "reuse": ""
        if check.samples_reused is None
        else f"{check.samples_reused:,} samples are kept, and {check.samples_to_generate:,} are to be generated",
        "model": f"{check.model}{f' at {check.revision[:12]}' if check.revision else ''}, on {check.engine}",
        "sampling": _pairs(rest | check.sampling),
        "parsers": _pairs({"reasoning": check.reasoning_parser or "none", "tools": check.tool_parser or "none"})
        if check.sampling
        else "",
        "prompt tokens": tokens and f"{tokens} (of {check.rows_sampled:,} rows)",
        "overflow": overflow,
        "layout": f"{check.nodes} node(s), {check.replicas} replica(s){spread}, tp {check.tp} x pp {check.pp}, "
        f"{check.shards_per_rank:,} shards per rank",
        **{f"llm[{name}] ": _other_model(each) for name, each in check.models.items()},
        "asks for": check.request,
    }
    prompt = check.first_prompt or ""
    if len(prompt) > _PROMPT_CHARACTERS:
        half = _PROMPT_CHARACTERS // 2
        prompt = f"{prompt[:half]}\n[... {len(prompt) - 2 * half:,} more characters ...]\n{prompt[-half:]}"
    lines = _table(facts)
    if check.forecasts:
        width = max(len(each.size) for each in check.forecasts)
        lines.append("forecast")
        for each in check.forecasts:
            expected = expectations(each) or "not known"
            lines.append(f"  {each.size:<{width}}  {each.gpus} GPU(s): {expected}")
        basis = dict.fromkeys(line for each in check.forecasts for line in each.basis)
        lines += textwrap.wrap(" ".join(basis), 116, initial_indent="  ", subsequent_indent="  ")
    if prompt:
        lines += ["first prompt", textwrap.indent(prompt.removesuffix("\n"), "  | ", lambda line: True)]
    lines += [f"Note: {note}" for note in check.notes]
    lines.append("The job can run. See the notes above." if check.notes else "The job can run.")
    return "\n".join(lines)


def _other_model(facts: Mapping[str, Any]) -> str:
    gpus = f", on GPU {', '.join(map(str, facts['gpus']))} of a node" if facts["gpus"] else ""
    return "{model}, on {engine}: {replicas} replica(s), tp {tp} x pp {pp}".format_map(facts) + gpus


def describe_findings(found: "Findings") -> str:
    lines = ["This machine"]
    lines += _table(
        {
            "versions": _pairs(found.versions),
            "slurm": _pairs(found.slurm),
            "site profile": found.site or "none",
            "model cache": f"{found.model_cache}, {file_size(found.model_cache_free_bytes)} free",
            "folder": f"{found.folder}: {_folder(found.folder_report)}" if found.folder_report else "",
        },
        "  ",
    )
    for node in found.nodes:
        lines += [node.host, *_table(_node(node), "  ")]
    lines += [f"Note: {note}" for note in found.notes]
    return "\n".join(lines if found.problems else [*lines, "No problem found."])


def _node(node: "NodeReport") -> dict[str, str]:
    delay = "" if node.seconds_to_see_peers is None else f", peers' files seen in {node.seconds_to_see_peers:g} s"
    return {
        "GPUs": (", ".join(node.gpus) or "none") + "".join(f" ({model})" for model in node.gpu_models),
        "CPUs, memory": f"{node.cpus}, {file_size(node.memory_bytes)}",
        "versions": _pairs(node.versions),
        "toolchain": _toolchain(node.toolchain) if node.toolchain else "",
        "interfaces": _pairs(
            {name: f"{at} (used)" if at == node.address else at for name, at in node.interfaces.items()}
        ),
        "reaches": _pairs({host: "yes" if reached else "NO" for host, reached in node.reaches.items()}),
        "scratch": f"{node.scratch}, {file_size(node.scratch_free_bytes)} free",
        "/dev/shm": f"{file_size(node.shared_memory_free_bytes)} free",
        "limits": ", ".join(f"{value:,} {name}" for name, value in node.limits.items() if value is not None) or "none",
        "folder": _folder(node.folder) + delay,
    }


def _toolchain(found: "Toolchain") -> str:
    parts = {"driver for CUDA": found.driver_cuda, "PyTorch for CUDA": found.torch_cuda, "nvcc": found.nvcc}
    parts |= {"C compiler": found.c_compiler, "Python.h": found.python_h}
    return _pairs({name: value or "none" for name, value in parts.items()})


def _folder(report: "FolderReport") -> str:
    links = "hard links" if report.hard_links else "no hard links"
    sync = f"{report.seconds_to_sync * 1000:.1f} ms a sync"
    return f"{report.file_system}, {file_size(report.free_bytes)} free, {links}, {sync}"


def _pairs(values: Mapping[str, object]) -> str:
    return textwrap.shorten(", ".join(f"{key} {value}" for key, value in values.items()), 600, placeholder=" ...")


def _table(facts: Mapping[str, str], indent: str = "") -> list[str]:
    return [f"{indent}{name:<14}{value}" for name, value in facts.items() if value]
