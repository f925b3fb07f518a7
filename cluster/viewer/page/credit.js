// A turn's advantage as the sum of its terms, and what the methods computed on the way, in the methods' own words.

/** A method and one of its parts may have the same name, as `belief` does, so a term is asked for with this prefix. */
const TERM = "term ";

/** The advantage, a part or a term of a turn. */
function valueOf(turn, name) {
  if (name == null) return turn.advantage;
  return (turn.parts.find(([part]) => part === name) ?? turn.terms.find(([term]) => TERM + term === name))?.[1];
}
const scaleOf = (turns, name) => largest(turns.map((turn) => valueOf(turn, name)));
const namesOf = (turns, kind) => [...new Set(turns.flatMap((turn) => turn[kind].map(([name]) => name)))];

/** Whether a term is the part of its own name on every turn, as GRPO's `outcome` is. */
const repeats = (turns, term, part) =>
  term.endsWith(`.${part}`) && turns.every((turn) => (valueOf(turn, TERM + term) ?? 0) === (valueOf(turn, part) ?? 0));

/** The names by which a group can be coloured. */
function figuresOf(turns) {
  const parts = namesOf(turns, "parts"),
    terms = namesOf(turns, "terms");
  const isNew = (term) => terms.length > 1 && !parts.some((part) => repeats(turns, term, part));
  return [...new Set([...terms.filter(isNew).map((term) => TERM + term), ...parts])];
}

function figureRow(name, value, scale, sentence, text) {
  const width = `${50 * shareOf(value ?? 0, scale)}%`;
  return el(
    "tbody",
    el(
      "tr",
      el("td.id", name),
      el("td", el("span.balance", el(value < 0 ? "i.down" : "i.up", { style: { width } }))),
      el("td.figure", text),
    ),
    sentence && el("tr.sentence", el("td.note", { colspan: 3 }, sentence)),
  );
}

function whyNoCredit(episode, turn) {
  if (!turn.trained) return "This turn is not trained, so no method sees it. It counts as part of the turn before it.";
  if (episode.end === "failed") return "An episode that failed is not trained on, so its turns get no credit.";
  return "No credit is stored for this turn.";
}

/** The terms share one scale, since they are in the advantage's units. */
function sumOf(group, episode, turn, turns) {
  if (turn.advantage == null) return section("The advantage", el("p.note", whyNoCredit(episode, turn)));
  const sentences = new Map(group.meanings.terms);
  if (!turn.terms.length) {
    const who = valueOf(turn, "kept") === 0 ? "A method's filter" : "Dynamic sampling";
    const why = sentences.size
      ? `${who} left this group out of the step's update, so its advantage is 0.`
      : "An earlier release stored this episode, without the terms of the sum or the methods' sentences.";
    return section("The advantage", el("p.note", why));
  }
  const scale = largest(turns.flatMap((one) => [one.advantage, ...one.terms.map(([, value]) => value)]));
  const sentence = (name) => sentences.get(name) || sentences.get(name.split(".")[0]);
  const forks = turns.flatMap((one) => one.branches.filter((branch) => branch.trained));
  const rewards = [...group.episodes, ...forks].flatMap((played) => (played.end === "failed" ? [] : played.reward));
  // With too few decimals, the rounded terms may seem not to add up.
  const addsUp = (digits) =>
    Math.abs(sum(turn.terms.map(([, value]) => +value.toFixed(digits))) - turn.advantage.toFixed(digits)) < 1e-9;
  const decimals = [2, 3, 4].find(addsUp) ?? 4;
  const total = figureRow("= advantage", turn.advantage, scale, null, signed(turn.advantage, decimals));
  const mean = sum(rewards) / rewards.length;
  const compared =
    new Set(rewards).size > 1
      ? `This episode's reward is ${number(episode.reward)}, and the group's mean is ${number(mean)}.`
      : `Every episode of the group has the reward ${number(episode.reward)}.`;
  return section(
    "The advantage, as a sum",
    el(
      "table.facts.parts.sum",
      turn.terms.map(([name, value]) => figureRow(name, value, scale, sentence(name), signed(value, decimals))),
      fill(total, { class: "total" }, []),
    ),
    el("p.note", compared),
  );
}

/** Parts have units of their own, so each bar is drawn against that part's largest in the group. */
function partsOf(group, turn, turns) {
  const meanings = new Map(group.meanings.parts.map(([name, text, absent]) => [name, { text, absent }]));
  const inSum = (part) => turn.terms.some(([term]) => repeats(turns, term, part));
  const parts = turn.parts.filter(([name]) => !inSum(name)),
    zero = parts.length > 6 ? parts.filter(([, value]) => value === 0) : [];
  const hasCredit = turn.terms.length > 0 || (!group.meanings.terms.length && turn.advantage != null);
  const absent = [...new Set([...meanings.keys(), ...namesOf(turns, "parts")])].filter(
    (name) => hasCredit && !turn.parts.some(([other]) => other === name),
  );
  if (!parts.length && !absent.length) return null;

  const row = ([name, value]) => {
    const isCount = turns.map((one) => valueOf(one, name) ?? 0).every((own) => Number.isInteger(own) && own >= 0);
    return figureRow(name, value, scaleOf(turns, name), meanings.get(name)?.text, (isCount ? number : signed)(value));
  };
  const table = (rows) => el("table.facts.parts", rows.map(row));
  const reasons = new Map();
  for (const name of absent) {
    const reason = meanings.get(name)?.absent || "The method gave this turn no value.";
    reasons.set(reason, [...(reasons.get(reason) ?? []), name]);
  }
  return section(
    turn.terms.length ? "What the methods computed on the way" : "Parts of the credit",
    table(parts.filter((part) => !zero.includes(part))),
    zero.length > 0 && folded(`${count(zero.length, "part")} at 0`, () => table(zero)),
    [...reasons].map(([reason, names]) => el("p.note.absent", "No ", el("code", names.join(", ")), `: ${reason}`)),
    !turn.terms.length && parts.length > 1 && el("p.note", "Some parts are inputs or factors, and not terms of a sum."),
  );
}

/** A belief or a value along the episode. Its part holds it before each turn, and `NAME_after` after it. */
function course(name, episode, at) {
  const known = new Map();
  episode.turns.forEach((turn, number) => {
    if (valueOf(turn, name) != null) known.set(number, valueOf(turn, name));
    if (valueOf(turn, `${name}_after`) != null) known.set(number + 1, valueOf(turn, `${name}_after`));
  });
  if (known.size < 2) return null;
  const [before, after] = [known.get(at), known.get(at + 1)],
    phrase = (turns) => (turns ? `after turn ${turns}` : "at the start");
  const series = [{ label: name, colour: "var(--accent)", points: [...known] }];
  const digits = [3, 4, 5].find((n) => number(before, n) !== number(after, n)),
    move = `This turn took it from ${number(before, digits)} to ${number(after, digits)}.`;
  return section(
    `The ${name} along the episode`,
    before != null && after != null && el("p.course", move),
    chart(name, series, { end: episode.turns.length, rest: after == null ? at : at + 1, phrase }),
  );
}

/** The action's tokens in the colours of their own advantages, and a table of all that is stored for each. */
function byToken({ tokens, ids, figures }, turns) {
  const advantagesOf = (stored) => stored?.find(([name]) => name.endsWith("token_advantages"))?.[1];
  const advantages = advantagesOf(figures),
    scale = largest(turns.flatMap((turn) => advantagesOf(turn.by_token?.figures) ?? []));
  const title = (index) => figures.map(([name, values]) => `${name} ${signed(values[index])}`).join(", ");
  const token = (index) => tokenOf(tokens[index], tint(advantages?.[index], scale, 60), title(index));
  const row = (index) =>
    el(
      "tr",
      el("td", token(index)),
      figures.map(([, values]) => el("td.figure", signed(values[index]))),
    );
  const heads = figures.map(([name]) => el("th.figure", name.replaceAll("_", " "))),
    all = [...tokens.keys()];
  return section(
    advantages ? "The advantage of each token" : "The action's tokens",
    el("p.tokens.own", all.map(token)),
    advantages && [legend(scale, 60), el("p.note", "The turn's advantage is the mean of its tokens'.")],
    folded(`The figures of ${count(all.length, "token")}`, () =>
      el("table.facts.by-token", el("tr", el("th", "Token"), heads), all.map(row)),
    ),
    ids && aboutIds(),
  );
}
