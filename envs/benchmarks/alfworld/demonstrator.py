"""Scripts an expert policy that reads the game's facts, and so knows where everything is.

TextWorld's own planner searches blindly, and is too slow for the larger rooms.
"""

import re
from collections import defaultdict

from counterturn.envs.benchmarks.alfworld.engine import View

TREATMENTS = {
    "isclean": ("cleanobject", {"sinktype", "sinkbasintype"}),
    "ishot": ("heatobject", {"microwavetype"}),
    "iscool": ("coolobject", {"fridgetype"}),
}
"""Maps each state that a goal may ask of an object to the action that causes it and the receptacle types it needs."""


def next_command(view: View, problem: str) -> str | None:
    """Returns the next command towards the goal of the PDDL `problem`, from any state, or None if it finds none."""
    goal = problem.lower().partition("(:goal")[2]
    room = _Room(view)
    kinds = re.findall(r"\((?:object|receptacle)type\s+\?\w+\s+(\w+)", goal)
    named = {name for name, kind in room.kinds.items() if kind in kinds}
    treatment = next((state for state in TREATMENTS if f"({state}" in goal), "")
    things = named & room.having("pickupable")
    ready = things & room.having(treatment) if treatment else things
    target = max(sorted(named & room.places), key=lambda place: len(ready & room.inside(place)), default="")
    left = things - (ready & room.inside(target))
    held = next((thing for _, thing in room.facts["holds"]), "")

    if not held:
        return room.do("pickupobject", room.whereabouts(left & ready) or room.whereabouts(left))
    if held not in left:
        takers = {kind for kind, fits in room.facts["cancontain"] if fits == room.kinds[held]}
        return room.do("putobject", [(held, place) for place in room.places_of(takers)])
    if held not in ready:
        action, appliances = TREATMENTS[treatment]
        return room.do(action, [(held, place) for place in room.places_of(appliances)])
    if "(istoggled" in goal:
        return room.do("toggleobject", room.whereabouts(named & room.having("toggleable")))
    return room.do("putobject", [(held, target)])


class _Room:
    """Indexes a view's PDDL facts by predicate, and answers the demonstrator's questions about them."""

    def __init__(self, view: View) -> None:
        self._moves = view.moves
        self.facts: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)
        for fact in view.facts:
            self.facts[fact[0]].append(fact[1:])
        self.kinds = {fact[0]: fact[1] for fact in self.facts["objecttype"] + self.facts["receptacletype"]}
        self.places = self.having("receptacleatlocation")

    def having(self, predicate: str) -> set[str]:
        return {arguments[0] for arguments in self.facts[predicate]}

    def inside(self, place: str) -> set[str]:
        return {thing for thing, where in self.facts["inreceptacle"] if where == place}

    def places_of(self, kinds: set[str]) -> list[str]:
        return sorted(place for place in self.places if self.kinds.get(place) in kinds)

    def whereabouts(self, things: set[str]) -> list[tuple[str, str]]:
        return [
            (thing, place) for thing, place in self.facts["inreceptacle"] if thing in things and place in self.places
        ]

    def do(self, action: str, choices: list[tuple[str, str]]) -> str | None:
        """Returns the command for `action` on one of the (object, place) pairs, or one that brings a pair in reach."""
        wishes = [(action, thing, place) for thing, place in choices]
        wishes += [(approach, "", place) for approach in ("openobject", "gotolocation") for _, place in choices]
        return next((self._moves[wish] for wish in wishes if wish in self._moves), None)
