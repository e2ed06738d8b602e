"""Running a module in an engine's precision, with FP32 kept wherever 16 bits would break."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PRODUCTS = _names(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul mm bmm addmm baddbmm "
    "einsum prelu scaled_dot_product_attention multi_head_attention_forward lstm gru"
)
_NORMS = _names("layer_norm group_norm instance_norm rms_norm local_response_norm normalize cosine_similarity")
_GROWING = _names(
    "sum nansum mean prod cumsum cumprod norm linalg_norm linalg_vector_norm var std var_mean std_mean logsumexp "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d pow square exp"
)
_POINTWISE = _names(
    "add radd sub rsub mul rmul div rdiv truediv rtruediv true_divide neg abs sqrt rsqrt reciprocal log log1p log2 "
    "log10 clamp clamp_min clamp_max clip maximum minimum where masked_fill softmax log_softmax"
)
_VIEWS = _names(
    "view view_as reshape expand expand_as squeeze unsqueeze flatten permute transpose getitem contiguous clone "
    "detach repeat select slice"
)


def _is_extreme(value: Any) -> bool:
    """Whether FP16 would turn this number into infinity, or lose it."""
    return isinstance(value, float) and (0 < abs(value) < 1e-6 or 65504 < abs(value) < math.inf)


def convert_weight(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.dtype == dtype:
        return tensor
    if dtype == torch.float16 and tensor.numel() and _is_extreme(float(tensor.abs().max())):
        return tensor.float()
    return tensor.to(dtype)


class MixedPrecision(TorchFunctionMode):
    """Computes norms, reductions and the arithmetic on their results in FP32.

    The module still sees the 16-bit tensors that it expects. Such a tensor may have an FP32 twin, which later
    arithmetic reads in its place: in `x / (x.pow(2).sum().sqrt() + 1e-12)` only the quotient is rounded. Casts
    that nothing reads drop out of the graph, and what the module itself computes in FP32 is left alone.
    """

    def __init__(self, dtype: torch.dtype | None, emulate: bool = False) -> None:
        """With no dtype, nothing changes. `emulate` rounds FP32 products, since 16-bit convolutions crawl on a CPU."""
        super().__init__()
        self._dtype, self._emulate = dtype, emulate
        self._twins = WeakIdKeyDictionary()

    def narrow(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor in the engine's precision, with the original as its twin."""
        if not tensor.is_floating_point() or self._dtype in (None, tensor.dtype):
            return tensor
        return self._pair(tensor.to(self._dtype), tensor.float())

    def best(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's twin, if it has one and has not been written to since."""
        twin, version = self._twins.get(tensor, (None, None))  # type: ignore[no-untyped-call]
        return twin if twin is not None and version == tensor._version else tensor

    def _pair(self, tensor: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
        self._twins[tensor] = twin, tensor._version
        return tensor

    def _widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.best(tensor).float() if tensor.dtype == self._dtype else tensor

    def _round(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._dtype) if tensor.dtype == torch.float32 else tensor

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        low = [tensor for tensor in tensors if tensor.dtype == self._dtype]
        if not low or self._dtype == torch.float32 or kwargs.get("out") is not None:
            return func(*args, **kwargs)

        def run(convert: Callable[[torch.Tensor], torch.Tensor], function: Callable[..., Any] = func) -> Any:
            new_args, new_kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs))
            return function(*new_args, **new_kwargs)

        full_name = getattr(func, "__name__", "").partition(".")[0]  # an ATen operator ends in its overload
        name, first = full_name.strip("_"), tensors[0]
        extreme = any(map(_is_extreme, leaves)) or any(t.dtype == torch.float32 and not t.dim() for t in tensors)
        explicit = any(tensor.dtype == torch.float32 and tensor.dim() for tensor in tensors)
        twinned = [self.best(tensor) is not tensor for tensor in low]
        if name in _PRODUCTS and self._emulate:
            return tree_map_only(
                torch.Tensor, self._round, run(lambda tensor: self._widen(self._round(tensor).clone()))
            )
        if name in _PRODUCTS:
            return run(self._round)
        if name in _NORMS or (name == "batch_norm" and (explicit or extreme)):
            return run(self._widen).to(first.dtype)
        grows = name in _GROWING or (name == "mul" and len(tensors) == 2 and first is tensors[1])
        if grows or (name in _POINTWISE and (extreme or any(twinned))):
            if full_name == f"{name}_":
                wide = run(self._widen, getattr(torch.Tensor, name))
                first.copy_(wide)
                return self._pair(first, wide) if first.dtype == self._dtype else first
            wide = run(self._widen)
            if explicit or any(leaf is torch.float32 for leaf in leaves):
                return wide
            # FP32 ends where a statistic meets an ordinary activation again.
            ends = not (grows or extreme) and any(t.dim() and not twin for t, twin in zip(low, twinned, strict=True))
            return tree_map_only(torch.Tensor, self._round if ends else self.narrow, wide)
        result = func(*args, **kwargs)
        if first is low[0] and twinned[0] and result is not first:
            if name in _VIEWS and result.dtype == self._dtype:
                return self._pair(result, run(self.best))
            if name in ("float", "to") and result.dtype == torch.float32:
                return self.best(first).clone()
        return result
