// A video is fetched when it first scrolls into view, and plays only while it is there.

const prefersStills = matchMedia("(prefers-reduced-motion: reduce)");
const onVisibility = new WeakMap();
const watcher = new IntersectionObserver(changes => {
  for (const {target, isIntersecting} of changes) onVisibility.get(target)(isIntersecting);
});

function watch(node, listener) {
  onVisibility.set(node, listener);
  watcher.observe(node);
}

/** A video that is only detached keeps its decoder until it is collected, and browsers allow a limited number. */
function releaseVideos(root) {
  for (const node of root.querySelectorAll("video, .in-step")) watcher.unobserve(node);
  for (const node of root.querySelectorAll("video")) {
    node.removeAttribute("src");
    node.load();
  }
}

function player(source) {
  const node = Object.assign(el("video"), {preload: "none", muted: true, playsInline: true, src: source});
  node.addEventListener("loadedmetadata", () => node.classList.toggle("tiny", node.videoHeight <= 128));
  node.onerror = () => node.replaceWith(el("p.muted.missing", "The video is missing or cannot be played."));
  return node;
}

/** The browser refuses if the video is paused or released before it starts, which is no fault. */
const start = node => node.play().catch(() => {});

function video(source) {
  const node = Object.assign(player(source), {loop: true, tabIndex: 0});
  node.onpointerenter = node.onfocus = () => { node.controls = true; };
  node.onpointerleave = event => { node.controls = event.pointerType !== "mouse"; };
  watch(node, isVisible => {
    if (isVisible) node.preload = "auto";
    if (isVisible && !prefersStills.matches) start(node);
    else node.pause();
  });
  return node;
}

const SEEK_BEYOND_SECONDS = 0.25;
const CATCH_UP_PER_SECOND = 2;

/** Videos side by side, on one clock and with one set of controls. Each side has a `source` and a `caption`. */
function inStep(sides) {
  const players = sides.map(side => player(side.source));
  const figures = sides.map((side, i) => el("figure", el("figcaption", side.caption), players[i]));
  const slider = Object.assign(el("input"), {type: "range", min: 0, max: 1, step: "any", value: 0});
  slider.ariaLabel = "Position";
  const toggle = button("", () => setWanted(!isWanted));
  const node = el("section.in-step", el("div.players", figures), el("div.transport", toggle, slider));

  let isWanted = false;
  let isVisible = false;
  let frame = null;
  const working = () => players.filter(each => !each.error);
  const longest = () => working().reduce((best, each) => each.duration > best.duration ? each : best);

  function seek(seconds) {
    for (const each of working()) each.currentTime = seconds;
  }

  function follow(leader, follower) {
    if (leader.currentTime >= follower.duration) return;
    const lead = follower.currentTime - leader.currentTime;
    if (Math.abs(lead) > SEEK_BEYOND_SECONDS) follower.currentTime = leader.currentTime;
    else follower.playbackRate = 1 - CATCH_UP_PER_SECOND * lead;
  }

  function advance() {
    const all = working();
    const isWaiting = each => each.seeking || each.readyState < HTMLMediaElement.HAVE_CURRENT_DATA;
    // None may run ahead while another still loads or seeks.
    if (!all.length || all.some(isWaiting)) return all.forEach(each => each.pause());
    const leader = longest();
    if (leader.ended) return seek(0);
    slider.value = leader.currentTime / leader.duration;
    for (const each of all) {
      if (each !== leader) follow(leader, each);
      if (each.paused && !each.ended) start(each);
    }
  }

  function tick() {
    const shouldPlay = isWanted && isVisible && node.isConnected;
    cancelAnimationFrame(frame);
    if (!shouldPlay) return players.forEach(each => each.pause());
    advance();
    frame = requestAnimationFrame(tick);
  }

  function setWanted(wanted) {
    isWanted = wanted;
    toggle.textContent = wanted ? "Pause" : "Play";
    tick();
    if (!wanted && isVisible && working().length) seek(longest().currentTime);
  }

  slider.oninput = () => {
    const share = slider.valueAsNumber;
    setWanted(false);
    const duration = working().length ? longest().duration : NaN;
    if (Number.isFinite(duration)) seek(share * duration);
  };
  watch(node, nowVisible => {
    isVisible = nowVisible;
    if (isVisible) players.forEach(each => { each.preload = "auto"; });
    tick();
  });
  setWanted(!prefersStills.matches);
  return node;
}

function firstFrame(image, urlOf) {
  const picture = Object.assign(el("img"), {loading: "lazy", alt: "The first frame", src: urlOf(image.preview)});
  return el("figure", picture, text("figcaption.muted", ["First frame", image.name].filter(Boolean).join(": ")));
}
