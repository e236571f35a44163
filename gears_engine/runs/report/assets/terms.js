// The words of each method, and the legend that explains them.

const SCORES = ["VQ", "MQ", "TA", "Total"];
const TOTAL = 3;

const INVALID = ["invalid", "It has no usable scores"];
const PLAIN_TERMS = {
  first: "candidate",
  later: "candidate",
  round: "Round",
  routes: {
    elite: ["elite", "Kept as it is"],
    recycled: ["recycled", "Chosen to be repaired"],
    discarded: ["discarded", "Dropped from the search"],
    final: ["final", "Still in the search at its end"],
    invalid: INVALID,
  },
};
const SAMPLE_TERMS = {first: "sample", later: "sample", routes: {invalid: INVALID}};
const EVOLUTION_TERMS = {...SAMPLE_TERMS, later: "offspring", round: "Generation"};

/** `first` names a candidate without a parent, and `later` one with. Each route has its word and its meaning. */
const METHOD_TERMS = new Map(Object.entries({
  "gears": {
    first: "draft",
    later: "repair",
    round: "Round",
    repairs: true,
    routes: {
      ...PLAIN_TERMS.routes,
      elite: ["elite", "It matches the prompt well enough, and goes on untouched"],
      recycled: ["recycled", "It matches the prompt but is weak, so it is diagnosed and repaired"],
      discarded: ["discarded", "It matches the prompt too poorly to be worth a repair"],
      final: ["final", "A repair of the last round"],
    },
  },
  "base": SAMPLE_TERMS,
  "best-of-n": SAMPLE_TERMS,
  "imagery": EVOLUTION_TERMS,
  "evosearch": EVOLUTION_TERMS,
  "dlbs": {
    first: "beam",
    later: "beam",
    round: "Step",
    routes: {
      elite: ["kept", "Its look-ahead was among the best of its step, so the beam goes on"],
      discarded: ["pruned", "The beam ends at this step"],
      final: ["finished", "A beam that took the last step"],
      invalid: INVALID,
    },
  },
}));

const termsOf = method => METHOD_TERMS.get(method) ?? PLAIN_TERMS;

const SCORE_MEANINGS = [
  ["VQ", "Visual quality, as the reward judges it. Higher is better, for every score"],
  ["MQ", "Motion quality"],
  ["TA", "Text alignment: how well the video matches the prompt"],
  ["Total", "The weighted sum by which the winner is chosen, or a reward's one number"],
  ["NFE", "Passes of the video model, which are most of the cost"],
];

/** Explains the scores, the routes of `methods`, and `more` pairs of a word and its meaning. */
function legend(methods, more = []) {
  const routes = new Map(methods.flatMap(method => Object.values(termsOf(method).routes)));
  const list = pairs => el("dl", pairs.map(pair => entry(...pair)));
  return el("section.legend", list(SCORE_MEANINGS), list([...routes, ...more]));
}
