// A chart of one or more series, which is read by pointer, finger or keyboard. Every figure comes with its own step.

const [WIDTH, HEIGHT, RIGHT, TOP, BOTTOM] = [400, 180, 18, 10, 24];
const FLOOR = HEIGHT - BOTTOM;
const COLOURS = "#1f62c4 #d9650b #1a8754 #8a46c9 #c92f5b #0e8fa3 #8a6a12 #58657a #c455b8 #6b9a16".split(" ");
const seriesColour = (index) => COLOURS[index % COLOURS.length];
const swatch = ({ colour, dashed }) => el(dashed ? "i.swatch.dashed" : "i.swatch", { style: { color: colour } });
const seriesKey = (series) => series.map((one) => el("span", swatch(one), one.label));

/** Round values that span `low` to `high`. */
function ticks(low, high, least = 0) {
  const rough = Math.max((high - low) / 4, least),
    unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const first = Math.floor(low / gap),
    last = Math.ceil(high / gap);
  return Array.from({ length: last - first + 1 }, (_, index) => +((first + index) * gap).toPrecision(12));
}

/** The first of the items with the lowest cost. */
const cheapest = (items, cost) => items.reduce((best, item) => (cost(item) < cost(best) ? item : best));
const nearestTo = (step, points) => cheapest(points, ([at]) => Math.abs(at - step));

/** Where several steps share the pointer's pixel, the one that stands out is the one that the reader sees. */
function pointedAt(step, reach, points) {
  const within = (distance) => points.filter(([at]) => Math.abs(at - step) <= distance),
    under = within(reach);
  if (under.length < 2) return nearestTo(step, points);
  const around = within(4 * reach).map(([, value]) => value),
    median = around.sort((a, b) => a - b)[around.length >> 1];
  const furthest = largest(under.map(([, value]) => value - median));
  return nearestTo(
    step,
    under.filter(([, value]) => Math.abs(value - median) === furthest),
  );
}

function levelsOf(series) {
  const values = series.flatMap(({ points, band = [] }) => [...points, ...band].flatMap((point) => point.slice(1)));
  const [low, high] = [cheapest(values, (value) => value), cheapest(values, (value) => -value)];
  const margin = high - low > Math.abs(high) * 1e-4 ? 0 : Math.abs(high) / 2 || 1;
  // A count on an axis with halves would read as a share.
  return ticks(low - (low ? margin : 0), high + margin, values.every(Number.isInteger) ? 1 : 0);
}

function plotted({ points, band = [], colour, dashed }, x, y) {
  const path = (corners) => corners.map(([step, value]) => `${x(step).toFixed(2)},${y(value).toFixed(2)}`).join(" ");
  return svg(
    "g",
    { class: `series${dashed ? " dashed" : ""}${points.length > 300 ? " dense" : ""}`, style: { color: colour } },
    band.length > 0 && svg("polygon", { points: path([...band, ...band.map(([at, , high]) => [at, high]).reverse()]) }),
    svg("polyline", { points: path(points) }),
    points.length <= 30 && points.map(([step, value]) => svg("circle", { cx: x(step), cy: y(value), r: 2.5 })),
  );
}

const KEY_MOVES = { ArrowLeft: -1, ArrowRight: 1, PageDown: -20, PageUp: 20, Home: -Infinity, End: Infinity };

/**
 * Each series is `{label, points: [[step, value]], band: [[step, low, high]], colour, dashed}`, where the band may be
 * left out. `onpick(step, series)` answers a click, a second tap or Enter. `phrase(step)` says where a value is, and
 * `rest` is the step that is read while the reader points at none. By default that is each series' last.
 */
function chart(name, given, { end, onpick, rest, phrase = (step) => `at step ${step.toLocaleString("en")}` } = {}) {
  const series = given.filter((one) => one.points.length),
    title = el("span.name", { title: name }, name);
  if (!series.length) return el("figure.chart", el("figcaption", title), el("p.note", "It has no value yet."));
  end = Math.max(1, end ?? 0, ...series.map(({ points }) => points.at(-1)[0]));
  const levels = levelsOf(series);
  const digits = [3, 4, 5, 6].find((n) => new Set(levels.map((level) => number(level, n))).size === levels.length);
  const left = Math.max(52, 10 + 7.5 * largest(levels.map((level) => number(level, digits).length)));
  const x = (step) => left + (step / end) * (WIDTH - left - RIGHT);
  const y = (value) => FLOOR - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (FLOOR - TOP);

  const many = series.length > 2,
    readout = el(many ? "div.readout.many" : "div.readout"),
    named = el("span.note"),
    marks = svg("g", {});
  const cursors = (visit.cursors ??= new Map());
  let cursor = null; // The series and the point that are being read.
  let tapped = null;

  function read(now, points = series.map((one) => nearestTo(now?.point[0] ?? rest ?? end, one.points))) {
    cursor = now;
    if (now) cursors.set(name, { label: now.one.label, step: now.point[0] });
    const figures = series.map((one, index) => {
      const [step, value] = points[index],
        label = !many && one.label && `${one.label} `;
      return el("span", { title: one.label }, swatch(one), label, el("b", number(value, digits)), ` ${phrase(step)}`);
    });
    refill(readout, figures);
    refill(named, series.length > 1 && now?.one.label);
    const dots = series.map((one, index) => {
      const [step, value] = points[index];
      return svg("circle", { class: "read", cx: x(step), cy: y(value), r: one === now?.one ? 5 : 4, color: one.colour });
    });
    const at = now?.point[0] ?? rest;
    refill(marks, at != null && [svg("line", { class: "marker", x1: x(at), x2: x(at), y1: TOP, y2: FLOOR }), dots]);
    const spoken = figures[now ? series.indexOf(now.one) : 0].textContent;
    fill(drawing, { "aria-valuenow": now?.point[0] ?? end, "aria-valuetext": spoken }, []);
  }

  function point({ clientX, clientY }) {
    const box = drawing.getBoundingClientRect(),
      pixel = WIDTH / box.width;
    const [across, down] = [(clientX - box.left) * pixel, (clientY - box.top) * pixel],
      steps = end / (WIDTH - left - RIGHT);
    const under = series.map((one) => ({ one, point: pointedAt((across - left) * steps, pixel * steps, one.points) }));
    read(
      cheapest(under, ({ point }) => Math.hypot(x(point[0]) - across, y(point[1]) - down)),
      under.map(({ point }) => point),
    );
  }

  /** Goes on where the reader was in this chart, which a live run draws anew at every step. */
  function resume() {
    const { label, step = rest ?? end } = cursors.get(name) ?? {},
      one = series.find((other) => other.label === label) ?? series[0];
    read({ one, point: nearestTo(step, one.points) });
  }

  function onkeydown(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (!cursor) resume();
    const { one, point } = cursor;
    if (event.key in KEY_MOVES) {
      const index = Math.max(0, Math.min(one.points.length - 1, one.points.indexOf(point) + KEY_MOVES[event.key]));
      read({ one, point: one.points[index] });
    } else if (series.length > 1 && ["ArrowUp", "ArrowDown"].includes(event.key)) {
      const other = series.at((series.indexOf(one) + (event.key === "ArrowUp" ? -1 : 1)) % series.length);
      read({ one: other, point: nearestTo(point[0], other.points) });
    } else if (event.key === "Enter") onpick?.(point[0], one);
    else return;
    event.preventDefault();
  }

  const drawing = svg(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      tabindex: 0,
      role: "slider",
      "aria-label": `The curve of ${name}`,
      "aria-valuemax": end,
      onkeydown,
      onfocus: () => cursor || resume(),
      onblur: () => read(null),
      onpointermove: point,
      onpointerdown: point,
      onpointerleave: ({ pointerType }) => pointerType === "touch" || read(null),
      onclick(event) {
        if (!cursor) point(event);
        // A finger cannot hover, so its first tap only reads.
        const again = tapped?.one === cursor.one && Math.abs(x(tapped.point[0]) - x(cursor.point[0])) < 8;
        if (event.pointerType !== "touch") onpick?.(cursor.point[0], cursor.one);
        else if (again) onpick?.(tapped.point[0], tapped.one);
        else tapped = cursor;
      },
    },
    levels.map((level) => [
      svg("line", { class: "grid", x1: left, x2: WIDTH - RIGHT, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, number(level, digits)),
    ]),
    ticks(0, end, 1)
      .filter((step) => step <= end)
      .map((step) => svg("text", { x: x(step), y: HEIGHT - 5, "text-anchor": "middle" }, number(step))),
    series.map((one) => plotted(one, x, y)),
    marks,
  );
  read(null);
  return el("figure.chart", el("figcaption", title, named), drawing, readout);
}
