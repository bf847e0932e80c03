"""Finds a model's repeated blocks, by their structure."""

from collections import Counter
from collections.abc import Hashable, Iterator

from torch import Tensor, nn

# A stack is the blocks that one module holds.
type Stack = list[nn.Module]


def find_stacks(module: nn.Module) -> list[Stack]:
    """The outermost repeats, such as layers and not their experts, unless those are stages."""
    members = _members(module)
    candidates = [(x, structure(x)) for x in members if _could_be_block(x) and not _is_stage(x)]
    counts = Counter(kind for _, kind in candidates)
    repeated = {type(x).forward for x, kind in candidates if counts[kind] > 1}
    # One that is unlike its neighbours, as a first layer often is, belongs with them.
    stack = [x for x, _ in candidates if type(x).forward in repeated]
    taken = set(map(id, stack))
    within = [found for x in members if id(x) not in taken for found in find_stacks(x)]
    return [stack, *within] if stack else within


def structure(module: nn.Module) -> Hashable:
    """Equal for modules of the same classes, with parameters of the same shapes."""
    tensors = [(name, _shape(x)) for name, x in module.named_parameters(recurse=False)]
    children = [(name, structure(child)) for name, child in module.named_children()]
    return type(module).forward, *tensors, *children


def is_wrapper(module: nn.Module) -> bool:
    """DDP or a checkpoint, for example, whose own code communicates or is best run eagerly."""
    home = getattr(type(module).forward, "__module__", None) or ""
    return home.startswith(("torch.distributed.", "torch.nn.parallel."))


def is_container(module: nn.Module) -> bool:
    """Whether it only holds modules, as a `ModuleList` does, for other code to call."""
    return type(module).forward is nn.Module.forward and "forward" not in vars(module)


def callees(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or else those that it wraps or holds."""
    if is_wrapper(module) or is_container(module):
        for child in module.children():
            yield from callees(child)
    else:
        yield module


def _is_stage(module: nn.Module) -> bool:
    """Whether it is mostly a list of layers. Those normalize, and experts do not."""
    lists = (x for x in module.modules() if isinstance(x, nn.ModuleList | nn.Sequential))
    for members in map(_members, lists):
        layers = [x for x in members if _could_be_block(x) and _normalizes(x)]
        is_repeat = len(set(map(structure, layers))) < len(layers)
        if is_repeat and 2 * sum(map(_size, layers)) > _size(module):
            return True
    return False


def _members(module: nn.Module) -> list[nn.Module]:
    """Its children. Those of a list of lists, or of wrappers, are the ones within."""
    if not isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        return [x for y in module.children() for x in (callees(y) if is_wrapper(y) else [y])]
    # Unlike `children`, these name a module as often as it is listed.
    listed = module.values() if isinstance(module, nn.ModuleDict) else module
    return [x for child in listed if child is not None for x in callees(child)]


def _could_be_block(module: nn.Module) -> bool:
    """A `Linear` is too small: it would be parted from the ops that fuse with it."""
    if is_wrapper(module) or is_container(module) or next(module.parameters(), None) is None:
        return False
    if next(module.children(), None) is not None:
        return True
    is_builtin = any(x.__module__.startswith("torch.nn.") for x in type(module).__mro__[:-2])
    return not is_builtin and not _is_norm(module)


def _normalizes(module: nn.Module) -> bool:
    return any(map(_is_norm, module.modules()))


def _is_norm(module: nn.Module) -> bool:
    ranks = {len(_shape(x)) for x in module.parameters(recurse=False)}
    return ranks == {1}


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _shape(parameter: Tensor) -> tuple[int, ...]:
    return () if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
