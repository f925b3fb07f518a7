// The pieces that every view is made of. Text enters the page through `append` alone, and so is never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

/** `el("p.note", {title}, ...children)`, where the attributes may be left out. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, children[0]?.constructor === Object ? children.shift() : {}, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function refill(element, ...children) {
  element.replaceChildren();
  return fill(element, {}, children);
}

function number(value, digits = 3) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  const text =
    size && size < 1e-3
      ? value.toExponential(digits - 2)
      : size >= 1000
        ? Math.round(value).toLocaleString("en")
        : String(+value.toPrecision(digits));
  return text.replace("-", "−");
}

function signed(value, decimals = 2) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  const text = size && size < 0.5 * 10 ** -decimals ? size.toExponential(0) : size.toFixed(decimals);
  return (value > 0 ? "+" : value < 0 ? "−" : "") + text;
}

const count = (amount, noun, nouns = `${noun}s`) => `${amount.toLocaleString("en")} ${amount === 1 ? noun : nouns}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value ?? 0)), 0);

/** Figures below `NOISE` are rounding, and no colour reaches its full depth below `LEAST_SCALE`. */
const NOISE = 1e-5,
  LEAST_SCALE = 0.01;
const shareOf = (value, scale) =>
  Math.abs(value) < NOISE ? 0 : Math.min(1, Math.abs(value) / Math.max(scale, LEAST_SCALE));

/** Blue above zero and orange below, which colour-blind readers tell apart too. `depth` is the share at `scale`. */
function tint(value, scale, depth = 55) {
  if (value == null) return "transparent";
  const share = shareOf(value, scale);
  return `color-mix(in srgb, var(${value < 0 ? "--down" : "--up"}) ${(share * depth).toFixed(1)}%, var(--zero))`;
}

function legend(scale, depth) {
  const background = `linear-gradient(90deg, ${[-1, 0, 1].map((end) => tint(end, 1, depth))})`;
  if (scale < NOISE) return el("span.legend", scale ? "0 throughout, but for rounding" : "0 throughout");
  scale = Math.max(scale, LEAST_SCALE);
  return el("span.legend", signed(-scale), el("span.ramp", { style: { background } }), signed(scale));
}

const MOST_CELLS = 24;

/** A small square for each turn. */
function strip(values, scale, depth) {
  const cells = values
    .slice(0, MOST_CELLS)
    .map((value, index) =>
      el("i", { title: `Turn ${index + 1}: ${signed(value)}`, style: { background: tint(value, scale, depth) } }),
    );
  return el("span.strip", cells, values.length > MOST_CELLS && el("span.note", `+${values.length - MOST_CELLS}`));
}

const ENDS = {
  failed: "A fault of the infrastructure or of a service ended it. It is no lost game, and is not trained on.",
  forfeited: "The environment raised an exception after a reply, so the episode got the lowest reward.",
};

function badge({ end, success }) {
  if (end === "failed" || end === "forfeited") return el("span.badge.failed", { title: ENDS[end] }, end);
  return [
    success ? el("span.badge.success", "success") : end !== "truncated" && el("span.badge", "no success"),
    end === "truncated" && el("span.badge.truncated", "truncated"),
  ];
}

function picture(name) {
  const image = el("img", { src: source.image(name), alt: `The image ${name}`, loading: "lazy" });
  image.addEventListener("error", () => image.replaceWith(el("p.note", `The run's folder lacks the image ${name}.`)));
  return image;
}

function said(message) {
  return [
    message.text && el("div.text", message.text),
    message.calls.map((call) => el("div.text.call", call)),
    message.images.map(picture),
    !(message.text || message.calls.length || message.images.length) && el("div.text.note", "(empty)"),
  ];
}

const labelled = (message) => el("div.message", el("span.role", message.role), said(message));
const guidance = (turn) => turn.guidance && el("div.text.guidance", { title: "Guidance" }, turn.guidance);
const observation = (turn) => turn.observation.map((message) => el("div.observation", said(message)));

function choice(name, options, chosen, onchange) {
  const items = options.map(([value, text]) => el("option", { value, selected: value === chosen }, text));
  return el("select", { name, onchange }, items);
}

/** Matches the words anywhere, whatever their case, and captures them. */
const patternOf = (sought) => new RegExp(`(${sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu");

function marked(text, sought) {
  return sought ? text.split(patternOf(sought)).map((piece, index) => (index % 2 ? el("mark", piece) : piece)) : text;
}

/** Marks the words in every message under `root`. */
function markAll(root, sought) {
  if (sought) for (const text of root.querySelectorAll(".text")) refill(text, marked(text.textContent, sought));
}

/** Why an episode ended as it did, with the exception of a traceback first. */
function causeOf({ cause, headline }) {
  return [
    el("div.text.cause", headline),
    cause !== headline && el("details.traceback", el("summary.note", "The traceback"), el("div.text.call", cause)),
  ];
}

/** A table that is made only when its summary is opened. */
function folded(summary, draw) {
  const ontoggle = ({ target }) => target.children.length === 1 && target.append(draw());
  return el("details.folded", { ontoggle }, el("summary.note", summary));
}
