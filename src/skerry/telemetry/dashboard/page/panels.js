const HEADLINES = {
  "rollout/episode_raw_reward": "Reward",
  "rollout/response_len/mean": "Tokens in an episode",
  "train/entropy": "Entropy",
  "rollout/zero_std_ratio": "Groups with no signal",
  "rollout/truncated_ratio": "Episodes cut off",
  "train/grad_norm": "Gradient norm",
  "train/teacher_kl": "KL to the teacher",
  "perf/step_time": "Seconds a step",
  "islands/pool": "Islands in the pool",
  "islands/groups": "Groups in a round",
};
const isScore = key => /^eval\//.test(key) && !/-(pass@\d+|error_ratio|truncated_ratio|response_len)$/.test(key);
const curveNames = runs => [...new Set(runs.flatMap(run => Object.keys(run.curves)))];

function charts(runs, keys, titleOf = key => key) {
  const seriesOf = key => runs.map((run, index) => ({ name: run.name, paint: colour(index), points: run.curves[key] })).filter(each => each.points);
  return make("div", { class: "grid" }, keys.map(key => chart(titleOf(key), key, seriesOf(key))));
}

function overview(runs, run) {
  const known = curveNames(runs), scores = known.filter(isScore);
  const usual = Object.keys(HEADLINES).filter(key => known.includes(key));
  const first = usual.filter(key => key.endsWith("reward"));
  const keys = [...(first.length ? first : known.filter(key => key === "train/loss")), ...scores, ...usual.slice(first.length)];
  return [
    tiles(run),
    run.cause && make("div", { class: "card finding bad" }, run.cause),
    run.findings.map(text => make("div", { class: "card finding" }, text)),
    charts(runs, keys, key => HEADLINES[key] ?? (isScore(key) ? `Held out: ${key.slice(5)}` : key)),
    run.pool ? islands(run) : timeline(run),
    (run.audit.groups.started > 0 || run.audit.tasks?.leased > 0) && [make("h2", {}, "The ledger"), ledger(run.audit)],
    run.notices.length > 0 && [make("h2", {}, "Notices"), make("div", { class: "card" }, run.notices.map(text => make("pre", {}, text)))],
  ];
}

function tiles(run) {
  const tile = (label, value, note) => make("div", { class: "card" }, make("span", { class: "quiet" }, label), make("b", {}, value), make("span", { class: "quiet" }, note));
  const mean = points => points.reduce((sum, point) => sum + point[1], 0) / points.length;
  const trend = (label, points, count) => points && tile(label, number(mean(points.slice(-count))), `from ${number(mean(points.slice(0, count)))} at the start`);
  const rewards = run.curves["rollout/episode_raw_reward"], silence = Date.now() / 1000 - run.updated;
  const state = run.state === "running" && silence > 120 ? `no news for ${duration(silence)}` : run.state;
  return make("div", { class: "tiles" },
    tile(run.model ?? "The syncer", `${run.pool ? "Round" : "Step"} ${run.step}${run.steps ? ` of ${run.steps}` : ""}`, state),
    trend(rewards?.length > 10 ? "Reward, last tenth" : "Reward", rewards, Math.ceil((rewards?.length ?? 0) / 10)),
    Object.keys(run.curves).filter(isScore).map(key => trend(`Held out: ${key.slice(5)}`, run.curves[key], 1)),
    !run.pool && tile("Diagnosis", run.findings.length ? `${run.findings.length} to look at` : run.step < 3 ? "Too early" : "Nothing amiss", "from the latest steps"),
    tile("Audit", run.audit.balanced ? "Balanced" : "Not balanced", `${number(run.audit.episodes.trained)} episodes trained`));
}

function ledger(audit) {
  const bar = (title, counts) => {
    const { started, leased, dropped, ...rest } = counts;
    const fates = Object.entries({ ...rest, ...(typeof dropped === "object" ? dropped : { dropped }) }).filter(([, count]) => count);
    const own = { trained: "var(--good)", merged: "var(--good)", pending: "var(--quiet)" };
    const paint = (fate, index) => own[fate] ?? ["var(--warn)", "var(--bad)", colour(3), colour(4), colour(1)][index % 5];
    return (started ?? leased) > 0 && make("div", { class: "ledger" },
      make("h3", {}, `${(started ?? leased).toLocaleString("en")} ${title}`),
      make("div", { class: "bar" }, fates.map(([fate, count], index) => make("span", { style: `flex:${count};background:${paint(fate, index)}`, tip: `${fate}: ${count}` }))),
      legend(fates.map(([fate, count], index) => [paint(fate, index), `${fate} ${count.toLocaleString("en")}`])));
  };
  return make("div", { class: "card" }, audit.tasks && bar("tasks leased", audit.tasks), bar("groups started", audit.groups),
    bar("episodes started", audit.episodes), audit.problems.slice(0, 20).map(text => make("pre", {}, text)));
}

function timeline(run) {
  const steps = run.timeline.steps.slice(-16), now = run.updated, ends = [];
  const groups = run.timeline.groups.filter(group => !group.step || group.step >= steps[0].step).filter(group => !steps.length || (group.end ?? now) >= steps[0].start || group.step);
  if (!groups.length) return [];
  const bars = groups.map(group => {
    let row = ends.findIndex(end => end <= group.start);
    if (row < 0) row = ends.length;
    ends[row] = group.end ?? Infinity;
    const paint = group.fate === "trained" ? colour(0) : group.fate ? "var(--warn)" : "var(--quiet)";
    return { start: group.start, end: group.end ?? now, row, paint, tip: `group ${group.id}: ${group.step ? `trained in step ${group.step}` : group.fate ?? "pending"}` };
  });
  const training = steps.map(step => ({ ...step, paint: "var(--good)", tip: `step ${step.step}: ${duration(step.end - step.start)}` }));
  const span = extent([...bars, ...training].flatMap(bar => [bar.start, bar.end]));
  const lanes = [
    { label: "Rollouts", height: Math.min(120, 9 * ends.length), bars: bars.map(bar => ({ ...bar, rows: ends.length })) },
    { label: "Training", height: 18, bars: training },
  ];
  return [make("h2", {}, "Rollout against training"), make("div", { class: "card", id: "timeline" }, lanesChart(lanes, span),
    legend([[colour(0), "a group that was trained"], ["var(--warn)", "dropped"], ["var(--quiet)", "pending"], ["var(--good)", "a step"]]))];
}

function islands(run) {
  if (!run.pool.length) return [];
  const span = [run.pool[0].time, run.updated], stay = "color-mix(in srgb, var(--c0) 28%, transparent)";
  const mark = (event, paint, tip) => ({ start: event.time, end: event.time, paint, tip });
  const lanes = [...new Set(run.pool.map(event => event.name).filter(Boolean))].sort().map(name => {
    const own = run.pool.filter(event => event.name === name), stays = [], marks = [];
    let since = own[0].event === "pool_join" || own[0].event === "island_refused" ? null : span[0];
    for (const event of own) {
      if (event.event === "pool_join") since = event.time;
      else if (event.event === "push_accepted") marks.push(mark(event, colour(0), `a push from round ${event.round}`));
      else if (event.event === "island_refused") marks.push(mark(event, "var(--warn)", `refused: ${event.cause}`));
      else {
        stays.push({ start: since ?? span[0], end: event.time, paint: stay, tip: `left: ${event.reason}` });
        if (event.reason === "lease_expired") marks.push(mark(event, "var(--bad)", "its lease expired"));
        since = null;
      }
    }
    if (since !== null) stays.push({ start: since, end: span[1], paint: stay, tip: "in the pool" });
    return { label: name, height: 18, bars: [...stays, ...marks] };
  });
  const rounds = run.pool.filter(event => event.event === "round_merged").map(event => mark(event, "var(--good)", `round ${event.round}`));
  return [make("h2", {}, "Islands"), make("div", { class: "card", id: "islands" }, lanesChart([...lanes, { label: "Merges", height: 18, bars: rounds }], span),
    legend([[stay, "in the pool"], [colour(0), "a push"], ["var(--warn)", "refused"], ["var(--bad)", "lease expired"], ["var(--good)", "a round"]]))];
}
