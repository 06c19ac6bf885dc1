"""What this CPU can do."""

from functools import cache


@cache
def features(chosen: str | None = None) -> frozenset[str]:
    """By LLVM's names. `chosen` is a list such as +avx2,-avx512f that stands in for the real CPU."""
    from llvmlite.binding import get_host_cpu_features

    listed = get_host_cpu_features().flatten() if chosen is None else chosen
    return frozenset(each[1:] for each in listed.split(",") if each.startswith("+"))
