"""Every registered backbone with every method, small enough to check quickly."""

import td_core as td

MODELS = {
    "lstm": {},
    "gru": {},
    "transformer": {"n_heads": 2, "mlp_ratio": 1},
    "tcn": {"kernel_size": 2, "levels": 1},
    "s4": {"d_state": 4},
    "s4d": {"d_state": 4},
    "s5": {"d_state": 4},
    "mamba": {"d_state": 3},
    "mamba_nd": {"d_state": 3, "headdim": 4},
    "mamba3": {"kind": "mamba", "version": 3, "d_state": 6, "headdim": 4},
    "axial_scan": {"mixer": {"kind": "s4d", "d_state": 2}},
}
METHODS = [
    *[(m, a) for m in ("axial_scan", "flatten", "axial_attention") for a in ("zero", "skip")],
    ("cafa", "zero"),
]
MEMBERS = {
    f"{name}-{method}-{absent}": {"kind": name, **options, "nd_method": method, "absent": absent}
    for name, options in MODELS.items()
    for method, absent in METHODS
}
MEMBERS["s4_nd"] = {"kind": "s4_nd", "d_state": 4}
MEMBERS["folded"] = {"kind": "folded"}
MEMBERS["axial_kernel"] = {"kind": "axial_kernel", "mixer": "gru", "n_heads": 2}


def factory(member, **extra):
    """Builds with enough layers for time, the first axis both ways, and the second."""

    def build(lattice, d_model):
        spec = {"d_model": d_model, "n_layers": 2 if member == "s4_nd" else 4, "lattice": lattice}
        return td.build({"model": spec | MEMBERS[member] | extra})

    return build
