// What the views of held-out episodes share: which two evaluations are chosen, and how their tasks are paired.

const CHANGES = new Map([
  ["won", "Newly won"],
  ["lost", "Newly lost"],
  ["higher", "Higher reward"],
  ["lower", "Lower reward"],
  ["same", "Unchanged"],
]);

// A side is one evaluation, `{step, name, run}`. It has a `run` only if it is of another run than the page's own.
const placeOf = ({ step, run = "" }) => ({ step, run });
const atSide = ({ name }) => `${name.startsWith("step ") ? "at" : "in"} ${name}`;
const servedEvaluations = {
  outcomes: (side) => ask("outcomes", placeOf(side)),
  previews: (side, groups) => ask("previews", { ...placeOf(side), groups }),
  attempts: (side, group) => ask("attempts", { ...placeOf(side), group }),
  history: (group) => ask("history", { group }),
};

const exportedEvaluations = ({ outcomes, groups }) => ({
  async outcomes({ step }) {
    const found = outcomes.find((one) => one.step === step),
      steps = outcomes.map((one) => one.step).join(", ");
    if (!found?.groups)
      throw new Error(found?.fault ?? `This file holds the evaluations of these steps only: ${steps}.`);
    return found.groups;
  },
  previews: async ({ step }) =>
    groups
      .filter((one) => one.step === step)
      .map(({ group, episodes: [{ turns }] }) => ({ group, action: turns.length ? words(turns.at(-1).action) : "" })),
  async attempts({ step }, group) {
    const own = groups.filter((one) => one.group === group),
      steps = own.map((one) => one.step).reverse();
    const has = own.length ? `only at step ${steps.join(" and step ")}` : "at no step. A larger --groups exports more";
    if (!steps.includes(step)) throw new Error(`This file holds the episodes of this task ${has}.`);
    return own.find((one) => one.step === step);
  },
  history: async (group) =>
    outcomes.flatMap(({ step, groups = [] }) =>
      groups.filter((one) => one.group === group).map((one) => ({ ...one, step })),
    ),
});
const evaluated = held?.held_out ? exportedEvaluations(held.held_out) : servedEvaluations;

const mean = (values) => (values.length ? sum(values) / values.length : null);
const solved = (episodes) => episodes.filter((episode) => episode.success).length;
const scoredMean = (episodes, name) => mean(episodes.filter(({ end }) => end !== "failed").map((one) => one[name]));

function changeBetween(before, after) {
  const [then, now] = [before, after].map(({ episodes }) => solved(episodes) / episodes.length);
  if (now !== then) return now > then ? "won" : "lost";
  const [low, high] = [before, after].map(({ episodes }) => scoredMean(episodes, "reward"));
  if (low == null || high == null || Math.abs(high - low) <= 1e-9 * largest([low, high])) return "same";
  return high > low ? "higher" : "lower";
}

/** A group's outcome. Several attempts are summed up, and any that did not end as usual are named. */
function verdict(episodes) {
  if (episodes.length === 1) return badge(episodes[0]);
  const wins = solved(episodes),
    kind = wins === episodes.length ? ".success" : wins ? ".partly" : "";
  const unusual = ["failed", "forfeited"].filter((end) => episodes.some((episode) => episode.end === end));
  return [el(`span.badge${kind}`, `${wins} of ${episodes.length}`), unusual.map((end) => badge({ end }))];
}

/** The evaluations that the address asks for, and all that it could. By default the last is beside the first. */
async function sidesOf(run, query) {
  const own = run.evaluations.map((one) => ({ ...one, value: String(one.step), name: `step ${one.step}` })),
    kept = own.filter((one) => one.kept);
  const runs = run.up ? (await ask("runs")).runs : [],
    self = runs.find((one) => one.key === run.key);
  const others = runs
    .filter((other) => other !== self && other.env === self?.env)
    .map((other) => {
      const digests = other.data && self.data ? "data" : "data_settings";
      const named = ({ step }) => (other.command === "eval" ? other.name : `step ${step} of ${other.name}`),
        about = { run: other.key, differs: other[digests] !== self[digests] };
      const sides = other.evaluations.filter((one) => one.kept);
      return [
        other.name,
        sides.map((one) => ({ ...one, ...about, value: `${other.key}.${one.step}`, name: named(one) })),
      ];
    })
    .filter(([, sides]) => sides.length);
  if (run.command === "eval") for (const side of own) side.name = run.name;
  const after = query.step ? own.find((one) => one.value === query.step) : (kept.at(-1) ?? own.at(-1));
  const choices = [...kept, ...others.flatMap(([, sides]) => sides)].filter((one) => one !== after),
    against = query.against || (kept[0] && kept[0] !== after ? kept[0].value : "none");
  const before = choices.find((one) => one.value === against);
  return { own, kept, others, after, before, missing: !before && !["none", after?.value].includes(against) };
}

/** Says why there is nothing to show, or gives nothing. */
function absence({ own, kept, after }, query) {
  if (!own.length) return el("p.empty", "This run has had no evaluation.");
  if (!after) return el("p.empty", `Step ${query.step} was not evaluated, or a resume has dropped it.`);
  if (after.kept) return null;
  return el(
    "p.empty",
    kept.length ? `This run has no held-out episodes of step ${after.step}. ` : "This run has no held-out episodes. ",
    "An earlier release kept only the scores, or the files have been removed. ",
    el("code", "counterturn eval RUN --out DIR"),
    " plays a checkpoint again and keeps them.",
  );
}

function sideChoices(view, query, { own, kept, others, after, before }) {
  const go = ({ target }) => (location.hash = link(view, { ...query, [target.name]: target.value }));
  const option = (chosen) => (side) =>
    el("option", { value: side.value, selected: side === chosen }, side.name, !side.kept && " (scores only)");
  const besides = kept.filter((side) => side !== after);
  return [
    (own.length > 1 || (own.length > 0 && !after)) &&
      el(
        "label",
        "Evaluation",
        el("select", { name: "step", onchange: go }, !after && el("option"), own.map(option(after))),
      ),
    besides.length + others.length > 0 &&
      el(
        "label",
        "Beside",
        el(
          "select",
          { name: "against", onchange: go },
          el("option", { value: "none" }, "nothing"),
          besides.map(option(before)),
          others.map(([label, sides]) => el("optgroup", { label }, sides.map(option(before)))),
        ),
      ),
  ];
}

/** Each group of `after`, with the group of `before` that began from the same task and seed. */
async function pairsOf({ before, after }) {
  const [now, then] = await Promise.all([evaluated.outcomes(after), before ? evaluated.outcomes(before) : []]);
  const start = ({ task, seed }) => `${task} ${seed}`,
    earlier = new Map(then.map((group) => [start(group), group]));
  const seeds = Map.groupBy(now, ({ task }) => task);
  return now.map((group) => {
    const twin = earlier.get(start(group)),
      others = seeds.get(group.task);
    const repeat = others.length > 1 ? ` (seed ${others.indexOf(group) + 1} of ${others.length})` : "";
    return { ...group, repeat, before: twin, change: twin && changeBetween(twin, group) };
  });
}

const passes = (pair, { part, outcome }) =>
  (!part || pair.part === part) && (!outcome || pair.episodes.some((episode) => OUTCOMES.get(outcome)?.(episode)));
const hasChange = (pair, { change }, { before }) => !before || !change || pair.change === change;
const changeBadge = (change) =>
  change && change !== "same" && el(`span.badge.${change}`, CHANGES.get(change).toLowerCase());

function cautions(pairs, { before, after, missing }) {
  const kept = sum(pairs.map((pair) => pair.episodes.length)),
    alone = pairs.filter((pair) => !pair.before).length;
  return [
    missing && "The evaluation that the address puts beside this one is not there.",
    kept < after.episodes && `Only ${kept} of this evaluation's ${after.episodes} episodes were kept.`,
    before?.differs && "The two runs have other environment settings or data, so a number may not mean the same task.",
    before && alone > 0 && `${count(alone, "task")} of these had no twin in ${before.name}.`,
  ].map((text) => text && el("p.caution", text));
}

/** Makes a view's update from `build(run)`, which gives its content. It draws again only if an evaluation changes. */
function evaluationsView(main, run, build) {
  let drawn;
  async function update(now) {
    const wanted = JSON.stringify(now.evaluations);
    if (wanted === drawn) return;
    drawn = wanted;
    const content = await build(now).catch((error) => el("p.empty.error", error.message));
    if (drawn === wanted) refill(main, content);
  }
  update(run);
  return update;
}
