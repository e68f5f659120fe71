"""The registry of sinks. A product names the one that it needs."""

from gemmery.kernels.epilogue.base import Sink
from gemmery.kernels.epilogue.mirror import Mirror

SINKS = {"store": Sink(), "mirror": Mirror()}
