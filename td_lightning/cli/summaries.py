"""The subcommands. Each has a file of its name in ``commands``."""

COMMANDS = {
    "fit": "Train a model, and export its best weights.",
    "validate": "Score a checkpoint on the validation split.",
    "test": "Score a checkpoint on the test split, beside the baselines.",
    "predict": "Write a checkpoint's predictions as a table.",
    "backtest": "Forecast from earlier origins, each from only what was known before it.",
    "export": "Write a trained model as an ONNX file, and check it against torch.",
    "compare": "Print runs' scores side by side, with the settings that differ.",
    "inspect": "Show what was read from the data: axes, density, gaps, splits.",
    "configs": "List the shipped configs, or print one.",
    "view": "Show how a model sweeps its lattice.",
    "doctor": "Report the devices and backends that work on this machine.",
}
