"""Tells whether a mask is causal or idle, without reading one that a graph is known to have made.

The note on such a mask counts only while its storage is marked copy-on-write. Whatever asks to
write there clears that mark, even `data` and NumPy, which a tensor's version does not see.
"""

from typing import Any, NamedTuple

import torch

from kiln.torch import _private

_DTYPES = (torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Pattern(NamedTuple):
    """All that two such masks can differ in."""

    layout: tuple[Any, ...]
    fill: bool | float  # Above the diagonal.

    @property
    def hides_future(self) -> bool:
        """If not, it hides nothing, as an encoder's does without padding."""
        return self.fill is False or self.fill < 0

    def note_on(self, mask: torch.Tensor) -> None:
        if type(mask) is torch.Tensor:
            _private.mark_unwritten(mask)
            mask.untyped_storage().kiln_pattern = self, mask.storage_offset()

    def describes(self, mask: Any) -> bool:
        """It depends on the values alone, so a checkpoint's replay gets the same answer."""
        if type(mask) is not torch.Tensor or _layout(mask) != self.layout:
            return False
        if _note(mask) == self:
            return True
        is_capturing = mask.is_cuda and torch.cuda.is_current_stream_capturing()
        return not is_capturing and read(mask) == self


def noted(mask: Any) -> Pattern | None:
    note = _note(mask) if type(mask) is torch.Tensor and could_have_pattern(mask) else None
    return note if note and note.layout == _layout(mask) else None


def read(mask: torch.Tensor) -> Pattern | None:
    """On a GPU, this waits for the values."""
    if not could_have_pattern(mask):
        return None
    with _private.real_tensors():
        values = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-2])]
        kept = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
        fill, is_bool = values[(0,) * (mask.dim() - 1)][-1].item(), mask.dtype == torch.bool
        is_causal = torch.where(kept, values == is_bool, values == fill).all()
        is_all_or_nothing = is_bool or fill == 0 or fill <= torch.finfo(mask.dtype).min
        return Pattern(_layout(mask), fill) if is_all_or_nothing and is_causal else None


def could_have_pattern(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
        return False
    is_static = all(type(size) is int and size for size in x.shape)
    is_square = is_static and x.dim() > 1 and 1 < x.shape[-1] == x.shape[-2]
    has_values = not (x.requires_grad or x.is_meta)
    return is_square and has_values and x.dtype in _DTYPES


def _note(mask: torch.Tensor) -> Pattern | None:
    note, offset = getattr(mask.untyped_storage(), "kiln_pattern", (None, None))
    return note if offset == mask.storage_offset() and _private.is_unwritten(mask) else None


def _layout(mask: torch.Tensor) -> tuple[Any, ...]:
    return mask.dtype, mask.shape, mask.stride()
