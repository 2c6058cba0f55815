"""Orders the visible GPUs so that the two halves of an MI250 card are neighbours.

Four Infinity Fabric links join those halves, and at most two join any others. The kernel's driver
lists each link's bandwidth.
"""

from itertools import combinations
from pathlib import Path
from typing import Any

import torch

NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_XGMI = 11

Address = tuple[int, int]
"""A PCI domain and bus."""


def ordered_gpus() -> list[int]:
    gpus: list[Any] = [*map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))]
    return pair_up([(gpu.pci_domain_id, gpu.pci_bus_id) for gpu in gpus], NODES)


def pair_up(addresses: list[Address], nodes: Path) -> list[int]:
    """Indices of `addresses`: the best-joined pairs, and then any that have no partner."""
    speeds = _link_speeds(nodes)
    pairs = {
        (a, b): speed
        for a, b in combinations(range(len(addresses)), 2)
        if (speed := speeds.get((addresses[a], addresses[b])))
    }
    order: list[int] = []
    for pair in sorted(pairs, key=lambda pair: -pairs[pair]):
        if set(pair).isdisjoint(order):
            order += pair
    return order + [index for index in range(len(addresses)) if index not in order]


def _link_speeds(nodes: Path) -> dict[tuple[Address, Address], int]:
    addresses = {
        int(path.parent.name): (node.get("domain", 0), node["location_id"] >> 8)
        for path in nodes.glob("*/properties")
        if (node := _properties(path)).get("simd_count")
    }
    links = map(_properties, nodes.glob("*/io_links/*/properties"))
    return {
        (addresses[link["node_from"]], addresses[link["node_to"]]): link["max_bandwidth"]
        for link in links
        if link.get("type") == _XGMI and {link["node_from"], link["node_to"]} <= addresses.keys()
    }


def _properties(path: Path) -> dict[str, int]:
    try:
        lines = path.read_text().splitlines()
    except OSError:  # a GPU outside our cgroup
        return {}
    pairs = (line.partition(" ") for line in lines)
    return {name: int(value) for name, _, value in pairs if value.isdigit()}
