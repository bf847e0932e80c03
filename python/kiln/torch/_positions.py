"""Lets blocks that know their position, as by a `layer_idx`, share a trace.

The position is traced as a symbol. That is enough for arithmetic, but Dynamo fixes the index of a
list, such as a key-value cache's list of layers. So during a block's call, such a list is replaced
by an object that compares the index with another symbol, which gives one guard for every block.

That is right only if every way to the list leads through the stand-in. Its count of references
proves it, and without the proof a block gets a trace of its own.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from kiln.torch._blocks import Stack

# A cache may be a pair of caches.
_NESTING = 2

# The attributes that hold one list or dict. Each is an object's `__dict__` and a name in it.
type _Places = list[tuple[dict[str, Any], str]]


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
    """A list or a dict with an entry for each block, which keeps one of them at hand.

    Its own items are always up to date, since Dynamo unpacks those whatever its methods say.
    """

    kiln_is_at_hand = False

    def aim(self, position: int) -> None:
        self.kiln_position, self.kiln_entry = position, self[position]  # type: ignore[index]
        self.kiln_is_at_hand = True

    def _is_ours(self, key: Any) -> bool:
        return self.kiln_is_at_hand and isinstance(key, int) and key == self.kiln_position


class _ListFocus(Focus, list[Any]):
    def __getitem__(self, key: Any) -> Any:
        return self.kiln_entry if self._is_ours(key) else super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


class _DictFocus(Focus, dict[Any, Any]):
    def aim(self, position: int) -> None:
        super().aim(position)
        # An encoder-decoder's cache has a flag for each block, which that block sets.
        self.kiln_with_flag = self | {position: False}, self | {position: True}

    def __getitem__(self, key: Any) -> Any:
        return self.kiln_entry if self._is_ours(key) else super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(value, bool) and self._is_ours(key):
            self.kiln_entry = value
            super().update(self.kiln_with_flag[1 if value else 0])
        else:
            self.kiln_is_at_hand = False
            super().__setitem__(key, value)

    def __contains__(self, key: Any) -> bool:
        return self._is_ours(key) or super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self.kiln_entry if self._is_ours(key) else super().get(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _writing(name: str) -> Callable[..., Any]:
    def method(self: Focus, /, *args: Any, **kwargs: Any) -> Any:
        self.kiln_is_at_hand = False
        return getattr(super(Focus, self), name)(*args, **kwargs)

    return method


_LIST_WRITES = "__iadd__ __imul__ __setitem__ append extend insert remove reverse sort"
_DICT_WRITES = "__ior__ popitem setdefault update"
for _kind, _names in ((_ListFocus, _LIST_WRITES), (_DictFocus, _DICT_WRITES)):
    for _name in f"__delitem__ clear pop {_names}".split():
        setattr(_kind, _name, _writing(_name))

_FOCUSES: dict[type, type] = {list: _ListFocus, dict: _DictFocus}
_ORIGINALS = {focus: kind for kind, focus in _FOCUSES.items()}
_CONTAINERS = {*_FOCUSES, *_ORIGINALS}
_PLAIN = {*_CONTAINERS, Tensor, tuple, bool, int, float, str, type(None)}


def at_position(block: Callable[..., Any], position: int) -> Callable[..., Any]:
    """Replaces the lists that a block's arguments hold, for the length of each call."""

    def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        owners = _states([*args, *kwargs.values()])
        if not owners:
            return block(module, *args, **kwargs)
        found = _places(owners, position)
        focuses = [_focus(places, position) for places in found]
        try:
            return block(module, *args, **kwargs)
        finally:
            for places in reversed(found):
                _release(places, focuses)

    return run


def _places(owners: list[dict[str, Any]], position: int) -> list[_Places]:
    reached = {id(x): x for x in owners}
    for _ in range(_NESTING - 1):
        reached |= {id(x): x for owner in reached.values() for x in _states(owner.values())}
    found = defaultdict(list)
    for owner in reached.values():
        for name, value in owner.items():
            if type(value) in _CONTAINERS and _is_by_block(value, position):
                found[id(value)].append((owner, name))
    return list(found.values())


def _focus(places: _Places, position: int) -> Focus | None:
    owner, name = places[0]
    if type(owner[name]) in _FOCUSES and not _convert(places, _FOCUSES):
        return None
    focus: Focus = owner[name]
    focus.kiln_is_at_hand = False
    focus.aim(position)
    return focus


def _release(places: _Places, focuses: list[Focus | None]) -> None:
    """A stand-in that the block has kept a reference to stays, as the list that it now is."""
    if focuses[-1] is None:
        focuses.pop()
        return
    vars(focuses[-1]).clear()
    identity = id(focuses.pop())
    if places := [(owner, name) for owner, name in places if id(owner.get(name)) == identity]:
        _convert(places, _ORIGINALS)


def _convert(places: _Places, kinds: dict[type, type]) -> bool:
    """Replaces a container with a copy of another kind, unless anything else refers to it."""
    owner, name = places[0]
    if sys.getrefcount(owner[name]) > len(places) + 1:  # The call's argument is one more.
        return False
    copy = kinds[type(owner[name])](owner[name])
    for owner, name in places:
        owner[name] = copy
    return True


def _is_by_block(value: Any, position: int) -> bool:
    """A list of tensors is left alone, as it may be passed to an op."""
    if isinstance(value, list):
        return 0 <= position < len(value) and bool(_states([value[position]]))
    return position in value


def _states(values: Iterable[Any]) -> list[dict[str, Any]]:
    """The attributes of those that are plain objects."""
    return [
        state
        for x in values
        if not (type(x) in _PLAIN or callable(x) or isinstance(x, Tensor))
        and type(state := getattr(x, "__dict__", None)) is dict
    ]
