"use strict";
// The overview: figures, heat maps and the history. Names reach the page only as text nodes.

const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#overview").textContent);
const functions = data.functions.map(
  ([symbol, demangled, status, weight, moved, taken, change, share, sizes, clones, skipped], place) => ({
    place, symbol, name: demangled ?? symbol, status, weight, moved, taken, change, share, sizes, clones, skipped,
  }),
);
const full = new Intl.NumberFormat("en").format;
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// `share` runs from 0 to 1.
function heatColour(share) {
  const stops = [[253, 231, 155], [249, 162, 60], [224, 69, 43], [133, 18, 47]];
  const at = Math.min(Math.max(share, 0), 0.9999) * (stops.length - 1);
  const [from, to] = stops.slice(Math.floor(at));
  return `rgb(${from.map((value, channel) => value + (to[channel] - value) * (at % 1))})`;
}

// Counts span many powers of ten; the colours cover the top five.
const heatShare = (count, greatest) => 1 + Math.log10(count / greatest) / 5;

function showTip(event, text) {
  const tip = $("#tip");
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight)}px`;
}

function showFigures() {
  document.title = `restitch diff: ${data.paths.join(" \u2192 ")}`;
  [$("#path-a").textContent, $("#path-b").textContent] = data.paths;
  const range = ({ texts }) => (texts[0] === texts[1] ? texts[0] : texts.join(" \u2192 "));
  for (const figure of data.has_profile ? data.profile_figures : data.size_figures) {
    const verdict = { true: "better", false: "worse" }[figure.is_better];
    const headline = figure.change.replace("-", "\u2212") || figure.texts[1];
    const word = verdict ? [" ", element("small", "", verdict)] : [];
    const parts = [element("span", "muted", figure.name), element("b", verdict, headline, ...word), range(figure)];
    $("#figures").append(element("div", "figure", ...parts));
  }
  const sizes = data.has_profile ? data.size_figures.filter((it) => it.texts[0] !== it.texts[1]) : [];
  const notes = [...data.findings, ...sizes.map((it) => `${it.name}: ${range(it)}`)];
  $("#findings").append(...notes.map((note) => element("span", "", note)));
}

const HEAT_COLUMNS = 128;

function drawHeatMaps() {
  const greatest = Math.max(1, ...data.heat_maps.flatMap((map) => map.heat));
  const [cold, old] = ["i.cold", "i.old"].map((it) => getComputedStyle($(it)).backgroundColor);
  document.querySelectorAll("#heat canvas").forEach((canvas, side) => {
    const map = data.heat_maps[side];
    const size = Math.max(2, Math.round((canvas.clientWidth * devicePixelRatio) / HEAT_COLUMNS));
    canvas.width = size * HEAT_COLUMNS;
    canvas.height = size * Math.ceil(map.heat.length / HEAT_COLUMNS);
    const pen = canvas.getContext("2d");
    map.heat.forEach((heat, cell) => {
      const share = data.has_profile ? heatShare(heat, greatest) : (0.6 * heat) / map.cell_bytes;
      pen.fillStyle = heat > 0 ? heatColour(share) : map.old[cell] ? old : cold;
      pen.fillRect((cell % HEAT_COLUMNS) * size, Math.floor(cell / HEAT_COLUMNS) * size, size, size);
    });
    const cellAt = ({ offsetX, offsetY }) => {
      const [column, row] = [offsetX, offsetY].map((it) => Math.floor((it * HEAT_COLUMNS) / canvas.clientWidth));
      return row * HEAT_COLUMNS + column;
    };
    canvas.onmousemove = (event) => showTip(event, describeCell(map, cellAt(event)));
    canvas.onmouseleave = (event) => showTip(event, "");
    canvas.onclick = (event) => {
      const owner = functions[map.owners[cellAt(event)]];
      showTip(event, "");
      if (owner) choose(owner);
    };
  });
  const bytes = data.heat_maps[0].cell_bytes;
  const unit = bytes < 1024 ? `${bytes} bytes` : `${bytes / 1024} KiB`;
  $("#heat-scale").textContent = `all code in address order, ${unit} to a cell`;
  $("#heat-cold").textContent = data.has_profile ? "never ran" : "same";
  $("#heat-hot").textContent = data.has_profile ? "bytes executed" : "differs";
}

function describeCell(map, cell) {
  if (!(cell in map.heat)) return "";
  const [address, first] = map.stretches.findLast((stretch) => stretch[1] <= cell);
  const place = `0x${(address + (cell - first) * map.cell_bytes).toString(16)}`;
  const owner = functions[map.owners[cell]];
  if (!owner) return map.old[cell] ? `${place}: old bodies` : place;
  return `${owner.name}\n${place}: ${full(map.heat[cell])} bytes ${data.has_profile ? "executed" : "differ"}`;
}

function showSkipped() {
  const LISTED = 1000;
  for (const [name, reason, weight] of data.skipped.slice(0, LISTED)) {
    const cells = [element("td", "", name), element("td", "", reason), element("td", "number", full(weight))];
    cells[0].title = name;
    $("#skipped tbody").append(element("tr", "", ...cells));
  }
  const count = data.skipped.length;
  $("#skipped table").hidden = !count;
  $("#skipped-note").textContent = count > LISTED ? `the first ${full(LISTED)} of ${full(count)}` : count || "none";
}

// A history entry has the function's place, as several may share a symbol, and perhaps a block.
// Steps with the arrow keys share one entry.
function choose(item, { isStep = false } = {}) {
  const [state, link] = [{ place: item.place, isStep }, `#${encodeURIComponent(item.symbol)}`];
  const replaces = history.state?.place === item.place || (isStep && history.state?.isStep);
  history[replaces ? "replaceState" : "pushState"](state, "", link);
  show(item);
  if (!isStep) revealDetail();
}

function revealDetail() {
  const panel = $("#detail").hidden ? $("#absent") : $("#detail");
  const { top, height } = panel.getBoundingClientRect();
  if (top < 0 || top + Math.min(height, innerHeight / 2) > innerHeight) panel.scrollIntoView();
}

function show(item) {
  $("#absent").hidden = Boolean(item);
  $("#detail").hidden = !item;
  markRow(item);
  if (item) openFunction(item);
}

function linkedName() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1);
  }
}

function openLinked() {
  const [name, remembered] = [linkedName(), functions[history.state?.place]];
  const item = !name ? functions[0] : remembered?.symbol === name ? remembered : named(name, functions);
  $("#absent").textContent = `${name ? `No function named ${name} is listed` : "No function is listed"}. ${LISTED_ONLY}`;
  if (!item || item !== table.chosen) show(item);
  const [side, place] = history.state?.block ?? [];
  if (item && sides[side]?.blocks[place]) chooseBlock(sides[side].blocks[place]);
  if (name) revealDetail();
}

function start() {
  showFigures();
  drawHeatMaps();
  showTable();
  showSkipped();
  const redraw = () => {
    drawHeatMaps();
    if (table.chosen) drawBlocks();
  };
  addEventListener("resize", redraw);
  matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
  history.scrollRestoration = "manual";
  addEventListener("popstate", openLinked);
  listenToListings();
  $("#zoom").oninput = $("#hot-only").onchange = drawBlocks;
  openLinked();
}
