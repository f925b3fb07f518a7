// The address holds what a view shows. Where the reader is in it stays with the entry in the browser's history, so
// that it survives Back and the updates of a live run, with no help from the view.

function link(view, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== "" && value != null);
  return `#${view}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

/** The view's name and its query, as the address has them. */
function address() {
  const [, name, search] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  return [name, Object.fromEntries(new URLSearchParams(search))];
}

/** Changes the address in place, and draws nothing. An empty value removes its key. */
function remember(changes) {
  const [name, query] = address(),
    changed = link(name, { ...query, ...changes });
  if (changed !== location.hash) history.replaceState(history.state, "", changed);
}

const SCROLLERS = [".sheet", ".group", ".columns", ".map", ".panel"];
const FOCUSABLE = "a[href], button, input, select, summary, [tabindex]";
const MOST_VISITS = 50;
const visits = new Map(),
  placed = new WeakSet();
/** What is kept for the present entry of the history. A view may add to it. */
let visit = { places: {} };

function beginVisit() {
  // A scroll is heard only at the next frame, which may be after the reader has left.
  for (const target of SCROLLERS.map((one) => document.querySelector(one))) if (placed.has(target)) notePlace({ target });
  if (!history.state) history.replaceState(Math.random(), "");
  visit = visits.get(history.state) ?? { places: {}, focus: visit.focus };
  visits.delete(history.state);
  visits.set(history.state, visit);
  if (visits.size > MOST_VISITS) visits.delete(visits.keys().next().value);
}

/** Tells a control from the others, and stays the same when it is drawn anew. */
const identityOf = (control) =>
  `${control.tagName} ${control.getAttribute("aria-label") || control.name || control.firstChild?.textContent}`;

function restorePlace() {
  for (const selector of SCROLLERS) {
    const scroller = document.querySelector(selector),
      place = visit.places[selector];
    if (!scroller || placed.has(scroller)) continue;
    if (place && scroller.scrollHeight - scroller.clientHeight < place.top - 1) continue; // It is still being filled.
    placed.add(scroller);
    if (place) scroller.scrollTo(place);
  }
  if (visit.focus && !visit.focus.isConnected && document.activeElement === document.body) {
    const sought = identityOf(visit.focus);
    [...document.querySelectorAll(FOCUSABLE)].find((one) => identityOf(one) === sought)?.focus({ preventScroll: true });
  }
}

function notePlace({ target }) {
  const selector = SCROLLERS.find((one) => target === document.querySelector(one));
  if (!selector) return;
  placed.add(target);
  visit.places[selector] = { top: target.scrollTop, left: target.scrollLeft };
}

addEventListener("scroll", notePlace, true);
addEventListener("focusin", ({ target }) => (visit.focus = target.matches(":focus-visible") ? target : null));
addEventListener("pointerdown", () => (visit.focus = null));
new MutationObserver(restorePlace).observe(document.body, { childList: true, subtree: true });
