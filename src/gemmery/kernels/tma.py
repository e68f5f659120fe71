"""Which views TMA can load and store, and the tensor maps that describe them."""

from gemmery.kernels.schema import Address, TensorMap
from gemmery.problem.view import WIDEST_ACCESS, View

MAX_STRIDE = 1 << 40


def can_load(view: View, inner: int) -> bool:
    """With `inner` (-1 or -2) as the innermost axis."""
    outer = -3 - inner
    return (
        view.is_contiguous(inner)
        and view.vector(inner) * view.dtype.size == WIDEST_ACCESS
        and all(0 <= stride * view.dtype.size < MAX_STRIDE for stride in view.strides)
        and (view.strides[outer] > 0 or view.shape[outer] == 1 or 0 in view.shape)
    )


def can_store(view: View) -> bool:
    """TMA clips a store only to whole 16-byte pieces, so a row must end on one."""
    return can_load(view, -1) and view.shape[-1] * view.dtype.size % WIDEST_ACCESS == 0 and view.shape[-1] > 0


def tensor_map(view: View, inner: int, box: tuple[int, int], rounds_to_tf32: bool = False) -> TensorMap:
    """`box` is (along, across) the inner axis. Its lines are swizzled at their own width."""
    axes = (-3 - inner, *range(len(view.shape) - 2))
    line_bytes = box[0] * view.dtype.size
    return TensorMap(
        Address(view.buffer, view.offset),
        view.dtype,
        extents=(view.shape[inner], *(view.shape[axis] if view.strides[axis] else 1 for axis in axes)),
        strides=tuple(view.strides[axis] * view.dtype.size or WIDEST_ACCESS for axis in axes),
        box=box + (1,) * (len(axes) - 1),
        swizzle=line_bytes if line_bytes > WIDEST_ACCESS else 0,
        rounds_to_tf32=rounds_to_tf32,
    )
