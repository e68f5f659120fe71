"""Ordinary products on the kernels that the planner would seldom offer for the fuzzer's sizes."""

from __future__ import annotations

from dataclasses import replace

from gemmery.cli.fuzz.families.base import Family
from gemmery.cli.fuzz.recipes import Scope
from gemmery.errors import ConfigError
from gemmery.kernels.config import Config


class Streaming(Family):
    name, share, owns = "streaming", 2, frozenset(["kernel"])

    def scope(self, scope: Scope) -> Scope:
        return scope._replace(block_scales=False, batch_invariant=False)

    def wish(self, config: Config) -> Config:
        if config.mainloop not in (None, self.name):
            raise ConfigError(f"its mainloop is not {config.mainloop}")
        return Config(mainloop=self.name)


class Cluster(Family):
    """The blocks of a cluster split K."""

    name, share, owns = "cluster", 2, frozenset(["kernel"])

    def wish(self, config: Config) -> Config:
        return replace(config, combiner="cluster", cluster=None)
