// The list of episodes, which grows a page at a time while a search goes through the run.

const LISTED = 50,
  STRIP_SCALE = 2;

function marked(text, sought) {
  const at = sought ? text.toLowerCase().indexOf(sought.toLowerCase()) : -1,
    end = at + sought.length;
  return at < 0 ? text : [text.slice(0, at), el("mark", text.slice(at, end)), text.slice(end)];
}

// The ends for which the list shows the cause.
const RAISED = ["forfeited", "failed"];

function episodeRow(row, before, query, run) {
  const href = link("group", { step: row.step, group: row.group, episode: row.episode });
  const first = before?.group !== row.group || before?.step !== row.step;
  const showsCause = RAISED.includes(row.end) && !query.text;
  return el(
    first ? "tr.first" : "tr",
    { onclick: () => (location.hash = href) },
    el("td.place", row.step),
    el("td.place", row.group),
    el("td.place", row.task),
    run.parts.length > 0 && el("td.place", row.part),
    el("td", el("a", { href }, row.episode + 1)),
    el("td", { title: row.cause || null }, badge(row)),
    el("td.figure", row.end === "failed" ? "–" : number(row.reward)),
    el("td", strip(row.advantages, STRIP_SCALE, 100)),
    el(showsCause ? "td.preview.cause" : "td.preview", showsCause ? row.cause : marked(row.preview, query.text ?? "")),
  );
}

function filters(query, run) {
  const apply = (event) => {
    event.preventDefault();
    location.hash = link("episodes", Object.fromEntries(new FormData(form)));
  };
  const outcomes = [["", "any"], ...[...OUTCOMES.keys()].map((outcome) => [outcome, outcome.replace("-", " ")])];
  const form = el(
    "form.bar",
    { onsubmit: apply },
    el("label", "Step", el("input", { name: "step", value: query.step, placeholder: "any, 5 or 3-7", size: 11 })),
    run.parts.length > 0 &&
      el(
        "label",
        "Environment",
        choice("part", [["", "any"], ...run.parts.map((name) => [name, name])], query.part, apply),
      ),
    el("label", "Outcome", choice("outcome", outcomes, query.outcome, apply)),
    el(
      "label",
      "Text",
      el("input", { name: "text", value: query.text, placeholder: "in any message or cause", size: 30 }),
    ),
    el("button.primary", "Find"),
    el("span.spacer"),
    el("span.note", "Advantage"),
    legend(STRIP_SCALE, 100),
  );
  return form;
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
    el("th", "Turns"),
    el("th", last),
  );
  const form = filters(query, run);
  form.querySelector(".spacer").before(fresh);
  refill(main, form, el("div.sheet", faults, el("table.episodes", el("thead", head), body), foot));
  let list;

  async function more() {
    const loading = list,
      until = loading.rows.length + LISTED;
    const status = () =>
      `${count(loading.rows.length, "episode")}` +
      (loading.searched > loading.rows.length ? ` of the ${loading.searched.toLocaleString("en")} looked through` : "");
    loading.pages += 1;
    loading.stopped = false;
    const progress = el("span");
    refill(foot, progress, el("button", { onclick: () => (loading.stopped = true) }, "Stop"));
    try {
      while (loading.after !== null && loading.rows.length < until && !loading.stopped) {
        refill(progress, `${status()}. Searching… `);
        const page = await source.episodes({ ...query, after: loading.after });
        if (loading !== list || !body.isConnected) return;
        if (!loading.after) refill(body);
        for (const row of page.rows) {
          body.append(episodeRow(row, loading.rows.at(-1), query, run));
          loading.rows.push(row);
        }
        for (const fault of page.faults) loading.faults.add(fault);
        refill(
          faults,
          [...loading.faults].map((fault) => el("p.error", fault)),
        );
        Object.assign(loading, { after: page.next, searched: loading.searched + page.searched });
      }
    } catch (error) {
      return refill(foot, el("span.error", error.message));
    }
    if (loading.after !== null) refill(foot, `${status()}, newest first. `, el("button", { onclick: more }, "More"));
    else refill(foot, loading.rows.length ? `${status()}. There are no more.` : "No episode was found.");
    loading.quick = loading.pages === 1 && !query.text && !query.outcome;
  }

  function restart() {
    list = { rows: [], faults: new Set(), after: "", searched: 0, pages: 0, quick: false };
    refill(fresh);
    more();
  }

  restart();
  // A list that took a search, or that the reader has gone down, stays as it is until they ask.
  return () =>
    list.quick && !main.querySelector(".sheet").scrollTop
      ? restart()
      : refill(fresh, el("button", { type: "button", onclick: restart }, "The run has changed: refresh"));
}
