"""Keeps secrets out of a report that is meant to be pasted into a public bug."""

import os
import re

RELEVANT = re.compile(r"NCCL_|CUDA_|TORCH_|PYTORCH_|GLOO_|VLLM_|FI_|UCX_|OMP_|NVIDIA_VISIBLE_DEVICES|LD_LIBRARY_PATH")
SECRET = re.compile(r"KEY|TOKEN(?!S|IZER)|SECRET|PASSW|CREDENTIAL|AUTH(?!_MODE)", re.IGNORECASE)
URL_SECRETS = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&])[\w-]+=[^\s&]+")
"""Matches a URL's user and password, and each argument of its query."""
SHORTEST_SECRET = 8
HIDDEN = "[hidden]"


def settings() -> dict[str, str]:
    """Returns the environment variables that bear on GPUs and collectives, less those whose names suggest a secret."""
    shown = (name for name in sorted(os.environ) if RELEVANT.match(name) and not SECRET.search(name))
    return {name: redact(os.environ[name]) for name in shown}


def redact(text: str) -> str:
    """Returns the text without the credentials in URLs, or the value of any variable whose name suggests a secret."""
    for name, value in os.environ.items():
        if SECRET.search(name) and len(value) >= SHORTEST_SECRET:
            text = text.replace(value, HIDDEN)
    return URL_SECRETS.sub(HIDDEN, text)
