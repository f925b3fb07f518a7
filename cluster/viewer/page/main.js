// Chooses the view from the address, and follows a run that goes on. A view gives the function that updates it.

const POLL_MILLISECONDS = 1000;
const VIEWS = new Map([
  ["curves", curvesView],
  ["episodes", episodesView],
  ["group", groupView],
  ["held-out", heldOutView],
  ["task", taskView],
  ["runs", runsView],
]);
const isTraining = (run) => run.command === "train";
const outcomeTab = (name, outcome, amount) => ({ name, view: "episodes", query: { outcome }, when: isTraining, amount });
/** The first tab that a run has is its default view. `also` lists further views that belong to a tab. */
const TABS = [
  { name: "Curves", view: "curves", when: (run) => ["train", "sft"].includes(run.command) },
  { name: "Runs", view: "runs", when: (run) => run.command === "runs", amount: (run) => run.runs.length },
  { name: "Held out", view: "held-out", also: ["task"], when: (run) => ["train", "eval"].includes(run.command) },
  { name: "Episodes", view: "episodes", also: ["group"], when: isTraining, amount: (run) => run.episodes },
  outcomeTab("Lost", "no-success"),
  outcomeTab("Forfeited", "forfeited", (run) => run.forfeited),
  outcomeTab("Faults", "failed", (run) => run.failed),
];
const notice = document.getElementById("notice");
let current, updateView;

const tabsOf = (run) => TABS.filter((tab) => tab.when(run));

function route() {
  const [name, query] = address();
  const tabs = tabsOf(current);
  return [tabs.some((tab) => [tab.view, ...(tab.also ?? [])].includes(name)) ? name : tabs[0].view, query];
}

function drawHeader() {
  const [view, query] = route(),
    tabs = tabsOf(current);
  const fits = (tab) =>
    tab.view === view
      ? Object.entries(tab.query ?? {}).every(([key, value]) => query[key] === value)
      : tab.also?.includes(view);
  const here = tabs.findLast(fits);
  const tabLink = (tab) => {
    const amount = held ? null : tab.amount?.(current); // A file holds only some of the episodes that were counted.
    return el(
      "a",
      { href: link(tab.view, tab.query), "aria-current": tab === here && "page" },
      tab.name,
      amount != null && el("span.amount", amount.toLocaleString("en")),
    );
  };
  document.title = `${current.name} · Counterturn`;
  refill(
    document.getElementById("header"),
    current.up ? el("a.up", { href: current.up }, "‹ All runs") : el("span.brand", "Counterturn"),
    el("b.run", current.name),
    el("nav", tabs.map(tabLink)),
    el("span.spacer"),
    current.env && el("span.about", current.method && `${current.method} on `, current.env),
    current.steps > 0 && el("span.progress", `step ${current.step} of ${current.steps}`),
    current.live && el("span.badge.success", "live"),
  );
}

function draw() {
  const [view, query] = route(),
    main = el("main", { id: "main" });
  beginVisit();
  drawHeader();
  document.getElementById("main").replaceWith(main);
  updateView = VIEWS.get(view)(main, current, query);
}

async function follow() {
  try {
    if (!current || (await ask("stamp")) !== current.stamp) {
      const isFirst = !current;
      current = await source.overview();
      if (isFirst) draw();
      else {
        drawHeader();
        updateView?.(current);
      }
    }
    if (!held) refill(notice);
  } catch (error) {
    refill(notice, el("p.error", error.message));
  }
  if (!held) setTimeout(follow, POLL_MILLISECONDS);
}

if (held?.overview.command === "train") {
  refill(
    notice,
    el(
      "p",
      `This file holds the whole run's curves and ${holdings()}`,
      held.choice && [", chosen by ", el("code", held.choice)],
      `. It was exported with a limit of ${count(held.most, "group")}, newest first.`,
      held.skipped.length > 0 && ` It leaves out what could not be read: ${held.skipped.join(", ")}.`,
    ),
  );
}
addEventListener("hashchange", () => current && draw());
follow();
