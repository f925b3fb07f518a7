// A group's episodes side by side, each turn in the colour of its advantage or of one of its parts.

let colouredBy = null;

const hasCounterfactual = (turn) => turn.next_action || turn.evidence || turn.branches.length;

function promptOf(messages) {
  return (
    messages.length > 0 &&
    el(
      "details.prompt",
      el("summary", el("b", "Prompt"), el("span", words(messages.at(-1)).slice(0, 400))),
      el("div", messages.map(labelled)),
    )
  );
}

function card(turn, at, value, scale, onclick) {
  const deltas = (turn.evidence ?? []).slice(0, 4).map((unit) => el("span.chip", `Δ ${signed(unit.delta)}`));
  const forks = turn.branches.length;
  return el(
    "button.turn",
    { onclick },
    el(
      "div.action",
      { style: { background: tint(value, scale) } },
      el(
        "div.head",
        el("span", `Turn ${at + 1}`),
        turn.trained ? el("b", value == null ? "" : signed(value)) : el("span", "not trained"),
      ),
      guidance(turn),
      said(turn.action),
    ),
    observation(turn),
    (deltas.length > 0 || forks > 0) &&
      el("div.chips", deltas, forks > 0 && el("span.chip", `${forks} ${forks === 1 ? "branch" : "branches"}`)),
  );
}

function groupBar(group, parts, onchange) {
  const step = (offset, text) => {
    const other = group.siblings[group.siblings.indexOf(group.group) + offset];
    return el("a.button", { href: other != null && link("group", { step: group.step, group: other }) }, text);
  };
  const options = [["", "advantage"], ...parts.map((name, index) => [String(index), name])];
  return el(
    "div.bar",
    el(
      "h1",
      el("a", { href: link("episodes", { step: group.step }) }, `Step ${group.step}`),
      ` / Group ${group.group}`,
    ),
    el(
      "span.note",
      `task ${group.task}${group.part && ` of ${group.part}`}, ${count(group.episodes.length, "episode")}`,
    ),
    step(-1, "‹ Previous"),
    step(1, "Next ›"),
    el("span.spacer"),
    el("label", "Colour by", choice("colour", options, String(parts.indexOf(colouredBy)), onchange)),
    el("span.scale"),
  );
}

function drawGroup(main, group, query) {
  const { episodes } = group,
    turns = episodes.flatMap((episode) => episode.turns);
  const parts = [...new Set(turns.flatMap((turn) => turn.parts.map(([name]) => name)))];
  const shared = new Set(episodes.map((episode) => JSON.stringify(episode.prompt))).size === 1;
  const map = el("div.map"),
    columns = el("div.columns"),
    panel = el("aside.panel", { onclick: enlarge });
  const bar = groupBar(group, parts, ({ target }) => {
    colouredBy = target.value ? parts[target.value] : null;
    paint();
  });
  if (!parts.includes(colouredBy)) colouredBy = null;

  function select(episode, turn) {
    if (!episodes[episode].turns[turn]) turn = Math.max(0, episodes[episode].turns.findIndex(hasCounterfactual));
    [...map.children].forEach((button, index) => button.setAttribute("aria-pressed", index === episode));
    Object.assign(query, { episode, turn });
    remember({ episode, turn });
    columns.querySelector("[aria-current]")?.removeAttribute("aria-current");
    const column = columns.children[episode],
      chosen = column.querySelectorAll(".turn")[turn];
    chosen?.setAttribute("aria-current", "true");
    (chosen ?? column).scrollIntoView({ block: "nearest", inline: "nearest" });
    refill(panel, turnPanel(episodes[episode], episode, turn, turns)).scrollTop = 0;
  }

  function paint() {
    const scale = scaleOf(turns, colouredBy);
    refill(bar.querySelector(".scale"), legend(scale));
    refill(
      columns,
      episodes.map((episode, index) =>
        el(
          "div.episode",
          el(
            "div.top",
            el("b", `Episode ${index + 1}`),
            el(
              "div",
              el("span", badge(episode)),
              episode.end !== "failed" && el("span.note", "reward ", el("b", number(episode.reward))),
            ),
          ),
          !shared && promptOf(episode.prompt),
          episode.turns.map((turn, at) => card(turn, at, valueOf(turn, colouredBy), scale, () => select(index, at))),
          episode.cause && el("div.text.cause", episode.cause),
        ),
      ),
    );
    refill(
      map,
      episodes.map((episode, index) =>
        el(
          "button",
          { title: `Episode ${index + 1}`, onclick: () => select(index) },
          index + 1,
          strip(
            episode.turns.map((turn) => valueOf(turn, colouredBy)),
            scale,
          ),
        ),
      ),
    );
    const telling = episodes.findIndex((episode) => episode.turns.some(hasCounterfactual));
    select(episodes[+query.episode] ? +query.episode : Math.max(0, telling), +query.turn);
  }

  refill(main, bar, el("div.group", el("div.played", shared && promptOf(episodes[0].prompt), map, columns), panel));
  paint();
}

function groupView(main, _, query) {
  let drawn = "";
  async function update() {
    const group = await source.group(query.step, query.group).catch((error) => ({ error: error.message }));
    const text = JSON.stringify(group);
    if (!main.isConnected || text === drawn) return;
    drawn = text;
    if (group.error) refill(main, el("p.empty.error", group.error));
    else drawGroup(main, group, query);
  }
  update();
  return update;
}
