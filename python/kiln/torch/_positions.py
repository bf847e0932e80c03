"""Lets blocks that know their position, as by a `layer_idx`, share a trace.

The position is traced as a symbol. That is enough for arithmetic, but Dynamo fixes the index of a
list, such as a key-value cache's list of layers. So during a block's call, such a list is replaced
by an object that compares the index with another symbol, which gives one guard for every block.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from kiln.torch._blocks import Stack

# A cache may be a pair of caches.
_NESTING = 2
_PLAIN = {Tensor, tuple, bool, type(None)}


def positions_in(stack: Stack) -> dict[int, dict[str, int]]:
    """For the id of each block, its integer attributes that count the blocks."""
    found = defaultdict(list)
    for place, block in enumerate(stack):
        for path, module in block.named_modules():
            for name, value in vars(module).items():
                if type(value) is int:
                    found[type(block).forward, path, name].append((place, value))
    positions: dict[int, dict[str, int]] = {id(block): {} for block in stack}
    for (_, _, name), values in found.items():
        # They count all of the stack's blocks, or those of their own kind.
        offsets = {x - place for place, x in values}, {x - i for i, (_, x) in enumerate(values)}
        if len(values) > 1 and 1 in map(len, offsets):
            for place, value in values:
                positions[id(stack[place])][name] = value
    return positions


def source_patterns(names: Iterable[str]) -> list[str]:
    """For `torch.compiler.config.dynamic_sources`."""
    return [rf".*\.{re.escape(name)}$" for name in sorted({*names, "kiln_position"})]


class Focus:
    """Stands for a list or a dict that has an entry for each block, and is one, as code may ask."""

    def __init__(self, entries: Any, position: int) -> None:
        super().__init__(entries)  # type: ignore[call-arg]
        self.kiln_entries, self.kiln_position = entries, position
        self.kiln_entry, self.kiln_is_apart, self.kiln_is_written = entries[position], True, False

    def __getitem__(self, key: Any) -> Any:
        return self.kiln_entry if self._is_ours(key) else self.whole()[key]

    def whole(self) -> Any:
        """Any other use works on the real entries, at the cost of a trace for each block."""
        if self.kiln_is_apart and self.kiln_is_written:
            self.kiln_entries[self.kiln_position] = self.kiln_entry
        self.kiln_is_apart = False
        return self.kiln_entries

    def refresh(self) -> None:
        """Dynamo unpacks a container's own items, whatever its methods say."""

    def _is_ours(self, key: Any) -> bool:
        return self.kiln_is_apart and isinstance(key, int) and key == self.kiln_position


class _ListFocus(Focus, list[Any]):
    def refresh(self) -> None:
        super().clear()
        super().extend(self.kiln_entries)


class _DictFocus(Focus, dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        # An encoder-decoder's cache has a flag for each block, which that block sets.
        if isinstance(value, bool) and self._is_ours(key):
            self.kiln_entry, self.kiln_is_written = value, True
        else:
            self.whole()[key] = value
            self.refresh()

    def __contains__(self, key: Any) -> bool:
        return self._is_ours(key) or key in self.whole()

    def get(self, key: Any, default: Any = None) -> Any:
        return self.kiln_entry if self._is_ours(key) else self.whole().get(key, default)

    def refresh(self) -> None:
        super().clear()
        super().update(self.kiln_entries)


def _on_the_whole(name: str) -> Callable[..., Any]:
    def method(self: Focus, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.whole(), name)(*args, **kwargs)
        self.refresh()
        return result

    return method


_LIST_USES = "__iadd__ __imul__ __setitem__ append extend insert remove reverse sort"
_DICT_USES = """__eq__ __ior__ __iter__ __ne__ __or__ __repr__ __reversed__ __ror__ copy items keys
    popitem setdefault update values"""
for _kind, _names in ((_ListFocus, _LIST_USES), (_DictFocus, _DICT_USES)):
    for _name in f"__delitem__ clear pop {_names}".split():
        setattr(_kind, _name, _on_the_whole(_name))

_FOCUSES: dict[type, type[Focus]] = {list: _ListFocus, dict: _DictFocus}


def at_position(block: Callable[..., Any], position: int) -> Callable[..., Any]:
    """Replaces the lists that a block's arguments hold, for the length of each call."""

    def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        places = _focus(module, [*args, *kwargs.values()], position)
        try:
            return block(module, *args, **kwargs)
        finally:
            for owner, name, focus in places:
                entries = focus.whole()
                if owner.get(name) is focus:
                    owner[name] = entries

    return run


def _focus(
    block: nn.Module, arguments: list[Any], position: int
) -> list[tuple[dict[str, Any], str, Focus]]:
    found, values = [], arguments
    for _ in range(_NESTING):
        owners = [vars(x) for x in values if _has_state(x)]
        found += [
            (x, name, y) for x in owners for name, y in x.items() if _is_by_block(y, position)
        ]
        values = [x for owner in owners for x in owner.values()]
    if not found:
        return []
    # All the ways to a list must lead to one stand-in, or a write by one is not seen by another.
    others = set(map(id, itertools.chain(arguments, *(vars(x).values() for x in block.modules()))))
    focuses = {id(x): _FOCUSES[type(x)](x, position) for *_, x in found if id(x) not in others}
    places = [(owner, name, focuses[id(x)]) for owner, name, x in found if id(x) in focuses]
    for owner, name, focus in places:
        owner[name] = focus
    return places


def _is_by_block(value: Any, position: int) -> bool:
    """A list of tensors is left alone, as it may be passed to an op."""
    if type(value) is list:
        return 0 <= position < len(value) and _has_state(value[position])
    return type(value) is dict and position in value


def _has_state(value: Any) -> bool:
    if type(value) in _PLAIN or isinstance(value, (Tensor, Focus)) or callable(value):
        return False
    return type(getattr(value, "__dict__", None)) is dict
