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

function signed(value) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  return (value > 0 ? "+" : value < 0 ? "−" : "") + (size && size < 0.005 ? size.toExponential(0) : size.toFixed(2));
}

const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value ?? 0)), 0);

/** Blue above zero and orange below, which colour-blind readers tell apart too. `depth` is the share at `scale`. */
function tint(value, scale, depth = 55) {
  if (value == null) return "transparent";
  const share = scale ? Math.min(1, Math.abs(value) / scale) : 0;
  return `color-mix(in srgb, var(${value < 0 ? "--down" : "--up"}) ${(share * depth).toFixed(1)}%, var(--zero))`;
}

function legend(scale, depth) {
  const background = `linear-gradient(90deg, ${[-1, 0, 1].map((end) => tint(end, 1, depth))})`;
  if (!scale) return el("span.legend", "0 throughout");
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

function badge({ end, success }) {
  if (end === "failed" || end === "forfeited") return el("span.badge.failed", end);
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
