"""Decides how the decoder's layers run: fused by the compiler or plain, and checkpointed or not."""
