"""Makes a small write to a large tensor cost only what it writes.

A trace has no writes: it makes a changed copy, and copies that into the input at the end. Where
nothing reads the old values afterwards, ATen can write in place instead.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._placement import fake, is_update, storage_of
from kiln.torch._regions import SMALL_BYTES
from kiln.torch._rewrites import add_node
from kiln.torch._sizes import byte_count, example, geometry, same

aten = torch.ops.aten

# Each of these takes the old tensor first.
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_IN_PLACE = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
}


def write_in_place(graph: fx.Graph, kind: str) -> set[fx.Node]:
    """Returns the nodes that now write."""
    updates = [x for x in graph.nodes if is_update(x) and x.args[0].op == "placeholder"]
    copies = {new: update.args[0] for update in updates for new in _versions(update)}
    copies |= {x: None for x in graph.nodes if x not in copies and _private.custom_op_base(x)}
    if not copies:
        return set()
    writer = _Writer(graph, kind)
    for new in [x for x in graph.nodes if x in copies]:
        writer.write(new, may_overwrite=copies[new])
    for update in updates:
        if update.args[1] is update.args[0]:
            update.replace_all_uses_with(update.args[0])
            graph.erase_node(update)
    return set(writer.writes)


def _old(new: Any) -> fx.Node | None:
    """The tensor that the node is a changed copy of."""
    if not isinstance(new, fx.Node):
        return None
    is_change = new.target in _VIEW_OF or new.target in _IN_PLACE
    return new.args[0] if is_change and not new.kwargs else _private.custom_op_base(new)


def _versions(update: fx.Node) -> list[fx.Node]:
    """The changed copies that lead from an input to its new value, if there is such a chain."""
    chain, node = [], update.args[1]
    while (old := _old(node)) is not None:
        chain.append(node)
        node = old
    return chain if node is update.args[0] else []


class _Writer:
    def __init__(self, graph: fx.Graph, kind: str) -> None:
        self.writes: list[fx.Node] = []
        self._graph, self._kind = graph, kind
        self._aliases = defaultdict(list)  # By storage. Those that are merged share a list.
        for node in graph.nodes:
            self._aliases[storage_of(node)].append(node)

    def write(self, new: fx.Node, may_overwrite: fx.Node | None) -> None:
        """Makes `new` in the memory of its old tensor, if that is safe and pays."""
        old = _old(new)
        assert old is not None
        call = new.all_input_nodes[0] if _private.custom_op_base(new) else new
        if call is new and old is not may_overwrite:
            return  # A copy has been made, and this change fuses with it.
        if not (_is_alike(old, new) and self._is_free(old, new, call, may_overwrite)):
            return
        if self._write_part(old, new) if call is new else self._write_by_op(old, new, call):
            self._aliases[storage_of(old)] += self._aliases[storage_of(new)]
            self._aliases[storage_of(new)] = self._aliases[storage_of(old)]

    def _is_free(
        self, old: fx.Node, new: fx.Node, call: fx.Node, may_overwrite: fx.Node | None
    ) -> bool:
        aliases = self._aliases[storage_of(old)]
        owners = [x for x in aliases if x.op in ("placeholder", "get_attr")]
        if owners != ([may_overwrite] if old is may_overwrite else []):
            return False
        # What a forward pass returns may be saved, and the caller may write the input again.
        results = (user for x in self._aliases[storage_of(new)] for user in x.users)
        if owners and self._kind != "inference" and any(x.op == "output" for x in results):
            return False

        def is_last_copy(node: fx.Node) -> bool:
            return is_update(node) and node.args[0] is may_overwrite

        readers = (user for x in aliases if not is_last_copy(x) for user in x.users)
        return not any(call < reader and not is_last_copy(reader) for reader in readers)

    def _is_apart(self, old: fx.Node, operands: Any) -> bool:
        found: list[fx.Node] = []
        fx.map_arg(operands, found.append)
        return set(self._aliases[storage_of(old)]).isdisjoint(found)

    def _write_by_op(self, old: fx.Node, new: fx.Node, call: fx.Node) -> bool:
        if not self._is_apart(old, _private.operands_besides(call, new)):
            return False
        _private.spare_clone(call, new)
        self.writes.append(call)
        new.replace_all_uses_with(old)
        self._graph.erase_node(new)
        return True

    def _write_part(self, old: fx.Node, new: fx.Node) -> bool:
        """A write to a view of a view is traced as one change within another."""
        changes, part = [new], fake(old)
        while changes[-1].target in _VIEW_OF:
            _, source, *place = changes[-1].args
            with part.fake_mode:
                part = _VIEW_OF[changes[-1].target](part, *fx.map_arg(place, fake))
            if not self._changes_only(source, old, part):
                break
            changes.append(source)
        last = changes[-1]
        is_indexed = last.target in _IN_PLACE
        operands = last.args[1:] if is_indexed else last.args[1:2]
        written = _written_bytes(last) if is_indexed else byte_count(part)
        # The part is stored, read and stored again, where a fused copy reads and writes the whole.
        pays = 2 * byte_count(fake(old)) - 3 * written > SMALL_BYTES
        if not pays:
            return False

        def apart(operand: fx.Node) -> fx.Node:
            is_apart = self._is_apart(old, operand)
            return operand if is_apart else add_node(operand, aten.clone.default, operand)

        with self._graph.inserting_before(new):
            target = old
            for change in changes:
                if change.target in _VIEW_OF:
                    target = add_node(new, _VIEW_OF[change.target], target, *change.args[2:])
            op = _IN_PLACE.get(last.target, aten.copy_.default)
            self.writes.append(
                self._graph.call_function(op, (target, *fx.map_arg(operands, apart)))
            )
        new.replace_all_uses_with(old)
        for change in changes:
            self._graph.erase_node(change)
        return True

    def _changes_only(self, node: fx.Node, old: fx.Node, part: torch.Tensor) -> bool:
        """Whether the node is nothing but a change to that part, which could be made later."""
        is_change = node.target in (*_VIEW_OF, *_IN_PLACE, aten.copy.default) and not node.kwargs
        return (
            is_change
            and len(node.users) == 1
            and all(write < node for write in self.writes[-1:])
            and node.args[0] in self._aliases[storage_of(old)]
            and _has_geometry(fake(node.args[0]), part)
        )


def _written_bytes(change: fx.Node) -> float:
    tensor = fake(change)
    if change.target is not aten.index_put.default:
        return byte_count(fake(change.args[3]))
    indices = {axis: fake(x) for axis, x in enumerate(change.args[1]) if x is not None}
    is_sum = any(change.args[3:])
    # kiln's sums repeat their bits, and ATen's need not. A mask may pick every element.
    if is_sum or any(x.dtype in (torch.bool, torch.uint8) for x in indices.values()):
        return math.inf
    picked = math.prod(
        torch.broadcast_shapes(*([*map(example, x.shape)] for x in indices.values()))
    )
    rest = (example(size) for axis, size in enumerate(tensor.shape) if axis not in indices)
    return int(picked * math.prod(rest) * tensor.element_size())


def _is_alike(old: fx.Node, new: fx.Node) -> bool:
    """Whether the views that were traced of one are right for the other."""
    return storage_of(old) is not None and _has_geometry(fake(old), fake(new))


def _has_geometry(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_like = a.dim() == b.dim() and a.dtype == b.dtype
    return is_like and all(map(same, geometry(a), geometry(b)))
