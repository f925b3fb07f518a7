"""vLLM's Qwen models import image processors that need torchvision, which does not load beside torch's CPU build."""

import os
import sys
from unittest import mock

for name in (
    "qwen2_vl.image_processing_qwen2_vl",
    "qwen2_vl.video_processing_qwen2_vl",
    "qwen3_vl.video_processing_qwen3_vl",
):
    sys.modules[f"transformers.models.{name}"] = mock.MagicMock()

if os.environ.get("STAND_IN_FOR_QWEN_PROCESSOR"):
    # The engine brings its own pixels, and leaves vLLM's processor only the sizing of buffers, which this fixes.
    from vllm.model_executor.models.qwen3_vl import Qwen3VLProcessingInfo
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    Qwen3VLProcessingInfo.get_mm_max_tokens_per_item = lambda *_, **__: {"image": 64, "video": 64}
    GPUModelRunner.profile_run = lambda _: None
