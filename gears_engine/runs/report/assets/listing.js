// A list of items that can be searched, ordered, filtered and paged.

const PAGE_SIZE = 20;
const CARDS_KEPT = 2 * PAGE_SIZE;
const falling = key => (a, b) => key(b) - key(a);

/** `orders` has comparisons by their names. `wordsOfItem` gives the texts in which the search box looks. */
function showListing(items, {cardOf, orders, wordsOfItem, hasFallbacks, countNote = "", noItems}) {
  const searchable = new Map();
  const ordered = new Map();
  const cards = new Map();  // The one that was shown longest ago comes first.
  let page = 1;

  function holds(item, words) {
    if (!searchable.has(item)) searchable.set(item, wordsOfItem(item).join("\n").toLowerCase());
    return words.every(word => searchable.get(item).includes(word));
  }

  function matchingItems() {
    const order = $("#sort").value;
    if (!ordered.has(order)) ordered.set(order, [...items].sort(orders[order]));
    const words = $("#search").value.toLowerCase().match(/\S+/g);
    const onlyFallbacks = $("#fallbacks").checked;
    return ordered.get(order).filter(item => (!onlyFallbacks || hasFallbacks(item)) && (!words || holds(item, words)));
  }

  /** Cards are reused, and those that stay are not touched, so a keystroke costs little and videos play on. */
  function showCards(shown) {
    const wanted = shown.map(item => {
      const card = cards.get(item) ?? cardOf(item);
      cards.delete(item);
      cards.set(item, card);
      return card;
    });
    const list = $("main");
    for (const card of [...list.children]) if (!wanted.includes(card)) card.remove();
    wanted.forEach((card, i) => list.children[i] === card || list.insertBefore(card, list.children[i] ?? null));
    for (const [item, card] of cards) {
      if (cards.size <= CARDS_KEPT) break;
      releaseVideos(card);
      cards.delete(item);
    }
  }

  function turnTo(wanted) {
    const matches = matchingItems();
    const pages = Math.max(1, Math.ceil(matches.length / PAGE_SIZE));
    page = Math.min(Math.max(Math.trunc(wanted) || 1, 1), pages);
    showCards(matches.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE));
    Object.assign($("#page"), {value: page, max: pages});
    $("#pages").textContent = `of ${count(pages)}`;
    $("#count").textContent = `${count(matches.length)} of ${count(items.length)} items${countNote}`;
    $("#previous").disabled = page === 1;
    $("#next").disabled = page === pages;
    $("#empty").hidden = matches.length > 0;
    $("#empty").textContent = items.length ? "No item matches." : noItems;
  }

  function choose(wantedPage) {
    turnTo(wantedPage);
    scrollTo(0, Math.min(scrollY, $("header").offsetTop + $("header").offsetHeight));
    const choices = {search: $("#search").value, sort: $("#sort").value, fallbacks: $("#fallbacks").checked, page};
    try {
      history.replaceState(choices, "");
    } catch {
      // Safari refuses very frequent changes. The controls and the list then come back as they were a moment ago.
    }
  }

  /** A browser would put the controls back only after the list was drawn, so they leave that to this function. */
  function restore(choices) {
    $("#search").value = choices.search ?? "";
    $("#sort").value = Object.hasOwn(orders, choices.sort) ? choices.sort : Object.keys(orders)[0];
    $("#fallbacks").checked = Boolean(choices.fallbacks);
    turnTo(choices.page);
  }

  $("#sort").append(...Object.keys(orders).map(name => new Option(name)));
  $("#search").oninput = $("#sort").onchange = $("#fallbacks").onchange = () => choose(1);
  $("#page").onchange = () => choose($("#page").valueAsNumber);
  $("#previous").onclick = () => choose(page - 1);
  $("#next").onclick = () => choose(page + 1);
  addEventListener("pageshow", event => event.persisted && restore(history.state ?? {}));
  restore(history.state ?? {});
}
