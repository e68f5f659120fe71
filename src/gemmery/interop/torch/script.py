"""Writes a shortcut: straight-line Python that repeats some launches and PyTorch calls on like tensors.

The function starts with one check in C++, and gives None for whatever it does not recognise. It may give up at any
launch, so only its last step may write a caller's tensor. A view that is only launched on is never made: its address is
an offset from its owner's. The text holds only names made here, and every other object is a constant.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.interop.torch import internals
from gemmery.kernels import cache
from gemmery.problem.products.symmetric import is_own_transpose
from gemmery.problem.signature import Places
from gemmery.problem.view import WIDEST_ACCESS
from gemmery.runtime.call import Call
from gemmery.runtime.hosts import host_backend
from gemmery.runtime.launcher import Launcher
from gemmery.runtime.memo import Shortcut

RECORDING: dict[int, Any] = {}
"""The recorder of each thread that has one. A shortcut would hide its launches from it, so none is taken meanwhile."""
_NAMES = {
    "recording": RECORDING,
    "reuses": cache.reuses,
    "forward_level": internals.forward_level,
    "grad_enabled": torch.is_grad_enabled,
    "autocast_dtype": torch.get_autocast_dtype,
    "host_backend": host_backend.get,
}


class _Value(NamedTuple):
    name: str
    owner: Any
    """The tensor whose memory it views, which may be itself."""
    tensor: Any
    """Held, so that no other gets its id."""


class Script:
    def __init__(self, tensors: Sequence[Tensor], alike: Callable[..., bool]) -> None:
        """`alike` is the tensors' guard."""
        self._lines: list[tuple[str, list[str]]] = []
        """Each with the names that it defines, if it does nothing else."""
        self._constants: list[Any] = []
        self._values: dict[int, _Value] = {}
        self._addressed: set[str] = set()
        self._count = 0
        names = ", ".join(self._name(tensor, tensor) for tensor in tensors)
        self._add(f"{names}, = tensors")
        self._give_up_if(f"not {self._constant(alike)}({names}) or recording or forward_level() >= 0")
        if any(tensor.requires_grad for tensor in tensors):
            self._give_up_if(f"grad_enabled() is not {torch.is_grad_enabled()}")
        if internals.any_autocast():
            kind = "cpu" if tensors[0].is_cpu else "cuda"
            self._give_up_if(f"autocast_dtype({kind!r}) is not {self._constant(torch.get_autocast_dtype(kind))}")
        if tensors[0].is_cpu:
            self._give_up_if(f"host_backend() != {self._constant(host_backend.get())}")

    def knows(self, value: Any) -> bool:
        """Whether all the tensors in it come from the script's own."""
        if isinstance(value, list | tuple):
            return all(map(self.knows, value))
        return not isinstance(value, Tensor) or id(value) in self._values

    def call(self, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any], result: Any) -> None:
        """The result is a tensor, or a sequence of them."""
        given = [*map(self._text, args), *(f"{name}={self._text(value)}" for name, value in keywords.items())]
        source = self._values.get(id(args[0])) if args else None
        results = [result] if isinstance(result, Tensor) else result
        views = source and all(each.untyped_storage() is source.tensor.untyped_storage() for each in results)
        in_place = re.fullmatch(r"__i\w+__|.*[^_]_", getattr(function, "__name__", ""))
        if source and views and not in_place and result is results[0] and _are_alike(result, source.tensor):
            self._values[id(result)] = source._replace(tensor=result)
            return
        names = [self._name(each, source.owner if source and views else each) for each in results]
        targets = names[0] if isinstance(result, Tensor) else f"{', '.join(names)},"
        self._add(f"{targets} = {self._constant(function)}({', '.join(given)})", names * bool(views and not in_place))

    def launch(self, launcher: Launcher, call: Call, results: Sequence[Any]) -> None:
        """Of a call that is not a group. Any objects may stand for results that have not been computed."""
        addresses = [self._address(tensor) for tensor in call.inputs + (call.outs or [])]
        given, signature, like = f"[{', '.join(addresses)}]", call.signature, self._owner_of(call.inputs[0])
        if is_own_transpose(signature, launcher.request.layouts, [0] * len(addresses)):
            places = Places.of(signature)
            for a, b in (places.operands, places.scales):
                if a is not None and b is not None:
                    are_one = call.inputs[a].data_ptr() == call.inputs[b].data_ptr()
                    self._give_up_if(f"{addresses[a]} {'!=' if are_one else '=='} {addresses[b]}")
        if call.outs is not None:
            self._give_up_if(f"{self._constant(launcher.overlaps.clobber_inputs)}({given})")
        if launcher.sees_ends:
            self._add(f"{self._constant(launcher.job.check_ends)}({given})")
        for allocate, result in zip(launcher.results, results if call.outs is None else (), strict=False):
            self._addressed.add(name := self._name(result, result))
            addresses.append(f"at_{name}")
            self._add(f"{name}, at_{name} = {self._constant(allocate)}({like})")
        self._add(
            f"{self._constant(launcher.launch)}({like}, [{', '.join(addresses)}], {self._constant(call.numbers)})"
        )
        self._add(f"reuses[0] += {self._constant(launcher.kernels)}")
        if call.outs is not None:
            self._add(f"{self._constant(launcher.library.written)}([{', '.join(map(self._owner_of, call.outs))}])")

    def shortcut(self, result: Any) -> Shortcut:
        return self._finished(self._text(result))

    def shortcut_to(self, function: Callable[..., Any]) -> Shortcut:
        return self._finished(f"{self._constant(function)}(*tensors)")

    def _finished(self, result: str) -> Shortcut:
        lines = [f"return {result}"]
        for line, defined in reversed(self._lines):
            if not defined or any(re.search(rf"\b{name}\b", later) for name in defined for later in lines):
                lines.append(line)
        return internals.never_compiled(_maker(tuple(reversed(lines)), len(self._constants))(*self._constants))

    def _add(self, line: str, only_defines: Sequence[str] = ()) -> None:
        self._lines.append((line, list(only_defines)))

    def _give_up_if(self, condition: str) -> None:
        self._add(f"if {condition}: return None")

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def _name(self, tensor: Any, owner: Any) -> str:
        self._count += 1
        self._values[id(tensor)] = _Value(name := f"t{self._count}", owner, tensor)
        return name

    def _text(self, value: Any) -> str:
        if id(value) in self._values:
            return self._values[id(value)].name
        if type(value) is list or (isinstance(value, tuple) and self._holds_tensors(value)):
            items = "".join(f"{self._text(each)}, " for each in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        return self._constant(value)

    def _holds_tensors(self, value: Any) -> bool:
        return any(map(self._holds_tensors, value)) if isinstance(value, list | tuple) else id(value) in self._values

    def _owner_of(self, tensor: Tensor) -> str:
        return self._text(self._values[id(tensor)].owner)

    def _address(self, tensor: Tensor) -> str:
        if not tensor.numel():
            return "0"
        name, base = self._owner_of(tensor), self._values[id(tensor)].owner.data_ptr()
        if name not in self._addressed:
            self._addressed.add(name)
            self._add(f"at_{name} = {name}.data_ptr()")
            self._give_up_if(f"not at_{name} or at_{name} % {WIDEST_ACCESS} != {base % WIDEST_ACCESS}")
        offset = tensor.data_ptr() - base
        return f"at_{name} + {self._constant(offset)}" if offset else f"at_{name}"


def _are_alike(view: Tensor, source: Tensor) -> bool:
    """Whether a view may be replaced by its source."""
    facts = [
        (x.dtype, x.shape, x.stride(), x.storage_offset(), x.requires_grad, x.is_neg(), x.is_conj())
        for x in (view, source)
    ]
    return facts[0] == facts[1]


@lru_cache(maxsize=1024)
def _maker(lines: tuple[str, ...], constants: int) -> Callable[..., Shortcut]:
    """Calls of every size share a text, which is compiled once."""
    parameters, body = ", ".join(f"c{index}" for index in range(constants)), "".join(f"\n  {line}" for line in lines)
    names: dict[str, Any] = dict(_NAMES)
    exec(
        compile(f"def make({parameters}):\n def shortcut(tensors):{body}\n return shortcut", "<shortcut>", "exec"),
        names,
    )
    make: Callable[..., Shortcut] = names["make"]
    return make
