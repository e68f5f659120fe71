"""The registry of sinks. A product names the one that it needs."""

from gemmery.kernels.epilogue.base import Sink

SINKS = {"store": Sink()}
