import platform

import psutil
import pytest

from llava_trt import memory

V2 = ("0::/pod/job", "pod", "memory.max", "memory.current", "inactive_file")
V1 = ("4:memory:/docker/1", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


@pytest.mark.parametrize(("membership", "group", "limit", "usage", "cache"), [V2, V1])
def test_a_parent_groups_limit_counts_and_its_page_cache_is_free(
    tmp_path, monkeypatch, membership, group, limit, usage, cache
):
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text(f"3:cpu:/\n{membership}\n")
    (tmp_path / group).mkdir()
    for name, text in {limit: "1000", usage: "900", "memory.stat": f"anon 600\n{cache} 300\n"}.items():
        (tmp_path / group / name).write_text(text)
    assert memory.available_memory() == 400

    (tmp_path / group / limit).write_text("max\n")
    assert memory.available_memory() > 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_freed_between_live_blocks_goes_back_to_the_system():
    blocks = [b"x" * (2**16 + number % 2) for number in range(2048)]
    del blocks[::2]
    before = psutil.Process().memory_info().rss
    memory.return_freed_memory()
    assert before - psutil.Process().memory_info().rss > 40 * 2**20
