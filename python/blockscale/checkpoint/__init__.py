"""Reading and writing checkpoints. Only `Checkpoint` is public."""

from blockscale.checkpoint._checkpoint import Checkpoint

__all__ = ["Checkpoint"]
