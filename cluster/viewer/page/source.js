// Where the page gets a run from: the server, or what an exported file holds.

async function ask(path, query = {}) {
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`).catch(() => {
    throw new Error("The viewer has stopped. Start counterturn view again.");
  });
  if (response.ok) return response.json();
  throw new Error(response.status === 400 ? (await response.json()).error : `The viewer answered ${response.status}.`);
}

const served = {
  overview: () => ask("overview"),
  episodes: (query) => ask("episodes", query),
  group: (step, group) => ask("group", { step, group }),
  image: (name) => `images/${name}`,
};

const OUTCOMES = new Map([
  ["success", (episode) => episode.end !== "failed" && episode.success],
  ["no-success", (episode) => episode.end !== "failed" && !episode.success],
  ["truncated", (episode) => episode.end === "truncated"],
  ["forfeited", (episode) => episode.end === "forfeited"],
  ["failed", (episode) => episode.end === "failed"],
]);

const words = (message) => [message.text, ...message.calls].filter(Boolean).join("\n");

const WITHIN = new Map([
  ["", ["prompt", "guidance", "action", "observation", "cause"]],
  ["turns", ["guidance", "action", "observation", "cause"]],
  ["actions", ["action"]],
  ["observations", ["observation"]],
]);
const PREVIEW = 200;

/** Where the text first occurs and what is around it, or null. With no text, the last action. It follows listing.py. */
function hitIn(episode, sought, within) {
  if (!sought) return { preview: episode.turns.length ? words(episode.turns.at(-1).action).slice(0, PREVIEW) : "" };
  const texts = [
    ...episode.turns.flatMap((turn, at) => [
      ["guidance", at, turn.guidance],
      ["action", at, words(turn.action)],
      ...turn.observation.map((message) => ["observation", at, words(message)]),
    ]),
    ["cause", null, episode.cause],
    ...episode.prompt.map((message) => ["prompt", null, words(message)]),
  ];
  for (const [kind, turn, text] of texts) {
    const at = WITHIN.get(within).includes(kind) ? text.search(patternOf(sought)) : -1,
      start = Math.max(0, at - PREVIEW / 8),
      end = Math.max(start + PREVIEW, at + sought.length);
    if (at >= 0) return { preview: (start ? "…" : "") + text.slice(start, end), found_in: kind, turn };
  }
  return null;
}

/** The first and the last step of each range that the text names. It follows steps.py. */
function spansOf(text) {
  const items = text.split(",").flatMap((item) => item.trim() || []);
  return items.map((item) => {
    const [, first, last = first] = item.match(/^(\d{1,9})\s*(?:[-–]\s*(\d{1,9}))?$/) ?? [];
    if (!first) {
      throw new Error(`A step is a number or a range such as 3-7, and '${item}' is neither. Put commas between several.`);
    }
    if (+first > +last) throw new Error(`The steps ${+first}-${+last} run backwards. Write ${+last}-${+first}.`);
    return [+first, +last];
  });
}

/** What an exported file holds, such as "32 groups, of steps 3 and 7–9". */
function holdings() {
  const steps = [...new Set(held.groups.map((group) => group.step))].sort((a, b) => a - b);
  const firsts = steps.filter((step, at) => steps[at - 1] !== step - 1),
    lasts = steps.filter((step, at) => steps[at + 1] !== step + 1);
  const spans = firsts.map((first, at) => (first === lasts[at] ? `${first}` : `${first}–${lasts[at]}`));
  const named = `${steps.length > 1 ? "steps" : "step"} ${new Intl.ListFormat("en-GB").format(spans)}`;
  return steps.length ? `${count(held.groups.length, "group")}, of ${named}` : "no group";
}

const exported = (held) => ({
  overview: async () => held.overview,
  async episodes({ step = "", part = "", task = "", outcome = "", text = "", within = "", after = "" }) {
    const spans = spansOf(step);
    if (!/^\s*\d*\s*$/.test(task)) throw new Error(`A task is a number, and '${task}' is not.`);
    if (outcome && !OUTCOMES.has(outcome)) throw new Error(`There is no outcome '${outcome}'.`);
    if (!WITHIN.has(within)) throw new Error(`A search cannot be within '${within}'.`);
    const rows = held.groups
      .filter((group) => !spans.length || spans.some(([first, last]) => first <= group.step && group.step <= last))
      .filter((group) => (!part || group.part === part) && (!task.trim() || group.task === +task))
      .flatMap((group) =>
        group.episodes.map((played, episode) => ({
          ...group,
          ...played,
          episode,
          advantages: played.turns.map((turn) => turn.advantage),
          ...hitIn(played, text, within),
        })),
      )
      .filter((row) => "preview" in row && (!outcome || OUTCOMES.get(outcome)(row)));
    const end = +after + 50;
    return { rows: rows.slice(+after, end), next: end < rows.length ? String(end) : null, searched: 0, faults: [] };
  },
  async group(step, identity) {
    const groups = held.groups.filter((stored) => stored.step === +step);
    const found = groups.find((stored) => stored.group === identity);
    if (!found) throw new Error(`This file does not hold group ${identity} of step ${step}. It holds ${holdings()}.`);
    return { ...found, siblings: groups.map((stored) => stored.group) };
  },
  image: (name) => held.images[name] || "data:,",
});

const held = JSON.parse(document.getElementById("held").textContent);
const source = held ? exported(held) : served;
