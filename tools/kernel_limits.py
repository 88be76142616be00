"""Holds each kernel to its generation's limits. It reads a build's output under `nvcc --resource-usage`.

ptxas itself keeps registers within a kernel's launch bounds, by spilling, and warns of bounds that a multiprocessor
cannot meet. Dynamic shared memory is the tilings' matter: tests/cpp/tiling checks it.
"""

import re
import sys

# A few words of a rare branch do no harm.
MAX_SPILL_BYTES = 64
# Its backward kernels hold several tiles in all 255 registers.
MAX_EVOFORMER_SPILL_BYTES = 144
MAX_STATIC_SHARED_BYTES = 48 * 1024
KERNEL = re.compile(
    r"Compiling entry function '(?P<name>\w+)' for '(?P<code>sm_\w+)'\n"
    r".*\n.* (?P<spilled>\d+) bytes spill stores.*\n"
    r".*Used (?P<registers>\d+) registers(?:.* (?P<shared>\d+) bytes smem)?"
)


def faults_in(log):
    kernels = list(KERNEL.finditer(log))
    if not kernels or len(kernels) != log.count("Compiling entry function"):
        yield "ptxas' report is missing, or in an unknown form"
    yield from (line for line in log.splitlines() if re.match(r"ptxas (warning|error)", line))
    for kernel in kernels:
        most = MAX_EVOFORMER_SPILL_BYTES if "evoformer" in kernel["name"] else MAX_SPILL_BYTES
        if int(kernel["spilled"]) > most or int(kernel["shared"] or 0) > MAX_STATIC_SHARED_BYTES:
            yield "{code}: {registers} registers, {spilled} bytes spilled, {shared} shared: {name}".format_map(kernel)


if __name__ == "__main__":
    log = sys.stdin.read()
    print(*(line for line in log.splitlines() if not re.match(r"ptxas info|\s+\d+ bytes stack|\[\d+/", line)), sep="\n")
    sys.exit("\n".join(faults_in(log)) or 0)
