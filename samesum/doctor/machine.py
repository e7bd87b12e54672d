"""Describes a node's cards, links, peer access and versions."""

import re
import subprocess
from collections import Counter
from shutil import which
from typing import NamedTuple

import torch

from samesum.core.cards import why_unsupported
from samesum.core.records import provenance
from samesum.doctor.findings import Finding, failed, noted, passed, skipped
from samesum.torch_backend import Group
from samesum.torch_backend.kernels.device import card_of
from samesum.torch_backend.ranks.joining import without_peer_access


class Node(NamedTuple):
    """The GPUs that a rank sees on its node."""

    cards: list[str]
    cut_off: list[tuple[int, int]]  # pairs of which the first has no peer access to the second
    topology: str  # as `nvidia-smi topo -m` prints it
    refusal: str = ""  # why no kernel can be built for the card of rank 0


def describe_node(group: Group) -> Node:
    if group.device.type == "cpu":
        return Node([], [], "")
    gpus = range(torch.cuda.device_count())
    topology = ""
    cards = [
        f"{card.name} (sm_{card.major}{card.minor}, {card.multi_processor_count} SMs)"
        for card in map(torch.cuda.get_device_properties, gpus)
    ]
    if which("nvidia-smi"):
        topology = subprocess.run(["nvidia-smi", "topo", "-m"], capture_output=True, text=True, check=False).stdout
    return Node(cards, without_peer_access(), topology, why_unsupported(card_of(group.device)))


def unseen_gpus() -> list[Finding]:
    """Return a failure if the machine has NVIDIA's driver. Call it when a run fell back to the CPU by itself."""
    if not which("nvidia-smi"):
        return []
    remedy = "check nvidia-smi, CUDA_VISIBLE_DEVICES and that torch is a CUDA build, or give --device cpu"
    return [failed("GPUs", "this machine has NVIDIA's driver, but torch finds no GPU", remedy)]


def _cards(node: Node) -> Finding:
    """List the cards, and fail if kernels cannot be built for them or they are of several kinds."""
    if node.refusal:
        return failed("cards", node.refusal, "mend that, or name other cards in CUDA_VISIBLE_DEVICES")
    kinds = Counter(node.cards)
    listed = ", ".join(f"{count} x {name}" for name, count in kinds.items())
    if len(kinds) > 1:
        return failed("cards", f"they differ: {listed}", "name cards of one kind in CUDA_VISIBLE_DEVICES")
    return passed("cards", listed) if kinds else skipped("cards", "needs a GPU")


def _links(node: Node) -> Finding:
    """Count the pairs of GPUs by kind of link. The topology has all of the node's GPUs, visible or not."""
    matrix = [line.split()[1:] for line in re.findall(r"^GPU\d+\s.*", node.topology, re.MULTILINE)]
    kinds = Counter(cell for index, row in enumerate(matrix) for cell in row[:index])
    if not kinds:
        return skipped("links", "nvidia-smi gave no topology")
    return noted("links", ", ".join(f"{kind} for {count} of {kinds.total()} pairs" for kind, count in kinds.items()))


def _peer_access(node: Node) -> Finding:
    if not node.cut_off:
        return passed("peer access", "between all cards")
    return failed(
        "peer access",
        "GPU {} cannot reach GPU {}, so groups with both take NCCL".format(*node.cut_off[0]),
        "name cards that `nvidia-smi topo -p2p r` joins in CUDA_VISIBLE_DEVICES; on NVSwitch, start the fabric manager",
    )


def node_findings(node: Node) -> list[Finding]:
    """Return the findings on the node's versions, cards, links and peer access."""
    versions = noted("versions", ", ".join(map(" ".join, provenance("")["versions"].items())))
    if len(node.cards) < 2:
        return [versions, _cards(node), *(skipped(what, "needs two GPUs") for what in ("links", "peer access"))]
    return [versions, _cards(node), _links(node), _peer_access(node)]
