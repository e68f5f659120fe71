"""Which views TMA can load and store, and the tensor maps that describe them."""

from gemmery.kernels.operands.shared_tile import BANK_ROW, SharedTile
from gemmery.kernels.schema import Address, Struct, TensorMap
from gemmery.problem.view import WIDEST_ACCESS, View

MAX_STRIDE = 1 << 40
OPERAND_MAPS = Struct("OperandMaps", first="TensorMap", edge="TensorMap")
_new = tuple.__new__  # Quicker than a NamedTuple's own constructor, and every new size comes through here.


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
    """`box` is (along, across) the inner axis. Its lines are swizzled at their own width, unless they are long."""
    buffer, dtype, (*of_batch, rows, columns), strides, _, offset = view
    along, across = (columns, rows) if inner == -1 else (rows, columns)
    extents, steps, line_bytes = [along], [], box[0] * dtype.size
    for extent, stride in zip((across, *of_batch), (strides[-3 - inner], *strides[:-2]), strict=True):
        extents.append(extent if stride else 1)
        steps.append(stride * dtype.size or WIDEST_ACCESS)
    whole_box, swizzle = box + (1,) * len(of_batch), line_bytes if WIDEST_ACCESS < line_bytes <= BANK_ROW else 0
    fields = _new(Address, (buffer, offset)), dtype, tuple(extents), tuple(steps), whole_box, swizzle, rounds_to_tf32
    return _new(TensorMap, fields)


def operand_maps(
    view: View, tile: SharedTile, sharers: int = 1, trimmed: bool = True, rounds_to_tf32: bool = False
) -> dict[str, TensorMap]:
    """For operands/fetch.cuh."""
    rows, lines = view.shape[-2], (tile.extent if tile.k_major else tile.depth) // sharers
    boxes = {"first": lines}
    if tile.k_major and trimmed and rows % lines:
        boxes["edge" if rows > lines else "first"] = rows % lines
    inner = -1 if tile.k_major else -2
    return {name: tensor_map(view, inner, (tile.line, count), rounds_to_tf32) for name, count in boxes.items()}
