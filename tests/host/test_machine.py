"""GPU masks, scratch space, addresses and compile caches, on one node."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import questions

from hpcbatch.agent.replicas import caches
from hpcbatch.agent.replicas.environment import cache_variables
from hpcbatch.errors import HpcbatchError
from hpcbatch.host import gpus, machine, network, rpc
from hpcbatch.host.gpus import CUDA, HIP, ROCR


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Call it with the maker whose driver the node is to have."""
    for maker in ("nvidia", "amd"):
        monkeypatch.setattr(gpus, f"_{maker.upper()}_DRIVER", tmp_path / maker)
    return lambda maker: (tmp_path / maker).touch()


@pytest.mark.parametrize(
    ("maker", "env", "last_replica"),
    [
        ("nvidia", {CUDA: "GPU-aa,MIG-bb"}, {CUDA: "MIG-bb"}),
        ("nvidia", {CUDA: "2,3", ROCR: "2,3", "GPU_DEVICE_ORDINAL": "2,3"}, {CUDA: "3"}),
        ("amd", {ROCR: "4,5"}, {ROCR: "4,5", HIP: "1", CUDA: "1"}),
        ("amd", {ROCR: "GPU-aa,GPU-bb"}, {ROCR: "GPU-aa,GPU-bb", HIP: "1", CUDA: "1"}),
        ("amd", {ROCR: "1,2", CUDA: "1,2", "GPU_DEVICE_ORDINAL": "1,2"}, {ROCR: "1,2", HIP: "1", CUDA: "1"}),
        ("amd", {ROCR: "4,5,6,7", HIP: "0,2"}, {ROCR: "4,5,6,7", HIP: "2", CUDA: "2"}),
        ("amd", {HIP: "6,7", CUDA: "0"}, {HIP: "7", CUDA: "7"}),
    ],
)
def test_masks_stack_and_still_select_the_jobs_gpus(driver, maker, env, last_replica):
    driver(maker)
    before, env = gpus.visible_gpus(env), dict(env)
    gpus.settle_masks(env)
    assert gpus.visible_gpus(env) == before and len(before) == 2
    assert env | gpus.mask_for(before[1:], env) == last_replica


def test_gpus_chosen_by_hand(project, cli, driver, monkeypatch):
    project.write(questions(3))
    project.program_stub("nvidia-smi", "for size in 81559 81559 24564 81559; do echo NVIDIA X, $size; done")
    assert gpus.chosen_mask([2, 3], {}) == {CUDA: "2,3", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert (gpus.memory_of(["2", "3"], {}), gpus.memory_of([], {CUDA: "2"})) == (24564 << 20, 81559 << 20)
    assert gpus.chosen_mask([5], {ROCR: "4,5"}) == {ROCR: "5", HIP: "0", CUDA: "0"}
    monkeypatch.delenv(CUDA)
    assert "--gpus names '4', and this process has the GPUs: 0, 1, 2, 3" in cli("run", "--gpus", "3,4", code=2)
    assert "--gpus names '3' twice" in cli("run", "--gpus", "3,3", code=2)


def test_scratch_is_short_wherever_it_lies(tmp_path, monkeypatch):
    long = tmp_path / ("deep" * 30)
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setenv("PLACE", str(long))
    for wanted, lies_there in [(None, False), ("$PLACE/job", True), ("/proc/none", False), ("/$UNSET/x", False)]:
        with machine.scratch_folder(wanted) as scratch:
            real = scratch.resolve()
            assert len(str(scratch)) < 34 and real.is_relative_to(long) == lies_there
            complaints = [each for each in machine.find_warnings(scratch, wanted, False) if "node.scratch" in each]
            assert len(complaints) == (wanted is not None and not lies_there)
        assert not real.exists() and not scratch.is_symlink()


def test_low_limits_and_little_shared_memory_are_explained(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda kind: (512, 512))
    monkeypatch.setattr(machine, "free_shared_memory", lambda: 64 << 20)
    said = " ".join(machine.find_warnings(Path(), None, splits_a_model=True))
    assert "only 512 open files: ask the site to raise ulimit -n" in said and "64 MB free in /dev/shm" in said
    assert "/dev/shm" not in " ".join(machine.find_warnings(Path(), None, splits_a_model=False))


def test_one_interface_for_every_library(monkeypatch):
    monkeypatch.setattr(network, "interfaces", lambda: {"lo": "127.0.0.1", "eth0": "10.0.0.1", "ib3": "10.1.0.1"})
    address = network.own_address(["peer"], "ib*")
    assert network.bound_to(address, {"NCCL_SOCKET_IFNAME": "hsn"}) == {
        "VLLM_HOST_IP": "10.1.0.1",
        "SGLANG_HOST_IP": "10.1.0.1",
        "GLOO_SOCKET_IFNAME": "ib3",
        "NCCL_SOCKET_IFNAME": "hsn",
    }
    with pytest.raises(HpcbatchError, match=r"Set node\.interface to one of: lo, eth0, ib3"):
        network.own_address(["peer"], "hsn0")


def test_the_proxy_is_kept_for_the_outside():
    assert network.without_proxy(["10.0.0.2"], {"NO_PROXY": ".lab"})["no_proxy"] == ".lab,localhost,127.0.0.1,10.0.0.2"
    assert network.without_proxy(["10.0.0.2"], {"no_proxy": "*"}) == {}
    assert [network.is_internal(host) for host in ("node7", "10.1.2.3", "api.example.org")] == [True, True, False]


def test_a_compile_cache_moves_with_its_paths_and_a_damaged_one_is_dropped(tmp_path):
    first, second, third, copy = (tmp_path / name for name in ("first", "second", "third", "caches/a.zip"))
    (first / "triton").mkdir(parents=True)
    (first / "triton/group.json").write_text(f'"{first}/triton/kernel"')
    caches.save(first, copy, tmp_path / "marker-1")
    caches.seed(second, copy)
    assert (second / "triton/group.json").read_text() == f'"{second}/triton/kernel"'
    caches.save(second, copy, tmp_path / "marker-2")
    assert not (tmp_path / "marker-2").exists(), "it has not grown"

    copy.write_bytes(copy.read_bytes()[:100])
    caches.seed(third, copy)
    assert not third.exists()
    caches.save(second, copy, tmp_path / "marker-3")
    caches.seed(third, copy)
    assert (third / "triton/group.json").exists()


def test_a_home_that_cannot_be_written_to_can_still_be_read(tmp_path, monkeypatch):
    (tmp_path / "real/.cache/huggingface").mkdir(parents=True)
    (tmp_path / "real/.netrc").write_text("mine")
    monkeypatch.setenv("HOME", str(tmp_path / "real"))
    assert "HOME" not in cache_variables(tmp_path / "cache")
    monkeypatch.setattr("os.access", lambda path, mode: False)  # root may write anywhere
    home = Path(cache_variables(tmp_path / "cache")["HOME"])
    (home / ".cache/kernels").mkdir()
    assert (home / ".netrc").read_text() == "mine" and (home / ".cache/huggingface").is_dir()
    assert not (tmp_path / "real/.cache/kernels").exists()


def test_only_a_holder_of_the_key_is_heard_or_told_anything():
    heard = []

    def ask(key):
        with socket.create_server((network.LOOPBACK, 0)) as server, ThreadPoolExecutor(1) as thread:
            thread.submit(lambda: rpc.answer(server.accept()[0], b"key", lambda said: heard.append(said) or b"no", 5))
            return rpc.ask(*server.getsockname(), key, b"any rows?", 5)

    assert [ask(b"another"), ask(b"key")] == [None, b"no"] and heard == [b"any rows?"]
    with socket.create_server((network.LOOPBACK, 0)) as silent:
        assert rpc.ask(*silent.getsockname(), b"key", b"any rows?", 0.1) is None
