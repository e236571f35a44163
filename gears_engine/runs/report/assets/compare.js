// The page of a comparison. The first run is the reference.

const [comparison] = dataBlocks("comparison");
const items = dataBlocks("item");
const runs = comparison.runs;
const scoreNames = Object.keys(runs[0].scores);
const titleOf = name => SCORES.find(title => title.toLowerCase() === name) ?? name;

const COSTS = [
  {title: "NFE", of: run => run.cost.nfe},
  {title: "TFLOPs", of: run => run.cost.flops === null ? null : run.cost.flops / 1e12},
  {title: "Device seconds", of: run => run.cost.device_seconds},
  {title: "Seconds", of: run => run.cost.seconds},
  {title: "Decodes", of: run => run.cost.decodes},
  {title: "MLLM calls", of: run => run.cost.mllm_calls},
].filter(cost => runs.every(run => cost.of(run) !== null));

function runName(run) {
  const dot = el("span.dot");
  dot.style.background = seriesColour(runs.indexOf(run));
  return el("strong", dot, run.name);
}

function showPlots() {
  const choice = (label, titles) => {
    const options = titles.map((title, i) => new Option(title, i));
    return Object.assign(el("select", options), {ariaLabel: label, autocomplete: "off", onchange: draw});
  };
  const scoreChoice = choice("Score", scoreNames.map(titleOf));
  const costChoice = choice("Cost", COSTS.map(cost => cost.title));
  const panels = el("div.panels");

  function draw() {
    const name = scoreNames[scoreChoice.value];
    const cost = COSTS[costChoice.value];
    const xTitle = `${cost.title} for each item`;
    const pointsOf = (figuresOf, centre) => runs
      .map((run, i) => {
        const figures = figuresOf(run);
        return {name: run.name, colour: seriesColour(i), x: cost.of(run), y: figures[centre], bounds: figures.interval_95};
      })
      .filter(point => point.y !== null);
    const means = pointsOf(run => run.scores[name], "mean");
    const differences = pointsOf(run => run.differences?.[name] ?? {difference: 0}, "difference");
    panels.replaceChildren(el("p.muted", "No item has this score."));
    if (!means.length) return;
    panels.replaceChildren(
      intervalPlot(means, {xTitle, yTitle: `Mean ${titleOf(name)}`}),
      intervalPlot(differences, {xTitle, yTitle: "Difference from the reference", marksZero: true}));
  }

  $("#plots").append(el("div.figures", scoreChoice, costChoice, runs.map(runName)), panels);
  draw();
}

function table(titles, rows) {
  const head = el("tr", el("th", "Run"), titles.map(title => el("th.number", title)));
  const row = ([run, ...values]) => el("tr", el("td", run), values.map((value, i) => cell(titles[i], value)));
  return el("table.figures-table", el("thead", head), el("tbody", rows.map(row)));
}

function showScores() {
  const range = (bounds, shown) => bounds ? `${shown(bounds[0])} to ${shown(bounds[1])}` : "–";
  const rows = scoreNames.flatMap(name => runs.map(run => {
    const {mean, interval_95} = run.scores[name];
    const against = run.differences?.[name];
    return [
      runName(run),
      titleOf(name),
      fixed(mean),
      range(interval_95, fixed),
      against && signed(against.difference),
      against && range(against.interval_95, signed),
      against && `${against.wins} / ${against.ties} / ${against.losses}`,
    ];
  }));
  $("#scores").append(table(["Score", "Mean", "95% interval", "Difference", "Its 95% interval", "Won / tied / lost"], rows));
}

function showCosts() {
  const amount = new Intl.NumberFormat("en", {maximumSignificantDigits: 4});
  const rows = runs.map(run => [runName(run), ...COSTS.map(cost => amount.format(cost.of(run)))]);
  const setting = ([name, value]) => `${name} ${typeof value === "string" ? value : JSON.stringify(value)}`;
  const settings = runs.map(run => {
    const shown = Object.entries(run.settings).filter(([, value]) => value !== null).map(setting);
    return shown.length > 0 && el("p.text.muted", `${run.name}: ${shown.join(" · ")}`);
  });
  $("#costs").append(el("h3", "Cost of an item"), table(COSTS.map(cost => cost.title), rows));
  if (settings.some(Boolean)) $("#costs").append(el("div", el("h3", "Settings that differ"), settings));
}

const gainOf = (item, i) => item.sides[i].scores[TOTAL] - item.sides[0].scores[TOTAL];

function comparisonCard(item) {
  const sides = item.sides.map((side, i) => {
    const named = Object.entries(side.named ?? {}).filter(([name]) => scoreNames.includes(name));
    const facts = [
      `Total ${fixed(side.scores[TOTAL])}${i ? ` (${signed(gainOf(item, i))})` : ""}`,
      ...named.map(([name, score]) => `${name} ${fixed(score)}`),
      `${count(side.nfe)} NFE`,
      side.fallbacks > 0 && counted(side.fallbacks, "fallback"),
    ];
    const caption = [runName(runs[i]), el("p.muted", facts.filter(Boolean).join(" · "))];
    return {source: comparison.addresses[i] + encodedPath(side.video), caption};
  });
  const facts = [item.id && `id ${item.id}`, `seed ${item.seed}`].filter(Boolean).join(" · ");
  const image = item.image && firstFrame(item.image, path => comparison.addresses[0] + encodedPath(path));
  return el("article.card", el("section", text("h2", item.prompt), el("p.text.muted", facts), image), inStep(sides));
}

const byGain = runs.slice(1).flatMap((run, before) => [
  [`Where ${run.name} gains most`, falling(item => gainOf(item, before + 1))],
  [`Where ${run.name} loses most`, falling(item => -gainOf(item, before + 1))],
]);

$("h1").textContent = runs.map(run => run.name).join(" · ");
$("#basis").textContent = `${counted(comparison.items, "item")} of ${counted(comparison.prompts, "prompt")}, ` +
  `paired by prompt and seed. The reference is ${comparison.reference}.`;
$("#notes").append(...comparison.notes.map(note => el("p.text.fallback", note)));
$("#legend").append(legend([], [
  ["Mean", "Each prompt's seeds are averaged first, because they are not independent"],
  ["Difference", "From the reference, on the same items. It may be chance if its interval includes 0"],
  ["Seconds", "From a search's start to its end, while others shared the device"],
  ["Device seconds", "The search's own share of the time"],
]));
showPlots();
showScores();
showCosts();
showListing(items, {
  cardOf: comparisonCard,
  orders: {"In order of finishing": () => 0, ...Object.fromEntries(byGain)},
  wordsOfItem: item => [item.prompt, item.id, item.seed],
  hasFallbacks: item => item.sides.some(side => side.fallbacks > 0),
  noItems: "",
});
