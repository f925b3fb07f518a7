// The panel that says why one turn got its credit.

/** `branch` is the index of the turn's branch to show, and `choose(turn, branch)` asks for another. */
function turnPanel(group, index, at, { branch, choose }) {
  const episode = group.episodes[index],
    turn = episode.turns[at],
    turns = group.episodes.flatMap((played) => played.turns);
  const cause =
    episode.cause &&
    section(
      `Why the episode ${{ failed: "failed", forfeited: "was forfeited" }[episode.end] ?? "was cut short"}`,
      causeOf(episode),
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
  const chosen = chosenBranch(turn.branches, branch),
    scale = scaleOf(turns);
  return [
    el("h2", `Episode ${index + 1}, turn ${at + 1}`, advantage),
    cause,
    el(
      "section.exchange",
      turn.guidance && el("div.message", el("span.role", "guidance"), guidance(turn)),
      [turn.action, ...turn.observation].map(labelled),
    ),
    sumOf(group, episode, turn, turns),
    turn.by_token && byToken(turn.by_token, turns),
    ["belief", "value"].map((name) => course(name, episode, at)),
    forkTree(episode, at, chosen, choose, scale),
    turn.evidence && evidence(turn.evidence),
    turn.next_action && nextAction(turn.next_action),
    turn.branches.length > 0 && branches(episode, at, chosen, choose, scale),
    partsOf(group, turn, turns),
    notes.length > 0 &&
      el("details.notes", el("summary", "Notes of the environment and the methods"), el("table.facts", notes)),
  ];
}

/** A click or Enter on one of the panel's images shows it at full size. */
function enlarge({ target }) {
  if (!(target instanceof HTMLImageElement)) return;
  const dialog = el("dialog", { onclick: () => dialog.close(), onclose: () => dialog.remove() }, target.cloneNode());
  document.body.append(dialog);
  dialog.showModal();
}
