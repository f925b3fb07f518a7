"""Tokens of real pages as snapshots against tokens as text, and a cached fetch against a render.

    python tests/benchmarks/snapshots.py [--corpus FOLDER] [--pages 100] [--tokenizer NAME]

The default corpus is Debian's sqlite3-doc. A page that is higher than a snapshot shows is left out of the token
counts, since its text would hold more than its images, and another is drawn in its place.
"""

import argparse
import io
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from PIL import Image
from transformers import AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from counterturn.envs.benchmarks.research.corpus import open_folder, url_of
from counterturn.envs.benchmarks.research.options import FetchOptions
from counterturn.envs.benchmarks.research.tools import local_tools

CELL, FEWEST_PIXELS, MOST_PIXELS = 32, 2**16, 2**24
"""Qwen3-VL makes a token of 2 x 2 patches of 16 pixels, and puts a token before and after each image."""
LONG = 2000
"""Text tokens."""


def image_tokens(file):
    width, height = Image.open(io.BytesIO(file)).size
    height, width = smart_resize(height, width, CELL, FEWEST_PIXELS, MOST_PIXELS)
    return (height // CELL) * (width // CELL) + 2


def timed(tools, url):
    start = time.perf_counter()
    result = tools.fetch(url)
    assert result.evidence, f"{url}: {result.text}"
    return result, time.perf_counter() - start


def tokens(pages):
    text, snapshot = (sum(page[key] for page in pages) for key in ("text", "snapshot"))
    saving = round(1 - snapshot / text, 3) if text else None
    cheaper = sum(page["snapshot"] < page["text"] for page in pages)
    return {"pages": len(pages), "text": text, "snapshot": snapshot, "saving": saving, "pages_that_save": cheaper}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=Path("/usr/share/doc/sqlite3"))
    parser.add_argument("--pages", type=int, default=100)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--toy", action="store_true", help="Shows only that the script runs.")
    arguments = parser.parse_args()
    tokenizer, corpus = AutoTokenizer.from_pretrained(arguments.tokenizer), open_folder(arguments.corpus)
    warm_up, *urls = map(url_of, random.Random(0).sample(corpus.names, len(corpus.names)))

    pages, cut = [], 0
    with tempfile.TemporaryDirectory() as cache:
        renderer, follower = (local_tools(corpus, FetchOptions(mode="snapshot", cache=Path(cache))) for _ in range(2))
        plain = local_tools(corpus, FetchOptions(max_characters=10**9, cache=Path(cache)))
        try:
            timed(renderer, warm_up)  # The browser's start is no part of a render.
            while urls and len(pages) < (1 if arguments.toy else arguments.pages):
                url = urls.pop()
                (shown, render), (again, cached) = timed(renderer, url), timed(follower, url)
                assert again == shown, f"{url} came out of the cache changed."
                if "pixels high" in shown.text:
                    cut += 1
                    continue
                snapshot = len(tokenizer.tokenize(shown.text)) + sum(map(image_tokens, shown.images))
                text = len(tokenizer.tokenize(timed(plain, url)[0].text))
                pages.append({"text": text, "snapshot": snapshot, "render": render, "cached": cached})
                print(f"{url}: {text} tokens as text, {snapshot} as {len(shown.images)} images, {render:.2f} s")
        finally:
            for tools in (renderer, follower, plain):
                tools.close()

    render, cached = (statistics.median(page[key] for page in pages) for key in ("render", "cached"))
    result = {
        "tokens": tokens(pages),
        "tokens_of_long_pages": tokens([page for page in pages if page["text"] >= LONG]),
        "papers_saving": [0.27, 0.65],
        "pages_too_high": cut,
        "median_render_seconds": round(render, 3),
        "median_cached_seconds": round(cached, 6),
        "cache_speedup": round(render / cached),
        "least_cache_speedup": round(min(page["render"] / page["cached"] for page in pages)),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
