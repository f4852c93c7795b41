"""The CPU and memory limits of the machine and of this process's control groups."""

import functools
import math
import os
from collections.abc import Iterator
lazy import re
lazy from pathlib import Path


@functools.cache
def get_cpu_quota(root: str | Path = "/") -> float:
    """Return the smallest cgroup CPU quota in cores, rounded up, or inf if there is none."""
    quotas = [
        _read_fields(cgroup / "cpu.max")
        or _read_fields(cgroup / "cpu.cfs_quota_us") + _read_fields(cgroup / "cpu.cfs_period_us")
        for cgroup in _iter_cgroups("cpu", Path(root))
    ]
    cores = [math.ceil(int(quota[0]) / int(quota[1])) for quota in quotas if quota and quota[0].isdigit()]
    return min(cores, default=math.inf)


@functools.cache
def get_memory_limit(root: str | Path = "/") -> float:
    """Return the smallest of the physical memory and the cgroup memory limits, in bytes."""
    has_sysconf = hasattr(os, "sysconf")
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if has_sysconf else math.inf
    limits = [
        limit
        for cgroup in _iter_cgroups("memory", Path(root))
        for file_name in ("memory.max", "memory.limit_in_bytes")
        for limit in _read_fields(cgroup / file_name)
    ]
    return min([physical_bytes, *(int(limit) for limit in limits if limit.isdigit())])


def check_result_size(byte_count: float, remedy: str) -> None:
    """Raise `MemoryError` above the limit. The allocation itself would succeed, since Linux overcommits."""
    if byte_count > get_memory_limit():
        raise MemoryError(
            f"The result would take about {byte_count / 1e9:.1f} GB, but this process may use "
            f"{get_memory_limit() / 1e9:.1f} GB: {remedy}."
        )


def _iter_cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, in cgroups version 1 or 2."""
    for line in _read_text(root / "proc/self/cgroup").split("\n"):
        controllers, _, cgroup_path = line.partition(":")[2].partition(":")
        if not cgroup_path or (controllers and controller not in controllers.split(",")):
            continue
        for mounted_cgroup, mount_point in _find_mounts(controllers and controller, root):
            if Path(cgroup_path).is_relative_to(mounted_cgroup):
                cgroup = Path(cgroup_path).relative_to(mounted_cgroup)
                yield from (root / mount_point.lstrip("/") / path for path in (cgroup, *cgroup.parents))


def _find_mounts(controller: str, root: Path) -> list[tuple[str, str]]:
    """Return (cgroup, mount point) for a version 1 `controller`, or for version 2 if it is "".

    A container can mount its own cgroup instead of the root cgroup, while /proc/self/cgroup has full paths.
    """
    mounts = [("/", f"/sys/fs/cgroup/{controller}")]  # the conventional location
    for line in _read_text(root / "proc/self/mountinfo").split("\n"):
        mount, _, description = line.partition(" - ")
        match description.split(" "):
            case ["cgroup", _, options] if controller in options.split(","):
                mounts.append(_parse_mount(mount))
            case ["cgroup2", *_] if not controller:
                mounts.append(_parse_mount(mount))
    return mounts[1:] or mounts


def _parse_mount(mount: str) -> tuple[str, str]:
    """Return the root and the mount point of a mountinfo entry, which has octal escapes for whitespace."""
    cgroup, mount_point = (
        re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path) for path in mount.split(" ")[3:5]
    )
    return cgroup, mount_point


def _read_fields(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_text(path: Path) -> str:
    """Return "" if the file is unreadable. Like any file name, a cgroup's name need not be valid UTF-8."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
