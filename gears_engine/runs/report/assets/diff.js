// What a rewrite took out of a prompt and put into it, word by word, also in scripts that have no spaces.

const wordFinder = new Intl.Segmenter(undefined, {granularity: "word"});
const wordsOf = string => Array.from(wordFinder.segment(string), each => each.segment);
const MOST_COMPARISONS = 4e6;

/** The edit as runs of {same} or {removed, added}. */
function wordDiff(before, after) {
  const old = wordsOf(before);
  const now = wordsOf(after);
  const shorter = Math.min(old.length, now.length);
  let head = 0;
  while (head < shorter && old[head] === now[head]) head++;
  let tail = 0;
  while (head + tail < shorter && old.at(-1 - tail) === now.at(-1 - tail)) tail++;

  const middle = editsBetween(old.slice(head, old.length - tail), now.slice(head, now.length - tail));
  return mergedEdits([{same: old.slice(0, head).join("")}, ...middle, {same: old.slice(old.length - tail).join("")}]);
}

/** By their longest common subsequence. Texts that are too long for that count as replaced whole. */
function editsBetween(old, now) {
  if (old.length * now.length > MOST_COMPARISONS) return [{removed: old.join(""), added: now.join("")}];
  // shared[i][j] is how much old[i:] and now[j:] have in common. A word counts for more than a space.
  const shared = Array.from({length: old.length + 1}, () => new Uint32Array(now.length + 1));
  for (let i = old.length - 1; i >= 0; i--) {
    const worth = old[i].trim() ? 8 : 1;
    for (let j = now.length - 1; j >= 0; j--) {
      shared[i][j] = old[i] === now[j] ? shared[i + 1][j + 1] + worth : Math.max(shared[i + 1][j], shared[i][j + 1]);
    }
  }
  const edits = [];
  let i = 0;
  let j = 0;
  while (i < old.length && j < now.length) {
    if (old[i] === now[j]) {
      edits.push({same: old[i]});
      i++;
      j++;
    } else if (shared[i + 1][j] >= shared[i][j + 1]) {
      edits.push({removed: old[i++], added: ""});
    } else {
      edits.push({removed: "", added: now[j++]});
    }
  }
  return [...edits, {removed: old.slice(i).join(""), added: now.slice(j).join("")}];
}

/** Changes that only a space keeps apart read better as one. */
function mergedEdits(edits) {
  const isChange = edit => edit !== undefined && edit.same === undefined;
  const real = edits.filter(edit => edit.same || edit.removed || edit.added);
  const runs = [];
  real.forEach((edit, i) => {
    const isGap = edit.same?.trim() === "" && isChange(real[i - 1]) && isChange(real[i + 1]);
    const next = isGap ? {removed: edit.same, added: edit.same} : {...edit};
    const last = runs.at(-1);
    if (last && isChange(last) === isChange(next)) for (const key in next) last[key] += next[key];
    else runs.push(next);
  });
  return runs;
}

function rewritten(before, after) {
  const shown = ({same, removed, added}) => [same, removed && el("del", removed), added && el("ins", added)];
  return text("p", wordDiff(before, after).flatMap(shown));
}
