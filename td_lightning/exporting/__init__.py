"""A trained model as a file that runs without this package: ONNX, or a ``torch.export`` program."""
