"""What this machine, or the container on it, has to give."""

import ipaddress
import math
from pathlib import Path
from urllib.parse import urlsplit

_CGROUP = Path("/sys/fs/cgroup")  # Version 2. A container sees its own group at the root.


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def is_local_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def available_memory() -> int:
    """Bytes that this process can still take."""
    import psutil

    free: int = psutil.virtual_memory().available
    if (limit := _read("memory.max")) in ([], ["max"]):
        return free
    fields = _read("memory.stat")
    return min(free, int(limit[0]) - int(fields[fields.index("anon") + 1]))


def processor_quota() -> int | None:
    """How many cores' time a container may use, if that is limited."""
    quota, period = _read("cpu.max") or ["max", ""]
    return None if quota == "max" else math.ceil(int(quota) / int(period))


def _read(name: str) -> list[str]:
    return (_CGROUP / name).read_text().split() if (_CGROUP / name).exists() else []
