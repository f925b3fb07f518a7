// A small chart for each metric, with its held-out values beside it.

const SECTIONS = [
  ["Learning", /^(success|reward|turns|entropy|loss|tied_groups)$/],
  ["Parts of the mixture", /\//],
  ["Several attempts", /^pass[@^]\d+$/],
  ["Environment", /^env_/],
  ["Credit", /^credit_/],
  ["Episodes and tokens", /episodes$|groups$|branches$|tokens$|^cut_actions$/],
  ["Time", /_seconds$/],
  ["Optimiser and self-checks", /./],
];
const FIRST = ["success", "reward", "turns", "loss", "entropy", "tied_groups"];
const opened = new Set(["Learning"]);
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [400, 180, 52, 14, 10, 24];

/** Round values that span `low` to `high`. */
function ticks(low, high, least = 0) {
  const rough = Math.max((high - low) / 4, least),
    unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.floor(low / gap),
    last = Math.ceil(high / gap);
  return Array.from({ length: last - first + 1 }, (_, index) => +((first + index) * gap).toPrecision(12));
}

function chart(name, { training = [], heldOut = [] }, run) {
  const points = [...training, ...heldOut],
    values = points.map(([, value]) => value);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = high - low > Math.abs(high) * 1e-4 ? 0 : Math.abs(high) / 2 || 1;
  // A count on an axis with halves would read as a share.
  const levels = ticks(low - (low ? margin : 0), high + margin, values.every(Number.isInteger) ? 1 : 0),
    end = Math.max(run.step, 1);
  const digits = [3, 4, 5, 6].find((n) => new Set(levels.map((level) => number(level, n))).size === levels.length);
  const x = (step) => LEFT + (step / end) * (WIDTH - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (HEIGHT - TOP - BOTTOM);
  const line = (series, kind) =>
    svg(
      "g",
      { class: kind },
      svg("polyline", { points: series.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") }),
      series.length <= 30 && series.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.5 })),
    );

  const readout = el("span.readout"),
    marker = svg("line", { class: "marker", y1: TOP, y2: HEIGHT - BOTTOM });
  const read = (step) =>
    refill(
      readout,
      step != null && el("span", `step ${step}`),
      [
        [training, "training"],
        [heldOut, "held-out"],
      ].map(([series, kind]) => {
        const point = step == null ? series.at(-1) : series.find(([at]) => at === step);
        return point && el(`b.${kind}`, number(point[1]));
      }),
    );
  const nearest = (event) => {
    const box = drawing.getBoundingClientRect(),
      at = ((event.clientX - box.left) / box.width) * WIDTH;
    return points
      .map(([step]) => step)
      .reduce((best, next) => (Math.abs(x(next) - at) < Math.abs(x(best) - at) ? next : best));
  };
  const drawing = svg(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      role: "img",
      "aria-label": `${name} by step`,
      onpointermove(event) {
        const step = nearest(event);
        fill(marker, { x1: x(step), x2: x(step) }, []);
        read(step);
      },
      onpointerleave: () => read(null),
      onclick(event) {
        if (run.command === "train") location.hash = link("episodes", { step: Math.max(1, nearest(event)) });
      },
    },
    levels.map((level) => [
      svg("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: y(level), y2: y(level) }),
      svg("text", { x: LEFT - 8, y: y(level) + 4, "text-anchor": "end" }, number(level, digits)),
    ]),
    ticks(0, end, 1)
      .filter((step) => step <= end)
      .map((step) => svg("text", { x: x(step), y: HEIGHT - 5, "text-anchor": "middle" }, number(step))),
    marker,
    line(training, "training"),
    line(heldOut, "held-out"),
  );
  read(null);
  return el("figure.chart", el("figcaption", el("span.name", { title: name }, name), readout), drawing);
}

function drawCurves(run) {
  const metrics = new Map();
  for (const [key, points] of run.curves) {
    // A count of held-out episodes or tokens is no held-out value of the training count.
    const name = /(episodes|tokens)$/.test(key) ? key : key.replace(/^eval_/, "");
    metrics.set(name, { ...metrics.get(name), [name === key ? "training" : "heldOut"]: points });
  }
  if (!metrics.size) return el("p.empty", "The run has recorded no step yet.");
  const names = [...new Set([...FIRST.filter((name) => metrics.has(name)), ...metrics.keys()])];
  const sections = SECTIONS.map(([title]) => {
    const inSection = names.filter((name) => SECTIONS.find(([, pattern]) => pattern.test(name))?.[0] === title);
    const charts = el("div.charts"),
      draw = () =>
        refill(
          charts,
          inSection.map((name) => chart(name, metrics.get(name), run)),
        );
    if (opened.has(title)) draw();
    const ontoggle = ({ target }) => {
      if (!target.open) opened.delete(title);
      else if (opened.add(title) && !charts.children.length) draw();
    };
    return (
      inSection.length > 0 &&
      el(
        "details.section",
        { open: opened.has(title), ontoggle },
        el("summary", title, el("span.note", count(inSection.length, "curve"))),
        charts,
      )
    );
  });
  return el(
    "div.sheet",
    el(
      "p.key",
      el("b.training", "● training"),
      [...metrics.values()].some((metric) => metric.heldOut) && el("b.held-out", "● held out"),
      el("span.note", "By step.", run.command === "train" && " Click a curve to see that step's episodes."),
    ),
    sections,
  );
}

function curvesView(main, run) {
  const update = (now) => refill(main, drawCurves(now));
  update(run);
  return update;
}
