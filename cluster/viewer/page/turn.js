// The panel that says why one turn got its credit.

const valueOf = (turn, part) => (part == null ? turn.advantage : turn.parts.find(([name]) => name === part)?.[1]);
const scaleOf = (turns, part) => largest(turns.map((turn) => valueOf(turn, part)));

/** Parts have units of their own, so each bar is drawn against that part's largest in the group. */
function partsOf(turn, turns) {
  const bar = (name, value) =>
    el(
      "span.balance",
      { title: "Against this part's largest in the group" },
      el(value < 0 ? "i.down" : "i.up", {
        style: { width: `${value ? (50 * Math.abs(value)) / scaleOf(turns, name) : 0}%` },
      }),
    );
  const zero = turn.parts.length > 6 ? turn.parts.filter(([, value]) => value === 0) : [];
  return [
    el(
      "table.facts.parts",
      turn.parts
        .filter((part) => !zero.includes(part))
        .map(([name, value]) =>
          el("tr", el("td.id", name), el("td", bar(name, value)), el("td.figure", signed(value))),
        ),
    ),
    zero.length > 0 &&
      el(
        "details.zero",
        el("summary.note", `${count(zero.length, "part")} at 0`),
        el("p.note", zero.map(([name]) => name).join(", ")),
      ),
    turn.parts.length > 1 && el("p.note", "Some parts are inputs or factors, so they need not sum to the advantage."),
  ];
}

function turnPanel(episode, index, at, turns) {
  const turn = episode.turns[at];
  const cause =
    episode.cause &&
    section(
      `Why the episode ${{ failed: "failed", forfeited: "was forfeited" }[episode.end] ?? "was cut short"}`,
      el("div.text.cause", episode.cause),
    );
  if (!turn) return [el("h2", `Episode ${index + 1}`), cause, el("p.note", "It has no turn.")];
  const advantage =
    turn.advantage == null
      ? el("span.note", turn.trained ? "no credit" : "not trained")
      : el(
          "span.advantage",
          { style: { background: tint(turn.advantage, scaleOf(turns)) } },
          "advantage ",
          el("b", signed(turn.advantage)),
        );
  const notes = turn.notes.map(([name, value]) =>
    el("tr", el("td.id", name), el("td", el("div.text", typeof value === "string" ? value : number(value)))),
  );
  return [
    el("h2", `Episode ${index + 1}, turn ${at + 1}`, advantage),
    cause,
    el(
      "section.exchange",
      turn.guidance && el("div.message", el("span.role", "guidance"), guidance(turn)),
      [turn.action, ...turn.observation].map(labelled),
    ),
    turn.evidence && evidence(turn.evidence),
    turn.next_action && nextAction(turn.next_action),
    turn.branches.length > 0 && branches(episode, turn.branches),
    turn.parts.length > 0 && section("Parts of the credit", partsOf(turn, turns)),
    notes.length > 0 &&
      el("details.notes", el("summary", "Notes of the environment and the methods"), el("table.facts", notes)),
  ];
}

/** A click on one of the panel's images shows it at full size. */
function enlarge({ target }) {
  if (!(target instanceof HTMLImageElement)) return;
  const dialog = el("dialog", { onclick: () => dialog.close(), onclose: () => dialog.remove() }, target.cloneNode());
  document.body.append(dialog);
  dialog.showModal();
}
