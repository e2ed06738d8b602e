"""Running a module in an engine's precision, with FP32 kept wherever 16 bits would break."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

FP16_MAX = 65504
_FP16_SMALL = 1e-6  # below this, FP16 keeps only a few bits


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
    "log10 clamp clamp_min clamp_max clip maximum minimum where masked_fill softmax log_softmax sin cos outer"
)
_SELECTIONS = _names(
    "view view_as reshape expand expand_as squeeze unsqueeze flatten permute transpose getitem contiguous clone "
    "detach repeat select slice gather index_select take embedding"
)
_CASTS = _names("float double to type type_as")


def is_extreme(value: Any) -> bool:
    """Whether FP16 would turn this number into infinity, or lose it."""
    return isinstance(value, float) and (0 < abs(value) < _FP16_SMALL or FP16_MAX < abs(value) < math.inf)


class MixedPrecision(TorchFunctionMode):
    """Computes norms, reductions and the arithmetic on their results and on tables in FP32.

    The module still sees the 16-bit tensors that it expects. Such a tensor may have an exact FP32 version, which later
    arithmetic reads in its place: in `x / (x.pow(2).sum().sqrt() + 1e-12)` only the quotient is rounded. Casts
    that nothing reads drop out of the graph, and what the module itself computes in FP32 is left alone.
    """

    def __init__(self, dtype: torch.dtype | None, tables: Iterable[torch.Tensor] = (), emulate: bool = False) -> None:
        """Run in `dtype`, or change nothing if that is None.

        `tables` are FP32 tensors of the module's that it is to see in `dtype`. `emulate` computes products in FP32
        and rounds them, since 16-bit convolutions crawl on a CPU.
        """
        super().__init__()
        self._dtype = dtype
        self._emulate = emulate
        self._tables = {id(table): table for table in tables}
        self._exact = WeakIdKeyDictionary()
        self._fp32_depth = 0  # how many submodules that stay in FP32 are running

    def narrow(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor in the engine's precision, with the original as its exact version."""
        if not tensor.is_floating_point() or self._dtype in (None, tensor.dtype):
            return tensor
        return self._pair(tensor.to(self._dtype), tensor.float())

    def best(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's exact version, if it has one and has not been written to since; or else the tensor."""
        exact, version = self._exact.get(tensor, (None, None))  # type: ignore[no-untyped-call]
        return exact if exact is not None and version == tensor._version else tensor

    def enter_fp32(self, arguments: Any) -> Any:
        """Start a submodule that stays in FP32, and return its arguments in FP32."""
        self._fp32_depth += 1
        return tree_map_only(torch.Tensor, self._widen, arguments)

    def leave_fp32(self, result: Any) -> Any:
        """End such a submodule, and return its result as the rest of the module expects it."""
        if self._fp32_depth == 1:
            result = tree_map_only(torch.Tensor, self.narrow, result)
        self._fp32_depth -= 1
        return result

    def _pair(self, tensor: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
        self._exact[tensor] = exact, tensor._version
        return tensor

    def _has_exact(self, tensor: torch.Tensor) -> bool:
        return self.best(tensor) is not tensor

    def _widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.best(tensor).float() if tensor.dtype == self._dtype else tensor

    def _round(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._dtype) if tensor.dtype == torch.float32 else tensor

    def _narrow_table(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.narrow(tensor) if id(tensor) in self._tables else tensor

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._dtype and getattr(func, "__name__", "").startswith("scaled_dot_product_attention"):
            return _attention(partial(self._run, func), *args, **kwargs)
        return self._run(func, *args, **kwargs)

    def _run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._fp32_depth:
            return _SPELLED_OUT.get(func, func)(*args, **kwargs)
        if self._dtype in (None, torch.float32) or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        if any(id(leaf) in self._tables for leaf in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(torch.Tensor, self._narrow_table, (args, kwargs))
        operation = _Operation(func, args, kwargs)
        low = [tensor for tensor in operation.tensors if tensor.dtype == self._dtype]
        return self._compute(operation, low) if low else operation.run()

    def _compute(self, operation: "_Operation", low: list[torch.Tensor]) -> Any:
        """Run an operation, some of whose tensors (`low`) have 16 bits."""
        name = operation.name
        if name in _PRODUCTS and self._emulate:
            product = operation.run(lambda tensor: self._widen(self._round(tensor).clone()))
            return tree_map_only(torch.Tensor, self._round, product)
        if name in _PRODUCTS:
            return operation.run(self._round)
        if name in _NORMS or (name == "batch_norm" and (operation.has_fp32_tensor or operation.has_extreme)):
            return operation.run(self._widen).to(operation.tensors[0].dtype)
        if operation.grows or (name in _POINTWISE and (operation.has_extreme or any(map(self._has_exact, low)))):
            return self._compute_in_fp32(operation, low)

        result = operation.run()
        source = low[0]
        if not self._has_exact(source) or result is source or not isinstance(result, torch.Tensor):
            return result
        if name in _SELECTIONS and result.dtype == self._dtype:
            return self._pair(result, operation.run(self.best))
        if name in _CASTS and source is operation.tensors[0] and result.dtype in (torch.float32, torch.float64):
            return self.best(source).to(result.dtype, copy=True)
        return result

    def _compute_in_fp32(self, operation: "_Operation", low: list[torch.Tensor]) -> Any:
        if operation.in_place:
            target = operation.tensors[0]
            wide = operation.run(self._widen, getattr(torch.Tensor, operation.name))
            target.copy_(wide)
            return self._pair(target, wide) if target.dtype == self._dtype else target
        wide = operation.run(self._widen)
        if operation.has_fp32_tensor or any(leaf is torch.float32 for leaf in operation.leaves):
            return wide
        # FP32 ends where a statistic meets an ordinary activation again.
        meets_activation = any(tensor.dim() and not self._has_exact(tensor) for tensor in low)
        ends = meets_activation and not operation.grows and not operation.has_extreme
        return tree_map_only(torch.Tensor, self._round if ends else self.narrow, wide)


class _Operation:
    """One call of a PyTorch function, and what matters of it for its precision."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function = function
        self._arguments = args, kwargs
        self.leaves = tree_leaves(self._arguments)
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        full_name = getattr(function, "__name__", "").partition(".")[0]  # an ATen operator ends in its overload
        self.name = full_name.strip("_")
        self.in_place = full_name == f"{self.name}_"
        is_square = self.name == "mul" and len(self.tensors) == 2 and self.tensors[0] is self.tensors[1]
        self.grows = self.name in _GROWING or is_square
        fp32 = [tensor for tensor in self.tensors if tensor.dtype == torch.float32]
        self.has_fp32_tensor = any(tensor.dim() for tensor in fp32)
        self.has_extreme = any(map(is_extreme, self.leaves)) or any(not tensor.dim() for tensor in fp32)

    def run(self, convert: Callable[[torch.Tensor], torch.Tensor] | None = None, function: Any = None) -> Any:
        """Call the function, or another, with each tensor converted."""
        args, kwargs = tree_map_only(torch.Tensor, convert, self._arguments) if convert else self._arguments
        return (function or self._function)(*args, **kwargs)


def _attention(
    attend: Callable[..., torch.Tensor],
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """Attention that gives zeros for a query that may see no key, as PyTorch's does and its ONNX form does not."""
    if attn_mask is None or attn_mask.dtype != torch.bool:
        return attend(query, key, value, attn_mask, *args, **kwargs)
    bias = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    return attend(query, key, value, bias, *args, **kwargs).masked_fill(~attn_mask.any(-1, keepdim=True), 0)


def _group_norm(
    input: torch.Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> torch.Tensor:
    groups = input.reshape(input.shape[0], num_groups, -1)
    centred = groups - groups.mean(2, keepdim=True)
    result = (centred * torch.rsqrt((centred * centred).mean(2, keepdim=True) + eps)).reshape(input.shape)
    per_channel = (-1, *[1] * (input.dim() - 2))
    if weight is not None:
        result = result * weight.reshape(per_channel)
    return result if bias is None else result + bias.reshape(per_channel)


def _instance_norm(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """PyTorch hands a function mode all but the input by keyword."""
    if args or not kwargs["use_input_stats"]:
        return torch.nn.functional.instance_norm(input, *args, **kwargs)
    return _group_norm(input, input.shape[1], kwargs["weight"], kwargs["bias"], kwargs["eps"])


#: A library may run its own norm in 16 bits whatever the graph says, so a repair writes it as plain arithmetic.
_SPELLED_OUT: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.group_norm: _group_norm,
    torch.nn.functional.instance_norm: _instance_norm,
}
