"""What every backbone is: a mixer, a plan and a method, in a stack on the packed stream."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields, replace
from numbers import Number
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from td_core import schema
from td_core.checks import one_of, plain_value, positive
from td_core.compose.reach import Sweep
from td_core.compose.scan import axial_scan
from td_core.lattice import TIME, Lattice
from td_core.memory import DepthMemory
from td_core.models import parts, stepping
from td_core.models.inputs import Packer
from td_core.models.receptive_field import Cell, receptive_field
from td_core.models.stack import Stack
from td_core.plan import PlanRule, ScanPlan, parse_plan

DEFAULT_LAYERS = 4


def _parse_depth(value: Any, path: str) -> Any:
    return value if value == "auto" else schema.parse(int | None, value, path)


@dataclass(eq=False, repr=False)
class Backbone(nn.Module):
    """Maps ``(B, [T], *shape, H)``, or the packed ``(B, [T], n_valid, H)``, to the same.

    The arguments stay as attributes, which cannot be changed once the layers are built.

    Args:
        d_model: The width, H.
        n_layers: The depth: the length of ``plan`` if that lists its steps, else 4. ``"auto"``
            adds as many layers as it takes to make every sweep of the plan.
        lattice: The cells. With neither this nor ``dim``, a plain sequence model ``(B, T, H)``.
        dim: A number of dense axes, whose sizes each input gives.
        time: Adds a time axis to ``lattice`` or ``dim``.
        plan: A ``ScanPlan``, a list of steps, ``"cyclic"`` or ``"paired"``, or a mapping with
            ``type``, ``bidirectional`` and ``axes``.
        nd_method: How the mixer meets the lattice, as a function or its registered name.
            ``td.axial_scan`` by default.
        absent: ``"zero"`` leaves a zero in each hole of a line; ``"skip"`` closes the holes.
        mlp_ratio: If above 0, an MLP of this many times the width follows each mixer.
        memory: A ``DepthMemory``, or a mapping of its options.
        dropout: The dropout rate on what each mixer and MLP adds.
        checkpoint: Recompute activations in backward instead of keeping them.
        layers: Another name for ``n_layers``.
    """

    d_model: int = 64
    n_layers: Any = field(default=None, metadata={"parse": _parse_depth})
    lattice: Lattice | None = None
    _: KW_ONLY
    dim: int | None = None
    time: bool | None = None
    plan: Any = field(default=None, metadata={"parse": parse_plan})
    nd_method: Any = field(
        default=None, metadata={"parse": parts.parse_method, "dump": parts.dump_method}
    )
    absent: Literal["zero", "skip"] = "zero"
    mlp_ratio: float = 0
    memory: DepthMemory | None = None
    dropout: float = 0.0
    checkpoint: bool = False
    layers: InitVar[int | None] = None

    default_plan: ClassVar[PlanRule] = PlanRule()

    def __post_init__(self, layers: int | None) -> None:
        nn.Module.__init__(self)
        for argument in fields(self):  # A sweep's NumPy numbers, which no file could hold.
            if isinstance(value := getattr(self, argument.name, None), Number):
                setattr(self, argument.name, plain_value(value))
        schema.parse(bool | None, self.time, "time")
        schema.parse(bool, self.checkpoint, "checkpoint")
        positive(d_model=self.d_model)
        one_of("absent", self.absent, ("zero", "skip"))
        if layers is not None:
            if self.n_layers is not None:
                raise ValueError("Give n_layers or its alias layers, not both.")
            self.n_layers = plain_value(layers)
        self._every_sweep = self.n_layers == "auto"
        if self._every_sweep:
            self.n_layers = None
        if self.n_layers is not None:
            positive(n_layers=self.n_layers)
        self.memory = schema.parse(DepthMemory | None, self.memory, "memory")
        self._cells = self._resolve_lattice()
        self.packer = Packer(self._cells, self.d_model, sized=self.lattice is not None)
        self.stack = Stack(
            self.make_branches(self._cells),
            self.d_model,
            mlp_ratio=self.mlp_ratio,
            dropout=self.dropout,
            memory=self.memory,
            checkpoint=self.checkpoint,
        )
        for branch in self.stack.branches:
            if self.lattice is None and not getattr(branch, "takes_shape", False):
                raise ValueError(
                    f"With dim= the sizes come from each input, but {type(branch).__name__} does "
                    "not declare `takes_shape = True`. Pass a lattice instead."
                )

    def __setattr__(self, name: str, value: Any) -> None:
        # The layers would not follow, yet a saved file would: it would load as another model.
        if name in self.__dataclass_fields__ and "stack" in vars(self).get("_modules", ()):
            raise AttributeError(
                f"{name} is fixed once the model is built. Use dataclasses.replace(model, "
                f"{name}=...), and load this one's state_dict into the result."
            )
        super().__setattr__(name, value)

    def make_mixer(self) -> nn.Module:
        """One layer's mixer. A subclass defines this, and adds its mixer's options as fields."""
        raise NotImplementedError

    def make_branches(self, lattice: Lattice) -> Sequence[nn.Module]:
        """Settle the plan and the method, and let the method build the layers."""
        self.nd_method = parts.parse_method(self.nd_method, "nd_method") or axial_scan
        self.plan = self._resolve_plan(lattice)
        self.n_layers = len(self.plan)
        if "absent" in getattr(self.nd_method, "keywords", {}):
            raise ValueError("Give absent= to the model, not to its nd_method.")
        options = {"absent": self.absent} if parts.accepts_absent(self.nd_method) else {}
        if self.absent == "skip" and not options:
            raise ValueError(
                f"absent='skip' is not available with {self._method_name}, which does not take "
                "`absent`. Use absent='zero', or another nd_method."
            )
        mixers: list[nn.Module] = []

        def mixer() -> nn.Module:
            mixers.append(self.make_mixer())
            return mixers[-1]

        branches = list(
            self.configured_method()(mixer, self.plan, lattice, self.d_model, **options)
        )
        if not mixers and self.needs_mixer():
            raise ValueError(
                f"{type(self).__name__}'s mixer would never run: {self._method_name} uses it along "
                f"time only, and the plan is '{self.plan}'. Add time, or use Transformer."
            )
        return branches

    def configured_method(self) -> Callable[..., Any]:
        """``nd_method`` with any options that are the model's own."""
        return self.nd_method

    def needs_mixer(self) -> bool:
        """Whether the model would belie its name if its mixer never ran."""
        return True

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Answer in the form given, with exact zeros at absent cells.

        ``mask``, shaped like ``x`` less its last axis, removes further cells where it is false.
        """
        packed = self.packer.pack(x, mask, self._cells.time)
        return self.packer.unpack(self.stack(packed.x, packed.mask, shape=packed.shape), packed)

    def step(
        self, x_t: Tensor, state: stepping.State | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, stepping.State]:
        """Advance one time step: ``x_t`` and ``mask`` are ``forward``'s without their time axis.

        The state is a flat dict of tensors, and the one passed in is left as it was.
        """
        self._require_time()
        packed = self.packer.pack(x_t, mask, time=False)
        x, mask = packed.x[:, None], None if packed.mask is None else packed.mask[:, None]
        y, state = stepping.advance(self.stack, self._along_time(), x, state, packed.shape, mask)
        return self.packer.unpack(y[:, 0], packed), state

    def prefill(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, stepping.State]:
        """``forward`` over a whole history, and the state from which ``step`` continues."""
        self._require_time()
        packed = self.packer.pack(x, mask, time=True)
        y, state = stepping.advance(
            self.stack, self._along_time(), packed.x, None, packed.shape, packed.mask
        )
        return self.packer.unpack(y, packed), state

    def receptive_field(
        self,
        cell: Cell,
        *,
        n_layers: int | None = None,
        n_steps: int | None = None,
        shape: Sequence[int] | None = None,
        packed: bool = False,
    ) -> Tensor:
        """Booleans ``([T], *shape)``: the cells whose input can influence the output at ``cell``.

        Args:
            cell: A position or label per axis, in order or by name. Without a time step, the answer
                has no time axis either.
            n_layers: Stop after this many layers.
            n_steps: The length of time; by default up to the cell's own step.
            shape: The lattice's sizes, for a model built with ``dim``.
            packed: Answer as ``([T], n_valid)``.
        """
        if (shape is None) == (self.lattice is None):
            raise ValueError("Give shape= for a model built with dim=, and only for such a model.")
        lattice = self._cells
        if shape is not None:
            lattice = Lattice(shape, lattice.names, time=lattice.time)
        layers = self.sweeps()
        if n_layers is not None and not 0 <= n_layers <= len(layers):
            raise ValueError(f"n_layers must be from 0 to {len(layers)}, not {n_layers}.")
        reached = receptive_field(layers[:n_layers], lattice, cell, n_steps)
        return reached if packed else lattice.scatter(reached[..., None])[..., 0]

    def sweeps(self) -> list[tuple[Sweep, ...]]:
        """How each layer moves information. A branch that does not say gets the widest reading."""
        names = self._cells.names
        across = (Sweep(names, 0),) if names else ()
        backward = self.plan is not None and (TIME, True) in self.plan.steps
        in_time = (Sweep((TIME,), 0 if backward else 1),)
        return [
            getattr(branch, "sweeps", across + in_time if temporal else across)
            for branch, temporal in zip(self.stack.branches, self._along_time(), strict=True)
        ]

    def extra_repr(self) -> str:
        cells = f"dim={self.dim}" if self.lattice is None else repr(self.lattice)
        return f"d_model={self.d_model}, {cells}" + (f", plan={self.plan}" if self.plan else "")

    @property
    def _method_name(self) -> str:
        return getattr(parts.bare(self.nd_method), "__name__", repr(self.nd_method))

    def _along_time(self) -> list[bool]:
        """Per layer, whether it may cross time."""
        n_branches = len(self.stack.layers)
        if self.plan is None or len(self.plan) != n_branches:
            return [self._cells.time] * n_branches
        return [step.axis == TIME for step in self.plan]

    def _require_time(self) -> None:
        if not self._cells.time:
            raise ValueError("This model has no time axis to step along. Build it with time=True.")

    def _resolve_lattice(self) -> Lattice:
        """Settle ``lattice`` and ``time``. With ``dim`` alone, sizes of 1 stand in."""
        if self.lattice is None and self.dim in (None, 0):
            self.lattice = Lattice((), time=self.time is not False)
        if self.lattice is None:
            positive(dim=self.dim)
            cells = Lattice((1,) * (self.dim or 0), time=bool(self.time))
        else:
            cells = schema.parse(Lattice, self.lattice, "lattice")
            if self.dim not in (None, cells.rank):
                raise ValueError(f"dim={self.dim}, but the lattice has {cells.rank} axes.")
            if self.time is False and cells.time:
                raise ValueError("time=False, but the lattice has a time axis.")
            cells = self.lattice = cells.with_time() if self.time and not cells.time else cells
        if not cells.axes:
            raise ValueError("There is no axis to mix along: give a lattice, dim, or time=True.")
        self.time = cells.time
        return cells

    def _resolve_plan(self, lattice: Lattice) -> ScanPlan:
        plan = parse_plan(self.plan, "plan")
        if isinstance(plan, ScanPlan):
            if self.n_layers not in (None, len(plan)):
                raise ValueError(f"n_layers={self.n_layers}, but the plan has {len(plan)} steps.")
        else:
            n_layers = self.n_layers or DEFAULT_LAYERS
            if self._every_sweep:
                steps = self._follow(plan, lattice, 2 * len(lattice.axes)).steps
                n_layers = max(n_layers, *(steps.index(step) + 1 for step in steps))
            plan = self._follow(plan, lattice, n_layers)
        plan.coverage(lattice)
        return plan

    def _follow(self, rule: PlanRule | None, lattice: Lattice, n_layers: int) -> ScanPlan:
        """The plan by ``rule``, or else by the method's own, or else by the model's."""
        methods_own = getattr(parts.bare(self.nd_method), "default_plan", None)
        if rule is None and methods_own is not None:
            return methods_own(lattice, n_layers)
        rule = rule or self.default_plan
        return replace(rule, type=rule.type or self.default_plan.type).make(lattice.axes, n_layers)

    @classmethod
    def can_skip(cls, options: Mapping[str, Any]) -> bool:
        """Whether this class, with a config's ``options``, accepts ``absent="skip"``."""
        method = parts.parse_method(options.get("nd_method"), "nd_method")
        return parts.accepts_absent(method or axial_scan)


def optimizer_settings(model: nn.Module) -> dict[str, dict[str, float]]:
    """By parameter name, the ``weight_decay`` and ``max_lr`` that modules ask for their own."""
    settings = {}
    for prefix, module in model.named_modules():
        for name, own in getattr(module, "optimizer_settings", dict)().items():
            settings[f"{prefix}.{name}" if prefix else name] = dict(own)
    return settings
