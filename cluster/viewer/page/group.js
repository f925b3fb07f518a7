// A group's episodes side by side, each turn in the colour of its advantage or of one of its parts.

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
      el("div.chips", deltas, forks > 0 && el("span.chip", count(forks, "branch", "branches"))),
  );
}

function groupBar(group, figures, query, onchange) {
  const others = [];
  const step = (offset, text) => {
    const other = group.siblings[group.siblings.indexOf(group.group) + offset],
      anchor = el("a.button", text);
    if (other != null) others.push([anchor, other]);
    return anchor;
  };
  const steps = [step(-1, "‹ Previous"), step(1, "Next ›")];
  const relink = () => {
    for (const [anchor, other] of others) {
      anchor.href = link("group", { step: group.step, group: other, colour: query.colour, text: query.text });
    }
  };
  relink();
  const options = [["", "advantage"], ...figures.map((name) => [name, name])];
  return el(
    "div.bar",
    { onchange: relink },
    el(
      "h1",
      el("a", { href: link("episodes", { step: group.step }) }, `Step ${group.step}`),
      ` / Group ${group.group}`,
    ),
    el(
      "span.note",
      el(
        "a",
        { href: link("episodes", { part: group.part, task: group.task }), title: "This task's training episodes" },
        `task ${group.task}${group.part && ` of ${group.part}`}`,
      ),
      `, ${count(group.episodes.length, "episode")}`,
    ),
    steps,
    el("span.spacer"),
    el("label", "Colour by", choice("colour", options, query.colour, onchange)),
    el("span.scale"),
  );
}

function column(episode, index, hasOwnPrompt, cards) {
  return el(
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
    hasOwnPrompt && promptOf(episode.prompt),
    cards,
    episode.cause && el("div.text.cause", episode.headline),
  );
}

/** Unfolds what holds the first mark, and scrolls to it within its own box. */
function reveal(root) {
  const mark = root?.querySelector("mark"),
    box = mark?.closest(".prompt > div") ?? mark?.closest(".text");
  if (!box) return;
  mark.closest("details")?.setAttribute("open", "");
  box.scrollTop += mark.getBoundingClientRect().top - box.getBoundingClientRect().top - 24;
}

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const isNarrow = () => matchMedia("(max-width: 860px)").matches;

function drawGroup(main, group, query) {
  const { episodes } = group,
    turns = episodes.flatMap((episode) => episode.turns);
  const figures = figuresOf(turns);
  const shared = new Set(episodes.map((episode) => JSON.stringify(episode.prompt))).size === 1;
  const map = el("div.map", { onkeydown }),
    columns = el("div.columns", { onkeydown }),
    panel = el("aside.panel", { onclick: enlarge, onkeydown: (event) => event.key === "Enter" && enlarge(event) });
  const played = el("div.played", shared && promptOf(episodes[0].prompt), map, columns);
  const note = (changes) => remember(Object.assign(query, changes));
  if (!figures.includes(query.colour)) query.colour = "";
  const bar = groupBar(group, figures, query, ({ target }) => {
    note({ colour: target.value });
    paint();
  });

  /** Only the chosen episode and turn are stops of the Tab key, or the panel would lie behind all the others. */
  function select(episode, turn, branch = "") {
    if (!episodes[episode].turns[turn]) turn = Math.max(0, episodes[episode].turns.findIndex(hasCounterfactual));
    note({ episode, turn, branch });
    [...map.children].forEach((button, index) =>
      fill(button, { "aria-pressed": `${index === episode}`, tabindex: index === episode ? 0 : -1 }, []),
    );
    const chosen = columns.children[episode].querySelectorAll(".turn")[turn];
    for (const one of columns.querySelectorAll(".turn")) {
      fill(one, { "aria-current": one === chosen && "true", tabindex: one === chosen ? 0 : -1 }, []);
      if (one !== chosen) one.removeAttribute("aria-current");
    }
    const back = el("button.back", { onclick: () => played.scrollIntoView() }, "↑ The episodes");
    const choose = (at, index) => select(episode, at, index);
    const top = panel.dataset.episode === `${episode}` && branch !== "" ? panel.scrollTop : 0;
    refill(panel, back, turnPanel(group, episode, turn, { branch, choose })).scrollTop = top;
    panel.dataset.episode = episode;
    for (const image of panel.querySelectorAll("img")) image.tabIndex = 0;
    markAll(panel, query.text);
    reveal(panel);
    return chosen ?? columns.children[episode];
  }

  const bring = (element) => element.scrollIntoView({ block: "nearest", inline: "nearest" });

  function onkeydown(event) {
    const [across, down] = ARROWS[event.key] ?? [];
    if (across == null || event.altKey || event.metaKey || !event.target.matches("button")) return;
    event.preventDefault();
    const within = (value, length) => Math.max(0, Math.min(length - 1, value));
    const episode = within(query.episode + across, episodes.length);
    const chosen = select(episode, within(query.turn + down, episodes[episode].turns.length));
    (event.currentTarget === columns && chosen.matches(".turn") ? chosen : map.children[episode]).focus();
    bring(chosen);
  }

  function paint() {
    const colour = query.colour || null,
      scale = scaleOf(turns, colour);
    const open = (episode, turn) => {
      bring(select(episode, turn));
      if (isNarrow()) panel.scrollIntoView();
    };
    refill(bar.querySelector(".scale"), legend(scale));
    refill(
      columns,
      episodes.map((episode, index) => {
        const cards = episode.turns.map((turn, at) => card(turn, at, valueOf(turn, colour), scale, () => open(index, at)));
        return column(episode, index, !shared, cards);
      }),
    );
    refill(
      map,
      episodes.map((episode, index) =>
        el(
          "button",
          { "aria-label": `Episode ${index + 1}`, onclick: () => bring(select(index)) },
          index + 1,
          strip(
            episode.turns.map((turn) => valueOf(turn, colour)),
            scale,
          ),
        ),
      ),
    );
    markAll(played, query.text);
    const telling = episodes.findIndex((episode) => episode.turns.some(hasCounterfactual));
    return select(episodes[+query.episode] ? +query.episode : Math.max(0, telling), +query.turn, query.branch);
  }

  refill(main, bar, el("div.group", played, panel));
  bring(paint());
  // A search's hit that is not in a turn or a cause is in the prompt.
  if (!panel.querySelector("mark")) reveal((shared ? played : columns.children[query.episode]).querySelector(".prompt"));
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
