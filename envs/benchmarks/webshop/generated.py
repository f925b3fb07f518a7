"""Generates a catalogue of short words, which needs no download and which a tiny model can learn."""

import itertools
import random

from counterturn.envs.benchmarks.webshop.products import Catalogue, Instruction, Product

DEPARTMENTS = {
    "clothes": (("shirt", "coat", "scarf", "hat"), ("cotton", "wool", "silk"), ("warm", "soft", "washable")),
    "furniture": (("chair", "table", "shelf"), ("oak", "steel", "bamboo"), ("folding", "sturdy", "handmade")),
    "luggage": (("bag", "wallet", "belt"), ("leather", "canvas", "nylon"), ("waterproof", "slim", "padded")),
}
"""Gives each department's kinds of product, materials and traits."""
COLORS = ("red", "blue", "green", "black", "white", "yellow")
SIZES = ("small", "medium", "large")
MARKUP = 45
"""A price limit is at most 40 dollars above the price, so a product's dearer twin is always over it."""


def generate() -> Catalogue:
    """Returns the catalogue. Every product has a twin that costs too much, so the first result is not always right."""
    rng = random.Random(0)
    designs = [
        (department, *design) for department, words in DEPARTMENTS.items() for design in itertools.product(*words)
    ]
    numbers = iter(rng.sample(range(1, 2 * len(designs) + 1), 2 * len(designs)))
    products = []
    instructions = []
    for department, kind, material, trait in designs:
        price = float(rng.randint(5, 49))
        options = {"color": tuple(rng.sample(COLORS, 3)), "size": tuple(rng.sample(SIZES, 2))}
        twins = [
            Product(
                asin=f"P{next(numbers)}",
                title=f"{material} {kind}",
                description=f"This {kind} is made of {material}.",
                features=(trait,),
                prices=(price + markup,),
                options=options,
                attributes=(trait, material),
                query=kind,
                categories=(department, kind),
            )
            for markup in (0, MARKUP)
        ]
        products += twins
        instructions.append(Instruction(twins[0], f"{trait} {material} {kind}", (trait, material)))
    return Catalogue(sorted(products, key=lambda product: int(product.asin[1:])), instructions)
