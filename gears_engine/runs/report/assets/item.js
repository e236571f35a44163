// One item: its winner, its scores, and how the search came to it.

/** From what Python's `item_view` wrote. An item that is still running has no winner, video or scores. */
function preparedItem(written) {
  const candidates = written.candidates.map(([id, parentId, round, route, scores, prompt, video, level, more]) =>
    ({id, parentId, round, route, scores, video, level, prompt: prompt ?? written.prompt, ...more}));
  const byId = new Map(candidates.map(candidate => [candidate.id, candidate]));
  for (const candidate of candidates) candidate.parent = byId.get(candidate.parentId);

  const winning = byId.get(written.winner);
  const drafts = candidates.filter(candidate => !candidate.parent);
  const repaired = Boolean(termsOf(written.method).repairs) && drafts.length < candidates.length;
  const hasOneNumber = candidates.every(({scores}) => !scores || scores.every(score => score === scores[TOTAL]));
  return {
    ...written,
    candidates,
    winning,
    repaired,
    gain: repaired && winning ? gainOver(drafts, winning) : null,
    shownScores: hasOneNumber ? [TOTAL] : [...SCORES.keys()],
    startingPrompt: written.expanded_prompt ?? written.prompt,
  };
}

function scoreFigures(item) {
  const terms = termsOf(item.method);
  return el("dl.figures",
    item.shownScores.map(i => entry(SCORES[i], fixed(item.scores[i]))),
    namedEntries(item.named).map(pair => entry(...pair)),
    item.gain !== null && entry("Gain", signed(item.gain)),
    entry(`Winning ${item.winning?.parent ? terms.later : terms.first}`, item.winner));
}

function besideItsParent(item, candidate, urlOf) {
  const terms = termsOf(item.method);
  const side = each => {
    const kind = each.parent ? terms.later : terms.first;
    const scores = item.shownScores.map(i => `${SCORES[i]} ${fixed(each.scores?.[i])}`).join(" · ");
    const decoder = each.isPreview ? " (tiny decoder)" : "";
    return {source: urlOf(each.video), caption: [el("strong", `${kind} ${each.id} `), el("small", scores + decoder)]};
  };
  return [inStep([side(candidate.parent), side(candidate)]), promptChange(item, candidate)];
}

/** `urlOf` turns a path of the run's folder into an address. `notes` go among the item's facts. */
function itemCard(item, {urlOf, notes = [], startsOpen = true}) {
  const stage = el("section.stage");
  function show(candidate) {
    releaseVideos(stage);
    stage.replaceChildren(...besideItsParent(item, candidate, urlOf));
    stage.hidden = false;
  }
  function compare(candidate) {
    show(candidate);
    stage.scrollIntoView({block: "center"});
  }
  stage.hidden = true;
  const firstPair = item.repaired && [item.winning, ...item.candidates].find(canCompare);
  if (firstPair) show(firstPair);

  const facts = [
    item.id && `id ${item.id}`,
    `seed ${item.seed}`,
    item.method,
    item.nfe !== undefined && `${count(item.nfe)} NFE`,
    item.seconds !== undefined && `${item.seconds.toFixed(1)} s`,
    item.cut_short && "cut short by its time limit",
    ...notes,
  ];
  const link = item.video && [" · ", Object.assign(el("a", "MP4"), {href: urlOf(item.video)})];
  const rewrite = (title, before, after) => before !== after && el("div", el("small", title), rewritten(before, after));
  const fallback = ({stage, candidate, reason}) =>
    el("p.text.fallback", `Fallback in ${stage}${candidate ? ` of ${candidate}` : ""}: ${reason}`);

  const about = el("div",
    text("h2", item.prompt),
    el("p.text.muted", facts.filter(Boolean).join(" · "), link),
    item.negative_prompt && el("p.text.muted", `Negative prompt: ${item.negative_prompt}`),
    item.scores && scoreFigures(item),
    item.image && firstFrame(item.image, urlOf),
    rewrite("The expanded prompt", item.prompt, item.startingPrompt),
    rewrite("The winner's rewritten prompt", item.startingPrompt, item.winning?.prompt ?? item.startingPrompt),
    item.fallbacks.map(fallback));
  const winnersVideo = item.video ? video(urlOf(item.video)) : el("div");
  return el("article.card", winnersVideo, about, stage, candidateList(item, {urlOf, compare}, startsOpen));
}
