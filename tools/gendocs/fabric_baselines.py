"""The bandwidths that `rankup fabric test` and `rankup fabric report` judge against."""

from rankup.tools.fabrictest.baselines import BASELINES, MARGIN
from rankup.tools.fabrictest.judge import size_text

PAGE = "docs/fabric-baselines.md"

INTRODUCTION = f"""\
# Fabric baselines

The [fabric test](fabric-test.md) fails when the bus bandwidth of its largest message is below the pass mark.
The figures are their publishers' own, in GB/s; none was measured with rankup. Each source is a GitHub repository.

- The pass mark is {MARGIN:.0%} of a published run, or a vendor's own pass mark as it stands.
- A row holds for its node count and for fewer, down to two. It is never stretched to more nodes, since two nodes
  flatter all-reduce. A row for one node holds only for one.
- It applies to a job that uses whole machines on their own fabric. Where a row names two machines, the second has
  the same links and NICs as the first.
- Azure's figure of 450 gives no node count, so it is used only for pairs.

| Machine | Collective | Nodes | Size | Published | Pass mark | Source |
|---|---|---|---|---|---|---|
"""


def generate() -> str:
    rows = [
        (
            ", ".join(f"`{name}`" for name in each.machines),
            each.collective,
            each.nodes,
            size_text(each.size),
            "" if each.is_pass_mark else f"{each.busbw:g}",
            f"{each.floor:g}",
            each.source,
        )
        for each in BASELINES
    ]
    return INTRODUCTION + "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)
