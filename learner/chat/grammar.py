"""Builds the grammar that a reply is sampled under, from a `Constraint` and the forms of the chat template.

Grammars are in llguidance's dialect of Lark. Each ends with a stop token, and names control tokens by their ids.
"""

import json
import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from counterturn.envs.core.errors import InputError, require, suggest
from counterturn.envs.core.protocol import Constraint
from counterturn.learner.chat.byte_cache import byte_cached
from counterturn.learner.chat.matching import Matchers
from counterturn.learner.chat.replies import Replies
from counterturn.learner.chat.reply_forms import ARGUMENTS, ID, KEY, NAME, TAG, VALUE, CallForm, ReplyForms
from counterturn.learner.chat.schemas import json_rule
from counterturn.learner.chat.template import ACTION, REASONING, ChatTemplate
from counterturn.learner.chat.tool_calls import Tools

HEADER = '%llguidance {"no_forcing": true}'
"""Without forcing, a mask depends on the tokens' bytes alone, and not on how a tokenizer would split a text."""
ANY_OBJECT = {"type": "object"}
LEXEME = re.compile(r'"[^",]*"|[,:] ?|\w+|.', re.DOTALL)
"""Markup is cut as JSON is. The lexer never goes back, and Llama's calls begin as a reply in JSON does."""
STAND_INS = re.compile(f"({'|'.join((ACTION, REASONING, ARGUMENTS, KEY, VALUE, ID))})")
LOCATION = re.compile(r"\Aat \d+\(\d+\): (?:failed to compile JSON schema: )?|\n(?: +\d+ \||<state>).*", re.DOTALL)
"""The parts of llguidance's errors that are about the grammar's text, which the user has never seen."""
OBSCURE_FAULTS = {"NoExtension": "No JSON matches it.", "panic: assertion failed: grammar.symbols": "It is too large."}


class Grammars:
    """Turns constraints into grammars for one chat template. `matchers` follows replies through them."""

    def __init__(self, template: ChatTemplate, replies: Replies, stops: Sequence[int]) -> None:
        self.matchers = Matchers(template.tokenizer)
        self._template = template
        self._stops = stops
        self._forms = cache(partial(ReplyForms, template, replies))
        self._built = byte_cached(self._build)

    def of(self, constraint: Constraint, tools: Tools, after_tool: bool = False) -> str:
        """Returns the grammar of a reply, or an empty string if it needs calls in a syntax that is not enforced.

        `after_tool` says that the reply follows a tool's result. It raises `InputError` for a constraint that no
        grammar expresses.
        """
        return self._built(json.dumps([vars(constraint), tools, after_tool]))

    def _build(self, arguments: str) -> str:
        fields, tools, after_tool = json.loads(arguments)
        constraint = Constraint(**fields)
        functions = {function["name"]: function for function in (tool.get("function", tool) for tool in tools)}
        must_call = constraint.must_call or bool(constraint.tool)
        require(functions or not must_call, "The reply must call a tool, but there are no tools.")
        if name := constraint.tool:
            require(name in functions, f"The reply must call {name}, which is no tool. {suggest(name, functions)}")
            functions = {name: functions[name]}
        forms = self._forms(after_tool)
        if functions and not forms.calls:
            return ""
        may_speak = not must_call and constraint.schema is None
        if may_speak and not (constraint.single_call and functions and forms.calls and forms.calls.ending.more):
            return ""

        rules = _Rules(self._template, self.matchers, self._stops)
        replies = []
        if not must_call:
            text = None if constraint.schema is None else rules.add(self._json(constraint.schema, "the reply"))
            replies += [rules.sequence(form, {ACTION: text} if text else {}, ends=True) for form in forms.texts]
        if functions and forms.calls:
            openings = forms.calls.openings + forms.calls.spoken_openings * may_speak
            calls = self._calls(rules, forms.calls, list(functions.values()), constraint.single_call)
            replies += [f"{rules.sequence(opening, {})} {calls}" for opening in openings]
        grammar = rules.grammar(replies)
        if fault := self._fault(grammar):
            raise InputError(f"The form of the reply cannot be enforced. {fault}")
        return grammar

    def _calls(self, rules: "_Rules", form: CallForm, functions: list[dict[str, Any]], single: bool) -> str:
        """Returns the expression for all from the first call's name to the end of the reply."""
        calls, bare_calls = [], []
        for function in functions:
            name = json.dumps(function["name"], ensure_ascii=False)[1:-1]
            parameters = function.get("parameters")
            parameters = parameters if isinstance(parameters, dict) else {"properties": {}}
            arguments = _tagged(rules, form, parameters) if form.argument else self._arguments(function, parameters)
            if arguments:
                calls.append(rules.sequence(form.call, {ARGUMENTS: rules.add(arguments)}, name=name))
            if form.bare_ending and not (arguments and parameters.get("required")):
                bare_calls.append(rules.sequence(NAME, {}, name=name))
        kinds = [(calls, form.ending), (bare_calls, form.bare_ending)]
        endings = [(rules.add(*kind), ending) for kind, ending in kinds if kind and ending]
        last = rules.add(*(f"{call} {rules.sequence(ending.last, {}, ends=True)}" for call, ending in endings))
        earlier = [f"{call} {rules.sequence(ending.more, {})}" for call, ending in endings if ending.more]
        return f"{rules.add(*earlier)}* {last}" if earlier and not single else last

    def _arguments(self, function: dict[str, Any], parameters: dict[str, Any]) -> str:
        """Returns the expression for a tool's JSON arguments. Unless it is `strict`, any object is the last resort."""
        try:
            return self._json(parameters | ANY_OBJECT, f"the tool {function['name']}")
        except InputError:
            if function.get("strict"):
                raise
            return json_rule(ANY_OBJECT)

    def _json(self, schema: dict[str, Any], owner: str) -> str:
        try:
            rule = json_rule(schema)
            fault = self._fault(f"{HEADER}\nstart: {rule}")
        except InputError as error:
            fault = str(error)
        require(not fault, f"The JSON schema of {owner} cannot be enforced. {fault}")
        return rule

    def _fault(self, grammar: str) -> str:
        fault = " ".join(LOCATION.sub("", self.matchers.fault(grammar)).split())[:300]
        return next((words for start, words in OBSCURE_FAULTS.items() if fault.startswith(start)), fault)


def _tagged(rules: "_Rules", form: CallForm, parameters: dict[str, Any]) -> str:
    """Returns the expression for one or more arguments in tags, or an empty string if the tool takes none."""
    properties = parameters.get("properties")
    if not (keys := list(map(_literal, properties)) if isinstance(properties, dict) else [r"/[\w.-]+/"]):
        return ""
    argument = rules.add(rules.sequence(form.argument, {KEY: rules.add(*keys)}))
    return f"{argument} ({rules.sequence(form.separator, {})} {argument})*"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Rules:
    """Collects the rules of one grammar, and translates forms into expressions."""

    def __init__(self, template: ChatTemplate, matchers: Matchers, stops: Sequence[int]) -> None:
        ids = template.controls.ids
        self._tokens = {name: token for name, token in ids.items() if token in stops or matchers.is_special(token)}
        self._controls = template.controls
        self._stops = stops
        self._names: dict[tuple[str, str], str] = {}

    def add(self, *alternatives: str, options: str = "") -> str:
        """Returns the name of a rule that matches any of these expressions."""
        return self._names.setdefault((options, " | ".join(alternatives)), f"r{len(self._names)}")

    def grammar(self, replies: list[str]) -> str:
        """Returns the grammar that matches any of these expressions."""
        rules = [f"{name}{options}: {body}" for (options, body), name in self._names.items()]
        return "\n".join([HEADER, f"start: {' | '.join(dict.fromkeys(replies))}", *rules])

    def sequence(self, form: str, expressions: dict[str, str], name: str = "", ends: bool = False) -> str:
        """Returns the expression for a form. A stand-in that is not among `expressions` is free text.

        `name` takes the place of `NAME`. If the form `ends` the reply, the expression runs through a stop token.
        """
        expressions = {ID: "/[0-9A-Za-z]{9}/"} | expressions
        parts = []
        free = False
        for piece in self._pieces(form):
            if piece in self._tokens:
                parts += ["/(?s:.+)/?"] * free + [f"<[{self._tokens[piece]}]>"]
                if self._tokens[piece] in self._stops:
                    return " ".join(parts)
            elif piece in expressions:
                parts.append(expressions[piece])
            elif STAND_INS.fullmatch(piece):
                free = True
                continue
            elif free and not piece.strip():  # The free text takes in the white space after it.
                continue
            elif free:  # It runs to the first copy of the tag that follows it.
                tag = found[0] if (found := TAG.match(piece)) else piece
                parts.append(self.add(f"/(?s:.*)/ {_literal(tag.strip())}", options="[lazy]"))
                parts += map(_literal, LEXEME.findall(piece.removeprefix(tag)))
            else:
                parts += map(_literal, LEXEME.findall(piece.replace(NAME, name)))
            free = False
        stop = f"<[{','.join(map(str, sorted(self._stops)))}]>"
        return " ".join(parts + ["/(?s:.+)/?"] * free + [stop] * ends)

    def _pieces(self, form: str) -> list[str]:
        """Cuts a form into control tokens, stand-ins and the text between them."""
        names = sorted(self._controls.spelled_in(form) & self._tokens.keys(), key=len, reverse=True)
        marks = "|".join([*map(re.escape, names), STAND_INS.pattern[1:-1]])
        return list(filter(None, re.split(f"({marks})", form)))
