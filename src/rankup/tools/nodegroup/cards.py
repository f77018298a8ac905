"""Which interface goes on which network card.

A card is not an EFA: on two types card 0 cannot carry one, and on one of those only every fourth card
should. cfn-lint accepts any layout and a wrong one either fails to launch or loses bandwidth, so the
layout is decided here once for all tools. It is the one AWS recommends, which takes a single IP address
a node: https://docs.aws.amazon.com/AWSEC2/latest/UserGuide/efa-acc-inst-types.html
"""

from typing import NamedTuple

from rankup.tools.nodegroup.model import NodeGroup


class Interface(NamedTuple):
    card: int
    device: int
    type: str


PRIMARY = Interface(0, 0, "interface")

# Types whose EFAs are not simply one on each card.
_EFA_CARDS = {
    "p6-b300.48xlarge": range(1, 17),
    "p6e-gb200.36xlarge": range(1, 17, 4),
}


def efa_cards(group: NodeGroup) -> range:
    if not group.has_efa:
        return range(0)
    return _EFA_CARDS.get(group.machine.name, range(group.machine.nics or 0))


def interfaces(group: NodeGroup) -> list[Interface]:
    """The primary interface, which carries IP, then one address-free interface for each EFA."""
    return [PRIMARY, *(Interface(card, 1 if card == 0 else 0, "efa-only") for card in efa_cards(group))]
