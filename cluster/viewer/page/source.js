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

/** The last action, or the text around what is sought, or null if the episode does not hold that. */
function preview(episode, sought) {
  if (!sought) return episode.turns.length ? words(episode.turns.at(-1).action).slice(0, 200) : "";
  const turns = episode.turns.flatMap((turn) => [turn.guidance, ...[turn.action, ...turn.observation].map(words)]);
  for (const text of [...episode.prompt.map(words), ...turns, episode.cause]) {
    const at = text.toLowerCase().indexOf(sought.toLowerCase()),
      start = Math.max(0, at - 25);
    if (at >= 0) return (start ? "…" : "") + text.slice(start, start + 200);
  }
  return null;
}

const exported = (held) => ({
  overview: async () => held.overview,
  async episodes({ step = "", part = "", outcome = "", text = "", after = "" }) {
    const range = step.trim() ? step.match(/^\s*(\d+)\s*(?:-\s*(\d+)\s*)?$/) : [step, 0, Infinity];
    if (!range) throw new Error(`A step is a number or a range such as 3-7, and '${step}' is neither.`);
    const rows = held.groups
      .filter((row) => row.step >= +range[1] && row.step <= +(range[2] ?? range[1]) && (!part || row.part === part))
      .flatMap((group) =>
        group.episodes.map((played, episode) => ({
          ...group,
          ...played,
          episode,
          advantages: played.turns.map((turn) => turn.advantage),
          preview: preview(played, text),
        })),
      )
      .filter((row) => row.preview !== null && (!outcome || OUTCOMES.get(outcome)?.(row)));
    const end = +after + 50;
    return { rows: rows.slice(+after, end), next: end < rows.length ? String(end) : null, searched: 0, faults: [] };
  },
  async group(step, identity) {
    const groups = held.groups.filter((stored) => stored.step === +step);
    const found = groups.find((stored) => stored.group === identity);
    if (!found) throw new Error(`This file does not hold group ${identity} of step ${step}.`);
    return { ...found, siblings: groups.map((stored) => stored.group) };
  },
  image: (name) => held.images[name] || "data:,",
});

const held = JSON.parse(document.getElementById("held").textContent);
const source = held ? exported(held) : served;
