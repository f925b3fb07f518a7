// Several runs on shared axes. Runs that differ only in their seed are one line, with a band.

const SHOWN_AT_FIRST = 20,
  LONGEST_SETTINGS = 60;
const metricOfRuns = async (name) => new Map(held ? new Map(held.metrics).get(name) : await ask("metric", { name }));

/** The mean, lowest and highest value at each step, of the curves that have come so far. Gaps are interpolated. */
function pooled(curves) {
  if (curves.length < 2) return { points: curves[0] ?? [] };
  const steps = [...new Set(curves.flatMap((points) => points.map(([step]) => step)))].sort((a, b) => a - b),
    places = curves.map(() => 0);
  const valuesAt = (step) =>
    curves.flatMap((points, index) => {
      while (points[places[index]]?.[0] < step) places[index] += 1;
      const [earlier, later] = [points[places[index] - 1], points[places[index]]];
      if (later?.[0] === step) return [later[1]];
      return earlier && later
        ? [earlier[1] + ((later[1] - earlier[1]) * (step - earlier[0])) / (later[0] - earlier[0])]
        : [];
    });
  const columns = steps.map((step) => [step, valuesAt(step)]);
  return {
    points: columns.map(([step, values]) => [step, mean(values)]),
    band: columns.map(([step, values]) => [step, Math.min(...values), Math.max(...values)]),
  };
}

function groupEntry(group, onchange) {
  const settings = el("div.note.settings", group.settings);
  const runLink = (run) =>
    el(
      held ? "span" : "a",
      { href: !held && `runs/${run.key}/`, title: run.name },
      run.command === "train" ? `seed ${run.seed}` : run.command === "eval" ? "episodes" : "curves",
      run.command !== "eval" && run.step < run.steps && el("span.note", ` at step ${run.step}`),
      run.live && !held && [" ", el("span.badge.success", "live")],
    );
  return el(
    "li",
    el(
      "label",
      el("input", { type: "checkbox", name: group.id, checked: group.shown, onchange }),
      swatch(group),
      el("b", group.name),
    ),
    el("div.members", group.runs.map(runLink)),
    group.settings !== group.name &&
      (group.settings.length > LONGEST_SETTINGS ? el("details", el("summary.note", "Settings"), settings) : settings),
  );
}

function runsView(main, first, query) {
  const known = new Map(), // The last answer for each metric, which stands in until the next has come.
    sheet = el("div.sheet");
  let overview;

  function set(changes) {
    Object.assign(query, changes);
    remember(changes);
    draw();
  }

  function groupsOf(stratum) {
    const runs = new Map(overview.runs.map((run) => [run.key, run])),
      names = [...new Set(overview.groups.map((group) => group.name))],
      toggled = query.toggled?.split(".") ?? [];
    return overview.groups
      .filter((group) => group.stratum === stratum)
      .map((group, index) => ({
        ...group,
        id: group.runs[0],
        runs: group.runs.map((key) => runs.get(key)).sort((one, other) => one.seed - other.seed),
        colour: seriesColour(names.indexOf(group.name)),
        dashed: Math.floor(names.indexOf(group.name) / COLOURS.length) % 2 === 1,
        shown: index < SHOWN_AT_FIRST !== toggled.includes(group.runs[0]),
      }));
  }

  function chartOf(key, groups) {
    const isHeldOut = key.startsWith("eval_"),
      title = isHeldOut ? `held-out ${key.slice("eval_".length)}` : key;
    const apart = (group) =>
      group.runs.map((run) => ({
        ...group,
        name: group.runs.length > 1 ? `${group.name}, seed ${run.seed}` : group.name,
        runs: [run],
      }));
    const onpick = (step, { runs: [run, ...more] }) => {
      if (more.length) set({ seeds: "apart" });
      else if (!held && run.command !== "sft")
        location.href = `runs/${run.key}/${link(isHeldOut ? "held-out" : "episodes", { step })}`;
    };
    const end = largest(groups.flatMap((group) => group.runs.map((run) => run.step)));
    const drawn = (curves = new Map()) => {
      const series = (query.seeds ? groups.flatMap(apart) : groups).map((group) => ({
        ...group,
        label: group.name,
        ...pooled(group.runs.map((run) => curves.get(run.key)).filter(Boolean)),
      }));
      return series.some(({ points }) => points.length) && chart(title, series, { end, onpick });
    };
    const { stamp } = overview,
      last = known.get(key);
    const holder = el(
      "div.holder",
      last ? drawn(last.curves) : el("figure.chart.waiting", el("figcaption", el("span.name", title))),
    );
    if (last?.stamp !== stamp)
      metricOfRuns(key).then(
        (curves) => known.set(key, { stamp, curves }) && refill(holder, drawn(curves)),
        (error) => refill(holder, el("p.error", error.message)),
      );
    return holder;
  }

  function draw() {
    const [stratum] = overview.strata.find(([label]) => label === query.stratum) ?? overview.strata[0] ?? [],
      groups = groupsOf(stratum),
      shown = groups.filter((group) => group.shown);
    const toggle = ({ target }) => {
      const toggled = new Set(query.toggled?.split(".").filter(Boolean));
      if (!toggled.delete(target.name)) toggled.add(target.name);
      set({ toggled: [...toggled].join(".") });
    };
    const choose = ({ target }) => set({ [target.name]: target.value });
    const keys = Map.groupBy(
      overview.metrics.toSorted((a, b) => b.startsWith("eval_") - a.startsWith("eval_")),
      (key) => metricOf(key)[0],
    );
    const hasSeeds = groups.some((group) => group.runs.length > 1),
      seeds = [
        ["", "as a band"],
        ["apart", "each apart"],
      ];
    const key = el(
      "aside",
      { "aria-label": "Runs" },
      overview.strata.length > 1 &&
        el("label.choice", "Environment", choice("stratum", overview.strata, stratum, choose)),
      hasSeeds && el("label.choice", "Seeds", choice("seeds", seeds, query.seeds, choose)),
      hasSeeds &&
        !query.seeds &&
        el(
          "p.note",
          "A line is the mean of the seeds that have reached a step. Its band goes from the lowest to the highest.",
        ),
      el(
        "ul",
        groups.map((group) => groupEntry(group, toggle)),
      ),
    );
    const charts = curveSections([...keys.keys()], (name) => keys.get(name).map((one) => chartOf(one, shown)));
    const scrolled = sheet.querySelector("aside")?.scrollTop ?? 0;
    refill(
      sheet,
      overview.faults.map((fault) => el("p.caution", `A run is left out. ${fault}`)),
      el("div.several", key, el("div", keys.size ? charts : el("p.empty", "No run has recorded a step yet."))),
    );
    key.scrollTop = scrolled;
  }

  function update(now) {
    overview = now;
    draw();
  }
  refill(main, sheet);
  update(first);
  return update;
}
