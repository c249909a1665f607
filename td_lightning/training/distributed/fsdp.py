"""The ``fsdp`` strategy."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.distributed.constants import default_pg_timeout
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from td_lightning import internals
from td_lightning.training.distributed.shards import Shards, whole
from td_lightning.training.stopping import Stop


class ShardedStrategy(DDPStrategy):
    """DDP's training, with the weights, gradients and optimiser state divided among the ranks.

    The model is sharded only during a fit. Checkpoints hold whole tensors, just as DDP's do.

    Args:
        process_group_backend: Such as ``nccl`` or ``gloo``. By default, the one for the device.
        timeout: How long to wait for another rank. By default, torch's.
    """

    strategy_name = "fsdp"
    _shards: Shards | None = None

    def __init__(
        self,
        process_group_backend: str | None = None,
        timeout: timedelta | None = default_pg_timeout,
    ) -> None:
        super().__init__(process_group_backend=process_group_backend, timeout=timeout)

    def model_to_device(self) -> None:
        task: Any = self.lightning_module
        if task.trainer.state.fn == TrainerFn.FITTING:
            for tensor in task.state_dict().values():  # As in DDP, rank 0's are the start.
                shared = tensor.to(self.root_device).contiguous()
                torch.distributed.broadcast(shared, 0)
                tensor.copy_(shared)
            mesh = init_device_mesh(self.root_device.type, (self.world_size,))
            # The ranks' batches hold different numbers of blocks, so their layers' gathers would
            # not pair up.
            self._shards = Shards(task, mesh, by_layer=not task.runs_in_blocks)
        super().model_to_device()

    def configure_ddp(self) -> None:
        """``fully_shard`` averages the gradients itself."""

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._gathered(partial(super().training_step, *args, **kwargs))

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._gathered(partial(super().validation_step, *args, **kwargs))

    def _gathered(self, step: partial[Any]) -> Any:
        return step() if self._shards is None else self._shards.run(step)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        state.update(self._to_store(state))  # in place, as it has metadata
        return state

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        stored: dict[str, Any] = super().optimizer_state(optimizer)
        return stored | {"state": {i: self._to_store(s) for i, s in stored["state"].items()}}

    def _to_store(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """``values`` with whole tensors on rank 0, which writes them. The others keep no copy."""
        result = dict(values)
        for key, value in values.items():
            if isinstance(value, DTensor):
                gathered = whole(value)
                result[key] = gathered if self.is_global_zero else value
        return result

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state = {
                i: {key: _sharded_like(weights[i], value) for key, value in values.items()}
                for i, values in stored["state"].items()
            }
            optimizer.load_state_dict(stored | {"state": state})

    def on_exception(self, exception: BaseException) -> None:
        self._unshard(together=isinstance(exception, Stop))

    def teardown(self) -> None:
        self._unshard(together=True)
        super().teardown()

    def _unshard(self, together: bool) -> None:
        shards, self._shards = self._shards, None
        if shards is not None:
            shards.undo(together)


def _sharded_like(weight: DTensor, value: Any) -> Any:
    if not isinstance(value, Tensor) or value.shape != weight.shape:
        return value
    # A copy, so that no view keeps the whole tensor alive.
    return distribute_tensor(
        value, weight.device_mesh, weight.placements, src_data_rank=None
    ).clone()


def in_place_of_lightnings(strategy: Any) -> Any:
    """``strategy``, or ours if it is Lightning's FSDP, which earlier configs name.

    That one flattens the parameters, casts the data, and restores checkpoints too late.
    """
    if strategy in FSDPStrategy.get_registered_strategies():
        strategy = FSDPStrategy(cpu_offload=strategy == "fsdp_cpu_offload")
    if type(strategy) is not FSDPStrategy:
        return strategy
    kept: dict[str, Any] = {
        "process_group_backend": strategy.process_group_backend,
        "timeout": internals.timeout_of(strategy),
    }
    usual = vars(FSDPStrategy(**kept))
    plain = {key: value for key, value in vars(strategy).items() if "redirection" not in key}
    if ignored := [key.lstrip("_") for key, value in plain.items() if value != usual[key]]:
        rank_zero_warn(
            f"td shards with torch's fully_shard, and ignores FSDPStrategy's {', '.join(ignored)}. "
            "Set trainer.strategy to fsdp."
        )
    return ShardedStrategy(**kept)
