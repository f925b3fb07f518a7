// One evaluation's tasks beside those of another: which were won, which were lost, and which stayed as they were.

const TASKS_LISTED = 100;

/** The success of both sides, over the tasks that both have, and a link to each kind of change. */
function tally(pairs, query, { before, after }) {
  const counted = before ? pairs.filter((pair) => pair.before) : pairs;
  const score = (side, episodes) =>
    el(
      "span",
      el("b", number(solved(episodes) / episodes.length)),
      ` ${atSide(side)} (${solved(episodes)} of ${episodes.length})`,
    );
  const chip = (change, text, amount) =>
    el(
      "a.button",
      { href: link("held-out", { ...query, change }), "aria-current": (query.change ?? "") === change && "true" },
      text,
      el("b", amount),
    );
  const amounts = [...CHANGES].map(([change, text]) => [
    change,
    text,
    pairs.filter((one) => one.change === change).length,
  ]);
  return el(
    "div.tally",
    counted.length > 0 &&
      el(
        "p",
        query.outcome ? "Success among these " : "Success ",
        before && [
          score(
            before,
            counted.flatMap((pair) => pair.before.episodes),
          ),
          " → ",
        ],
        score(
          after,
          counted.flatMap((pair) => pair.episodes),
        ),
      ),
    before &&
      el(
        "div",
        chip("", "All", pairs.length),
        amounts
          .filter(([change, , amount]) => amount || !["higher", "lower"].includes(change))
          .map((one) => chip(...one)),
      ),
  );
}

function taskTable(pairs, previews, query, { before, after }, hasParts) {
  const hasPrompts = pairs.some((pair) => previews.get(pair.group)?.prompt);
  const figures = (pair, name) => [
    pair.before && el("span.note", number(scoredMean(pair.before.episodes, name)), " → "),
    number(scoredMean(pair.episodes, name)),
  ];
  const row = (pair) => {
    const href = link("task", { ...query, group: pair.group });
    return el(
      "tr",
      { onclick: ({ target }) => target.closest("a") || (location.hash = href) },
      el(
        "td",
        el("a", { href, "aria-label": `Task ${pair.task}${pair.repeat}` }, String(pair.task)),
        el("span.note.wide", pair.repeat),
      ),
      hasParts && el("td.wide", pair.part),
      before && el("td", pair.before ? verdict(pair.before.episodes) : "–"),
      el("td", verdict(pair.episodes)),
      before && el("td", changeBadge(pair.change)),
      el("td.figure.wide", figures(pair, "reward")),
      el("td.figure.wide", figures(pair, "turns")),
      hasPrompts && el("td.glimpse.wide", previews.get(pair.group)?.prompt),
      el("td.glimpse.wide", previews.get(pair.group)?.action),
    );
  };
  const head = el(
    "tr",
    el("th", "Task"),
    hasParts && el("th.wide", "Environment"),
    [before, after].map((side) => side && el("th.side", { title: side.name }, side.name)),
    before && el("th", "Change"),
    el("th.figure.wide", "Reward"),
    el("th.figure.wide", "Turns"),
    hasPrompts && el("th.wide", "Prompt"),
    el("th.wide", "Last action"),
  );
  return el("table.tasks", el("thead", head), el("tbody", pairs.map(row)));
}

function heldOutView(main, first, query) {
  async function list(run, sides) {
    const all = await pairsOf(sides),
      matching = all.filter((pair) => passes(pair, query)),
      pairs = matching.filter((pair) => hasChange(pair, query, sides));
    const previews = new Map(),
      table = el("div"),
      foot = el("p.foot");
    async function extend(end) {
      for (let start = previews.size; start < Math.min(end, pairs.length); start += TASKS_LISTED) {
        const groups = pairs.slice(start, start + TASKS_LISTED).map((pair) => pair.group),
          found = await evaluated.previews(sides.after, groups);
        for (const group of groups)
          previews.set(
            group,
            found.find((one) => one.group === group),
          );
      }
      visit.listed = end;
      const onclick = () => extend(end + TASKS_LISTED).catch((error) => refill(foot, el("span.error", error.message)));
      refill(table, pairs.length > 0 && taskTable(pairs.slice(0, end), previews, query, sides, run.parts.length > 0));
      if (end < pairs.length)
        refill(foot, `${end} of ${count(pairs.length, "task")}. `, el("button", { onclick }, "More"));
      else refill(foot, pairs.length ? `${count(pairs.length, "task")}.` : "No held-out task is of this kind.");
    }
    await extend(visit.listed ?? TASKS_LISTED);
    return [cautions(all, sides), tally(matching, query, sides), table, foot];
  }

  return evaluationsView(main, first, async (run) => {
    const sides = await sidesOf(run, query);
    if (!query.step && sides.after && main.isConnected) remember({ step: (query.step = sides.after.value) });
    const go = ({ target }) => (location.hash = link("held-out", { ...query, [target.name]: target.value }));
    const filter = (text, name, values) => el("label", text, choice(name, [["", "any"], ...values], query[name], go));
    const content =
      absence(sides, query) ?? (await list(run, sides).catch((error) => el("p.empty.error", error.message)));
    return [
      sides.kept.length > 0 &&
        el(
          "div.bar",
          sideChoices("held-out", query, sides),
          run.parts.length > 0 &&
            filter(
              "Environment",
              "part",
              run.parts.map((name) => [name, name]),
            ),
          filter("Outcome", "outcome", OUTCOME_NAMES.slice(1)),
        ),
      el("div.sheet", content),
    ];
  });
}
