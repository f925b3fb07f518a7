// Chooses the view from the address, and follows a run that goes on. A view gives the function that updates it.

const POLL_MILLISECONDS = 1000;
const VIEWS = new Map([
  ["curves", curvesView],
  ["episodes", episodesView],
  ["group", groupView],
]);
const notice = document.getElementById("notice");
let current, updateView;

function route() {
  const [, name, search] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  return [VIEWS.has(name) ? name : "curves", Object.fromEntries(new URLSearchParams(search))];
}

function drawHeader() {
  const [view, query] = route();
  const outcome = view === "episodes" && ["Forfeited", "Failed"].find((name) => name.toLowerCase() === query.outcome);
  const here = view === "curves" ? "Curves" : outcome || "Episodes";
  const tab = (name, href, amount) =>
    el(
      "a",
      { href, "aria-current": name === here && "page" },
      name,
      amount != null && el("span.amount", amount.toLocaleString("en")),
    );
  document.title = `${current.name} · Counterturn`;
  refill(
    document.getElementById("header"),
    el("span.brand", "Counterturn"),
    el("b.run", current.name),
    el(
      "nav",
      tab("Curves", "#curves"),
      current.command === "train" && [
        tab("Episodes", "#episodes", held ? null : current.episodes),
        tab("Forfeited", link("episodes", { outcome: "forfeited" }), held ? null : current.forfeited),
        tab("Failed", link("episodes", { outcome: "failed" }), held ? null : current.failed),
      ],
    ),
    el("span.spacer"),
    el("span.about", `${current.method} on ${current.env}`),
    el("span.progress", `step ${current.step} of ${current.steps}`),
    current.live && el("span.badge.success", "live"),
  );
}

function draw() {
  const [view, query] = route(),
    main = el("main", { id: "main" });
  drawHeader();
  document.getElementById("main").replaceWith(main);
  updateView = VIEWS.get(view)(main, current, query);
}

async function follow() {
  try {
    if (!current || (await ask("stamp")) !== current.stamp) {
      current = await source.overview();
      drawHeader();
      if (updateView) updateView(current);
      else draw();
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
      `This file holds the whole run's curves and the newest ${count(held.groups.length, "group")}`,
      held.choice && [" chosen by ", el("code", held.choice)],
      `. It was exported with a limit of ${count(held.most, "group")}.`,
    ),
  );
}
addEventListener("hashchange", () => current && draw());
follow();
