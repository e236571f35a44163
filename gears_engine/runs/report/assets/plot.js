// Points with their intervals, drawn as SVG.

const PLOT = {width: 520, height: 300, left: 58, right: 20, top: 16, bottom: 46};
const TICKS_WANTED = 5;
const SERIES_COLOURS = ["#3b76e0", "#e07b1a", "#1f9e5f", "#d1435b", "#8c62d6", "#1aa3b5", "#a88a00", "#c457ad"];
const seriesColour = i => SERIES_COLOURS[i % SERIES_COLOURS.length];

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

/** Round ticks around `values`, and the function that places a value between two pixels. */
function axisFor(values, firstPixel, lastPixel) {
  const low = Math.min(...values);
  const high = Math.max(...values);
  const roughStep = (high - low || Math.abs(high) || 1) / TICKS_WANTED;
  const magnitude = 10 ** Math.floor(Math.log10(roughStep));
  const step = magnitude * [1, 2, 5, 10].find(multiple => multiple * magnitude >= roughStep * 0.999);
  const first = Math.floor(low / step);
  const last = Math.floor(high / step) + 1;
  const ticks = Array.from({length: last - first + 1}, (_, i) => Number(((first + i) * step).toPrecision(12)));
  const place = value => firstPixel + (lastPixel - firstPixel) * (value / step - first) / (last - first);
  return {ticks, place};
}

/** Each point has a `name`, a `colour`, `x`, `y`, and the `bounds` of y or null. Both axes of cost start at 0. */
function intervalPlot(points, {xTitle, yTitle, marksZero = false}) {
  const {width, height, left, right, top, bottom} = PLOT;
  const heights = points.flatMap(point => [point.y, ...point.bounds ?? []]);
  const x = axisFor([0, ...points.map(point => point.x)], left, width - right);
  const y = axisFor(marksZero ? [0, ...heights] : heights, height - bottom, top);
  const label = (content, attributes) => svg("text", {"text-anchor": "middle", ...attributes}, content);

  const grid = y.ticks.flatMap(tick => {
    const level = y.place(tick);
    const kind = marksZero && tick === 0 ? "zero" : "grid";
    return [
      svg("line", {class: kind, x1: left, x2: width - right, y1: level, y2: level}),
      label(String(tick), {x: left - 6, y: level + 4, "text-anchor": "end"}),
    ];
  });
  const marks = points.map(point => {
    const across = x.place(point.x);
    const [low, high] = (point.bounds ?? [point.y, point.y]).map(y.place);
    return svg("g", {class: "point", stroke: point.colour, fill: point.colour},
      svg("title", {}, point.name),
      svg("path", {d: `M${across} ${low}V${high}M${across - 4} ${low}h8M${across - 4} ${high}h8`}),
      svg("circle", {cx: across, cy: y.place(point.y), r: 4}));
  });
  return svg("svg", {viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${yTitle} against ${xTitle}`},
    grid,
    x.ticks.map(tick => label(String(tick), {x: x.place(tick), y: height - bottom + 18})),
    label(xTitle, {x: (left + width - right) / 2, y: height - 8}),
    label(yTitle, {transform: `translate(12 ${(top + height - bottom) / 2}) rotate(-90)`}),
    marks);
}
