"""Gives a warm Python the stand-in for NCCL. Ray's plain Pythons send no weights, and are spared the imports."""

import sys

if "counterturn.actors.weight_sync.nccl" in sys.modules:
    from support import fake_nccl

    fake_nccl.install(setattr)
