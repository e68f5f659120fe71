"""`gm.tune`: times the cost model's best candidates on scratch buffers, and keeps the winner."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gemmery.api.products import call_of
from gemmery.errors import ConfigError, DeviceError, ShapeError
from gemmery.interop import describe
from gemmery.kernels.config import Config
from gemmery.problem.job import Job
from gemmery.runtime.call import Call
from gemmery.runtime.cuda.driver import Gpu
from gemmery.runtime.memo import MEMO
from gemmery.runtime.request import validate
from gemmery.selection.store import Entry

if TYPE_CHECKING:
    from gemmery.runtime.cuda.tuner import Outcome


def tune(product: Callable[..., Any], *operands: Any, **keywords: Any) -> Config:
    """Finds the fastest Config for `product(*operands, **keywords)`, and uses it for such calls from now on.

    The arrays only give types and layouts: they are neither read nor written.
    """
    return tune_and_keep(product, operands, keywords).config


def on_gpu(call: Call) -> tuple[Job, Gpu]:
    """The job as its kernels would see it, and their GPU."""
    request = describe(call, "tune")
    job, backend = validate(request), request.backend()
    if backend.gpu is None:
        raise DeviceError('tune times kernels on a GPU: pass arrays that are on one, or use gm.device("cuda")')
    return backend.admit(job, call.config), backend.gpu


def tune_and_keep(product: Callable[..., Any], operands: tuple[Any, ...], keywords: dict[str, Any]) -> Outcome:
    from rich import console, progress

    from gemmery.runtime.cuda.tuner import search

    call = call_of("tune", product, operands, keywords)
    if not call.members:
        raise ShapeError("there is nothing to tune in an empty group")
    if call.signature.batch_invariant:
        raise ConfigError("batch_invariant=True ignores tuning results: tune without it, and pass config= yourself")
    job, gpu = on_gpu(call)
    entry = Entry.of(gpu.name, gpu.target, job, call.config or Config())
    entry.read()  # A damaged file is reported before any time is spent.
    terminal = console.Console(stderr=True)
    with progress.Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as bar:
        task = bar.add_task("Tuning")
        outcome = search(
            job,
            entry.asked,
            call.numbers,
            gpu,
            lambda doing, done, total: bar.update(task, description=doing, completed=done, total=total),
        )
    entry.write(outcome.kept, outcome.microseconds, outcome.default_microseconds)
    MEMO.forget()
    return outcome
