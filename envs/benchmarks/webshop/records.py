"""Reads a product or an instruction out of its JSON object. Image and link fields are never looked at."""

import re
import sys
from typing import Any

from counterturn.envs.benchmarks.webshop.products import Instruction, Product
from counterturn.envs.core.errors import InputError, require

UNPRICED = 100.0
"""The original charges this for a product with no price."""
AMOUNT = re.compile(r"\$\s*([\d,.]*\d)")
DOLLARS = re.compile(r"(\d+|\d{1,3}(,\d{3})+)?(\.\d+)?")
CATEGORY_SEPARATOR = "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"


def text_of(record: dict[str, Any], key: str, where: str, *, required: bool = False) -> str:
    """Returns a string field, or "" if it is null or absent.

    A `required` key must be there but may still be empty, as it is in some scraped products.
    """
    require(key in record or not required, f"{where} has no {key}.")
    value = record.get(key)
    require(isinstance(value, str | None), f"{where}: {key} must be text, and is {value!r:.60}.")
    return value or ""


def texts_of(record: dict[str, Any], key: str, where: str) -> tuple[str, ...]:
    """Returns a field that holds a string or a list of strings, as a tuple. It is empty if the field is absent."""
    value = record.get(key) or []
    values = value if isinstance(value, list) else [value]
    require(all(isinstance(item, str) for item in values), f"{where}: {key} must be a list of texts.")
    return tuple(values)


def object_of(value: Any, where: str) -> dict[str, Any]:
    """Returns `value`, or raises `InputError` unless it is a JSON object."""
    if not isinstance(value, dict):
        raise InputError(f"{where} must be a JSON object, and is {value!r:.60}.")
    return value


def product_of(record: dict[str, Any], attributes: tuple[str, ...], where: str) -> Product:
    """Converts a record of the product file to a `Product` with the given attributes."""
    categories = text_of(record, "product_category", where).split(CATEGORY_SEPARATOR)
    return Product(
        asin=text_of(record, "asin", where, required=True).strip(),
        title=text_of(record, "name", where, required=True),
        description=text_of(record, "full_description", where),
        features=texts_of(record, "small_description", where),
        prices=_prices(record.get("pricing"), where),
        options=_options(record.get("customization_options") or {}, f"{where}: customization_options"),
        attributes=tuple(map(sys.intern, attributes)),
        query=sys.intern(text_of(record, "query", where).strip().lower()),
        categories=tuple(sys.intern(category.strip()) for category in categories),
    )


def synthetic_instructions(product: Product, entry: dict[str, Any], where: str) -> list[Instruction]:
    """Returns the synthetic instruction in a product's entry of the attributes file, as a list of one or none."""
    text = text_of(entry, "instruction", where)
    attributes = texts_of(entry, "instruction_attributes", where)
    require(attributes or not text, f"{where} has an instruction and no instruction_attributes.")
    return [Instruction(product, text, attributes)] if text else []


def human_instructions(product: Product, entries: Any, where: str) -> list[Instruction]:
    """Returns a product's human instructions that ask for an attribute.

    The others are not tasks in the original, and counting them would shift its splits.
    """
    require(isinstance(entries, list), f"{where} must be a list of instructions.")
    return [
        Instruction(
            product,
            text_of(entry, "instruction", where, required=True).strip("."),
            attributes,
            texts_of(entry, "instruction_options", where),
        )
        for entry in entries
        if (attributes := texts_of(object_of(entry, f"{where}: an instruction"), "instruction_attributes", where))
    ]


def _prices(pricing: Any, where: str) -> tuple[float, ...]:
    if pricing in (None, "", []):
        return (UNPRICED,)
    if isinstance(pricing, str):
        amounts = [
            float(text.replace(",", "")) if DOLLARS.fullmatch(text) else None for text in AMOUNT.findall(pricing)
        ]
    else:
        amounts = pricing if isinstance(pricing, list) else [pricing]
    prices = tuple(
        float(amount)
        for amount in amounts[:2]
        if type(amount) in (int, float) and amount is not None and 0 <= amount < 1e12
    )
    require(
        prices and len(prices) == len(amounts[:2]),
        f'{where}: pricing is {pricing!r:.60}. Write it as "$1,299.50", "$5.00 - $9.00" or [5, 9].',
    )
    return prices


def _options(offered: Any, where: str) -> dict[str, tuple[str, ...]]:
    options = {}
    for name, choices in object_of(offered, where).items():
        if choices is not None:
            require(isinstance(choices, list), f'{where}: {name} must be a list, such as [{{"value": "Red"}}].')
            entry = f"{where}: an entry of {name}"
            values = (text_of(object_of(choice, entry), "value", entry, required=True) for choice in choices)
            # Human instructions name an option in this spelling.
            options[name.lower()] = tuple(sys.intern(value.strip().lower().replace("/", " | ")) for value in values)
    return options
