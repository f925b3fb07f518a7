"""Finds the official files under `env.data`, and joins products with their attributes and instructions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from counterturn.envs.benchmarks.webshop.products import Catalogue, Instruction, Product
from counterturn.envs.benchmarks.webshop.records import (
    human_instructions,
    object_of,
    product_of,
    synthetic_instructions,
    text_of,
    texts_of,
)
from counterturn.envs.core.errors import require
from counterturn.envs.data.files import json_objects, read_json

Kind = Literal["human", "synthetic"]

HUMAN_FILE = "items_human_ins.json"
ASIN_LENGTH = 10
MOST_BYTES = 8 * 2**30
"""A file may have this many bytes. The full catalogue is larger than the limit for other JSON files."""


class Sources(NamedTuple):
    """Holds the paths of the product file, and of the files of attributes and human instructions if they exist."""

    products: Path
    attributes: Path | None
    human: Path | None


def find_sources(data: Path) -> Sources:
    """Finds the one product file that `data` is or holds, and the files beside it."""
    require(data.exists(), f"env.data={data} does not exist.")
    found = sorted([*data.glob("items_shuffle*.json"), *data.glob("[!.]*.jsonl")]) if data.is_dir() else [data]
    require(found, f"{data} has no product file: items_shuffle.json, items_shuffle_1000.json or one named *.jsonl.")
    names = ", ".join(path.name for path in found)
    require(len(found) == 1, f"{data} has several product files: {names}. Name one of them in env.data.")
    products = found[0].absolute()
    matching = products.with_name(products.name.replace("items_shuffle", "items_ins_v2"))
    beside = sorted(products.parent.glob("items_ins_v2*.json"))
    attributes = matching if matching in beside else next(iter(beside), None)
    human = products.with_name(HUMAN_FILE) if products.with_name(HUMAN_FILE).exists() else None
    return Sources(products, attributes, human)


def read_catalogue(sources: Sources, kind: Kind) -> Catalogue:
    """Reads the products with their instructions of one `kind`.

    Products with a repeated or invalid asin are skipped.
    """
    annotations = _by_asin(sources.attributes)
    written = _by_asin(sources.human if kind == "human" else None)
    products: dict[str, Product] = {}
    instructions: list[Instruction] = []
    for where, record in _records(sources.products):
        asin = text_of(record, "asin", where, required=True).strip()
        if asin in products or asin in ("", "nan") or len(asin) > ASIN_LENGTH:  # Scraping left such records.
            continue
        noted = f"{sources.attributes}, product {asin}"
        entry = object_of(annotations.get(asin, {}), noted)
        attributes = texts_of(entry, "attributes", noted) if entry else texts_of(record, "Attributes", where)
        product = products[asin] = product_of(record, attributes, where)
        if kind == "synthetic":
            instructions += synthetic_instructions(product, entry, noted)
        elif sources.human:
            instructions += human_instructions(product, written.get(asin, []), f"{sources.human}, product {asin}")
        else:
            instructions += human_instructions(product, record.get("instructions", []), where)
    require(products, f"{sources.products} has no product with an asin of 1 to {ASIN_LENGTH} characters.")
    require(
        instructions,
        f"No product of {sources.products} has a {kind} instruction. Beside that file, {HUMAN_FILE} holds those for "
        "env.instructions=human, and items_ins_v2.json those for env.instructions=synthetic.",
    )
    return Catalogue(list(products.values()), instructions)


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    if path.suffix.lower() == ".jsonl":
        for where, record in json_objects(path):
            yield where, object_of(record.get("product", record), f"{where}: product")
        return
    records = read_json(path, MOST_BYTES)
    require(isinstance(records, list), f"{path} must hold a JSON list of products.")
    for number, record in enumerate(records, 1):
        records[number - 1] = None  # The full catalogue is gigabytes, most of it in fields that are not kept.
        where = f"{path}, product {number}"
        yield where, object_of(record, where)


def _by_asin(path: Path | None) -> dict[str, Any]:
    return object_of(read_json(path, MOST_BYTES), str(path)) if path else {}
