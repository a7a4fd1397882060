"""Rows that are set aside once, so that every method and K is scored on the same ones."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from parerm._data.split import Layout, split_lazily
from parerm._data.tasks import Runner, Task
from parerm._engine.shards import Engine
from parerm._estimators.fitting import Prepared, pose, solve
from parerm._estimators.settings import Settings, Strength
from parerm._random import stream
from parerm._shard.rows import Shard
from parerm._shard.sums import gradient_sums


@dataclass(frozen=True)
class Holdout:
    whole: Prepared
    training: Engine
    training_lengths: list[int]
    held_out: Engine

    @classmethod
    def drawn(cls, whole: Prepared, share: float, seed: int) -> Holdout:
        engine = whole.dataset.engine
        training, held_out = (
            engine.regrouped(partial(_sides, share=share, seed=seed, is_held_out=side))
            for side in (False, True)
        )
        lengths = training.gather("counting", len)
        if not sum(lengths) or not held_out.total("counting", len):
            raise ValueError(
                f"There are too few rows to hold out a share of {share:g} and fit on the rest. "
                "Pass holdout=0 (--holdout 0)."
            )
        return cls(whole, training, lengths, held_out)

    def loss(self, settings: Settings, shuffle: bool) -> float:
        """The mean loss on the held-out rows, of a fit on the others at the same alpha."""
        layout = Layout(settings.n_shards, shuffle, settings.seed, settings.method == "average")
        engine = self.training.regrouped(
            lambda pieces, runner: split_lazily(pieces, self.training_lengths, layout, runner)
        )
        settings = replace(settings, strength=Strength(self.whole.alpha, on_sum=False))
        dataset = replace(self.whole.dataset, engine=engine)
        prepared = pose(settings, self.whole.source, dataset, shuffle)
        theta, model = solve(settings, prepared).theta, prepared.problem.objective.model
        sums = self.held_out.total("scoring", gradient_sums, model, theta)
        return float(sums.value / sums.weight)


def _sides(
    shards: list[Any], runner: Runner, *, share: float, seed: int, is_held_out: bool
) -> list[Any]:
    tasks = (Task(_side, k, share, seed, is_held_out) for k in range(len(shards)))
    return [runner.defer(*pair) for pair in zip(tasks, shards, strict=True)]


def _side(shard: Shard, position: int, share: float, seed: int, is_held_out: bool) -> Shard:
    chosen = stream(seed, "holdout", position).random(len(shard)) < share
    return shard.take(np.flatnonzero(chosen == is_held_out))
