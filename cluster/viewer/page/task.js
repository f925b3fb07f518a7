// One held-out task through a run, and its episodes from two evaluations side by side, turn by turn.

const MOST_WORD_PAIRS = 250_000,
  LEAST_SHARED = 0.4;

/** For each of two lists, which of its items are in their longest common subsequence. */
function sharedItems(left, right) {
  const lengths = Array.from({ length: left.length + 1 }, () => new Uint32Array(right.length + 1));
  for (let i = left.length - 1; i >= 0; i--)
    for (let j = right.length - 1; j >= 0; j--)
      lengths[i][j] = left[i] === right[j] ? lengths[i + 1][j + 1] + 1 : Math.max(lengths[i + 1][j], lengths[i][j + 1]);
  const shared = [new Set(), new Set()];
  for (let i = 0, j = 0; i < left.length && j < right.length;) {
    if (left[i] === right[j]) (shared[0].add(i++), shared[1].add(j++));
    else if (lengths[i + 1][j] >= lengths[i][j + 1]) i++;
    else j++;
  }
  return shared;
}

/** Two texts, with the words marked that the other lacks. Texts with little in common, or very long, get no marks. */
function contrasted(...texts) {
  const pieces = texts.map((text) => text.match(/\s*(?:[\p{L}\p{N}_]+|\S)|\s+/gu) ?? []),
    [left, right] = pieces.map((own) => own.map((piece) => piece.trim()));
  if (left.length * right.length > MOST_WORD_PAIRS) return texts;
  const shared = sharedItems(left, right);
  if (shared[0].size < LEAST_SHARED * Math.max(left.length, right.length)) return texts;
  const marked = (piece, spaces) => [piece.slice(0, spaces), el("mark", piece.slice(spaces))];
  return pieces.map((own, side) =>
    own.map((piece, at) =>
      shared[side].has(at) ? piece : marked(piece, at && !shared[side].has(at - 1) ? 0 : piece.search(/\S|$/)),
    ),
  );
}

const sameTurn = (...turns) =>
  new Set(turns.map((turn) => JSON.stringify(turn && [turn.guidance, turn.action, turn.observation]))).size === 1;

function turnCell(turn, heading, text = turn.action.text, calls = turn.action.calls) {
  const notes = turn.notes.map(([name, value]) =>
    el("tr", el("td.id", name), el("td", el("div.text", typeof value === "string" ? value : number(value)))),
  );
  return el(
    "div.cell",
    el("div.spoken", el("div.note", heading), guidance(turn), said({ ...turn.action, text, calls })),
    observation(turn),
    notes.length > 0 && el("details", el("summary.note", "Notes"), el("table.facts", notes)),
  );
}

/** The turns in rows. Those before the first difference are shown once, across both columns. */
function turnRows(episodes, names) {
  const length = Math.max(...episodes.map(({ turns }) => turns.length)),
    rows = Array.from({ length }, (_, at) => episodes.map(({ turns }) => turns[at]));
  if (episodes.length === 1) return rows.map(([turn], at) => el("div.row", turnCell(turn, `Turn ${at + 1}`)));
  const parting = rows.findIndex((turns) => !sameTurn(...turns));
  return rows.map((turns, at) => {
    if (parting < 0 || at < parting)
      return el("div.row.shared", turnCell(turns[1], `Turn ${at + 1}, the same in both`));
    const compared = (read) => (turns.every(Boolean) ? contrasted(...turns.map(({ action }) => read(action))) : []);
    const texts = compared(({ text }) => text),
      calls = compared(({ calls }) => calls.join("\n"));
    const cell = (turn, side) =>
      turnCell(
        turn,
        [`Turn ${at + 1}`, el("span.narrow", ` ${names[side]}`)],
        turn.action.text && texts[side],
        turn.action.calls.length && calls[side] ? [calls[side]] : undefined,
      );
    return [
      at === parting && el("p.parting", `They differ from turn ${at + 1} on`),
      el(
        "div.row",
        turns.map((turn, side) => (turn ? cell(turn, side) : el("div.ended"))),
      ),
    ];
  });
}

function timeline(history, query, { before, after }) {
  const stop = ({ step, episodes, fault }) =>
    el(
      before?.step === step && !before.run ? "a.button.against" : "a.button",
      { href: link("task", { ...query, step }), "aria-current": step === after.step && "true", title: fault },
      el("b", `step ${step}`),
      el("span", fault ? el("span.error", "damaged") : verdict(episodes)),
      !fault && el("span.note", `reward ${number(scoredMean(episodes, "reward"))}`),
    );
  return history.length > 1 && el("div.timeline", { role: "group", "aria-label": "Evaluations" }, history.map(stop));
}

/** The chosen attempts of both sides. At first they are a pair that shows the change, if there was one. */
function attemptsBeside(sides, groups, change, query) {
  const keys = ["against_episode", "episode"].slice(-sides.length),
    wins = { won: [false, true], lost: [true, false] }[change];
  const telling = ({ episodes }, side) =>
    Math.max(
      0,
      episodes.findIndex(({ success }) => success === wins?.[side]),
    );
  const chosen = groups.map((group, side) =>
    group.episodes[query[keys[side]]]?.turns ? +query[keys[side]] : telling(group, side),
  );
  const holder = el("div.sides", { onclick: enlarge });

  function heading(episode, side) {
    const pill = (attempt, index) =>
      el(
        attempt.success ? "button.attempt.success" : "button.attempt",
        {
          "aria-pressed": String(index === chosen[side]),
          "aria-label": `Attempt ${index + 1} ${atSide(sides[side])}, ${attempt.success ? "" : "no "}success`,
          onclick() {
            remember({ [keys[side]]: (query[keys[side]] = chosen[side] = index) });
            paint();
          },
        },
        `${index + 1}${attempt.success ? " ✓" : ""}`,
      );
    const { episodes } = groups[side];
    return el(
      "div.heading",
      el("h2", sides[side].name),
      el("span", badge(episode)),
      el(
        "span.note",
        episode.end !== "failed" && `reward ${number(episode.reward)}, `,
        count(episode.turns.length, "turn"),
      ),
      episodes.length > 1 && el("span.attempts", el("span.note", "Attempt"), episodes.map(pill)),
    );
  }

  function paint() {
    const episodes = groups.map((group, side) => group.episodes[chosen[side]]);
    const prompts = [...new Map(episodes.map(({ prompt }) => [JSON.stringify(prompt), prompt])).values()];
    refill(
      holder,
      el("div.row.headings", episodes.map(heading)),
      el(
        "div.row",
        prompts.map((prompt) => el("div", promptOf(prompt))),
      ),
      turnRows(
        episodes,
        sides.map(atSide),
      ),
      episodes.some(({ cause }) => cause) &&
        el(
          "div.row",
          episodes.map((one) => el("div", one.cause && causeOf(one))),
        ),
    );
  }
  paint();
  return holder;
}

function taskView(main, first, query) {
  const { group, episode, against_episode, ...listed } = query,
    own = { ...listed, group };
  return evaluationsView(main, first, async (run) => {
    const sides = await sidesOf(run, query),
      back = el("a", { href: link("held-out", listed) }, "Held out");
    const bar = (title, ...more) =>
      el("div.bar", el("h1", back, title), more, el("span.spacer"), sideChoices("task", own, sides));
    const absent = absence(sides, query),
      pairs = absent ? [] : await pairsOf(sides).catch((error) => error);
    const pair = pairs.find?.((one) => one.group === group);
    if (!pair) return [bar(), absent ?? el("p.empty.error", pairs.message ?? `This evaluation has no group ${group}.`)];

    const shown = pair.before ? [sides.before, sides.after] : [sides.after];
    const [history, played] = await Promise.all([
      evaluated.history(group),
      Promise.all(shown.map((side) => evaluated.attempts(side, side === sides.after ? group : pair.before.group))).then(
        (groups) => attemptsBeside(shown, groups, pair.change, query),
        (error) => el("p.empty", error.message),
      ),
    ]);
    const siblings = pairs.filter((one) => one === pair || (passes(one, query) && hasChange(one, query, sides)));
    const neighbour = (offset, text) => {
      const other = siblings[siblings.indexOf(pair) + offset];
      return el("a.button", { href: other && link("task", { ...listed, group: other.group }) }, text);
    };
    return [
      bar(
        ` / Task ${pair.task}${pair.part && ` of ${pair.part}`}${pair.repeat}`,
        changeBadge(pair.change),
        neighbour(-1, "‹ Previous"),
        neighbour(1, "Next ›"),
      ),
      el("div.sheet", cautions([pair], { ...sides, after: {} }), timeline(history, own, sides), played),
    ];
  });
}
