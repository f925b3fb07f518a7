"""Defines the record of a rollout: the exact token ids, beside the messages that they stand for."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from counterturn.envs.core.images import Images
from counterturn.envs.core.protocol import Constraint, Message, Start, with_constraint

End = Literal["finished", "truncated", "forfeited", "failed"]
"""How an episode ended.

- `finished`: the environment ended it.
- `truncated`: it reached a limit, and is scored.
- `forfeited`: the environment raised after a reply, and the episode has the lowest reward.
- `failed`: it met a fault of the infrastructure. It is no success, and is not trained on.
"""
LONG_INT = 1
"""The msgpack extension type for an int of more than 64 bits, which holds its hexadecimal digits."""


@dataclass(kw_only=True)
class Turn:
    """Records one action of the policy, and the environment's answer.

    Its context is the first `kept` tokens of the previous turn's context and action, followed by `suffix`. The loss
    mask covers `action`, if the turn is `trained`, and nothing else.
    """

    message: Message
    """The action as the environment saw it."""
    observation: list[Message] = field(default_factory=list)
    reward: float = 0.0
    info: dict[str, Any] = field(default_factory=dict)
    kept: int = 0
    """How many leading tokens of the previous turn's context and action begin this context."""
    suffix: list[int] = field(default_factory=list)
    """The rest of the context's token ids."""
    action: list[int] = field(default_factory=list)
    """The sampled ids, through the end-of-turn token if the reply reached one."""
    logprobs: list[float] = field(default_factory=list)
    """The sampler's log-probability of each action token. It is empty for a turn that no sampler wrote."""
    first_version: int = 0
    last_version: int = 0
    """The policy versions at the start and end of sampling, which give its staleness. Version n has had n steps."""
    images: list[str] = field(default_factory=list)
    """The names of the images whose placeholders are in `suffix`, in order."""
    replies: list[Message] = field(default_factory=list)
    """What helper LLMs told the environment while it answered, which a replay needs."""
    hidden: int = 0
    """How many of the episode's first turns a window left out of its context."""
    history: list[Message] | None = None
    """Where an agent rewrote its history after this turn: all that the next one sees before `observation`."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The tools' schemas that come with `history`."""
    cut: bool = False
    """True if a limit on tokens ended the action."""
    constraint: Constraint | None = None
    """The form that the action had to have."""
    grammar: str = field(default="", repr=False)
    """The grammar that the action was sampled under, after any guidance, in llguidance's Lark, or "" with none."""
    trained: bool = True
    """If false, the action gets no credit and no gradient, and is at most the context of later ones."""
    guidance: str = ""
    """What the policy wrote for itself before it acted. The environment never sees it."""
    guidance_tokens: int = 0
    """How many of the ids in `action` are the guidance's."""
    bridge: list[int] = field(default_factory=list)
    """The ids between the guidance and the rest of `action`, which the sampler saw and did not sample."""
    scores: dict[str, float] = field(default_factory=dict)
    """What `Method.examine` found about the turn, before its group entered a batch."""
    top_ids: list[list[int]] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)
    """The sampler's top tokens at each action token, [tokens, top], if the loss needs them. They are not stored."""
    routes: bytes = field(default=b"", repr=False)
    """The experts that the sampler routed the turn's new tokens to, packed, if its engine told. They are not stored."""

    @property
    def uses_tool(self) -> bool:
        """Returns whether the turn looked for evidence, even in vain. Any other turn is an answer turn."""
        return "evidence" in self.info

    def written(self) -> list[int]:
        """Returns all token ids that follow the turn's context: the guidance, the bridge and the rest of the action."""
        return self.action[: self.guidance_tokens] + self.bridge + self.action[self.guidance_tokens :]

    def positions(self, start: int) -> list[int]:
        """Returns the position of each id of `action`, after a context of `start` tokens."""
        pause = start + self.guidance_tokens
        return [*range(start, pause), *range(pause + len(self.bridge), start + len(self.bridge) + len(self.action))]


@dataclass(kw_only=True)
class Episode:
    """Records one trajectory: its prompt, its turns, its total reward and how it ended."""

    prompt: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    reward: float = 0.0
    success: bool = False
    end: End = "finished"
    cause: str = ""
    """Why it was truncated, forfeited or failed."""
    rerendered: bool = False
    """True if each context was rendered afresh from the messages, false if it grew from the one before."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    origin: dict[str, Any] | None = None
    """For a branch: the method that asked for it, the turn that it left from, and what was changed."""
    branches: list["Episode"] = field(default_factory=list)
    """The rollouts that were forked from this one.

    Each holds only the turns from the fork on. Its reward includes that of the earlier turns.
    """
    cue: str = ""
    """The text that follows each observation and asks the policy for guidance, if there is any."""
    gold_answer: str = ""
    """The environment's gold answer, if a method needs it."""
    images: Images = field(default_factory=dict, repr=False)
    """The files that its messages name, and those of its branches. A group's episodes share the bytes."""
    lowest_reward: float = field(default=0.0, compare=False)
    """The lowest reward that the environment stated at the reset. It is not stored."""
    has_lowest_reward: bool = field(default=False, compare=False)
    """True if it was forfeited, by an exception or by `Step.forfeit`. It is not stored."""
    next_constraint: Constraint | None = field(default=None, compare=False)
    """While it is under way, the form that its next action must have. It is not stored."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Episode":
        """Rebuilds an episode from its `vars`, in which its turns and branches are dicts too."""
        turns = [Turn(**with_constraint(turn)) for turn in fields["turns"]]
        branches = list(map(cls.of, fields.get("branches", ())))
        return replace(cls(**fields), turns=turns, branches=branches)

    def contexts(self) -> Iterator[list[int]]:
        """Yields the token ids that the sampler saw before each action."""
        tokens: list[int] = []
        for turn in self.turns:
            context = tokens[: turn.kept] + turn.suffix
            yield context
            tokens = context + turn.written()

    def messages(self) -> list[Message]:
        """Returns the prompt, followed by every action and observation."""
        return self.prompt + [message for turn in self.turns for message in (turn.message, *turn.observation)]

    def shown(self, turns: int | None = None, hidden: int = 0) -> Start:
        """Returns what the policy sees after all turns or the first `turns`, without the first `hidden` of them."""
        messages, tools = list(self.prompt), self.tools
        for index, turn in enumerate(self.turns[:turns]):
            if turn.history is not None:
                messages, tools = turn.history + turn.observation, turn.tools
            elif index >= hidden:
                messages += [turn.message, *turn.observation]
        later = [] if turns is None else self.turns[turns:]
        return Start(messages, tools, later[0].constraint if later else self.next_constraint)


@dataclass(kw_only=True)
class Group:
    """Holds the episodes that were sampled for one task and seed, which credit methods compare with each other."""

    episodes: list[Episode]
    id: int = 0
    """Its position in the run's stream of groups."""
    task: int = 0
    seed: int = 0
    """The seed that the environment was reset with."""
    part: str = ""
    """The name of the mixture's part that the task belongs to. It is empty with no mixture."""

    def pack(self) -> bytes:
        """Serialises the group with msgpack, for another process. Each image is included once."""
        import msgpack  # Here, so that the learner runs where it is not installed.

        images = {name: image for episode in self.episodes for name, image in episode.images.items()}
        episodes = [vars(episode) | {"images": list(episode.images)} for episode in self.episodes]

        def packable(value: Any) -> Any:
            return msgpack.ExtType(LONG_INT, hex(value).encode()) if isinstance(value, int) else vars(value)

        # A policy's tool call or a helper LLM's reply can hold a lone surrogate, which UTF-8 cannot.
        fields = vars(self) | {"episodes": episodes, "images": images}
        packed: bytes = msgpack.packb(fields, default=packable, unicode_errors="replace")
        return packed

    @classmethod
    def unpack(cls, payload: bytes) -> "Group":
        """Rebuilds a group from what `pack` returned."""
        import msgpack

        group = msgpack.unpackb(payload, strict_map_key=False, ext_hook=lambda _, digits: int(digits, 16))
        images = group.pop("images")
        episodes = [
            fields | {"images": {name: images[name] for name in fields["images"]}} for fields in group["episodes"]
        ]
        return cls(**group | {"episodes": list(map(Episode.of, episodes))})
