// The page of one run.

const UNASKED = "no longer asked for";
const [run] = dataBlocks("run");
const items = dataBlocks("item").map(preparedItem);
const scoreNames = [...new Set(items.flatMap(item => Object.keys(item.named ?? {})))];
const partScores = items.some(item => item.shownScores.length > 1) ? [0, 1, 2] : [];

function showSummary() {
  const tile = (name, value, note) => el("div.card", el("dt", name), el("dd", value), el("small", note));
  const average = scoreOf => fixed(mean(items.map(scoreOf).filter(Number.isFinite)));
  const parts = [
    ...partScores.map(i => `${SCORES[i]} ${average(item => item.scores[i])}`),
    ...scoreNames.map(name => `${name} ${average(item => item.named?.[name])}`),
  ];
  const passes = items.length > 0 && `${count(Math.round(mean(items.map(item => item.nfe))))} NFE on average`;
  const tiles = [
    tile("Items", count(items.length), passes),
    tile("Mean total", average(item => item.scores[TOTAL]), parts.join(" · ")),
  ];

  const repaired = items.filter(item => item.repaired);
  if (repaired.length) {
    const won = repaired.filter(item => item.winning?.parent).length;
    const gain = mean(repaired.map(item => item.gain).filter(Number.isFinite));
    const share = `${Math.round(100 * won / repaired.length)}%`;
    tiles.push(tile("A repair won", share, `${count(won)} of ${count(repaired.length)} with repairs`));
    tiles.push(tile("Mean gain", signed(gain), "total over the best first draft"));
  }
  const troubled = items.filter(item => item.fallbacks.length).length;
  const fallbacks = items.flatMap(item => item.fallbacks).length;
  tiles.push(tile("Fallbacks", count(fallbacks), `in ${count(troubled)} of ${count(items.length)} items`));
  $("#summary").append(...tiles);
}

function showFailures() {
  $("#failures").hidden = !run.failures.length;
  $("#failures > summary").textContent = `${counted(run.failures.length, "item")} failed`;
  for (const {prompt, id, seed, reason, unasked} of run.failures) {
    const facts = [id && `id ${id}`, seed && `seed ${seed}`, unasked && UNASKED].filter(Boolean);
    const row = el("section", text("h3", prompt), el("p.text.muted", facts.join(" · ")), el("p.text.failure", reason));
    $("#failures > div").append(row);
  }
}

function showUnasked() {
  const unasked = items.filter(item => item.unasked).length;
  $("#unasked").hidden = !unasked;
  $("#unasked").textContent = `The figures above include ${counted(unasked, "result")} ${UNASKED}: ` +
    "the last command's prompts did not have them.";
}

function showLegend() {
  const methods = [...new Set(items.map(item => item.method))];
  const hasPreviews = items.some(item => item.candidates.some(candidate => candidate.isPreview));
  const more = [
    hasPreviews && ["tiny decoder", "Scored on a rough decode, so compare it only with others that have this mark"],
    ["fallback", "Something that did not go as configured"],
  ];
  $("#legend").append(legend(methods, more.filter(Boolean)));
}

function showSetup() {
  const section = (title, pairs) => el("section", el("h3", title), el("dl", pairs.map(pair => entry(...pair))));
  const titleOf = i => run.environments.length > 1 ? `Environment ${i + 1}` : "Environment";
  const environments = run.environments.map((pairs, i) => section(titleOf(i), pairs));
  $("#setup").append(section("Settings", run.settings), ...environments);
}

function orders() {
  const collator = new Intl.Collator(undefined, {numeric: true});
  const byPart = partScores.map(i => [`Highest ${SCORES[i]}`, falling(item => item.scores[i])]);
  const byName = scoreNames.map(name => [`Highest ${name}`, falling(item => item.named?.[name] ?? -Number.MAX_VALUE)]);
  return {
    "In order of finishing": () => 0,
    "Highest total": falling(item => item.scores[TOTAL]),
    "Lowest total": falling(item => -item.scores[TOTAL]),
    ...Object.fromEntries([...byPart, ...byName]),
    "Largest gain": falling(item => item.gain ?? 0),
    "Slowest": falling(item => item.seconds),
    "By id, then prompt": (a, b) => collator.compare(a.id ?? "", b.id ?? "") || collator.compare(a.prompt, b.prompt),
  };
}

$("h1").textContent = run.name;
document.title = `${run.name} · GEARS run`;
showSummary();
showFailures();
showUnasked();
showLegend();
showSetup();
showListing(items, {
  cardOf: item => itemCard(item, {
    urlOf: path => `./${encodedPath(path)}`,
    notes: [run.environments.length > 1 && `environment ${item.environment + 1}`, item.unasked && UNASKED],
    startsOpen: items.length <= PAGE_SIZE,
  }),
  orders: orders(),
  wordsOfItem: item => [
    ...new Set([item.prompt, ...item.candidates.map(candidate => candidate.prompt)]),
    item.id,
    item.seed,
    item.negative_prompt,
    item.image?.name,
    item.unasked ? UNASKED : "",
    ...item.fallbacks.flatMap(fallback => [fallback.stage, fallback.reason]),
  ],
  hasFallbacks: item => item.fallbacks.length > 0,
  countNote: run.failures.length ? `, and ${count(run.failures.length)} failed` : "",
  noItems: "No item has finished yet.",
});
