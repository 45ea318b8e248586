const EXPORTED = JSON.parse(document.getElementById("answers").textContent);
const TABS = { overview: "Overview", episodes: "Episodes", curves: "All curves" };
const POLL_MILLISECONDS = 2000;
const state = { runs: [], run: 0, step: null, group: 0, showsTokens: false, filter: "" };
let drawings = 0;

async function ask(path) {
  if (EXPORTED) return EXPORTED[path] ?? [];
  const reply = await fetch(`api/${path}`);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

const tab = () => (location.hash.slice(1) in TABS ? location.hash.slice(1) : "overview");

function change(changes) {
  Object.assign(state, changes);
  draw().catch(complain);
}

function complain(error) {
  const trouble = document.getElementById("trouble");
  trouble.hidden = !error;
  trouble.textContent = error instanceof TypeError && !EXPORTED ? `The dashboard's server does not answer. (${error.message})` : error?.message;
}

async function browser(run) {
  if (!run.browsable.length) return make("p", { class: "quiet" }, "This run has no episodes yet.");
  const last = run.browsable.at(-1), first = run.browsable[0] === 0 ? 0 : 1;
  let step = Math.min(last, Math.max(first, state.step ?? Math.min(last, run.step)));
  if (EXPORTED) { // it holds only some steps
    const held = Object.keys(EXPORTED).filter(path => path.startsWith(`groups/${state.run}/`)).map(path => Number(path.split("/")[2]));
    step = held.reduce((best, other) => (Math.abs(other - step) < Math.abs(best - step) ? other : best));
  }
  const groups = await ask(`groups/${state.run}/${step}`), chosen = groups[state.group];
  const group = chosen && (await ask(`group/${state.run}/${chosen.kind}/${chosen.at}`));
  const stepInput = type => make("input", { type, id: type, min: first, max: last, value: step, "aria-label": "Step", onchange: event => change({ step: Number(event.target.value), group: 0 }) });
  return [
    make("div", { class: "row" }, "Step", stepInput("number"), stepInput("range"), make("span", {},
      toggle("Chat", !state.showsTokens, () => change({ showsTokens: false, step })), toggle("Tokens", state.showsTokens, () => change({ showsTokens: true, step }))),
      make("span", { class: "quiet" }, state.showsTokens ? "Marked tokens were sampled, and are what is trained. The stronger the mark, the less likely the token." : "Tinted messages were sampled.")),
    group ? make("div", { class: "browser" }, groupList(groups, state.group, index => change({ group: index, step })), groupView(group, chosen.fate, state.showsTokens))
      : make("p", { class: "quiet" }, "This step has no episodes."),
  ];
}

function allCurves() {
  const keys = curveNames(state.runs).filter(key => key.includes(state.filter));
  return [
    make("input", { type: "search", id: "filter", placeholder: "Filter by name", "aria-label": "Filter by name", value: state.filter, oninput: event => change({ filter: event.target.value }) }),
    Object.entries(Object.groupBy(keys, key => key.split("/")[0])).map(([section, own]) => [make("h2", {}, section), charts(state.runs, own)]),
  ];
}

async function draw() {
  const run = state.runs[state.run], drawing = ++drawings;
  const content = tab() === "episodes" ? await browser(run) : tab() === "curves" ? allCurves() : overview(state.runs, run);
  if (drawing !== drawings) return; // a later click has overtaken this one
  const { id, selectionStart } = document.activeElement, scrolled = document.querySelector(".list")?.scrollTop;
  document.getElementById("tabs").replaceChildren(...Object.entries(TABS).map(([key, label]) => toggle(label, key === tab(), () => (location.hash = key))));
  document.getElementById("runs").replaceChildren(...state.runs.map((each, index) =>
    toggle([dot(colour(index)), each.name], index === state.run, () => change({ run: index, step: null, group: 0 }))));
  document.getElementById("view").replaceChildren(make("div", {}, content));
  document.getElementById("tip").hidden = true;
  document.title = `${run.name} · Skerry`;
  document.querySelector(".list")?.scrollTo(0, scrolled);
  if (id) document.getElementById(id)?.focus();
  if (id === "filter") document.activeElement.setSelectionRange(selectionStart, selectionStart);
}

async function poll() {
  try {
    const runs = await ask("runs"), isFirst = !state.runs.length, isNew = !isSame(runs, state.runs);
    state.runs = runs;
    // Episodes that are being read stay as they are.
    if (isFirst || (isNew && tab() !== "episodes")) await draw();
    complain(null);
  } catch (error) {
    complain(error);
  }
  if (!EXPORTED) setTimeout(poll, POLL_MILLISECONDS);
}

addEventListener("hashchange", () => change({}));
poll();
