"""A module's parameters under ``fully_shard``, for a while.

``fully_shard`` changes a module's class and hooks for good. So it is given stand-ins, which hold
the very dicts in which the real modules keep their parameters. Whatever it swaps in is then seen by
the real modules, and by any model that shares their weights.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from td_core.models.stack import Stack
from td_lightning.internals import parameter_dict, sharing_parameters


class _Unit(nn.Module):
    """Parameters that are gathered together, for the length of one call."""

    def __init__(self, owners: Iterable[nn.Module], inner: Iterable["_Unit"] = ()) -> None:
        super().__init__()
        self.own = nn.ModuleList(map(sharing_parameters, owners))
        self.inner = nn.ModuleList(inner)

    def forward(self, call: Callable[..., Any], *inputs: Any) -> Any:
        gathered = [(weight, weight.data) for weight in self.own.parameters()]
        result = call(*inputs)
        # cuDNN's RNNs move their weights to a buffer of their own, which no later gather updates.
        for weight, place in gathered:
            weight.data = place
        return result


class Shards:
    """Divides ``module``'s parameters among the ranks of ``mesh``, until ``undo``.

    With ``by_layer``, each branch and MLP is gathered only while it runs, so all ranks must run
    the same ones in the same order. The rest is gathered for the whole of ``run``.
    """

    def __init__(self, module: nn.Module, mesh: DeviceMesh, by_layer: bool = True) -> None:
        self._mesh = mesh
        self._originals = [
            (parameter_dict(owner), name, weight)
            for owner in _owners([module])
            for name, weight in owner.named_parameters(recurse=False, remove_duplicate=False)
        ]
        sublayers = _separate_sublayers(module) if by_layer else []
        rest = _owners([module], but=[owner for _, owners in sublayers for owner in owners])
        self._wrapped = [(wrappers, self._shard(_Unit(owners))) for wrappers, owners in sublayers]
        self._root = self._shard(_Unit(rest, (unit for _, unit in self._wrapped)))
        for wrappers, unit in self._wrapped:
            wrappers.append(unit)

    def _shard(self, unit: _Unit) -> _Unit:
        originals = list(unit.own.parameters())
        fully_shard(unit, mesh=self._mesh, reshard_after_forward=True)
        for weight in originals:
            weight.data = torch.empty(0, dtype=weight.dtype)
        return unit

    def run(self, step: Callable[..., Any], *inputs: Any) -> Any:
        """``step(*inputs)``, which may use the module. All ranks must make the same calls of it."""
        return self._root(step, *inputs)

    def undo(self, together: bool) -> None:
        """Give the module its own parameters back, whole and on the CPU.

        Unless all ranks do this ``together``, the values are lost, and NaN takes their place.
        """
        for wrappers, unit in self._wrapped:
            wrappers.remove(unit)
        for parameters, name, original in self._originals:
            sharded, parameters[name] = parameters[name], original
            lost = torch.full(sharded.shape, torch.nan, dtype=original.dtype)
            original.data = whole(sharded) if together else lost


def whole(tensor: Tensor) -> Tensor:
    """All of ``tensor``, on the CPU. If it is sharded, every rank must ask."""
    if isinstance(tensor, DTensor):
        on_device: Any = tensor.detach().to(tensor.device_mesh.device_type)
        tensor = on_device.full_tensor()
    return tensor.cpu()


def local(tensor: Tensor) -> Tensor:
    """This rank's part of ``tensor``."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _owners(modules: Iterable[nn.Module], but: Iterable[nn.Module] = ()) -> list[nn.Module]:
    """The parts of ``modules`` that have parameters of their own. Twins count as one."""
    found = {id(parameter_dict(part)): part for module in modules for part in module.modules()}
    for part in but:
        found.pop(id(parameter_dict(part)), None)
    return [part for part in found.values() if parameter_dict(part)]


def _separate_sublayers(module: nn.Module) -> list[tuple[list[Any], list[nn.Module]]]:
    """The wrappers and parameters' owners of each sublayer that shares no weight with another."""
    stacks = {id(part.wrappers): part for part in module.modules() if isinstance(part, Stack)}
    sublayers = [
        (wrappers, _owners(parts))
        for stack in stacks.values()
        for wrappers, parts in zip(stack.wrappers, stack.sublayers, strict=True)
    ]
    groups = [owners for _, owners in sublayers]
    rest = _owners([module], but=[owner for owners in groups for owner in owners])
    users = Counter(weight for owners in (*groups, rest) for weight in _weights(owners))
    return [
        (wrappers, owners)
        for wrappers, owners in sublayers
        if all(users[weight] == 1 for weight in _weights(owners))
    ]


def _weights(owners: Iterable[nn.Module]) -> set[int]:
    return {id(weight) for owner in owners for weight in owner.parameters(recurse=False)}
