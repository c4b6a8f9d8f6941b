"""A slow link between the ranks of one machine: the loopback of a network namespace, behind a token bucket."""

import argparse

from benchmarks.harness.cpu_timing import execute
from benchmarks.harness.programs import Failure

SLOW, FREE = "2gbit", "free"
# gloo has only TCP. Open MPI would take shared memory, and shuns the loopback.
MPI_OVER_TCP = {"pml": "ob1", "btl": "tcp,self", "btl_tcp_if_include": "lo", "oob_tcp_if_include": "lo"}


def on_link(rate: str | None) -> list[str]:
    """The words to put before a command. `rate` is FREE or in tc's units, and is for both directions together."""
    if rate is None:
        return []
    limit = "" if rate == FREE else f"tc qdisc add dev lo root tbf rate {rate} burst 512kb latency 200ms && "
    variables = [f"OMPI_MCA_{name}={value}" for name, value in MPI_OVER_TCP.items()]
    return ["unshare", "--net", "sh", "-c", f'ip link set lo up && {limit}exec "$@"', "sh", "env", *variables]


def require_link(parser: argparse.ArgumentParser) -> None:
    try:
        execute([*on_link(SLOW), "true"])
    except (Failure, OSError) as error:
        reason = str(error).splitlines()[-1]
        parser.exit(2, f"a slow link needs root, and iproute2's `ip` and `tc` on the path: {reason}\n")
