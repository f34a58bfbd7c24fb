"""Uptrains a converted checkpoint with PyTorch, and writes one that rankwise loads. See docs/how-to/uptraining.md."""


class TrainingError(Exception):
    """Invalid user input. The message names the cause and the remedy."""
