// What was, beside what would have been: an action without its observation, and evidence.

const MOST_TOKEN_ROWS = 5;
/** In nats. Log-probabilities are stored to 0.01, so less than this may be rounding. */
const LEAST_MOVE = 0.05;
const section = (title, ...children) => el("section", el("h3", title), children);
const visible = (token) => token.replaceAll("\n", "↵") || "…";

function probability(logprob, kind) {
  if (typeof logprob !== "number") return el("td", "–");
  const share = 100 * Math.exp(logprob),
    text = share < 0.1 ? "<0.1%" : `${share.toFixed(share < 10 ? 1 : 0)}%`;
  return el(
    "td",
    { title: `log-probability ${number(logprob)}` },
    el("span.meter", el("span.track", el(`i.${kind}`, { style: { width: `${share}%` } })), text),
  );
}

const tokenOf = (text, background, title) => el("span.token", { style: { background }, title }, visible(text));
const aboutIds = () => el("p.note", "These are token ids, since the run's tokenizer is not on this machine.");

function nextAction({ tokens, ids, with: factual, without }) {
  const gains = tokens.map((_, index) =>
    factual[index] == null || without[index] == null ? null : factual[index] - without[index],
  );
  const scale = Math.max(1, largest(gains));
  const title = (index) => `log-probability ${number(factual[index])} with, ${number(without[index])} without`;
  const token = (index) => tokenOf(tokens[index], tint(gains[index], scale, 60), title(index));
  const table = (indices) =>
    el(
      "table.facts.next-action",
      el("tr", el("th", "Token"), el("th", "With"), el("th", "Without"), el("th.figure", "Gain, nats")),
      indices.map((index) =>
        el(
          "tr",
          el("td", token(index)),
          probability(factual[index], "with"),
          probability(without[index], "without"),
          el("td.figure", signed(gains[index])),
        ),
      ),
    );
  // A token that is impossible on one side alone has no finite gain, and has moved further than any.
  const move = (index) => (factual[index] === without[index] ? 0 : Math.abs(gains[index] ?? Number.MAX_VALUE));
  const all = [...tokens.keys()],
    moved = all.filter((index) => move(index) >= LEAST_MOVE - NOISE).sort((a, b) => move(b) - move(a));
  const told =
    moved.length > MOST_TOKEN_ROWS
      ? `The ${MOST_TOKEN_ROWS} that moved most, of the ${moved.length} tokens that`
      : (["No token", "Only this token"][moved.length] ?? "Only these tokens");
  const listed = moved.slice(0, MOST_TOKEN_ROWS).sort((a, b) => a - b);
  return section(
    "The next action, with and without this observation",
    el("p.tokens", all.map(token)),
    listed.length > 0 && table(listed),
    el("p.note.moved", `${told} moved by ${LEAST_MOVE} nats or more.`),
    listed.length < all.length && folded(`All ${count(all.length, "token")}`, () => table(all)),
    ids && aboutIds(),
  );
}

function evidence(units) {
  return section(
    "New evidence",
    el(
      "table.facts.evidence",
      el("tr", el("th", "Unit"), el("th", "Tool"), el("th"), el("th.figure", "Δ")),
      units.map((unit) =>
        el(
          "tr",
          el("td.id", String(unit.id)),
          el("td", String(unit.tool)),
          el("td", unit.kept && el("span.badge.success", "kept")),
          el("td.figure", el("span.token", { style: { background: tint(unit.delta, 1, 60) } }, signed(unit.delta))),
        ),
      ),
    ),
    el("p.note", "Δ is the group's success with the unit, less its success without."),
  );
}
