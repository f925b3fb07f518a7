"""vLLM's Qwen models import image processors that need torchvision, which does not load beside torch's CPU build."""

import sys
from unittest import mock

for name in (
    "qwen2_vl.image_processing_qwen2_vl",
    "qwen2_vl.video_processing_qwen2_vl",
    "qwen3_vl.video_processing_qwen3_vl",
):
    sys.modules[f"transformers.models.{name}"] = mock.MagicMock()
