// An item's candidates: a tree if they are few, and folded round by round if they are many.

const MOST_IN_A_TREE = 30;
const MOST_IN_A_FOLD = 50;
const DEEPEST_INDENT = 4;

const totalOf = candidate => candidate.scores?.[TOTAL] ?? null;
const namedEntries = named => Object.entries(named ?? {}).map(([name, score]) => [name, fixed(score)]);

/** Scores from the tiny decoder are only ever set against others from it. */
function gainOver(rivals, candidate) {
  const usesPreviews = [candidate, ...rivals].some(each => each.isPreview);
  const measure = usesPreviews ? each => each.previewTotal ?? null : totalOf;
  const theirs = rivals.map(measure).filter(total => total !== null);
  return theirs.length && measure(candidate) !== null ? measure(candidate) - highest(theirs) : null;
}

function promptChange(item, candidate) {
  const before = candidate.parent?.prompt ?? item.startingPrompt;
  if (candidate.prompt !== before) return rewritten(before, candidate.prompt);
  if (candidate.parent) return el("small", "as its parent");
  return el("small", item.expanded_prompt ? "expanded" : "original");
}

/** `view` has `urlOf(path)`, and `compare(candidate)`, which shows it beside its parent. */
function candidateTable(item, candidates, depthOf, view) {
  const terms = termsOf(item.method);
  const hasVideos = candidates.some(candidate => candidate.video);
  const hasParents = item.candidates.some(candidate => candidate.parent);

  function nameCell(candidate) {
    const depth = depthOf(candidate);
    const node = el("td", depth > 0 && "↳ ", candidate.id);
    node.style.paddingLeft = `${10 + 14 * Math.min(depth, DEEPEST_INDENT)}px`;
    if (candidate.parent) node.title = `Made from ${candidate.parent.id}`;
    if (candidate.level !== null) node.title += `, at noise level ${fixed(candidate.level)}`;
    return node;
  }

  function routeCell(candidate) {
    const hasWord = Object.hasOwn(terms.routes, candidate.route);
    return el("td",
      hasWord && el(`span.badge.${candidate.route}`, terms.routes[candidate.route][0]),
      candidate === item.winning && el("span.badge.winner", "winner"),
      candidate.isPreview && el("span.badge", "tiny decoder"),
      canCompare(candidate) && button("Compare", () => view.compare(candidate)));
  }

  function row(candidate) {
    const named = namedEntries(candidate.named).map(pair => pair.join(" ")).join(" · ");
    return el(candidate === item.winning ? "tr.won" : "tr",
      nameCell(candidate),
      hasVideos && el("td", candidate.video && video(view.urlOf(candidate.video))),
      terms.round && cell(terms.round, String(candidate.round)),
      routeCell(candidate),
      item.shownScores.map(i => cell(SCORES[i], fixed(candidate.scores?.[i]))),
      hasParents && cell("vs parent", candidate.parent && signed(gainOver([candidate.parent], candidate))),
      el("td", named && el("p.text.muted.named", named), promptChange(item, candidate)));
  }

  const head = el("tr",
    el("th", "Candidate"),
    hasVideos && el("th", "Video"),
    terms.round && el("th.number", terms.round),
    el("th", "Outcome"),
    item.shownScores.map(i => el("th.number", SCORES[i])),
    hasParents && el("th.number", "vs parent"),
    el("th", "Prompt"));
  return el("table.candidates", el("thead", head), el("tbody", candidates.map(row)));
}

const canCompare = candidate => Boolean(candidate?.video && candidate.parent?.video);

function candidateTree(item, view) {
  const depths = new Map();
  function visit(parent, depth) {
    for (const child of item.candidates.filter(candidate => candidate.parent === parent)) {
      depths.set(child, depth);
      visit(child, depth + 1);
    }
  }
  visit(undefined, 0);
  return candidateTable(item, [...depths.keys()], candidate => depths.get(candidate), view);
}

function candidateFolds(item, view) {
  const groups = [];
  for (const candidate of item.candidates) {
    const group = groups.at(-1);
    const fits = group?.[0].round === candidate.round && group.length < MOST_IN_A_FOLD;
    if (fits) group.push(candidate);
    else groups.push([candidate]);
  }
  const roundWord = termsOf(item.method).round;
  return groups.map(group => {
    const title = roundWord ? `${roundWord} ${group[0].round}` : `${group[0].id} to ${group.at(-1).id}`;
    const summary = `${title}: ${counted(group.length, "candidate")}`;
    const winnerMark = group.includes(item.winning) ? ", with the winner" : "";
    return folded(summary + winnerMark, () => candidateTable(item, group, () => 0, view));
  });
}

function candidateList(item, view, startsOpen) {
  const summary = `Candidates (${count(item.candidates.length)})`;
  if (item.candidates.length > MOST_IN_A_TREE) return folded(summary, () => candidateFolds(item, view));
  return folded(summary, () => candidateTree(item, view), startsOpen);
}
