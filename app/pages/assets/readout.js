// Pointing at a chart, touching it, or pressing the arrow keys on it gives its values at that round.
const MOST_READINGS = 8;
const readout = document.getElementById("readout");
const cursor = document.getElementById("cursor");
let chosen = null; // A chart's id and one of its points. A live page may have drawn the chart again since.

// Each line's points, with x and y in thousandths of the plot.
function linesOf(plot) {
  return [...plot.querySelectorAll("g[data-run]:not(.behind)")].map((line) => {
    const [rounds, values, costs] = ["rounds", "values", "costs"].map((name) => line.dataset[name]?.split("|"));
    const places = line.querySelector("polyline").getAttribute("points").split(" ");
    return places.map((place, at) => {
      const [x, y] = place.split(",").map(Number);
      return { line, x, y, round: Number(rounds[at]), value: values[at], cost: costs?.[at] };
    });
  });
}

const along = (point) => (point.cost ? point.x : point.round);
const nearest = (points, distance) => points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
const roundOf = (point) => `round ${point.round.toLocaleString("en")}` + (point.cost ? `, ${point.cost}` : "");

function element(name, text, parent) {
  return parent.appendChild(Object.assign(document.createElement(name), { textContent: text }));
}

function showReadout() {
  const plot = chosen && document.getElementById(chosen.chart)?.querySelector(".plot");
  readout.hidden = cursor.hidden = !plot;
  if (!plot) return;
  const lines = linesOf(plot);
  if (lines.length === 0) return choose(null);
  const isChosen = (point) => point.round === chosen.round && point.line.dataset.run === chosen.run;
  const here = lines.flat().find(isChosen) ?? nearest(lines.flat(), (point) => Math.abs(along(point) - chosen.along));
  const readings = lines
    .filter((points) => along(points[0]) <= along(here) && along(here) <= along(points.at(-1)))
    .map((points) => (points.includes(here) ? here : nearest(points, (point) => Math.abs(along(point) - along(here)))))
    .sort((a, b) => Math.abs(a.y - chosen.y) - Math.abs(b.y - chosen.y));

  const box = plot.querySelector("svg").getBoundingClientRect();
  const [left, top] = [box.left + (here.x * box.width) / 1000, box.top + scrollY];
  const [list, dots] = [document.createElement("div"), []];
  element("b", roundOf(here).replace("r", "R"), list);
  for (const point of readings.slice(0, MOST_READINGS).sort((a, b) => a.y - b.y)) {
    const [row, colour] = [element("p", "", list), point.line.querySelector("polyline").getAttribute("stroke")];
    element("i", "", row).style.background = colour;
    element("bdi", point.line.dataset.name, row);
    element("b", point.value, row);
    if (roundOf(point) !== roundOf(here)) element("small", roundOf(point), row);
    if (point.x !== here.x || point.y > 1000) continue;
    dots.push(document.createElement("i"));
    Object.assign(dots.at(-1).style, { background: colour, top: `${point.y / 10}%` });
  }
  if (readings.length > MOST_READINGS) element("small", `and ${readings.length - MOST_READINGS} more runs`, list);
  if (!list.isEqualNode(readout.firstChild)) readout.replaceChildren(list); // A screen reader hears each change.
  cursor.replaceChildren(...dots);
  Object.assign(cursor.style, { left: `${left + scrollX}px`, top: `${top}px`, height: `${box.height}px` });

  // Beside the cursor if there is room, and otherwise below the chart.
  readout.style.left = "0";
  const [width, room] = [readout.offsetWidth, document.documentElement.clientWidth];
  const beside = [left + 12, left - 12 - width].find((start) => start >= 4 && start + width <= room - 4);
  readout.style.left = `${(beside ?? (room - width) / 2) + scrollX}px`;
  readout.style.top = `${beside === undefined ? top + box.height + 24 : top}px`;
}

function choose(plot, point, y = 0) {
  const chart = plot?.closest("figure").id;
  chosen = point ? { chart, run: point.line.dataset.run, round: point.round, along: along(point), y } : null;
  showReadout();
}

function followPointer(event) {
  const plot = event.target.closest?.(".plot");
  const points = plot ? linesOf(plot).flat() : [];
  if (points.length === 0) return chosen && choose(null);
  const box = plot.querySelector("svg").getBoundingClientRect();
  const [x, y] = [(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height].map((v) => 1000 * v);
  choose(plot, nearest(points, (point) => Math.abs(point.x - x) + Math.abs(point.y - y) / 1000), y);
}

function followKeys(event) {
  const plot = event.target.closest?.(".plot");
  if (event.key === "Escape") return choose(null);
  const steps = { ArrowLeft: -1, ArrowRight: 1, PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity };
  const step = event.type === "focusin" ? Infinity : steps[event.key];
  if (!plot || !step || event.altKey || event.metaKey || (!event.key && !plot.matches(":focus-visible"))) return;
  event.preventDefault();
  const order = (point) => (point.cost ? point.x + point.round / 1e9 : point.round);
  const points = linesOf(plot).flat().sort((a, b) => order(a) - order(b));
  const stops = [...new Map(points.map((point) => [order(point), point])).values()];
  const own = points.find((point) => point.round === chosen?.round && point.line.dataset.run === chosen.run);
  const at = own && chosen.chart === plot.closest("figure").id ? stops.findIndex((stop) => order(stop) === order(own)) : stops.length;
  choose(plot, stops[Math.max(0, Math.min(stops.length - 1, at + step))]);
}

for (const type of ["pointermove", "pointerdown"]) document.addEventListener(type, followPointer);
for (const type of ["focusin", "keydown"]) document.addEventListener(type, followKeys);
document.addEventListener("focusout", ({ target }) => target.closest?.("figure")?.id === chosen?.chart && choose(null));
addEventListener("resize", showReadout);
