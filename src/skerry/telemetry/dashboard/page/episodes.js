const asText = value => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
const isSame = (first, second) => JSON.stringify(first) === JSON.stringify(second);

function rewardDots(rewards) {
  const [low, high] = extent(rewards.filter(reward => reward !== null));
  const share = reward => (high > low ? (reward - low) / (high - low) : Math.min(1, Math.max(0, reward)));
  return rewards.slice(0, 16).map(reward => dot(reward === null ? "var(--bad)" : `color-mix(in srgb, var(--good) ${100 * share(reward)}%, var(--line))`));
}

function groupList(groups, chosen, choose) {
  return make("div", { class: "card list" }, groups.map((group, index) => make("button", { "aria-pressed": index === chosen, onclick: () => choose(index) },
    make("span", { class: "title" }, group.title), rewardDots(group.rewards), make("span", { class: "quiet" }, ` ${group.fate}`))));
}

function message(said, isSampled, images) {
  const parts = typeof said.content === "string" ? [said.content] : (said.content ?? []).map(part =>
    part.type === "image" ? make("img", { src: `data:image/png;base64,${images[part.digest]}`, alt: "an image" }) : part.text);
  const thought = said.reasoning_content ?? said.thinking;
  const calls = (said.tool_calls ?? []).map(call => make("pre", { class: "call" }, `${call.function.name}(${JSON.stringify(call.function.arguments)})`));
  return make("div", { class: isSampled ? "said sampled" : "said" },
    make("small", {}, said.name ? `${said.role}: ${said.name}` : said.role), thought && make("pre", {}, asText(thought)), parts, calls);
}

function conversation(messages, from, group) {
  let replies = 0;
  return messages.map(said => message(said, said.role === "assistant" && replies++ >= group.given_replies, group.images)).slice(from);
}

function tokens(pieces) {
  return make("pre", { class: "tokens" }, pieces.map(([text, logprob, version]) => logprob === undefined ? text : make("mark", {
    style: `--surprise:${Math.min(65, 10 - 12 * (logprob ?? 0))}%`,
    tip: logprob === null ? "written" : `probability ${number(Math.exp(logprob))}, version ${version}`,
  }, text)));
}

function episodeCard(episode, common, group, fate, showsTokens) {
  const reason = episode.drop_reason ?? (fate === "trained" || fate.startsWith("eval/") ? null : fate);
  const body = showsTokens ? episode.samples.map(tokens) : [
    episode.branches.map((branch, index) => make("details", {}, make("summary", {}, `Branch ${index + 1}, which it left behind`), conversation(branch, 0, group))),
    conversation(episode.messages, common, group),
  ];
  return make("article", { class: "card" },
    make("div", { class: "row spread" },
      make("h3", {}, episode.reward === null ? "No reward" : `Reward ${number(episode.reward)}`), make("span", { class: "quiet" }, `${episode.action_tokens} tokens`)),
    make("div", { class: "row" },
      reason && make("span", { class: "tag bad" }, `dropped: ${reason}`),
      episode.truncated && make("span", { class: "tag warn" }, "cut off"),
      Object.entries(episode.parts).map(([name, value]) => make("span", { class: "tag" }, `${name} ${number(value)}`))),
    body,
    episode.error && make("pre", {}, episode.error),
    episode.turn_rewards.length > 1 && make("div", { class: "quiet" }, `By turn: ${episode.turn_rewards.map(number).join(", ")}`),
    Object.keys(episode.info).length > 0 && make("details", {}, make("summary", {}, "More from the reward"), make("pre", {}, asText(episode.info))));
}

function groupView(group, fate, showsTokens) {
  const [first] = group.episodes, episodes = group.episodes.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity));
  // What all of them were told is shown once.
  let common = 0, replies = 0;
  const isCommon = said => said && (said.role !== "assistant" || replies++ < group.given_replies) && episodes.every(each => isSame(each.messages[common], said));
  while (!showsTokens && isCommon(first?.messages[common])) common++;
  const isLong = episodes.some(each => each.action_tokens > 120 || each.messages.length > common + 3);
  return make("div", {},
    make("div", { class: "card" }, make("h3", {}, `Group ${group.id}`), conversation(first?.messages.slice(0, common) ?? [], 0, group),
      make("details", {}, make("summary", {}, "The task's row"), make("pre", {}, asText(group.task)))),
    make("div", { class: isLong ? "episodes long" : "episodes" }, episodes.map(each => episodeCard(each, common, group, fate, showsTokens))));
}
