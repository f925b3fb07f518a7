// What was, beside what would have been: an action without its observation, branches, and evidence.

const MOST_TOKEN_ROWS = 5;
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

function nextAction({ tokens, ids, with: factual, without }) {
  const gains = tokens.map((_, index) =>
    factual[index] == null || without[index] == null ? null : factual[index] - without[index],
  );
  const scale = Math.max(1, largest(gains)),
    style = (index) => ({ background: tint(gains[index], scale, 60) });
  const order = [...tokens.keys()].sort((a, b) => Math.abs(gains[b]) - Math.abs(gains[a]));
  const rows = order
    .slice(0, MOST_TOKEN_ROWS)
    .sort((a, b) => a - b)
    .map((index) =>
      el(
        "tr",
        el("td", el("span.token", { style: style(index) }, visible(tokens[index]))),
        probability(factual[index], "with"),
        probability(without[index], "without"),
        el("td.figure", signed(gains[index])),
      ),
    );
  const title = (index) => `log-probability ${number(factual[index])} with, ${number(without[index])} without`;
  return section(
    "The next action, with and without this observation",
    el(
      "p.tokens",
      tokens.map((token, index) => el("span.token", { style: style(index), title: title(index) }, visible(token))),
    ),
    el(
      "table.facts.next-action",
      el("tr", el("th", "Token"), el("th", "With"), el("th", "Without"), el("th.figure", "Gain, nats")),
      rows,
    ),
    tokens.length > MOST_TOKEN_ROWS &&
      el("p.note", `The ${MOST_TOKEN_ROWS} that moved most. Point at any token above for its figures.`),
    ids && el("p.note", "These are token ids, since the run's tokenizer is not on this machine."),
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

function changeOf(branch) {
  const what = {
    action: "another action",
    observation: "another observation",
    none: `anew from turn ${branch.first + 1}`,
  };
  return what[branch.change];
}

function beside(episode, branch) {
  const factual = episode.turns.slice(branch.first);
  const cell = (turn) => el("td", turn && [guidance(turn), el("div.action", said(turn.action)), observation(turn)]);
  const end = (played) =>
    el(
      "td",
      badge(played),
      played.end !== "failed" && ` reward ${number(played.reward)}`,
      played.cause && el("div.text.cause", played.cause),
    );
  return el(
    "table.beside",
    el("tr", el("th"), el("th", "What happened"), el("th", "The branch", branch.frozen && ", by the frozen policy")),
    Array.from({ length: Math.max(factual.length, branch.turns.length) }, (_, index) =>
      el("tr", el("th", branch.first + index + 1), cell(factual[index]), cell(branch.turns[index])),
    ),
    el("tr", el("th"), end(episode), end(branch)),
  );
}

function branches(episode, all) {
  const arms = new Map(),
    pair = el("div"),
    buttons = new Map();
  for (const branch of all) {
    const key = `${branch.label} ${changeOf(branch)} ${branch.frozen}`;
    arms.set(key, [...(arms.get(key) ?? []), branch]);
  }
  const show = (chosen) => {
    for (const [branch, button] of buttons) button.setAttribute("aria-pressed", branch === chosen);
    refill(pair, beside(episode, chosen));
  };
  const button = (branch) =>
    buttons
      .set(
        branch,
        el("button.pill", { onclick: () => show(branch) }, branch.end === "failed" ? "failed" : number(branch.reward)),
      )
      .get(branch);
  const rows = [...arms.values()].map((arm) => {
    const rewards = arm.filter((played) => played.end !== "failed").map((played) => played.reward);
    return el(
      "tr",
      el("td", el("b", arm[0].label), " ", el("span.note", changeOf(arm[0]))),
      el("td", arm.map(button)),
      el("td.figure", rewards.length ? number(sum(rewards) / rewards.length) : "–"),
    );
  });
  show(all.find((played) => played.change !== "none") ?? all[0]);
  return section(
    "Branches",
    el("table.facts.arms", el("tr", el("th", "Change"), el("th", "Reward of each"), el("th.figure", "Mean")), rows),
    pair,
  );
}
