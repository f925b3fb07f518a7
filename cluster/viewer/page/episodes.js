// The list of episodes, which grows a page at a time while a search goes through the run.

const LISTED = 50,
  STRIP_SCALE = 2;

// The ends for which the list shows the cause.
const RAISED = ["forfeited", "failed"];
const OUTCOME_NAMES = [
  ["", "any"],
  ["success", "won"],
  ["no-success", "lost"],
  ["truncated", "truncated"],
  ["forfeited", "forfeited"],
  ["failed", "failed, by a fault"],
];
const WITHIN_NAMES = [
  ["", "anywhere"],
  ["turns", "outside the prompt"],
  ["actions", "in actions"],
  ["observations", "in observations"],
];

function aboutOutcome(outcome) {
  const lost = [" Episodes without success are under ", el("a", { href: "#episodes?outcome=no-success" }, "Lost"), "."];
  return new Map([
    ["no-success", "These episodes ended without success. Truncated and forfeited ones count, and faults do not."],
    ["forfeited", "In these episodes the environment raised an exception after a reply. They got the lowest reward."],
    ["failed", ["These episodes failed by a fault of the infrastructure or a service, and were not trained on.", lost]],
  ]).get(outcome);
}

function episodeRow(row, before, query, run) {
  const { step, group, episode, turn } = row,
    href = link("group", { step, group, episode, turn, text: query.text });
  const first = before?.group !== group || before?.step !== step;
  const place = (name, value) => el("td.place", { "data-name": name }, value);
  const where = row.found_in && el("span.where", turn == null ? row.found_in : `turn ${turn + 1}`);
  return el(
    first ? "tr.first" : "tr",
    // The link answers its own clicks, such as one for a new tab.
    { onclick: ({ target }) => target.closest("a") || (location.hash = href) },
    place("step", step),
    place("group", group),
    place("task", row.task),
    run.parts.length > 0 && place("of", row.part),
    el(
      "td",
      { "data-name": "episode" },
      el("a", { href, "aria-label": `Step ${step}, group ${group}, episode ${episode + 1}` }, episode + 1),
    ),
    el("td", { title: row.headline || null }, badge(row)),
    el("td.figure", { "data-name": "reward" }, row.end === "failed" ? "–" : number(row.reward)),
    el("td", strip(row.advantages, STRIP_SCALE, 100)),
    RAISED.includes(row.end) && !query.text
      ? el("td.preview.cause", row.headline.slice(0, PREVIEW))
      : el("td.preview", where, marked(row.preview, query.text)),
  );
}

function filters(query, run) {
  const apply = (event) => {
    event.preventDefault();
    location.hash = link("episodes", Object.fromEntries(new FormData(form)));
  };
  const field = (label, name, placeholder, size) =>
    el("label", label, el("input", { name, value: query[name], placeholder, size }));
  const parts = [["", "any"], ...run.parts.map((name) => [name, name])];
  const form = el(
    "form.bar",
    { onsubmit: apply },
    field("Step", "step", "5, 3-7 or 3,5", 10),
    run.parts.length > 0 && el("label", "Environment", choice("part", parts, query.part, apply)),
    field("Task", "task", "any", 4),
    el("label", "Outcome", choice("outcome", OUTCOME_NAMES, query.outcome, apply)),
    field("Text", "text", "any", 16),
    fill(choice("within", WITHIN_NAMES, query.within, apply), { "aria-label": "Where to look for the text" }, []),
    el("button.primary", "Find"),
  );
  return form;
}

/** Says why a list may be empty, which in a file is most often that the export left those episodes out. */
function nothingFound(query, run) {
  if (held) {
    const options = ["step", "part", "outcome"].flatMap((name) => (query[name] ? `--${name} ${query[name]}` : []));
    return [
      `This file holds no such episode. It holds only ${holdings()}.`,
      options.length > 0 && [" If the run has any, an export with ", el("code", options.join(" ")), " holds them."],
    ];
  }
  const spans = spansOf(query.step ?? ""),
    isOutside = spans.length > 0 && spans.every(([first, last]) => first > run.step || last < 1);
  return ["No episode was found.", isOutside && run.step > 0 && ` The run has the steps 1 to ${run.step}.`];
}

function episodesView(main, run, query) {
  const body = el("tbody"),
    foot = el("p.foot"),
    faults = el("div"),
    fresh = el("span");
  const last = query.text ? "Text found" : RAISED.includes(query.outcome) ? "Cause" : "Last action";
  const head = el(
    "tr",
    ["Step", "Group", "Task", run.parts.length > 0 && "Environment", "Episode", "Outcome"].map(
      (name) => name && el("th", name),
    ),
    el("th.figure", "Reward"),
    el("th", "Advantage by turn ", legend(STRIP_SCALE, 100)),
    el("th", last),
  );
  const form = filters(query, run);
  form.append(fresh);
  const about = aboutOutcome(query.outcome),
    table = el("table.episodes", el("thead", head), body),
    sheet = el("div.sheet", about && el("p.note.about-list", about), faults, table, foot);
  refill(main, form, sheet);
  // The list stays with the history's entry, so that Back finds it as long as it was, without a search.
  const own = visit;

  function append(rows) {
    for (const row of rows) {
      body.append(episodeRow(row, own.list.rows.at(-1), query, run));
      own.list.rows.push(row);
    }
    refill(
      faults,
      [...own.list.faults].map((fault) => el("p.error", fault)),
    );
  }

  const status = ({ rows, searched }) =>
    count(rows.length, "episode") +
    (searched > rows.length ? ` of the ${searched.toLocaleString("en")} looked through` : "");
  // One button that changes its name keeps the keyboard's focus.
  const progress = el("span"),
    button = el("button", { onclick: () => (own.list.isLoading ? (own.list.isStopped = true) : more()) });

  function rest() {
    const { list } = own;
    list.isLoading = false;
    table.hidden = !list.rows.length;
    if (list.after === null) {
      refill(foot, list.rows.length ? `${status(list)}. There are no more.` : nothingFound(query, run));
    } else {
      refill(progress, `${status(list)}, newest first. `);
      refill(button, "More");
    }
  }

  async function more() {
    const { list } = own,
      until = list.rows.length + LISTED;
    Object.assign(list, { pages: list.pages + 1, isLoading: true, isStopped: false });
    if (!button.isConnected) refill(foot, progress, button);
    refill(button, "Stop");
    try {
      while (list.after !== null && list.rows.length < until && !list.isStopped) {
        refill(progress, `${status(list)}. Searching… `);
        const page = await source.episodes({ ...query, after: list.after });
        if (list !== own.list || !body.isConnected) return;
        if (!list.after) refill(body);
        for (const fault of page.faults) list.faults.add(fault);
        append(page.rows);
        Object.assign(list, { after: page.next, searched: list.searched + page.searched });
        table.hidden = !list.rows.length;
      }
    } catch (error) {
      list.isLoading = false;
      table.hidden = !list.rows.length;
      return refill(foot, el("span.error", { role: "alert" }, error.message));
    }
    rest();
  }

  function restart() {
    own.list = { rows: [], faults: new Set(), after: "", searched: 0, pages: 0, stamp: run.stamp };
    refill(fresh);
    more();
  }

  /** A list that took a search, or that the reader has gone down, stays as it is until they ask. */
  function update(now) {
    run = now;
    const isQuick = own.list.pages === 1 && !query.text && !query.outcome && !query.task;
    if (isQuick && !sheet.scrollTop && !own.places[".sheet"]?.top) restart();
    else refill(fresh, el("button", { type: "button", onclick: restart }, "The run has changed: refresh"));
  }

  if (own.list?.rows.length) {
    refill(foot, progress, button);
    append(own.list.rows.splice(0));
    rest();
    if (own.list.stamp !== run.stamp) update(run);
  } else restart();
  return update;
}
