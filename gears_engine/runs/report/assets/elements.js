// Builds elements and formats numbers. Strings become text nodes, so nothing on a page is ever parsed as HTML.

const $ = selector => document.querySelector(selector);

/** `name` is a tag with its classes, such as "p.muted". Children that are false, null or empty are left out. */
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  node.append(...children.flat().filter(Boolean));
  return node;
}

/** An element for a user's text, which may be long or run from right to left. */
const text = (tag, ...children) => Object.assign(el(`${tag}.text`, ...children), {dir: "auto"});
const entry = (name, value) => el("div", el("dt", name), el("dd", value));
const button = (label, onclick) => Object.assign(el("button", label), {type: "button", onclick});

/** A table's cell, with the heading that a narrow window shows inside it. */
function cell(label, value) {
  const node = el("td.number", value);
  node.dataset.label = label;
  return node;
}

/** Its content is built when it is first opened, which keeps a page of large searches quick. */
function folded(summary, build, isOpen = false) {
  const node = el("details", el("summary", summary));
  const fill = () => {
    if (node.open && node.children.length === 1) node.append(...[build()].flat());
  };
  node.ontoggle = fill;
  node.open = isOpen;
  fill();
  return node;
}

const wholeNumbers = new Intl.NumberFormat("en");
const count = number => wholeNumbers.format(number);
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const signed = number => (number > 0 ? "+" : "") + fixed(number);
const mean = numbers => numbers.reduce((sum, number) => sum + number, 0) / numbers.length;
const highest = numbers => numbers.reduce((best, number) => Math.max(best, number), -Infinity);

/** Two decimals, or two digits where those would show nothing of a small number. */
function fixed(number) {
  if (!Number.isFinite(number)) return "–";
  const isSmall = number !== 0 && Math.abs(number) < 0.01;
  return isSmall ? number.toPrecision(2) : number.toFixed(2);
}

/** The values that Python wrote into the page. */
const dataBlocks = kind => Array.from(document.querySelectorAll(`script.${kind}`), block => JSON.parse(block.text));
const encodedPath = path => path.split("/").map(encodeURIComponent).join("/");
