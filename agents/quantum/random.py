"""The random scheduler, a baseline for all other agents."""

from functools import cached_property
from typing import override

import numpy as np

from hwctl.agents.quantum.ranking import RankingScheduler
from hwctl.domains.quantum.types import NodeView, Offer, TaskView


class Random(RankingScheduler):
    """A scheduler that selects a legal assignment uniformly at random."""

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    @override
    def rank_offer(self, offer: Offer, task: TaskView, node: NodeView) -> tuple[float, ...]:
        return (self._rng.random(),)
