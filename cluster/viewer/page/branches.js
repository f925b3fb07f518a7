// An episode's branches: each beside what really happened, and those that were trained as a tree.

function changeOf(branch) {
  const what = {
    action: "another action",
    observation: "another observation",
    none: `anew from turn ${branch.first + 1}`,
  };
  return what[branch.change];
}

function beside(episode, branch, scale) {
  const factual = episode.turns.slice(branch.first);
  const action = (turn) =>
    branch.trained && turn.advantage != null
      ? el(
          "div.action",
          { style: { background: tint(turn.advantage, scale) } },
          el("b.credit", signed(turn.advantage)),
          said(turn.action),
          turn.terms.length > 1 && turn.terms.map(([name, value]) => el("div.term", `${name} ${signed(value)}`)),
        )
      : el("div.action", said(turn.action));
  const cell = (turn) => el("td", turn && [guidance(turn), action(turn), observation(turn)]);
  const end = (played) =>
    el(
      "td",
      badge(played),
      played.end !== "failed" && ` reward ${number(played.reward)}`,
      played.cause && causeOf(played),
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

/** The index of the branch that the address names, or else of the first that changes something. */
function chosenBranch(all, named) {
  const changed = all.findIndex((played) => played.change !== "none");
  return named !== "" && all[+named] ? +named : Math.max(0, changed);
}

function branches(episode, at, chosen, choose, scale) {
  const all = episode.turns[at].branches,
    { shared } = all[chosen],
    arms = new Map();
  for (const branch of all) {
    const key = `${branch.label} ${changeOf(branch)} ${branch.frozen}`;
    arms.set(key, [...(arms.get(key) ?? []), branch]);
  }
  const button = (branch) => {
    const index = all.indexOf(branch),
      text = branch.end === "failed" ? "failed" : number(branch.reward);
    const state = { "aria-pressed": `${index === chosen}`, "aria-label": `Branch ${index + 1}: ${text}` };
    return el("button.pill", { ...state, onclick: () => choose(at, index) }, text);
  };
  const rows = [...arms.values()].map((arm) => {
    const rewards = arm.filter((played) => played.end !== "failed").map((played) => played.reward);
    return el(
      "tr",
      el("td", el("b", arm[0].label), " ", el("span.note", changeOf(arm[0]))),
      el("td", arm.map(button)),
      el("td.figure", rewards.length ? number(sum(rewards) / rewards.length) : "–"),
    );
  });
  return section(
    "Branches",
    el("table.facts.arms", el("tr", el("th", "Change"), el("th", "Reward of each"), el("th.figure", "Mean")), rows),
    beside(episode, all[chosen], scale),
    shared.some((value, number) => Math.abs(value - episode.turns[number].advantage) > NOISE) &&
      el("p.note", `On the earlier turns, this fork was trained with ${shared.map((one) => signed(one)).join(", ")}.`),
  );
}

/** The episode as a row of turns, and under it each trained fork, from the turn at which it leaves. */
function forkTree(episode, at, chosen, choose, scale) {
  const forks = episode.turns.flatMap((turn, from) =>
    turn.branches.flatMap((branch, index) => (branch.trained ? { branch, from, index } : [])),
  );
  if (!forks.length) return null;
  forks.sort((a, b) => b.from - a.from); // The latest comes first, so that no line crosses a row.
  const place = (row, turn) => ({ gridRow: row + 1, gridColumn: turn + 2 });
  const node = (turn, row, number, name, isChosen, onclick) =>
    el(
      "button.node",
      {
        style: { ...place(row, number), background: tint(turn.advantage, scale) },
        title: words(turn.action).slice(0, PREVIEW),
        "aria-label": `${name}, turn ${number + 1}: ${signed(turn.advantage)}`,
        "aria-pressed": `${isChosen}`,
        tabindex: row && number > forks[row - 1].branch.first ? -1 : null,
        onclick,
      },
      turn.advantage == null ? "–" : signed(Math.abs(turn.advantage) < 0.005 ? 0 : turn.advantage),
    );
  const leaf = (played, row, turn) =>
    el(played.success ? "span.leaf.won" : "span.leaf", { style: place(row, turn) }, `→ ${number(played.reward)}`);
  const rows = forks.map(({ branch, from, index }, above) => {
    const row = above + 1,
      isChosen = from === at && index === chosen;
    return [
      el("i.edge", { style: { gridRow: `1 / ${row + 2}`, gridColumn: branch.first + 1 } }),
      branch.turns.map((turn, number) =>
        node(turn, row, branch.first + number, `Fork ${row}`, isChosen, () => choose(from, index)),
      ),
      leaf(branch, row, branch.first + branch.turns.length),
    ];
  });
  return section(
    "The episode and its trained forks",
    el(
      "div.tree",
      el("span.root", { style: place(0, -1) }, "start"),
      episode.turns.map((turn, number) => node(turn, 0, number, "The episode", number === at, () => choose(number, ""))),
      leaf(episode, 0, episode.turns.length),
      rows,
    ),
    el("p.note", "Each box is a turn with its advantage, and each row ends in its reward. Choose a fork to read it."),
  );
}
