// A small chart for each metric, with its held-out values beside it.

const SECTIONS = [
  ["Learning", /^(success|reward|turns|entropy|loss|tied_groups)$/],
  ["Parts of the mixture", /\//],
  ["Several attempts", /^pass[@^]\d+$/],
  ["Environment", /^env_/],
  ["Credit", /^credit_/],
  ["Episodes and tokens", /episodes$|groups$|branches$|tokens$|^cut_actions$/],
  ["Time", /_seconds?$|^mfu$|_idle_share$/],
  ["Optimiser and self-checks", /./],
];
const FIRST = ["success", "reward", "turns", "loss", "entropy", "tied_groups"];
const OPEN_AT_FIRST = "Learning";
let lastOpened = OPEN_AT_FIRST;

/** The name of a key's chart, and whether it is that chart's held-out series. */
function metricOf(key) {
  // A count of held-out episodes or tokens is no held-out value of the training count.
  const name = /(episodes|tokens)$/.test(key) ? key : key.replace(/^eval_/, "");
  return [name, name !== key];
}

/** The metrics' charts in folding sections, each drawn when it is first opened. The address says which are open. */
function curveSections(names, drawChart) {
  const ordered = [...new Set([...FIRST.filter((name) => names.includes(name)), ...names])];
  const opened = new Set((address()[1].open ?? lastOpened).split(",").filter((title) => title !== "none"));
  const note = () => {
    lastOpened = [...opened].join() || "none";
    remember({ open: lastOpened === OPEN_AT_FIRST ? "" : lastOpened });
  };
  note();
  return SECTIONS.map(([title]) => {
    const inSection = ordered.filter((name) => SECTIONS.find(([, pattern]) => pattern.test(name))?.[0] === title);
    const charts = el("div.charts"),
      draw = () =>
        refill(
          charts,
          inSection.map((name) => drawChart(name)),
        );
    if (opened.has(title)) draw();
    // `toggle` comes later than the click, and a live run might draw the section anew between the two.
    const onclick = () => {
      if (!opened.delete(title) && opened.add(title) && !charts.children.length) draw();
      note();
    };
    return (
      inSection.length > 0 &&
      el(
        "details.section",
        { open: opened.has(title) },
        el("summary", { onclick }, title, el("span.note", count(inSection.length, "curve"))),
        charts,
      )
    );
  });
}

const TRAINING = { label: "training", colour: "var(--accent)" },
  HELD_OUT = { label: "held out", colour: "var(--held-out)", dashed: true };

function drawCurves(run) {
  const metrics = new Map();
  for (const [key, points] of run.curves) {
    const [name, isPaired] = metricOf(key),
      series = { ...(key.startsWith("eval_") ? HELD_OUT : TRAINING), points },
      others = metrics.get(name) ?? [];
    metrics.set(name, isPaired ? [...others, series] : [series, ...others]);
  }
  if (!metrics.size) return el("p.empty", "The run has recorded no step yet.");
  const open = (step, { label }) => (location.hash = link(label === HELD_OUT.label ? "held-out" : "episodes", { step }));
  const onpick = run.command === "train" ? open : null;
  return [
    el(
      "p.key",
      seriesKey(run.curves.some(([key]) => key.startsWith("eval_")) ? [TRAINING, HELD_OUT] : [TRAINING]),
      el(
        "span.note",
        "Point at a curve, or use the arrow keys, to read it.",
        onpick && " A click or Enter opens the episodes behind a point.",
      ),
    ),
    curveSections([...metrics.keys()], (name) => chart(name, metrics.get(name), { end: run.step, onpick })),
  ];
}

function curvesView(main, run) {
  const sheet = el("div.sheet"),
    update = (now) => refill(sheet, drawCurves(now));
  refill(main, update(run));
  return update;
}
