"""The fitted curves: the built-in ones for the H100, and those of a user's own node."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from samesum.core.cost.curves import ROOFLINE, SUM, Curve
from samesum.core.errors import InputError
from samesum.core.files import read_json
from samesum.core.model.kernels import Kernel

KERNEL_RECORD = "kernel_fit"
LINK_RECORD = "link_fit"
PUBLISHED_RECORD = "published_link_fit"


def is_positive(value: Any) -> bool:
    """Return whether `value` is a finite number above zero."""
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _curve(row: Mapping[str, Any], where: str, *, link: bool) -> tuple[Any, Curve]:
    """Parse a row of a fit into its key and its curve. The key is a name, and for a link also the rank count."""
    match row:
        case {"curve": str(name), "kind": "measured" | "shared", "latency_us": latency, "per_us": dict(rates)}:
            ranks = row.get("ranks") if link else 1
            if rates and all(map(is_positive, (latency, *rates.values(), ranks))):
                key = (name, ranks) if link else name
                return key, Curve(latency, rates, SUM if link else ROOFLINE)
    raise InputError(f"{where} is damaged: a row needs a curve, a kind and positive constants")


@dataclass(frozen=True)
class Constants:
    """The curves of the kernels and of the links, and a line for each fit that they came from."""

    kernels: Mapping[str, Curve] = field(default_factory=dict)
    links: Mapping[tuple[str, int], Curve] = field(default_factory=dict)  # by collective and rank count
    sources: tuple[str, ...] = ()

    def kernel(self, name: str) -> Curve:
        if name not in self.kernels:
            raise InputError(f"no fit has the kernel {name}; run `samesum run step_kernels` again")
        return self.kernels[name]

    def us(self, kernel: Kernel) -> float:
        """Return a kernel's modelled time in microseconds."""
        return self.kernel(kernel.curve).us(kernel.work)

    def link(self, op: str, ranks: int) -> Curve:
        """Return a collective's curve. A rank count with no curve takes that of the next larger one."""
        return self.links[op, min(count for name, count in self.links if name == op and count >= ranks)]

    def updated(self, record: Mapping[str, Any], where: str) -> "Constants":
        """Return a copy in which the measured curves of a fit's `record` replace ours. `where` names it in errors.

        Curves timed on a shared device are left out, as such a timing says nothing of a link.
        """
        if record.get("name") not in (KERNEL_RECORD, LINK_RECORD, PUBLISHED_RECORD):
            raise InputError(
                f"{where} holds no fit; give the {LINK_RECORD}.json of `samesum run collectives`, or the "
                f"{KERNEL_RECORD}.json of `samesum run step_kernels`"
            )
        link = record["name"] != KERNEL_RECORD
        provenance = record["provenance"]
        known: Mapping[Any, Curve] = self.links if link else self.kernels
        curves = {}
        for row in (row for row in record["rows"] if "check" not in row):
            key, curve = _curve(row, where, link=link)
            if known and (key not in known or curve.per_us.keys() != known[key].per_us.keys()):
                raise InputError(f"{where} has a curve that the model does not know, {key}; fit it again")
            if row["kind"] == "measured":
                curves[key] = curve
        if not curves:
            raise InputError(f"{where} has no measured timing; fit it on a node with a GPU for each rank")
        if not link and provenance.get("card") == "CPU":
            raise InputError(f"{where} was timed on a CPU, and the model is of a GPU; fit it on one")
        source = f"{provenance.get('source', where)}, on {provenance.get('card')}"
        if not link:
            return Constants({**known, **curves}, self.links, (*self.sources, f"kernels: {source}"))
        counts = ", ".join(map(str, sorted({ranks for _, ranks in curves})))
        return Constants(self.kernels, {**known, **curves}, (*self.sources, f"links of {counts} ranks: {source}"))


@cache
def built_in() -> Constants:
    """Load the H100's curves from the records beside this file, which `make papers` copies from papers/results."""
    constants = Constants()
    for path in sorted(Path(__file__).parent.glob("*.json")):
        constants = constants.updated(read_json(path), "built in")
    return constants
