"""Gathers the translated nodes into regions, each of which becomes one kiln graph.

ATen's ops keep their order, and with it the order of random draws, collectives and effects. A
region runs when ATen needs one of its values, and takes along whatever else is best computed then.
A product ends the region of its operands too, and joins that of its consumers. So regions stay
small: layers that are alike share kernels, and a saved tensor is freed soon after its last use.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import fx

from kiln.torch import _private
from kiln.torch._placement import Placement, fake, is_update
from kiln.torch._products import ATTENDS, is_product
from kiln.torch._sizes import byte_count

# A value this small is computed at the first chance, to spare it a launch of its own.
SMALL_BYTES = 64 * 1024

IN_TURN = "kiln_in_turn"
"""Marks a node that is not to run early, because of the memory that it would take."""


@dataclass(eq=False)
class Region:
    nodes: list[fx.Node]  # In the graph's order.
    outputs: list[fx.Node]


def schedule(placement: Placement) -> list[fx.Node | Region]:
    """ATen's nodes and the regions, in the order in which they run."""
    return _Scheduler(placement).run()


def _multiplies(node: fx.Node) -> bool:
    return is_product(node) or ATTENDS in node.meta


class _Scheduler:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._reads: dict[fx.Node, list[fx.Node]] = {}
        self._readers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in reversed(placement.nodes):
            is_needed = placement.is_computed(node) and (node in self._readers or is_update(node))
            if is_needed or node in placement.reasons:
                self._reads[node] = placement.reads(node)
                for operand in self._reads[node]:
                    self._readers[operand].append(node)
        self._pending = {node for node in self._reads if node not in placement.reasons}
        self._bytes = {
            node: byte_count(fake(node))
            for reader in self._pending
            for node in (reader, *self._reads[reader])
        }
        self._ready: set[fx.Node] = set()  # Pending nodes that wait for no boundary.
        self._loose_ends: list[fx.Node] = []  # Ready nodes that are products, results or small.

    def run(self) -> list[fx.Node | Region]:
        placement, steps = self._placement, list[fx.Node | Region]()
        freed_by = self._last_waits()
        self._release(freed_by[-1])
        for position, node in enumerate(placement.nodes):
            if not self._is_boundary(node):
                continue
            # Work that comes before a wait overlaps the collective.
            if node.op == "output" or node in placement.barriers or _private.is_wait(node):
                members = {x for x in self._pending if placement.position[x] < position}
            else:
                members = self._cone(self._reads[node], set())
                if members:
                    self._widen(members)
            steps += self._close(members)
            steps += [node] if node in placement.reasons else []
            self._release(freed_by[position])
        return steps

    def _is_boundary(self, node: fx.Node) -> bool:
        return node in self._placement.reasons or (_multiplies(node) and node in self._reads)

    def _can_fuse(self, reader: fx.Node) -> bool:
        return reader in self._pending and not self._is_boundary(reader)

    def _last_waits(self) -> dict[int, list[fx.Node]]:
        """The pending nodes, by the position of the last boundary that they must follow."""
        waits: dict[fx.Node, int] = {}
        grouped, barrier, boundary = defaultdict(list), -1, -1
        sizers = {node for node, _ in self._placement.late_symbols.values()}
        for position, node in enumerate(self._placement.nodes):
            if self._is_boundary(node):
                waits[node] = boundary = position
                if node in self._placement.barriers or node in sizers:
                    barrier = position
            elif node in self._pending:
                earliest = boundary if IN_TURN in node.meta else barrier
                waits[node] = max([earliest, *(waits.get(x, -1) for x in self._reads[node])])
            if node in self._pending:
                grouped[waits[node]].append(node)
        return grouped

    def _release(self, nodes: list[fx.Node]) -> None:
        for node in nodes:
            if is_update(node):
                continue
            self._ready.add(node)
            readers = self._readers[node]
            is_small = self._bytes[node] <= SMALL_BYTES and any(map(self._is_boundary, readers))
            is_result = any(reader.op == "output" for reader in readers)
            if is_small or is_result or _multiplies(node):
                self._loose_ends.append(node)

    def _cone(self, nodes: Iterable[fx.Node], taken: set[fx.Node]) -> set[fx.Node]:
        """The nodes and their ancestors, as far as they are pending and not taken."""
        cone, stack = set(), list(nodes)
        while stack:
            node = stack.pop()
            if node in self._pending and node not in taken and node not in cone:
                cone.add(node)
                stack += self._reads[node]
        return cone

    def _widen(self, members: set[fx.Node]) -> None:
        # A product or a result frees its operands. A result waits, though, if computing it now
        # would part them from a later consumer.
        self._loose_ends = [node for node in self._loose_ends if node in self._pending]
        members.update(node for node in self._loose_ends if _multiplies(node))
        for node in self._loose_ends:
            cone = self._cone([node], members)
            readers = (reader for x in cone for reader in self._readers[x])
            if all(reader in self._ready or not self._can_fuse(reader) for reader in readers):
                members |= cone

        at_hand = members.union(*(self._reads[node] for node in members))
        for node in self._ready_descendants(at_hand):
            cone = self._cone([node], members)
            operands = {x for member in cone for x in self._reads[member]}
            saved = sum(self._bytes[x] for x in operands & at_hand)
            # A member that nothing else reads is then not even stored.
            spent = (x for x in operands & members if set(self._readers[x]) - cone <= members)
            saved += sum(self._bytes[x] for x in spent)
            if saved >= sum(self._cost_of_storing(x, cone) for x in cone):
                members |= cone
                at_hand |= cone | operands

    def _ready_descendants(self, nodes: set[fx.Node]) -> list[fx.Node]:
        found, stack = set(), list(nodes)
        while stack:
            for reader in self._readers[stack.pop()]:
                if reader in self._ready and reader not in found:
                    found.add(reader)
                    stack.append(reader)
        return sorted(found - nodes, key=self._placement.position.__getitem__)

    def _cost_of_storing(self, node: fx.Node, cone: set[fx.Node]) -> float:
        """A boundary needs its operands stored anyway, so storing one early costs only room."""
        readers = [reader for reader in self._readers[node] if reader not in cone]
        if not readers:
            return 0
        return self._bytes[node] * (2 if all(map(self._can_fuse, readers)) else 0.5)

    def _close(self, members: set[fx.Node]) -> list[Region]:
        """One region for each device. GPUs may read the host's scalars, before any is updated."""
        self._pending -= members
        self._ready -= members
        has_gpu = any(fake(node).is_cuda for node in members)
        groups = defaultdict(list)
        for node in sorted(members, key=self._placement.position.__getitem__):
            device = fake(node).device
            turn = 1 if device.type == "cuda" else 2 if has_gpu and is_update(node) else 0
            groups[turn, device.index].append(node)
        return [self._region(nodes) for _, nodes in sorted(groups.items())]

    def _region(self, nodes: list[fx.Node]) -> Region:
        inside = set(nodes)
        return Region(
            nodes, [x for x in nodes if is_update(x) or not inside.issuperset(self._readers[x])]
        )
