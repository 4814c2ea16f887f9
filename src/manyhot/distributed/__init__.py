"""Spread a model's tables over the ranks of `torch.distributed`."""

from manyhot.distributed.gradients import GradScaler, clip_grad_norm_
from manyhot.distributed.lockstep import in_lockstep
from manyhot.distributed.ranks import init_process_group
from manyhot.distributed.sharding import shard

__all__ = ["GradScaler", "clip_grad_norm_", "in_lockstep", "init_process_group", "shard"]
