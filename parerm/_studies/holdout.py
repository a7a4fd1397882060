"""Rows that are set aside once, so that every method and K is scored on the same ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from parerm._data.clusters import chosen_clusters
from parerm._data.split import Layout, read_apart, split_lazily
from parerm._engine.shards import Engine
from parerm._engine.tasks import Runner, Task
from parerm._fitting.preparing import Prepared, set_up
from parerm._fitting.settings import Settings
from parerm._fitting.solving import solve
from parerm._random import stream
from parerm._shard.rows import Shard
from parerm._shard.sums import gradient_sums
from parerm._studies.plan import at_alpha


@dataclass(frozen=True)
class Holdout:
    whole: Prepared
    training: Engine
    training_lengths: list[int]
    held_out: Engine

    @classmethod
    def drawn(cls, whole: Prepared, share: float, settings: Settings) -> Holdout:
        draw = _Draw(share, settings.seed, settings.is_frequency)
        training = whole.dataset.engine.regrouped(partial(draw.sides, is_held_out=False))
        # Seen as the objective sees them, with any class weights.
        held_out = whole.problem.engine.regrouped(partial(draw.sides, is_held_out=True))
        lengths = training.gather("counting", len)
        if not sum(lengths) or not held_out.total("counting", len):
            raise ValueError(
                f"There are too few rows to hold out a share of {share:g} and fit on the rest. "
                "Pass holdout=0 (--holdout 0)."
            )
        return cls(whole, training, lengths, held_out)

    def loss(self, settings: Settings, shuffle: bool) -> float:
        """The mean loss on the held-out rows, of a fit on the others at the same alpha."""
        layout = Layout(settings.n_shards, shuffle, settings.seed, settings.averages)

        def split(pieces: Sequence[Any], runner: Runner) -> list[Any]:
            shards = split_lazily(pieces, self.training_lengths, layout, runner)
            if not self.training.is_cached:
                read_apart(shards, len(pieces), layout)
            return shards

        engine = self.training.regrouped(split)
        settings = at_alpha(settings, self.whole.alpha)
        dataset = replace(self.whole.dataset, engine=engine)
        prepared = set_up(settings, self.whole.source, dataset, shuffle)
        theta, model = solve(settings, prepared).theta, prepared.problem.objective.model
        sums = self.held_out.total("scoring", gradient_sums, model, theta)
        return float(sums.value / sums.weight)


@dataclass(frozen=True)
class _Draw:
    share: float
    seed: int
    is_frequency: bool

    def sides(self, shards: list[Any], runner: Runner, *, is_held_out: bool) -> list[Any]:
        tasks = (Task(self._side, k, is_held_out) for k in range(len(shards)))
        return [runner.defer(*pair) for pair in zip(tasks, shards, strict=True)]

    def _side(self, shard: Shard, position: int, is_held_out: bool) -> Shard:
        rng = stream(self.seed, "holdout", position)
        if shard.clusters is not None:
            # Of several clusterings only one can be kept whole, and that is the first.
            keys = shard.clusters if shard.clusters.ndim == 1 else shard.clusters[:, 0]
            chosen = chosen_clusters(keys, self.share, self.seed, "holdout salt")
        else:
            chosen = rng.random(len(shard)) < self.share
        if shard.clusters is not None or shard.weights is None or not self.is_frequency:
            return shard.take(np.flatnonzero(chosen == is_held_out))
        # A row stands for several, and each of those is drawn by itself.
        whole, rest = np.divmod(shard.weights, 1.0)
        out = rng.binomial(whole.astype(np.int64), self.share) + rest * chosen
        return replace(shard, weights=out if is_held_out else shard.weights - out).with_weight()
