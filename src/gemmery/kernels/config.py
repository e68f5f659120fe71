"""What a caller may ask of a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from gemmery.errors import ConfigError, DTypeError
from gemmery.problem import dtypes
from gemmery.problem.arithmetic import whole_number

Triple = tuple[int, int, int]
MAINLOOP_NAMES: list[str] = []
"""The registry in mainloops/ fills it."""
SCHEDULERS = ("device", "host")
COMBINERS = ("workspace", "cluster")
MAX_CLUSTER = 8


@dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    """What is given is obeyed, the rest is chosen, and an impossible one is refused with the reason."""

    mainloop: str | None = None
    """"wgmma", "mma", "simt", "mixed" for 4-bit and 8-bit weights, or "streaming" for thin and tiny products."""
    tile: Triple | None = None
    """One block's (M, N, K), in the caller's orientation."""
    warps: Triple | None = None
    """The math warps along (M, N, K)."""
    instruction: Triple | None = None
    """The (M, N, K) of one multiply instruction. (1, 1, 1) means SIMT."""
    stages: int | None = None
    """How many K steps of A and B shared memory holds."""
    cluster: tuple[int, ...] | None = None
    """Blocks along (M, N) that share their loads, or (M, N, 1). wgmma only."""
    pingpong: bool | None = None
    """Whether two warpgroups take tiles in turn, rather than sharing each. wgmma only."""
    accumulator: Any = None
    """The type of the accumulators. "float16" is the only one below the default."""
    band: int | None = None
    """The height of a band of tiles: see `tile_order`."""
    prefetch: int | None = None
    """How many K steps of B a block asks for while the previous kernel ends. wgmma and mixed, in matmul only."""
    split_k: int | str | None = None
    """Into how many parts K is cut, or "stream" to share the last wave's steps evenly."""
    combiner: str | None = None
    """Where the parts of K are added: in the "workspace", by a second kernel, or within a "cluster"."""
    scheduler: str | None = None
    """Who finds each tile's problem in a grouped product: "device" or "host"."""
    sort_by_k: bool | None = None
    """Whether a grouped product visits its problems by descending K."""

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, _normalised(name, value))
        if self.combiner == "cluster" and self.split_k not in (None, *range(2, MAX_CLUSTER + 1)):
            raise ConfigError(f'combiner="cluster" takes a split_k of 2 to {MAX_CLUSTER}, not {self.split_k!r}')

    def given(self) -> dict[str, Any]:
        return {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}

    def transposed(self) -> Config:
        """With M and N exchanged."""
        given = self.given()
        given.update({key: (v[1], v[0], *v[2:]) for key in ("tile", "warps", "cluster") if (v := given.get(key))})
        return Config(**given)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"


def _normalised(name: str, value: Any) -> Any:
    match name:
        case "tile" | "warps" | "instruction" | "cluster":
            axes = "MN" if name == "cluster" else "MNK"
            if name == "cluster" and isinstance(value, tuple | list) and len(value) == 3:  # As CUTLASS writes it.
                if value[2] != 1:
                    raise ConfigError(f"a cluster's K must be 1, not {value[2]!r}: use split_k and combiner='cluster'")
                value = value[:2]
            if not isinstance(value, tuple | list) or len(value) != len(axes):
                raise ConfigError(f"{name} must be a tuple ({', '.join(axes)}), not {value!r}")
            return tuple(
                whole_number(f"{name}'s {axis}", n, 1, ConfigError) for axis, n in zip(axes, value, strict=True)
            )
        case "mainloop":
            return _one_of(name, value, MAINLOOP_NAMES)
        case "scheduler":
            return _one_of(name, value, SCHEDULERS)
        case "combiner":
            return _one_of(name, value, COMBINERS)
        case "split_k" if isinstance(value, str):
            return _one_of("split_k, unless a count,", value, ("stream",))
        case "accumulator":
            try:
                return dtypes.dtype_of(value, name, (dtypes.F16, dtypes.F32, dtypes.F64, dtypes.I32)).name
            except DTypeError as error:
                raise ConfigError(str(error)) from None
        case "pingpong" | "sort_by_k":
            if value not in (False, True):
                raise ConfigError(f"{name} must be True or False, not {value!r}")
            return bool(value)
        case _:
            return whole_number(name, value, {"stages": 2, "prefetch": 0}.get(name, 1), ConfigError)


def _one_of(name: str, value: object, choices: Sequence[str]) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise ConfigError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return choice
