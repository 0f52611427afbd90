"use strict";
// The overview: figures, heat maps and tables. Names reach the page only as text nodes.

const $ = (selector) => document.querySelector(selector);
const data = JSON.parse($("#overview").textContent);
const functions = data.functions.map(
  ([symbol, demangled, status, weight, moved, taken, sizes, clones, skipped], place) => ({
    place, symbol, name: demangled ?? symbol, status, weight, moved, taken, sizes, clones, skipped,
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
    const parts = [element("span", "muted", figure.name), element("b", verdict, headline), range(figure)];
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

const change = ({ taken: [a, b] }) => (a === null || b === null ? null : b - a);
const columns = [
  { title: "function", value: (it) => it.name, isText: true },
  { title: "status", value: (it) => it.status, isText: true },
  ...(data.has_profile
    ? [
        { title: "weight", hint: "the sum of its block counts", value: (it) => it.weight },
        { title: "taken A", hint: "taken branches in A", value: (it) => it.taken[0] },
        { title: "\u0394 taken", hint: "taken branches in B, less those in A", value: change, isChange: true },
      ]
    : [
        { title: "bytes A", value: (it) => it.sizes[0] },
        { title: "bytes B", value: (it) => it.sizes[1] },
        { title: "moved", hint: "blocks that follow another block than in A", value: (it) => it.moved },
      ]),
  { title: "clones", hint: "cloned blocks in B", value: (it) => it.clones[1] },
];

// Rows are made as the table is scrolled, so that its length costs nothing.
const ROWS_AT_A_TIME = 200;
const table = { sorted: functions, shown: [], chosen: null };

function cell(column, item) {
  const value = column.value(item);
  if (column.isText) return Object.assign(element("td", "", value), { title: value });
  if (value === null) return element("td", "number muted", "\u2013");
  const [verdict, sign] = !column.isChange || !value ? ["", ""] : value < 0 ? ["better", "\u2212"] : ["worse", "+"];
  const made = element("td", `number ${verdict}`, sign + short(Math.abs(value)));
  return Object.assign(made, { title: full(value) });
}

function addRows() {
  const body = $("#functions tbody");
  for (const item of table.shown.slice(body.rows.length, body.rows.length + ROWS_AT_A_TIME)) {
    const row = element("tr", "", ...columns.map((column) => cell(column, item)));
    Object.assign(row, { item, tabIndex: 0, ariaSelected: item === table.chosen });
    row.onclick = () => choose(item);
    body.append(row);
  }
}

function filterRows() {
  const words = $("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
  table.shown = table.sorted.filter((item) => {
    if (words.length) item.text ??= `${item.name} ${item.symbol}`.toLowerCase();
    return words.every((word) => item.status === word || item.text.includes(word));
  });
  $("#matches").textContent = `${full(table.shown.length)} of ${full(functions.length)}`;
  $("#functions tbody").replaceChildren();
  $("#scroller").scrollTop = 0;
  addRows();
}

function sortRows(column, heading) {
  const ascends = heading.ariaSort ? heading.ariaSort === "descending" : column.isText || column.isChange;
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = ascends ? "ascending" : "descending";
  table.sorted = functions.toSorted((first, second) => {
    const [a, b] = [column.value(first), column.value(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    return ((a > b) - (a < b)) * (ascends ? 1 : -1);
  });
  filterRows();
}

function choose(item) {
  history.replaceState(null, "", `#${encodeURIComponent(item.symbol)}`);
  show(item);
}

function show(item) {
  table.chosen = item;
  for (const row of $("#functions tbody").rows) row.ariaSelected = row.item === item;
  openFunction(item);
}

function showTable() {
  for (const column of columns) {
    const heading = element("th", column.isText ? "" : "number", element("button", "", column.title));
    heading.title = column.hint ?? "";
    heading.onclick = () => sortRows(column, heading);
    $("#functions thead tr").append(heading);
  }
  $("#search").oninput = filterRows;
  $("#search").onkeydown = ({ key }) => {
    if (key === "Enter" && table.shown.length) choose(table.shown[0]);
  };
  $("#scroller").onscroll = ({ target }) => {
    if (target.scrollTop + 2 * target.clientHeight > target.scrollHeight) addRows();
  };
  $("#functions tbody").onkeydown = (event) => {
    const row = event.target;
    const next = { Enter: row, ArrowDown: row.nextSibling, ArrowUp: row.previousSibling }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
    next.click();
  };
  filterRows();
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

function start() {
  showFigures();
  drawHeatMaps();
  showTable();
  showSkipped();
  const openLinked = () => {
    const isLinked = (item) => `#${encodeURIComponent(item.symbol)}` === location.hash;
    show((location.hash && functions.find(isLinked)) || functions[0]);
  };
  $("#browser").hidden = !functions.length;
  const redraw = () => {
    drawHeatMaps();
    if (table.chosen) drawBlocks();
  };
  addEventListener("resize", redraw);
  matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
  if (!functions.length) return;
  addEventListener("hashchange", openLinked);
  $("#zoom").oninput = $("#hot-only").onchange = drawBlocks;
  openLinked();
}
